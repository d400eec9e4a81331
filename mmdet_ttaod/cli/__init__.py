"""The `ttaod` command. Subcommands import the heavy libraries only once they run, so `--help` is instant."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Sequence

from ..utils.errors import InputError
from ..utils.log import buffer_warnings
from ..version import __version__
from . import abme, corrupt, export, fit, report, run, test


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser('ttaod', description='Adapt object detectors to your images.')
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(required=True, metavar='COMMAND')
    for command in (run, fit, test, corrupt, report, abme, export):
        command.add_parser(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    buffer_warnings()
    os.environ.setdefault('GOMP_SPINCOUNT', '1000')  # OpenMP's default spin-wait triples the time on a busy machine.
    gc.set_threshold(50_000)  # Importing torch and mmdet would otherwise spend a second collecting nothing.
    try:
        options.run(options)
    except (InputError, OSError) as error:
        print(f'error: {error}', file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print('Interrupted.' + ' Add --resume to continue.' * hasattr(options, 'field:resume'), file=sys.stderr)
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    return 0
