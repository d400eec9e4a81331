"""The hooks of an adaptation run. They act after the predictions of a batch have been recorded."""
