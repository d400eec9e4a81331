"""Scores `auto` and its ablations on real domain shifts, by running `ttaod test` for each cell.

DATA holds the data sets that docs/auto.md lists. The detector's outputs for each view are cached on disk.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import mmdet_ttaod.cli

import pass_cache  # isort: skip  # noqa: F401

BCCD_PROMPTS = ['--prompt', 'RBC=red blood cell', 'WBC=white blood cell', 'Platelets=platelet']
# For each stream: the directory, its number of images if not all, and further flags.
REAL_SHIFTS: dict[str, tuple[str, int | None, list[str]]] = {
    **{name: (name, 125, []) for name in ('exdark', 'peopleart', 'nwpu', 'hituav')},
    **{name: (name, None, ['--split', 'valid']) for name in ('aquarium', 'pothole')},
    'thermal': ('thermal', None, ['--split', 'train']),
    'bccd': ('bccd', None, ['--split', 'test', *BCCD_PROMPTS]),
}
OTHER_STREAMS: dict[str, tuple[str, int | None, list[str]]] = {
    'coco': ('coco_val500', None, []),
    'coco-person': ('coco_val500', None, ['--classes', 'person']),
    'bccd-speckled': ('bccd', None, ['--split', 'test', '--corruption', 'speckle_noise', *BCCD_PROMPTS]),
}
ALL_TILES = ('max_passes=5', 'min_utility=-1', 'reduced_scale=None')
COMPONENTS = ('correction', 'clustering', 'tiling', 'containment', 'normalization', 'rescoring')


def select_components(*names: str) -> list[str]:
    return [f'model.{name}=None' for name in COMPONENTS if name not in names]


ROWS = {
    'frozen': select_components(),
    'nms': select_components('clustering'),
    'all-tiles': [*select_components('clustering', 'tiling'), *(f'model.tiling.{field}' for field in ALL_TILES)],
    'auto': [],
    'auto-5-passes': ['model.tiling.max_passes=5'],
    **{f'no-{name}': [f'model.{name}=None'] for name in COMPONENTS if name != 'clustering'},
}


def run_stream(options: argparse.Namespace, stream: str, row: str) -> dict[str, Any]:
    """The scores of one cell."""
    directory, image_count, flags = (REAL_SHIFTS | OTHER_STREAMS)[stream]
    limit = min(filter(None, (image_count, options.limit)), default=None)
    with tempfile.TemporaryDirectory() as work_directory, contextlib.redirect_stdout(io.StringIO()):
        arguments = [
            *('test', 'ttaod/own_data.py', *filter(None, [options.checkpoint])),
            *('--data', options.data / directory, '--work-dir', work_directory),
            *('--detector', options.detector, *flags, *(('--limit', limit) if limit else ()), *options.flags),
            *('--cfg-options', 'model.cache.type=PassCache', f'model.cache.directory={options.cache}'),
            *('default_hooks.visualization=None', *ROWS[row]),
        ]
        parsed = mmdet_ttaod.cli.build_parser().parse_args(list(map(str, arguments)))
        parsed.run(parsed)
        (scores,) = json.loads(Path(work_directory, 'results.json').read_text())['domains'].values()
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog='Other flags are passed to `ttaod test`.')
    parser.add_argument('data', type=Path)
    parser.add_argument('--detector', default='owlvit-b32')
    parser.add_argument('--checkpoint')
    parser.add_argument('--streams', nargs='+', choices=[*REAL_SHIFTS, *OTHER_STREAMS], default=list(REAL_SHIFTS))
    parser.add_argument('--rows', nargs='+', choices=list(ROWS), default=list(ROWS))
    parser.add_argument('--limit', type=int, help='at most this many images of each stream')
    parser.add_argument('--cache', type=Path, default=Path('work_dirs/pass_cache'))
    options, flags = parser.parse_known_args()
    options.flags = flags
    print('| mAP (passes an image) |', ' | '.join(options.streams), '| Mean |')
    print('|---' * (len(options.streams) + 2) + '|')
    for row in options.rows:
        print(f'| {row} |', end='', flush=True)
        cells = []
        for stream in options.streams:
            scores = run_stream(options, stream, row)
            cells.append((scores['mAP'], scores['adaptation']['passes'] / scores['images']))
            print(' {:.2f} ({:.2f}) |'.format(*cells[-1]), end='', flush=True)
        print(' {:.2f} ({:.2f}) |'.format(*map(fmean, zip(*cells, strict=True))), flush=True)


if __name__ == '__main__':
    main()
