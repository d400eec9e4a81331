"""`ttaod run`"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from . import flags


def add_parser(commands: Any) -> None:
    parser = flags.add_command(commands, 'run', run, 'detect in unlabelled images, videos or a live source, and adapt')
    parser.add_argument(
        'source', nargs='+', help='directories, globs, images, videos, .txt lists of images, a camera index or a URL'
    )
    flags.add_classes(parser)
    flags.add_field(parser, '--work-dir', 'work_dir', 'the directory for the results', metavar='DIR')
    flags.add_field(parser, '--resume', 'resume', 'continue an interrupted run', action='store_true')
    parser.add_argument(
        '--state', type=Path, metavar='FILE', help='start from this adaptation state if it exists, and update it'
    )
    parser.add_argument('--no-learning', action='store_true', help='apply --state unchanged')
    parser.add_argument('--stride', type=int, default=1, metavar='N', help='take only every Nth frame')
    flags.add_field(
        parser, '--baseline', 'baseline', 'also run the frozen detector, for `ttaod report`', action='store_true'
    )
    parser.add_argument(
        '--export', nargs='+', action='extend', default=[], metavar='FORMAT', help='write a data set: coco, yolo'
    )
    parser.add_argument('--yolo', action='store_true', help='write YOLO label files, without the images')
    parser.add_argument('--no-pictures', action='store_true', help='write no annotated images or video')
    parser.add_argument(
        '--threshold', type=float, help='the lowest score that is drawn or exported; default: automatic'
    )
    parser.add_argument('--nms-iou', type=float, metavar='IOU', help='boxes that overlap by more are one object')
    parser.add_argument('--config', default='ttaod/own_data.py', help='the config to start from')
    flags.add_detector(parser)
    flags.add_checkpoint(parser)
    flags.add_method(parser)
    flags.add_field(parser, '--seed', 'seed', 'for the methods that use random numbers', type=int, metavar='N')


def run(options: Namespace) -> None:
    from ..datasets.sources import UnlabelledSource
    from ..engine.unlabelled_outputs import OutputOptions
    from ..engine.unlabelled_runner import UnlabelledRunner
    from ..engine.work_dir import get_default_work_dir

    cfg = flags.resolve_config(options, options.config)
    cfg.work_dir = cfg.work_dir or str(get_default_work_dir('run', cfg.resume))
    formats = tuple(sorted(set(options.export)))
    outputs = OutputOptions(
        not options.no_pictures, options.yolo, formats, cfg.baseline, options.threshold, options.nms_iou
    )
    with UnlabelledSource(options.source, options.stride, exclude=[Path(cfg.work_dir)]) as source:
        summary = UnlabelledRunner(cfg, source, outputs, options.state, not options.no_learning).test()
    counts = [f'{summary["images"]} images in {summary["seconds"]:.0f} s', f'{summary["skipped_count"]} skipped']
    optional_counts = {
        'files left out': len(summary['excluded']),
        'frames dropped': summary['dropped_frames'],
        'reconnections': summary['reconnections'],
    }
    counts += [f'{count} {name}' for name, count in optional_counts.items() if count]
    print(', '.join(counts) + '.', *summary['adaptation']['notes'], f'Results: {cfg.work_dir}', sep='\n')
