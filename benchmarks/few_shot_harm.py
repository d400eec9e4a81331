"""Runs `ttaod abme benchmark` on tasks that the base model already does well, to show each task's change from it.

The first half of each data set is scored, and the shots come from the second half.
"""

import argparse
import json
from pathlib import Path

import mmdet_ttaod.cli
from mmdet_ttaod import config_path
from mmdet_ttaod.datasets.labelled import LabelledImage
from mmdet_ttaod.datasets.labelled_source import load_labelled_data

TASKS = ('exdark', 'peopleart', 'voc100')
LABEL_PATHS = dict(voc100='voc100/gts/pascalvoc_format')


def write_coco_file(path: Path, images: list[LabelledImage], categories: dict[str, int]) -> None:
    boxes = [(index, box) for index, image in enumerate(images) for box in image.boxes]
    content = dict(
        categories=[dict(id=category_id, name=name) for name, category_id in categories.items()],
        images=[
            dict(id=index, file_name=image.file.path.name, width=image.width, height=image.height)
            for index, image in enumerate(images)
        ],
        annotations=[
            dict(id=number, image_id=index, category_id=categories[box.label], bbox=box.xywh, iscrowd=int(box.ignored))
            for number, (index, box) in enumerate(boxes, 1)
        ],
    )
    path.write_text(json.dumps(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog='Other flags are passed to `ttaod abme benchmark`.')
    parser.add_argument('data', type=Path)
    parser.add_argument('out', type=Path)
    options, flags = parser.parse_known_args()
    root, out, tasks = options.data.resolve(), options.out.resolve(), {}
    out.mkdir(parents=True, exist_ok=True)
    for name in TASKS:
        data, _ = load_labelled_data(dict(path=root / LABEL_PATHS.get(name, name), images=root / name / 'images'))
        half, tasks[name] = len(data.images) // 2, dict(images=str(root / name / 'images'))
        for split, images in dict(test=data.images[:half], train=data.images[half:]).items():
            write_coco_file(out / f'{name}_{split}.json', images, data.categories)
            tasks[name][split] = dict(path=str(out / f'{name}_{split}.json'))
    old_data = dict(path=str(root / 'coco_train50'))
    (out / 'tasks.py').write_text(
        f'_base_ = [{str(config_path("abme/own_data.py"))!r}]\ntasks = {tasks!r}\nold_data = {old_data!r}\n'
    )
    arguments = ['abme', 'benchmark', out / 'tasks.py', '--detector', 'owlvit-b32', '--work-dir', out / 'run']
    arguments += ['--shots', 1, 5, '--solver', 'auto', '--resume', *flags]
    raise SystemExit(mmdet_ttaod.cli.main(list(map(str, arguments))))


if __name__ == '__main__':
    main()
