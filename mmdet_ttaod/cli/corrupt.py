"""`ttaod corrupt`"""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from . import flags


def add_parser(commands: Any) -> None:
    parser = flags.add_command(commands, 'corrupt', run, 'write corrupted images once, for `ttaod test --corrupted`')
    parser.add_argument('config', nargs='?', default='ttaod/pascal_c.py', help='by default ttaod/pascal_c.py')
    parser.add_argument('--out', type=Path, required=True, metavar='DIR', help='gets CORRUPTION/SEVERITY/NAME.png')
    parser.add_argument('--workers', type=int, default=os.cpu_count(), metavar='N')
    flags.add_data(parser)
    flags.add_corruptions(parser)
    flags.add_field(parser, '--seed', 'seed', 'the seed of `ttaod test` to match', type=int, metavar='N')
    flags.add_overrides(parser)


def run(options: Namespace) -> None:
    from ..engine.corrupting import write_corrupted

    written_count, existing_count = write_corrupted(
        flags.resolve_config(options, options.config), options.out, options.workers
    )
    print(f'Wrote {written_count} images to {options.out}; {existing_count} were there already.')
