"""`ttaod run`: its inputs and outputs."""

import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from command_helpers import get_run_arguments, read_json, run_unlabelled, write_video
from filelock import FileLock
from helpers import SHAPES, draw_shape_images, predictions, run_test, ttaod
from PIL import Image
from pycocotools.coco import COCO
from torch.testing import assert_close
from torchvision.ops import box_convert

from mmdet_ttaod import AdaptiveDetector
from mmdet_ttaod.apis import editing
from mmdet_ttaod.datasets.labelled_source import load_labelled_data
from mmdet_ttaod.utils.errors import InputError

CPU = dict(device='cpu', precision='fp32')
IMAGES = draw_shape_images(6)


def get_scores(entries):
    return [entry['score'] for entry in entries]


def read_frame_times(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]


@pytest.fixture
def photos(shapes):
    return shapes.parent / 'images'


def test_api_and_both_commands_agree(gdino, shapes, photos, tmp_path):
    entries, summary = run_unlabelled(tmp_path / 'run', gdino, photos, '--threshold', 1)
    samples = AdaptiveDetector(SHAPES, gdino, 'ttaod', **CPU)(sorted(photos.iterdir()))
    boxes = box_convert(torch.cat([sample.pred_instances.bboxes for sample in samples]), 'xyxy', 'xywh')
    assert_close(boxes, torch.tensor([entry['bbox'] for entry in entries]), atol=0.006, rtol=0)
    assert_close(torch.cat([sample.pred_instances.scores for sample in samples]), torch.tensor(get_scores(entries)))
    run_test(tmp_path / 'test', gdino, shapes, '--classes', *SHAPES)
    assert get_scores(predictions(tmp_path / 'test')) == get_scores(entries)
    assert summary['adaptation']['steps'] == 4 and len(list((tmp_path / 'run/annotated').iterdir())) == 7
    assert len(COCO(tmp_path / 'run/images.json').loadRes(str(tmp_path / 'run/predictions.json')).anns) == 140


def test_labels_and_exports_hold_the_apis_boxes(owl, photos, tmp_path):
    flags = ('--yolo', '--export', 'coco', 'yolo', '--threshold', 0.4, '--nms-iou', 0.3)
    run_unlabelled(tmp_path, owl, photos, *flags)
    samples = AdaptiveDetector(SHAPES, owl, 'ttaod', threshold=0.4, nms_iou=0.3, **CPU)(sorted(photos.iterdir()))
    expected = box_convert(torch.cat([sample.pred_instances.bboxes for sample in samples]), 'xyxy', 'xywh')
    assert len(expected) > 7
    for settings in (dict(path='labels', images=photos), dict(path='export/coco'), dict(path='export/yolo/data.yaml')):
        data, _ = load_labelled_data(settings | dict(path=tmp_path / settings['path']))
        boxes = [box for image in data.images for box in image.boxes]
        assert_close(torch.tensor([box.xywh for box in boxes]), expected, atol=0.02, rtol=0)
        assert [box.label for box in boxes] == [name for item in samples for name in item.pred_instances.label_names]


def test_threshold_means_the_same_for_every_method(owl, photos, tmp_path):
    """Nothing has been learned before the first batch, so every method must select the frozen detector's labels."""
    image, detector = photos / '00000.png', AdaptiveDetector(SHAPES, owl, 'frozen', **CPU)
    while detector(image).pred_instances.scores[2] < 0.7:  # The random weights' scores depend on the library version.
        detector.detector.net.class_head.logit_shift.bias += 0.05
    torch.save(detector.detector.net.state_dict(), tmp_path / 'confident.pth')
    threshold, labels = detector(image).pred_instances.scores[2].item() - 1e-4, {}
    flags = ('--threshold', threshold, '--yolo', '--checkpoint', tmp_path / 'confident.pth')
    for method in ('frozen', 'ttaod', 'tent'):
        run_unlabelled(tmp_path / method, owl, image, *flags, method=method)
        labels[method] = (tmp_path / method / 'labels/00000.txt').read_text()
    assert threshold < 0.99 and labels['frozen'] and labels['frozen'] == labels['ttaod'] == labels['tent']


def test_confident_boxes_exceed_the_detection_cap(owl, photos, tmp_path):
    flags = ('--threshold', 0, '--nms-iou', 1, '--yolo', '--cfg-options', 'model.detector.max_detections=5')
    entries, _ = run_unlabelled(tmp_path, owl, photos / '00000.png', *flags, method='frozen')
    label_count = len((tmp_path / 'labels/00000.txt').read_text().splitlines())
    assert len({tuple(entry['bbox']) for entry in entries}) == label_count == 16
    assert get_scores(entries) == sorted(get_scores(entries), reverse=True)
    assert len({(*entry['bbox'], entry['category_id']) for entry in entries}) == len(entries)


