"""A user's mmdet config plus four lines, under MMEngine's runner and mmdet's own APIs, and as `--detector`."""

import json
import pickle
from itertools import count
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import draw_shapes, predictions, ttaod
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.evaluation import eval_map
from mmengine import Config, DefaultScope
from mmengine.runner import Runner
from PIL import Image
from stock_models import CLASSES
from torch.testing import assert_close

from mmdet_ttaod import config_path
from mmdet_ttaod.models.detectors import GroundingDINODetector, StockDetector
from mmdet_ttaod.utils.errors import InputError

ADAPTER_CONFIG = """_base_ = [{base!r}]
custom_imports = dict(imports=['mmdet_ttaod'])
model = dict(_delete_=True, type='Adapter', detector=_base_.model, method={method!r})
custom_hooks = [dict(type='InstanceMemoryHook'), dict(type='MeanTeacherStepHook')]
"""
SMALL_VIEW = [dict(type='ResizeView', short_side=(64, 96), long_side=128)]
SELF_TRAINING = {
    'model.pseudo_labels': dict(threshold=0.05, weak_view=SMALL_VIEW),
    'model.objective.strong_view': SMALL_VIEW,
}
_run_indices = count()


def write_adapter_config(project, method, directory):
    path = directory / f'{method}.py'
    path.write_text(ADAPTER_CONFIG.format(base=str(project[0]), method=method))
    return path


def run_stock_runner(config, checkpoint, directory, **fields):
    """Returns the runner, its metrics and each image's predictions."""
    name = f'run{next(_run_indices)}'
    cfg = Config.fromfile(config)
    cfg.merge_from_dict(dict(fields, load_from=str(checkpoint), work_dir=str(directory / name), experiment_name=name))
    cfg.visualizer.name, cfg.log_level = name, 'ERROR'
    cfg.test_evaluator = [cfg.test_evaluator, dict(type='DumpDetResults', out_file_path=str(directory / f'{name}.pkl'))]
    runner = Runner.from_cfg(cfg)
    metrics = runner.test()
    return (
        runner,
        metrics,
        [sample['pred_instances'] for sample in pickle.loads((directory / f'{name}.pkl').read_bytes())],
    )


def assert_equal_instances(actual, expected, score_tolerance=1e-6):
    assert len(expected['scores']) > 5
    assert_close(actual['labels'], expected['labels'])
    assert_close(actual['scores'], expected['scores'], atol=score_tolerance, rtol=0)
    assert_close(actual['bboxes'], expected['bboxes'], atol=1e-2, rtol=1e-5)


@pytest.fixture(autouse=True)
def restore_default_scope():
    with DefaultScope.overwrite_default_scope('mmdet'):
        yield


@pytest.mark.parametrize('name', ['faster-rcnn', 'rtmdet', 'dino', 'mm-grounding-dino'])
def test_frozen_equals_the_unwrapped_model(stock_project, name, tmp_path):
    project = stock_project(name)
    _, expected_metrics, expected = run_stock_runner(*project, tmp_path)
    runner, metrics, actual = run_stock_runner(write_adapter_config(project, 'frozen', tmp_path), project[1], tmp_path)
    assert type(runner.test_loop).__name__ == 'TestLoop' and len(actual) == 7
    for pair in zip(actual, expected, strict=True):
        assert_equal_instances(*pair, score_tolerance=1e-4)
    assert 'coco/bbox_mAP' in metrics and metrics == pytest.approx(expected_metrics, abs=2e-3)


def test_ttaod_adapts_through_the_two_hooks_and_the_visualizer_draws(stock_project, dinov2, tmp_path):
    project = stock_project('mm-grounding-dino')
    fields = SELF_TRAINING | {
        'model.memory.encoder': dict(pretrained=dinov2, size=28),
        'model.teacher.momentum': 0.5,
        'default_hooks.visualization': dict(type='DetVisualizationHook', draw=True, test_out_dir='pictures'),
    }
    runner, _, adapted = run_stock_runner(
        write_adapter_config(project, 'ttaod', tmp_path), project[1], tmp_path, **fields
    )
    frozen = run_stock_runner(*project, tmp_path)[2]
    summary = runner.model.get_summary()
    assert isinstance(runner.model.detector, GroundingDINODetector)
    assert summary['steps'] == 4 and summary['remembered'] > 0
    assert_equal_instances(adapted[0], frozen[0], score_tolerance=1e-4)
    assert (adapted[-1]['scores'] - frozen[-1]['scores']).abs().max() > 1e-2
    assert len(list(tmp_path.glob('run*/*/pictures/*.png'))) == 7


