"""`ttaod test`"""

import os
from argparse import SUPPRESS, Namespace
from typing import Any

from ..utils.errors import require
from . import flags


def add_parser(commands: Any) -> None:
    parser = flags.add_command(commands, 'test', run, 'adapt on a labelled stream and score it')
    parser.add_argument(
        'config', help='a shipped config such as ttaod/pascal_c.py, or the path of ours or an mmdet config'
    )
    parser.add_argument('checkpoint', nargs='?', help="a file, directory or URL; default: the detector's own weights")
    flags.add_detector(parser)
    flags.add_method(parser)
    flags.add_data(parser)
    flags.add_classes(parser)
    flags.add_corruptions(parser)
    flags.add_field(
        parser, '--corrupted', 'data.corrupted', 'read corrupted images from DIR/CORRUPTION/SEVERITY', metavar='DIR'
    )
    flags.add_field(parser, '--protocol', 'protocol', 'reset (for each domain), continual or mixed')
    flags.add_field(parser, '--seed', 'seed', 'several give a mean and a deviation', type=int, nargs='+', metavar='N')
    flags.add_field(parser, '--baseline', 'baseline', 'also score the frozen detector', action='store_true')
    flags.add_field(parser, '--work-dir', 'work_dir', 'the directory for the results', metavar='DIR')
    flags.add_field(parser, '--resume', 'resume', 'continue an interrupted run', action='store_true')
    flags.add_field(
        parser, '--show-dir', 'default_hooks.visualization.test_out_dir', 'draw every image there', metavar='DIR'
    )
    flags.add_field(
        parser, '--launcher', 'launcher', 'as in mmdet', choices=['none', 'pytorch', 'slurm', 'mpi'], metavar=None
    )
    flags.add_field(parser, '--ranks', 'ranks', 'spread the domains over the ranks (the default), or share each stream')
    parser.add_argument('--out', metavar='FILE.pkl', help='also dump the predictions, as mmdet does')
    parser.add_argument('--local_rank', '--local-rank', default='0', help=SUPPRESS)


def run(options: Namespace) -> None:
    require(
        not options.out or options.out.endswith(('.pkl', '.pickle')), f'--out takes a .pkl file; got {options.out}.'
    )
    os.environ.setdefault('LOCAL_RANK', options.local_rank)
    cfg = flags.resolve_config(options, options.config)
    require(
        'runner_type' in cfg,
        f'{options.config} is not an mmdet or adaptation config. Inherit one, such as ttaod/own_data.py.',
    )
    cfg.load_from = options.checkpoint or cfg.load_from

    from mmdet.evaluation import DumpDetResults
    from mmdet.registry import RUNNERS

    runner = RUNNERS.get(cfg.runner_type).from_cfg(cfg)
    if options.out:
        runner.test_evaluator.metrics.append(DumpDetResults(out_file_path=options.out))
    runner.test()
