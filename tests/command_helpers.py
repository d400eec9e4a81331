"""What the tests of `ttaod test` and `ttaod run` share."""

import json
from contextlib import closing

from helpers import SHAPES, predictions, run_test, ttaod

from mmdet_ttaod.datasets.video_writer import VideoWriter

CPU_FLAGS = ('--device', 'cpu', '--precision', 'fp32')


def read_json(path):
    return json.loads(path.read_text())


def write_config(path, base='ttaod/own_data.py', **fields):
    """A config that inherits a shipped one, and can name the classes in `custom_parts`."""
    fields = dict(custom_imports=dict(imports=['mmdet_ttaod', 'custom_parts']), **fields)
    lines = [f"_base_ = [__import__('mmdet_ttaod').config_path({base!r})]"]
    path.write_text('\n'.join([*lines, *(f'{name} = {value!r}' for name, value in fields.items())]))
    return path


def derive_ground_truth(directory, detector, annotations, *flags):
    """A copy of `annotations` whose boxes are some of the frozen detector's, so that 0 < mAP < 100."""
    run_test(directory / 'frozen', detector, annotations, *flags, method='frozen')
    content, entries = read_json(annotations), predictions(directory / 'frozen')
    content['annotations'] = []
    for image in content['images']:
        image['file_name'] = str(annotations.parent / 'images' / image['file_name'])
        candidates = [entry for entry in entries if entry['image_id'] == image['id'] and min(entry['bbox'][2:]) > 2]
        for entry in candidates[:9:3]:
            x, y, width, height = entry['bbox']
            box = dict(bbox=[x, y, width * 0.92, height], area=width * height * 0.92, iscrowd=0)
            ids = dict(id=len(content['annotations']) + 1, image_id=image['id'], category_id=entry['category_id'])
            content['annotations'].append(box | ids)
    (directory / 'derived.json').write_text(json.dumps(content))
    return directory / 'derived.json'


def write_video(path, images, rate=10):
    with closing(VideoWriter(path)) as writer:
        for index, image in enumerate(images):
            writer.write(image, index / rate, 1 / rate)
    return path


def get_run_arguments(work_dir, detector, *arguments, method='ttaod'):
    flags = ('--detector', detector, '--method', method, '--work-dir', work_dir, *CPU_FLAGS)
    return list(map(str, ('run', *arguments, '--classes', *SHAPES, *flags)))


def run_unlabelled(work_dir, detector, *arguments, method='ttaod'):
    """Runs `ttaod run`, and returns its predictions and its summary."""
    ttaod(*get_run_arguments(work_dir, detector, *arguments, method=method))
    return read_json(work_dir / 'predictions.json'), read_json(work_dir / 'summary.json')


def fail_on_call(patch, owner, name, call_number, error):
    """Makes one call of a function raise `error`, and returns the list that counts the calls."""
    original, calls = getattr(owner, name), []

    def call_or_raise(*args, **kwargs):
        calls.append(None)
        if len(calls) == call_number:
            raise error
        return original(*args, **kwargs)

    patch.setattr(owner, name, call_or_raise)
    return calls