@pytest.mark.parametrize('name', ['faster-rcnn', 'rtmdet'])
def test_auto_tries_filters_at_the_size_of_the_pipeline(stock_project, name, shapes, tmp_path):
    project, random = stock_project(name), np.random.default_rng(0)
    for path in (shapes.parent / 'images').iterdir():
        image = np.array(Image.open(path).resize((128, 96)))
        Image.fromarray(random.normal(image / 2 + 70, 40).clip(0, 255).astype(np.uint8)).save(tmp_path / path.name)
    config, fields = (
        write_adapter_config(project, 'auto', tmp_path),
        {'test_dataloader.dataset.data_prefix.img': str(tmp_path)},
    )
    with mock.patch.object(
        StockDetector, '_predict_batch', autospec=True, side_effect=StockDetector._predict_batch
    ) as spy:
        runner, _, instances = run_stock_runner(config, project[1], tmp_path, **fields)
    assert len(instances) == 7 and runner.model.counts['trials'] > 0
    assert max(max(image.shape) for call in spy.call_args_list for image in call.args[1]) == 128


def test_a_method_that_needs_prompts_raises_when_it_is_built(stock_project, tmp_path):
    project = stock_project('retinanet')
    with pytest.raises(InputError, match='needs a detector that takes prompts'):
        init_detector(write_adapter_config(project, 'ttaod', tmp_path), str(project[1]), device='cpu')


@pytest.mark.parametrize('name', ['retinanet', 'mm-grounding-dino', 'glip'])
def test_inference_apis_equal_the_unwrapped_model(stock_project, name, tmp_path):
    project, image = stock_project(name), draw_shapes(1, (80, 64))[0]
    config, checkpoint = str(write_adapter_config(project, 'frozen', tmp_path)), str(project[1])
    text = None if name == 'retinanet' else 'disc. square'
    expected, actual = (
        inference_detector(init_detector(path, checkpoint, device='cpu'), image, None, text, True).pred_instances
        for path in (project[0], config)
    )
    assert_equal_instances(actual, expected, score_tolerance=1e-4)
    assert actual.label_names == [CLASSES[label] for label in expected.labels]
    inferencer = DetInferencer(config, checkpoint, device='cpu', show_progress=False)
    results = inferencer(image, texts=text, custom_entities=True, return_vis=True)
    assert results['visualization'][0].shape == image.shape
    assert_close(torch.tensor(results['predictions'][0]['scores']), expected.scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize('name', ['faster-rcnn', 'retinanet', 'rtmdet', 'dino', 'grounding-dino'])
def test_methods_run_on_a_stock_config_given_as_detector(stock_project, name, shapes, tmp_path):
    config, checkpoint = stock_project(name)
    results = {}
    for method in ('frozen', 'auto', 'tent', 'mean-teacher'):
        fields = {'test_dataloader.num_workers': 0}
        if method in ('tent', 'mean-teacher'):
            fields |= {'model.weights.lr': 1e-2, 'model.teacher.momentum': 0}
        path = tmp_path / f'{method}.py'
        cfg = Config(dict(_base_=[config_path('ttaod/own_data.py')]))
        cfg.merge_from_dict(fields | (SELF_TRAINING if method == 'mean-teacher' else {}))
        path.write_text(cfg.pretty_text)
        ttaod(
            *('test', path, checkpoint, '--detector', config, '--method', method, '--data', shapes, '--limit', 4),
            *('--batch-size', 2, '--device', 'cpu', '--precision', 'fp32', '--work-dir', tmp_path / method),
        )
        summary = json.loads((tmp_path / method / 'results.json').read_text())['domains']['clean']['adaptation']
        assert bool(summary['steps']) == (method in ('tent', 'mean-teacher')) and not summary['non_finite_steps']
        results[method] = [row['score'] for row in predictions(tmp_path / method) if row['image_id'] == 103]
    model = init_detector(config, str(checkpoint), device='cpu')
    expected = inference_detector(model, str(shapes.parent / 'images/00003.png'), None, CLASSES, True).pred_instances
    assert results['frozen'] == pytest.approx(expected.scores.tolist(), abs=2e-4)
    assert results['auto'] and results['tent'] != results['frozen'] != results['mean-teacher']


def test_voc_scoring_finishes_without_compiled_ops():
    boxes = np.array([[0, 0, 10, 10], [20, 20, 30, 30]], np.float32)
    annotations = [dict(bboxes=boxes, labels=np.zeros(2, int))] * 2
    assert eval_map([[np.array([[0, 0, 10, 10, 0.9]])]] * 2, annotations, logger='silent')[0] == 0.5
