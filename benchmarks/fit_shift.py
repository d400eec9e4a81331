"""Runs `ttaod fit` on the images of four real shifts that are not scored, and merges the tasks into one checkpoint.

Score it with `real_shift.py DATA --checkpoint OUT/fitted.safetensors`. A task that is in OUT already is reused.
"""

import argparse
import time
from pathlib import Path

from real_shift import REAL_SHIFTS

from mmdet_ttaod.apis import editing
from mmdet_ttaod.apis.fitting import fit
from mmdet_ttaod.datasets.labelled_source import load_labelled_data

STREAMS = [name for name, (_, image_count, _) in REAL_SHIFTS.items() if image_count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path)
    parser.add_argument('out', type=Path)
    parser.add_argument('--detector', default='owlvit-b32')
    parser.add_argument('--streams', nargs='+', choices=STREAMS, default=STREAMS)
    parser.add_argument('--images', type=int, default=100, help='how many images of each set to learn from')
    parser.add_argument('--no-merge', action='store_true')
    options = parser.parse_args()
    tasks = [options.out / f'{stream}.task' for stream in options.streams]
    for stream, task in zip(options.streams, tasks, strict=True):
        if not task.exists():
            directory, scored_count, _ = REAL_SHIFTS[stream]
            data, vocabulary = load_labelled_data(dict(path=options.data / directory))
            files, start_time = [image.file.path for image in data.images[scored_count:]], time.monotonic()
            fit(files, task, vocabulary.names, detector=options.detector, max_images=options.images)
            print(
                f'{stream}: {min(len(files), options.images)} images in {time.monotonic() - start_time:.0f} s',
                flush=True,
            )
    if not options.no_merge:
        retained = options.data / 'coco_train50' / 'images'
        editing.merge(tasks, options.out / 'fitted.safetensors', retain=str(retained), overwrite=True)


if __name__ == '__main__':
    main()