def test_state_carries_over_and_applies_without_learning(owl, photos, tmp_path):
    files, state = sorted(photos.iterdir()), tmp_path / 'camera.safetensors'
    state.symlink_to(tmp_path / 'target.safetensors')
    (tmp_path / 'list.txt').write_text('\r\n'.join(map(str, files[4:])), encoding='utf-8-sig')
    unbroken, _ = run_unlabelled(tmp_path / 'unbroken', owl, photos.parent / '**/*.png')
    first, _ = run_unlabelled(tmp_path / 'first', owl, *files[:4], '--state', state)
    saved = state.read_bytes()
    applied, summary = run_unlabelled(
        tmp_path / 'applied', owl, tmp_path / 'list.txt', '--state', state, '--no-learning'
    )
    assert state.read_bytes() == saved and summary['adaptation']['steps'] == 0
    second, summary = run_unlabelled(tmp_path / 'second', owl, tmp_path / 'list.txt', '--state', state)
    assert (summary['images'], summary['adaptation']['images'], summary['adaptation']['steps']) == (3, 3, 2)
    assert get_scores(first + second) == get_scores(unbroken)
    assert applied[:40] == second[:40] and applied != second
    assert state.is_symlink() and state.read_bytes() != saved


def test_state_in_use_is_refused_under_any_name(owl, photos, tmp_path):
    (tmp_path / 'link').symlink_to(tmp_path / 'camera')
    with FileLock(tmp_path / '.camera.lock'), pytest.raises(InputError, match='Another run is writing to .*camera'):
        run_unlabelled(tmp_path / 'run', owl, photos, '--state', tmp_path / 'link')
    assert not (tmp_path / 'camera').exists()


@pytest.mark.parametrize('name', ['predictions.json', 'labels/a.txt', 'export/coco/annotations.json', 'state'])
def test_file_of_another_program_is_not_overwritten(owl, photos, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('[]')
    with pytest.raises(InputError, match=name.split('/')[0]):
        run_unlabelled(tmp_path, owl, photos, '--yolo', '--export', 'coco', '--state', tmp_path / 'state', '--resume')
    assert (tmp_path / name).read_text() == '[]'


def test_no_pictures_leaves_no_pixels(owl, photos, tmp_path):
    for method, states in (('ttaod', []), ('tent', ['state.safetensors'])):
        run_unlabelled(tmp_path / method, owl, photos, '--no-pictures', '--baseline', method=method)
        text_suffixes = ('', '.json', '.jsonl', '.log', '.py')
        assert [path.name for path in (tmp_path / method).rglob('*') if path.suffix not in text_suffixes] == states


def test_files_left_out_are_named_and_counted(owl, tmp_path, capsys):
    (tmp_path / 'in/deep').mkdir(parents=True)
    for name in ('a.png', 'a.jpg', 'a.jpg.png', 'deep/ä.png'):
        Image.fromarray(IMAGES[0]).save(tmp_path / 'in' / name)
    (tmp_path / 'in/z.jpg').write_text('not an image')
    (tmp_path / 'in/scan.xyz').write_text('neither an image nor a video')
    for work_dir in ('in/out', 'in/again'):  # The second run must not take the first one's outputs as input.
        _, summary = run_unlabelled(
            tmp_path / work_dir, owl, tmp_path / 'in', '--yolo', '--export', 'yolo', '--baseline'
        )
        output = capsys.readouterr()
        assert (summary['images'], len(summary['skipped'])) == (4, 1) and 'scan.xyz' in str(summary['excluded'])
        assert 'z.jpg' in output.err and 'scan.xyz' in output.err
        assert f'1 skipped, {len(summary["excluded"])} files left out' in output.out
    assert (
        len(list(tmp_path.glob('in/out/annotated/**/*.jpg'))) == len(list(tmp_path.glob('in/out/labels/**/*.txt'))) == 4
    )


def test_videos_keep_their_frame_times_under_a_stride(owl, tmp_path):
    clips = [write_video(tmp_path / f'{rate}.mp4', IMAGES, rate) for rate in (5, 20)]
    run_unlabelled(tmp_path / 'one', owl, clips[0])
    assert read_frame_times(tmp_path / 'one/annotated.mp4') == pytest.approx(np.arange(6) / 5)
    entries, _ = run_unlabelled(tmp_path / 'two', owl, *clips, '--stride', 2, '--export', 'coco')
    images = read_json(tmp_path / 'two/images.json')['images']
    assert [image['id'] for image in images] == sorted({entry['image_id'] for entry in entries}) == [1, 3, 5, 7, 9, 11]
    assert [image['video'] for image in images] == ['5.mp4'] * 3 + ['20.mp4'] * 3
    assert [image['time'] for image in images] == pytest.approx([0, 0.4, 0.8, 0, 0.1, 0.2])
    assert read_frame_times(tmp_path / 'two/annotated/20.mp4') == pytest.approx([0, 0.1, 0.2])
    assert len(load_labelled_data(dict(path=tmp_path / 'two/export/coco'))[0].images) == 6
    (tmp_path / 'bad.mp4').write_text('not a video')
    with pytest.raises(InputError, match='bad.mp4'):
        run_unlabelled(tmp_path / 'bad', owl, tmp_path / 'bad.mp4')


def test_gap_in_a_video_is_reported_and_shifts_no_id(owl, tmp_path):
    path, noise = tmp_path / 'damaged.mkv', np.random.default_rng(0).integers(256, size=(60, 48, 64, 3), dtype=np.uint8)
    with av.open(str(path), 'w') as container:
        stream = container.add_stream('libx264', 10, options=dict(g='10', bf='0'))
        stream.width, stream.height = 64, 48
        for image in (*noise, None):
            container.mux(stream.encode(image if image is None else av.VideoFrame.from_ndarray(image, format='rgb24')))
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) * 6 // 10] = bytes(len(content) * 6 // 10 - len(content) // 2)
    path.write_bytes(content)
    _, summary = run_unlabelled(tmp_path / 'run', owl, path, '--no-pictures', method='frozen')
    images = read_json(tmp_path / 'run/images.json')['images']
    assert summary['skipped'] and 0 < summary['skipped_count'] == 60 - len(images) and images[-1]['id'] == 60
    assert [image['time'] for image in images] == pytest.approx([(image['id'] - 1) / 10 for image in images])


