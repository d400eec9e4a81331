"""`ttaod test`, end to end."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import mmdet
import numpy as np
import pytest
import torch
from command_helpers import derive_ground_truth, read_json, write_config
from helpers import ROOT, config, predictions, run_test, ttaod, write_shapes
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file, save_file

from mmdet_ttaod.cli import main
from mmdet_ttaod.compat.mmcv_lite import has_compiled_ops
from mmdet_ttaod.engine import runner
from mmdet_ttaod.engine.loading import get_default_worker_count
from mmdet_ttaod.engine.streams import plan_streams
from mmdet_ttaod.utils.errors import InputError


def evaluate_with_pycocotools(annotations, results, image_ids=None):
    """mAP and AP50, in percent."""
    ground_truth = COCO(annotations)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(results)), 'bbox')
    evaluation.params.imgIds = image_ids or evaluation.params.imgIds
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[:2]


@pytest.fixture(scope='module')
def owl_labels(owl, shapes, tmp_path_factory):
    return derive_ground_truth(tmp_path_factory.mktemp('owl_labels'), owl, shapes)


def test_scores_equal_pycocotools(any_detector, shapes, tmp_path, capsys):
    annotations = derive_ground_truth(tmp_path, any_detector, shapes)
    flags = ('--baseline', '--out', tmp_path / 'out.pkl', '--show-dir', tmp_path / 'shown')
    scores = run_test(tmp_path / 'run', any_detector, annotations, *flags)['domains']['clean']
    for directory, actual in (('run', scores), ('frozen', scores['frozen'])):
        expected = evaluate_with_pycocotools(annotations, tmp_path / directory / 'clean/predictions.json')
        assert [actual['mAP'], actual['AP50']] == pytest.approx(expected, abs=0.05) and 0 < actual['mAP'] < 100
    box_count = len(read_json(annotations)['annotations'])
    assert (scores['images'], scores['boxes'], scores['adaptation']['steps']) == (7, box_count, 4)
    assert re.search(rf'frozen +{scores["frozen"]["mAP"]:.1f}\s+ttaod +{scores["mAP"]:.1f}', capsys.readouterr().out)
    dumped, entries = pickle.loads((tmp_path / 'out.pkl').read_bytes()), predictions(tmp_path / 'run')
    assert dumped[0]['pred_instances']['scores'][0] == pytest.approx(entries[0]['score'])
    assert len(dumped) == len(list(tmp_path.glob('shown/clean/*.jpg'))) == 7


def test_config_inherits_by_package_name(owl, shapes, tmp_path):
    (tmp_path / 'own.py').write_text("_base_ = ['mmdet_ttaod::ttaod/coco_c.py']\ncorruption = 'fog'")
    results = run_test(tmp_path / 'run', owl, shapes, config=tmp_path / 'own.py')
    assert results['domains']['fog']['adaptation']['steps'] == 4


def test_labels_reach_only_the_metrics(owl, shapes, owl_labels, tmp_path):
    runs = dict(first=(shapes,), relabelled=(owl_labels,), reseeded=(shapes, '--seed', 1))
    for name, arguments in runs.items():
        run_test(tmp_path / name, owl, *arguments, '--corruption', 'shot_noise')
    first, relabelled, reseeded = (predictions(tmp_path / name, 'shot_noise') for name in runs)
    assert first == relabelled != reseeded


def test_only_the_reset_protocol_isolates_domains(owl, shapes, tmp_path, capsys):
    run_test(tmp_path / 'alone', owl, shapes, '--corruption', 'snow')
    for protocol, image_count in dict(reset=7, continual=14, mixed=14).items():
        capsys.readouterr()
        results = run_test(tmp_path / protocol, owl, shapes, '--corruption', 'fog', 'snow', '--protocol', protocol)
        entries = predictions(tmp_path / protocol, 'snow')
        assert (entries == predictions(tmp_path / 'alone', 'snow')) == (protocol == 'reset')
        assert len(entries) == 7 * 20 and results['domains']['snow']['adaptation']['images'] == image_count
    assert re.findall(r'^(.*): .*\d+ steps', capsys.readouterr().out, re.MULTILINE) == ['fog, snow']


def test_mixed_curves_follow_the_stream_order(owl, owl_labels, tmp_path):
    content = read_json(owl_labels)
    for annotation in content['annotations']:  # Each image gets another overlap, and so another score.
        annotation['bbox'][3] *= 1 - 0.06 * (annotation['image_id'] - 100)
    annotations = tmp_path / 'labels.json'
    annotations.write_text(json.dumps(content))
    run_test(tmp_path, owl, annotations, '--corruption', 'none', 'fog', '--protocol', 'mixed', method='frozen')
    image_ids = list(dict.fromkeys(entry['image_id'] for entry in predictions(tmp_path)))  # in stream order
    expected = [evaluate_with_pycocotools(annotations, tmp_path / 'clean/predictions.json', [i])[0] for i in image_ids]
    assert image_ids != sorted(image_ids) and len(set(expected)) > 2
    assert read_json(tmp_path / 'clean/scores.json')['curves']['part_mAP'] == pytest.approx(expected)


def test_seeds_and_severities_are_averaged(owl, owl_labels, tmp_path):
    flags = ('--corruption', 'none', 'gaussian_noise', '--severity', 1, 3, '--seed', 0, 1)
    results = run_test(tmp_path, owl, owl_labels, *flags)
    assert list(results['domains']) == ['clean', 'gaussian_noise-1', 'gaussian_noise-3']
    values = [read_json(tmp_path / f'seed-{seed}/gaussian_noise-3/scores.json')['mAP'] for seed in (0, 1)]
    assert 0 < min(values) < max(values) < 100
    _, mild, strong = results['domains'].values()
    assert (strong['mAP'], strong['std']['mAP']) == pytest.approx((np.mean(values), np.std(values, ddof=1)))
    assert results['mPC']['mAP'] == pytest.approx((mild['mAP'] + strong['mAP']) / 2)


def test_corrupted_files_equal_corruption_on_loading(owl, owl_labels, tmp_path):
    """The annotations have absolute file names, which must not bypass `--corrupted`."""
    flags = ('--corruption', 'impulse_noise', 'frost', '--limit', 5)
    ttaod('corrupt', '--data', owl_labels, '--out', tmp_path / 'disk', *flags, '--workers', 1)
    run_test(tmp_path / 'read', owl, owl_labels, *flags, '--corrupted', tmp_path / 'disk')
    run_test(tmp_path / 'made', owl, owl_labels, *flags, '--cfg-options', 'test_dataloader.num_workers=2')
    run_test(tmp_path / 'jpeg', owl, owl_labels, *flags, '--cfg-options', 'corruption_jpeg_quality=30')
    for domain in ('impulse_noise', 'frost'):
        read, made, compressed = (predictions(tmp_path / name, domain) for name in ('read', 'made', 'jpeg'))
        assert read == made != compressed
    (tmp_path / 'disk/frost/5/00003.png').unlink()
    with pytest.raises(InputError, match='00003'):
        run_test(tmp_path / 'missing', owl, owl_labels, *flags, '--corrupted', tmp_path / 'disk')


def test_published_rows_need_the_papers_detector_weights_and_data(owl, shapes, tmp_path, capsys):
    def run_suite(name, *flags, detector='tiny-owl', image_count=1):
        options = (f'published.detectors=[{detector}]', f'published.images={image_count}', *flags)
        flags = ('--limit', 1, '--cfg-options', 'corruption=[fog,snow,contrast,pixelate,frost]', *options)
        return run_test(tmp_path / name, owl, shapes, *flags, config='ttaod/pascal_c.py', method='frozen')

    assert run_suite('paper')['published']['AP50']['ttaod']['fog'] == 77.7
    assert re.search(r'Fog +Snow .* Avg(?s:.*)ttaod \(published\) +77\.7 +66\.7', capsys.readouterr().out)
    (tmp_path / 'tuned').symlink_to(Path(owl).with_name('owl'))
    assert run_suite('weights', f'load_from={tmp_path / "tuned"}')['published'] is None
    assert run_suite('detector', detector='gdino-t')['published'] is None
    assert run_suite('data', image_count=2)['published'] is None


def test_suite_has_one_vocabulary_for_each_dataset(owl, tmp_path):
    suite = config('ttaod/odinw13.py').suite
    for name, member in suite.items():
        path = tmp_path / 'odinw' / member.path
        write_shapes(path.parent, range(2), names=[*member.prompts, 'cat', name[:9]][:2]).rename(path)
    results = run_test(tmp_path / 'run', owl, tmp_path / 'odinw', config='ttaod/odinw13.py', method='frozen')
    assert list(results['domains']) == list(suite)
    assert set(results['domains']['EgoHands']['classes']) == {'cat', 'hand'}
    with pytest.raises(InputError, match='same classes in every domain'):
        plan_streams(config('ttaod/odinw13.py', protocol='continual', data=dict(path=str(tmp_path / 'odinw'))))


def test_each_ablation_row_is_one_config_line(owl, tmp_path):
    lines = re.findall(r'^\| \(\d\).*`(model = dict\(.*\))`', (ROOT / 'docs/methods.md').read_text(), re.MULTILINE)
    assert len(lines) == 6
    shapes, outcomes = write_shapes(tmp_path / 'data', range(24)), set()
    # At the median best score, some images get labels and the others are hallucinated on.
    run_test(tmp_path / 'frozen', owl, shapes, method='frozen')
    threshold = np.median([entry['score'] for entry in predictions(tmp_path / 'frozen')[::20]])
    settings = (f'model.pseudo_labels.threshold={threshold}', 'model.pseudo_labels.weak_view=None')
    for number, line in enumerate(['', *lines]):
        path = tmp_path / f'row{number}.py'
        path.write_text(f"_base_ = [__import__('mmdet_ttaod').config_path('ttaod/own_data.py')]\n{line}\n")
        run_test(tmp_path / str(number), owl, shapes, '--cfg-options', *settings, config=path)
        outcomes.add(json.dumps(predictions(tmp_path / str(number))))
    assert len(outcomes) == 7


def test_split_without_boxes_has_undefined_scores(owl, shapes, tmp_path, capsys):
    (tmp_path / 'test.json').write_text(json.dumps(read_json(shapes) | dict(annotations=[])))
    results = run_test(tmp_path / 'run', owl, tmp_path / 'test.json', '--images', shapes.parent / 'images')
    assert results['domains']['clean']['mAP'] is None and len(predictions(tmp_path / 'run')) == 7 * 20
    assert 'undefined' in capsys.readouterr().out


def test_max_detections_raises_the_caps_of_detector_and_score(owl, tmp_path, capsys):
    weights = shutil.copytree(Path(owl).with_name('owl'), tmp_path / 'weights')  # enlarged to 13 x 13 queries
    (weights / 'config.json').write_text((weights / 'config.json').read_text().replace('size": 64', 'size": 208'))
    tensors = load_file(weights / 'model.safetensors')
    tensors['owlvit.vision_model.embeddings.position_embedding.weight'] = torch.linspace(-1, 1, 170 * 32).view(170, 32)
    save_file(tensors, weights / 'model.safetensors')
    annotations = write_shapes(tmp_path / 'data', [0], names=['disc', 'disc2'])
    content = read_json(annotations)
    flags = ('--cfg-options', f'load_from={weights}', 'model.detector.resize.short_side=208')
    run_test(tmp_path / 'all', owl, annotations, '--classes', 'disc', *flags, 'max_detections=500', method='frozen')
    entries = [entry for entry in predictions(tmp_path / 'all') if min(entry['bbox'][2:]) > 0]
    content['annotations'] = [dict(entry, id=number) for number, entry in enumerate(entries, 1)]
    content['categories'].pop()
    annotations.write_text(json.dumps(content))
    capped = run_test(
        tmp_path / 'capped', owl, annotations, *flags, 'model.detector.max_detections=500', method='frozen'
    )
    assert capped['mean']['mAP'] < 70 and "COCO's cap of 100" in capsys.readouterr().out
    raised = run_test(tmp_path / 'raised', owl, annotations, *flags, 'max_detections=500', method='frozen')
    assert len(entries) > 150 and raised['mean']['mAP'] > 99


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        ([], 'data/VOCdevkit.*--data'),
        (['--corruption', 'fogg'], "Unknown corruption 'fogg'. Did you mean 'fog'"),
        (['--severity', '6'], '[Ss]everity.*6'),
        (['--detector', 'yolo'], 'Unknown detector.*owlvit-b32'),
        (['--method', 'magic'], 'Unknown method.*ttaod'),
        (['--protocol', 'x'], 'Unknown protocol'),
    ],
)
def test_invalid_flag_gives_one_line_before_a_model_loads(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner.AdaptationRunner, 'build_model', None)
    assert main(['test', 'ttaod/pascal_c.py', *flags]) == 1
    assert re.fullmatch(f'error: .*{message}.*\n', capsys.readouterr().err) and not list(tmp_path.iterdir())


def test_broken_image_stops_a_scored_run(owl, tmp_path):
    data = write_shapes(tmp_path / 'data', range(4))
    broken = tmp_path / 'data/images/00002.png'
    broken.write_bytes(broken.read_bytes()[:120])
    with pytest.raises(InputError, match='^Cannot read the image .*00002.png'):
        run_test(tmp_path / 'run', owl, data, '--cfg-options', 'test_dataloader.num_workers=1')


def test_run_keeps_opencv_thread_count(owl, shapes, tmp_path, request):
    request.addfinalizer(lambda count=cv2.getNumThreads(): cv2.setNumThreads(count))  # noqa: B008
    cv2.setNumThreads(3)
    run_test(tmp_path, owl, shapes, '--cfg-options', 'test_dataloader.num_workers=1', method='frozen')
    assert cv2.getNumThreads() == 3


@pytest.mark.parametrize(('core_count', 'rank_count', 'expected'), [(1, 1, 1), (6, 1, 5), (16, 4, 3), (64, 1, 8)])
def test_worker_count_follows_the_cores_of_a_rank(core_count, rank_count, expected, monkeypatch):
    monkeypatch.setattr(os, 'process_cpu_count', lambda: core_count, raising=False)
    monkeypatch.setenv('LOCAL_WORLD_SIZE', str(rank_count))
    assert get_default_worker_count() == expected


def test_demo_needs_no_data_and_states_its_labels(owl, tmp_path, capsys):
    ttaod('test', 'ttaod/demo.py', '--detector', owl, '--limit', 3, '--work-dir', tmp_path)
    output = capsys.readouterr().out
    assert 'model-labelled' in output and re.search(r'frozen +\d+\.\d\s+auto +\d+\.\d', output)
    assert Image.open(output.split('Picture: ')[1].strip()).height > 500


def test_config_runs_under_mmdets_tool_and_logs_to_tensorboard(owl, shapes, tmp_path):
    events = pytest.importorskip('tensorboard.backend.event_processing.event_accumulator')
    fields = dict(detector=owl, data=dict(path=str(shapes)), corruption='fog', device='cpu', precision='fp32')
    visualizer = dict(vis_backends=[dict(type='TensorboardVisBackend')])
    path = write_config(tmp_path / 'mine.py', 'ttaod/pascal_c.py', visualizer=visualizer, **fields)
    path.write_text(path.read_text().replace(", 'custom_parts'", ''))
    # On mmcv-lite that tool fails in its own imports, before it reads a config, unless the plugin is imported first.
    preload = 'import mmdet_ttaod, runpy, sys; runpy.run_path(sys.argv.pop(1), run_name="__main__")'
    tool = [*([] if has_compiled_ops() else ['-c', preload]), Path(mmdet.__file__).parent / '.mim/tools/test.py']
    subprocess.run([sys.executable, *tool, path, Path(owl).parent / 'owl', '--out', 'o.pkl'], cwd=tmp_path, check=True)
    run_test(tmp_path / 'ours', owl, shapes, config=path)
    assert predictions(tmp_path / 'work_dirs/mine', 'fog') == predictions(tmp_path / 'ours', 'fog')
    scalars = events.EventAccumulator(str(next(tmp_path.glob('ours/*/vis_data')))).Reload().Tags()['scalars']
    assert {'fog/loss', 'fog/mAP'} <= set(scalars) and len(pickle.loads((tmp_path / 'o.pkl').read_bytes())) == 7


def test_run_prints_only_progress_and_results(gdino, shapes, tmp_path):
    command = [sys.executable, ROOT / 'tools/test.py', ROOT / 'configs/ttaod/pascal_c.py', '--detector', gdino]
    process = subprocess.run(
        [*command, '--data', shapes, '--corruption', 'fog'], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0 and re.fullmatch(r'(fog: \d/7\n)+', process.stderr), process.stderr
    assert len(process.stdout.splitlines()) < 20
    assert 'runner_type' in next(tmp_path.glob('work_dirs/pascal_c/*/*.log')).read_text()


def test_help_imports_neither_torch_nor_numpy():
    script = (
        'import sys, mmdet_ttaod.cli as cli; cli.build_parser(); sys.exit(len({"torch", "numpy"} & set(sys.modules)))'
    )
    assert subprocess.run([sys.executable, '-c', script]).returncode == 0
