"""Model editing: few-shot fine-tuning, statistics, solvers and the task file."""