def test_baseline_equals_a_frozen_run_and_has_a_report(owl, photos, tmp_path):
    frozen, _ = run_unlabelled(tmp_path / 'frozen', owl, photos, '--batch-size', 2, method='frozen')
    adapted, _ = run_unlabelled(tmp_path / 'adapted', owl, photos)
    compared, _ = run_unlabelled(tmp_path / 'compared', owl, photos, '--baseline')
    assert read_json(tmp_path / 'compared/baseline/predictions.json') == frozen != compared == adapted
    ttaod('report', tmp_path / 'compared')
    assert 'square' in (tmp_path / 'compared/report.html').read_text()


def test_merged_checkpoint_supplies_its_class_prompts(owl, shapes, photos, tmp_path):
    options, checkpoint = dict(detector=owl, **CPU), tmp_path / 'merged.safetensors'
    editing.learn(shapes, tmp_path / 'task', prompts=dict(disc='red ring'), finetune=dict(steps=1), **options)
    editing.merge([tmp_path / 'task'], checkpoint, solver='average', **options)
    outputs = {}
    for name, flags in dict(stored=(), given=('--prompt', 'disc=red ring'), plain=('--prompt', 'disc=disc')).items():
        entries, _ = run_unlabelled(
            tmp_path / name, owl, photos, '--checkpoint', checkpoint, '--threshold', 1, *flags, method='frozen'
        )
        outputs[name] = get_scores(entries)
    assert outputs['stored'] == outputs['given'] != outputs['plain']
    run_test(tmp_path / 'test', owl, shapes, '--cfg-options', f'load_from={checkpoint}', method='frozen')
    assert get_scores(predictions(tmp_path / 'test')) == pytest.approx(outputs['given'], abs=1e-6)
    assert AdaptiveDetector(SHAPES, checkpoint=checkpoint, **options).vocabulary.texts == ('red ring', 'square')


@pytest.mark.skipif(sys.platform != 'linux', reason='other systems spawn their workers')
def test_script_without_a_main_guard_runs_once(owl, photos, tmp_path):
    arguments = get_run_arguments('out', owl, shutil.copytree(photos, tmp_path / 'photos'), method='auto')
    (tmp_path / 'script.py').write_text(f'from mmdet_ttaod.cli import main\nprint("began")\nexit(main({arguments!r}))')
    process = subprocess.run([sys.executable, 'script.py'], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0 and process.stdout.count('began') == 1, process.stderr
