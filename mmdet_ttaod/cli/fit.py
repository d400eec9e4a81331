"""`ttaod fit`"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from . import flags


def add_parser(commands: Any) -> None:
    parser = flags.add_command(commands, 'fit', run, 'learn a domain from unlabelled images and write a task file')
    parser.add_argument('source', nargs='+', help='a directory, a glob, image files or a .txt list of them')
    flags.add_classes(parser, required=True)
    parser.add_argument('--out', required=True, type=Path, metavar='TASK', help='the task file, for `abme merge`')
    flags.add_field(parser, '--overwrite', 'overwrite', 'replace an earlier task at --out', action='store_true')
    flags.add_field(parser, '--seed', 'seed', 'for the augmentation', type=int, metavar='N')
    parser.add_argument('--config', default='abme/fit.py', help='the config to start from')
    flags.add_detector(parser)
    flags.add_checkpoint(parser)


def run(options: Namespace) -> None:
    from ..apis.fitting import fit

    task = fit(options.source, options.out, config=flags.resolve_config(options, options.config))
    print(f'Learned {", ".join(task["classes"])} from {task["objects"]} model-labelled objects.')
    print(f'Wrote {options.out}. Make a checkpoint from it with `ttaod abme merge`.')
