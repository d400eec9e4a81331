"""`ttaod report`"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from . import flags


def add_parser(commands: Any) -> None:
    parser = flags.add_command(
        commands, 'report', run, 'write Markdown, CSV, LaTeX and HTML reports of `test` or `run --baseline`'
    )
    parser.add_argument('work_dirs', nargs='+', type=Path, metavar='WORK_DIR')
    parser.add_argument('--out', type=Path, metavar='DIR', help='by default the first work directory')
    parser.add_argument('--metric', choices=['mAP', 'AP50', 'AP75', 'VOC_AP50'], help="by default the first run's")


def run(options: Namespace) -> None:
    from ..evaluation.report import write_report

    print(*write_report(options.work_dirs, options.out or options.work_dirs[0], options.metric), sep='\n')
