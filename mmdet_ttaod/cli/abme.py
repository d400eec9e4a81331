"""`ttaod abme`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..utils.errors import require
from . import flags


def add_parser(commands: Any) -> None:
    description = 'learn tasks from a few labels, merge them in any order, and remove them again'
    actions = commands.add_parser('abme', help=description, description=description).add_subparsers(
        required=True, metavar='ACTION'
    )

    parser = flags.add_command(actions, 'learn', run_learn, 'fine-tune on a few shots and write a task file')
    _add_model_flags(parser, 'TASK')
    flags.add_data(parser)
    flags.add_classes(parser)
    flags.add_field(
        parser, '--shots', 'shots', 'images for each class; by default all the images', type=int, metavar='K'
    )
    parser.add_argument(
        '--shot-file', metavar='JSON', help='a COCO file of chosen shots, in place of --data and --shots'
    )
    flags.add_field(
        parser,
        '--unlabelled',
        'unlabelled',
        'more images of the task, to learn as `fit` does',
        nargs='+',
        metavar='IMAGES',
    )
    flags.add_field(parser, '--seed', 'seed', 'for the sampling and the fine-tuning', type=int, metavar='N')
    flags.add_field(parser, '--layers', 'finetune.layers', 'edit only the layers that match', metavar='REGEX')
    flags.add_field(
        parser, '--ewc', 'finetune.ewc', 'the strength of EWC on the --retain images', type=float, metavar='WEIGHT'
    )
    flags.add_field(parser, '--finetuned', 'finetuned', 'take this checkpoint and train nothing', metavar='CHECKPOINT')
    flags.add_field(parser, '--other-layers', 'other_layers', 'drop or average what else it changed', metavar='HOW')

    parser = flags.add_command(
        actions, 'merge', run_merge, 'solve for one checkpoint: .safetensors, or .pth for stock mmdet'
    )
    parser.add_argument('tasks', nargs='+', metavar='TASK', help='task files, or a total')
    _add_model_flags(parser, 'CHECKPOINT')
    flags.add_field(parser, '--solver', 'solver', 'auto (the default), abme, ridge or average')
    flags.add_field(parser, '--lambda', 'ridge', "the ridge solver's weight", type=float)

    for name, run, description in (
        ('add', run_add, 'add tasks to a running total, replacing their earlier versions'),
        ('remove', run_remove, 'subtract tasks from a total'),
    ):
        parser = flags.add_command(actions, name, run, description)
        parser.add_argument('total', metavar='TOTAL')
        parser.add_argument('tasks', nargs='+', metavar='TASK')
        if run is run_add:
            parser.add_argument('--solver', help='the solver that a new total is for; by default auto')
    flags.add_command(actions, 'list', run_list, 'show the tasks in a total or a task file').add_argument(
        'total', metavar='TOTAL'
    )

    parser = flags.add_command(
        actions, 'benchmark', run_benchmark, 'score fine-tuned and merged models on a list of tasks'
    )
    parser.add_argument('config', help='abme/cdfsod.py, abme/odinw13.py, or your own')
    flags.add_detector(parser)
    flags.add_checkpoint(parser)
    _add_retain_flag(parser)
    flags.add_field(parser, '--data', 'data.path', "the root directory of the tasks' paths", metavar='DIR')
    flags.add_field(
        parser, '--old-data', 'old_data.path', 'the labelled data that retention is scored on', metavar='PATH'
    )
    flags.add_field(parser, '--shots', 'benchmark_shots', 'by default 1 5 10 30 50', type=int, nargs='+', metavar='K')
    flags.add_field(parser, '--solver', 'solvers', 'such as auto abme average ridge:10', nargs='+')
    flags.add_field(
        parser,
        '--baselines',
        'baselines',
        'sequential, ewc, adam-nscl or sd-lora; ewc+abme stacks a solver on one',
        nargs='+',
        metavar='NAME',
    )
    flags.add_field(parser, '--orders', 'orders', 'task orders for each baseline; by default 2', type=int, metavar='N')
    flags.add_field(parser, '--seed', 'seed', 'several seeds are averaged', type=int, nargs='+', metavar='N')
    flags.add_field(parser, '--limit', 'limit', 'score only the first N images of each set', type=int, metavar='N')
    flags.add_field(parser, '--work-dir', 'work_dir', 'the directory for tasks and results', metavar='DIR')
    flags.add_field(parser, '--resume', 'resume', 'reuse what the work directory has', action='store_true')


def _add_retain_flag(parser: ArgumentParser) -> None:
    flags.add_field(
        parser,
        '--retain',
        'retain',
        'generic unlabelled images on which to preserve the base model',
        nargs='+',
        metavar='IMAGES',
    )


def _add_model_flags(parser: ArgumentParser, output: str) -> None:
    parser.add_argument('--out', required=True, type=Path, metavar=output)
    flags.add_field(parser, '--overwrite', 'overwrite', 'replace an earlier output at --out', action='store_true')
    parser.add_argument('--config', default='abme/own_data.py', help='the config to start from')
    flags.add_detector(parser)
    flags.add_checkpoint(parser)
    _add_retain_flag(parser)


def _print_tasks(tasks: list[dict[str, Any]]) -> None:
    for task in tasks:
        print(f'{task["name"]} ({task["id"]}): {task["images"]} images of {", ".join(task["classes"])}')
    if not tasks:
        print('No tasks.')


def run_learn(options: Namespace) -> None:
    from ..apis import editing
    from ..models.editing.task_file import get_archive_path

    cfg = flags.resolve_config(options, options.config)
    if options.shot_file:
        require(
            cfg.shots is None and not cfg.data.path,
            '--shot-file replaces --data and --shots. Locate its images with --images.',
        )
    task = editing.learn(options.shot_file, options.out, config=cfg)
    _print_tasks([task])
    if 'change_scale' in task:
        diversity = '' if task['diversity'] is None else f', whose diversity is {task["diversity"]:.2f}'
        print(
            f'The base model scores {task["base_mAP"]:.1f} mAP on the shots{diversity}. '
            f'The task keeps {task["change_scale"]:.0%} of the fine-tuned change; '
            '--cfg-options finetune.shrinkage=0 keeps all of it.'
        )
    if 'objects' in task:
        print(f'Learned from {task["objects"]} model-labelled objects too.')
    print(f'Wrote {options.out} ({options.out.stat().st_size / 1e6:.0f} MB).')
    if task['replaces']:
        print(
            f'The previous version is kept as {get_archive_path(options.out, task["replaces"][0])}, so that `abme add` '
            'and `abme remove` can subtract it from a total. Delete it once no total contains it.'
        )


def run_merge(options: Namespace) -> None:
    from ..apis import editing

    _print_tasks(editing.merge(options.tasks, options.out, config=flags.resolve_config(options, options.config)))
    print(f'Wrote {options.out}.')


def run_add(options: Namespace) -> None:
    from ..models.editing import total

    _print_tasks(total.add(options.total, options.tasks, options.solver))


def run_remove(options: Namespace) -> None:
    from ..models.editing import total

    _print_tasks(total.remove(options.total, options.tasks))


def run_list(options: Namespace) -> None:
    from ..models.editing.task_file import list_tasks

    _print_tasks(list_tasks(options.total))


def run_benchmark(options: Namespace) -> None:
    from rich.console import Console

    from ..apis.editing_benchmark import EditingBenchmark
    from ..engine.work_dir import get_default_work_dir

    cfg = flags.resolve_config(options, options.config)
    require('tasks' in cfg, f'{options.config} is not an editing config. Inherit abme/own_data.py.')
    cfg.work_dir = cfg.work_dir or str(get_default_work_dir(f'abme_{Path(options.config).stem}', cfg.resume))
    runner = EditingBenchmark(cfg)
    for table in runner.build_tables(runner.run()):
        table.show(Console())
