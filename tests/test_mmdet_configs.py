"""`ttaod test` and `ttaod run` with a user's own mmdet data set, pipeline, metrics, hooks and detector."""

import json
import shutil

import pytest
from command_helpers import CPU_FLAGS, derive_ground_truth, read_json, run_unlabelled, write_config
from custom_parts import RecordingHook
from helpers import SHAPES, predictions, run_test, ttaod
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.runner import Runner

from mmdet_ttaod import AdaptiveDetector
from mmdet_ttaod.utils.errors import InputError

PIPELINE = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(64, 64), keep_ratio=False),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='PackDetInputs', meta_keys=('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'instances')),
]


def run_config(work_dir, config, *arguments):
    ttaod('test', config, *arguments, '--work-dir', work_dir, '--cfg-options', 'test_dataloader.num_workers=0')
    return read_json(work_dir / 'results.json')


@pytest.fixture(scope='module')
def annotations(owl, shapes, tmp_path_factory):
    return derive_ground_truth(tmp_path_factory.mktemp('derived'), owl, shapes)


@pytest.fixture
def write_dataset_config(owl, annotations, tmp_path):
    def write(classes=SHAPES, **fields):
        dataset = dict(
            type='CocoDataset',
            ann_file=str(annotations),
            data_prefix=dict(img=''),
            metainfo=dict(classes=classes),
            test_mode=True,
            pipeline=PIPELINE,
        )
        defaults = dict(detector=owl, method='ttaod', device='cpu', precision='fp32')
        return write_config(tmp_path / 'config.py', test_dataloader=dict(dataset=dataset), **defaults | fields)

    return write


@pytest.mark.parametrize('classes', [SHAPES, SHAPES[::-1]])
def test_metric_values_reach_the_results(write_dataset_config, annotations, classes, tmp_path, capsys):
    evaluator = [
        dict(type='CocoMetric', ann_file=str(annotations)),
        dict(type='CocoMetric', prefix='converted'),
        dict(type='VOCMetric', eval_mode='11points'),
        dict(type='BoxCountMetric'),
    ]
    config = write_dataset_config(classes, test_evaluator=evaluator)
    flags = ('--corruption', 'none', 'brightness', '--severity', 1, '--limit', 5, '--baseline')
    domains = run_config(tmp_path / 'run', config, *flags)['domains']
    for scores in (domains['clean'], domains['brightness'], domains['clean']['frozen']):
        metrics = scores['metrics']
        assert 10 < scores['mAP'] < 100
        assert [100 * metrics[f'{name}/bbox_mAP'] for name in ('coco', 'converted')] == pytest.approx(
            [scores['mAP']] * 2, abs=0.1
        )
        assert 100 * metrics['pascal_voc/mAP'] == pytest.approx(scores['VOC_AP50'], abs=5)
        assert (metrics['count/labels'], metrics['count/predictions']) == (scores['boxes'], 5 * 20)
    assert domains['clean']['mAP'] != domains['brightness']['mAP']
    assert f'coco/bbox_mAP: {domains["clean"]["metrics"]["coco/bbox_mAP"]}' in capsys.readouterr().out


def test_coco_metric_works_with_our_readers(owl, annotations, tmp_path):
    config = write_config(tmp_path / 'config.py', test_evaluator=dict(type='CocoMetric', ann_file=str(annotations)))
    scores = run_test(tmp_path / 'run', owl, annotations, config=config)['domains']['clean']
    assert 100 * scores['metrics']['coco/bbox_mAP'] == pytest.approx(scores['mAP'], abs=0.1) and scores['mAP'] > 10


def test_dataset_supports_corrupted_files_protocols_and_resume(
    write_dataset_config, annotations, tmp_path, monkeypatch
):
    config = write_dataset_config(custom_hooks=[dict(type='SignalHook')])
    flags = ('--corruption', 'fog', 'contrast', '--protocol', 'mixed')
    run_config(tmp_path / 'unbroken', config, *flags)
    ttaod('corrupt', '--data', annotations, '--out', tmp_path / 'disk', *flags[:3], '--workers', 1)
    flags += ('--corrupted', tmp_path / 'disk')
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv('TEST_SIGNAL', 'SIGINT:3')
        run_config(tmp_path / 'resumed', config, *flags)
    assert run_config(tmp_path / 'resumed', config, *flags, '--resume')['domains']['fog']['adaptation']['images'] == 14
    assert predictions(tmp_path / 'resumed', 'fog') == predictions(tmp_path / 'unbroken', 'fog')
    assert predictions(tmp_path / 'resumed', 'fog') != predictions(tmp_path / 'resumed', 'contrast')


def test_hooks_receive_samples_without_labels_in_both_commands(write_dataset_config, owl, shapes, tmp_path):
    config = write_dataset_config(custom_hooks=[dict(type='RecordingHook')])
    RecordingHook.samples.clear()
    run_config(tmp_path / 'test', config)
    run_unlabelled(tmp_path / 'run', owl, shapes.parent / 'images', '--config', config)
    assert len(RecordingHook.samples) == 2 * 2 * 7
    for sample in RecordingHook.samples:
        assert isinstance(sample, DetDataSample) and sample.img_path.endswith('.png')
        assert not {'gt_instances', 'ignored_instances', 'instances'} & set(sample.all_keys())
    assert sum(len(sample.pred_instances) for sample in RecordingHook.samples if 'pred_instances' in sample) == 14 * 20


def test_reset_undoes_a_hooks_weight_changes(owl, shapes, tmp_path):
    config = write_config(tmp_path / 'config.py', custom_hooks=[dict(type='WeightDecayHook')])
    run_test(tmp_path / 'plain', owl, shapes, '--corruption', 'snow', method='frozen')
    run_test(tmp_path / 'alone', owl, shapes, '--corruption', 'snow', config=config, method='frozen')
    run_test(tmp_path / 'second', owl, shapes, '--corruption', 'fog', 'snow', config=config, method='frozen')
    plain, alone, second = (predictions(tmp_path / name, 'snow') for name in ('plain', 'alone', 'second'))
    assert plain != alone == second


def test_adapter_config_gives_the_stock_runners_metrics(stock_project, shapes, tmp_path):
    base, checkpoint = stock_project('retinanet')
    annotations = derive_ground_truth(tmp_path, base, shapes, '--cfg-options', f'load_from={checkpoint}')
    config = tmp_path / 'adapted.py'
    config.write_text(
        f'_base_ = [{str(base)!r}]\n'
        "custom_imports = dict(imports=['mmdet_ttaod'])\n"
        "model = dict(_delete_=True, type='Adapter', detector=_base_.model, method='tent')\n"
        "custom_hooks = [dict(type='InstanceMemoryHook'), dict(type='MeanTeacherStepHook')]\n"
        f'test_dataloader = dict(dataset=dict(ann_file={str(annotations)!r}))\n'
        f'test_evaluator = dict(ann_file={str(annotations)!r})\n'
    )
    results = run_config(tmp_path / 'ours', config, checkpoint, *CPU_FLAGS, '--corruption', 'none', 'fog')
    cfg = Config.fromfile(config)
    cfg.load_from, cfg.work_dir = str(checkpoint), str(tmp_path / 'stock')
    cfg.test_evaluator = [cfg.test_evaluator, dict(type='DetectionMetric')]
    stock_metrics, scores = Runner.from_cfg(cfg).test(), results['domains']['clean']
    expected = stock_metrics['coco/bbox_mAP']
    assert stock_metrics['detection/mAP'] == pytest.approx(100 * expected, abs=0.2)
    assert 0 < expected < 1 and scores['metrics']['coco/bbox_mAP'] == pytest.approx(expected, abs=0.002)
    assert (results['method'], scores['adaptation']['steps']) == ('tent', 4)
    assert results['domains']['fog']['mAP'] != scores['mAP']
    frozen = run_config(tmp_path / 'plain', base, checkpoint, '--method', 'frozen', '--data', annotations)
    assert frozen['mean'] == run_config(tmp_path / 'flag', config, checkpoint, '--method', 'frozen')['mean']


def test_closed_set_detector_defaults_to_its_own_classes(stock_project, owl, shapes, tmp_path, capsys):
    config, checkpoint = stock_project('retinanet')
    flags = ('--detector', config, '--checkpoint', checkpoint)
    ttaod('run', shapes.parent / 'images', *flags, '--method', 'frozen', '--work-dir', tmp_path / 'run')
    assert [entry['name'] for entry in read_json(tmp_path / 'run/images.json')['categories']] == SHAPES
    assert AdaptiveDetector(detector=str(config), checkpoint=checkpoint).classes == tuple(SHAPES)
    with pytest.raises(InputError, match='--classes'):
        ttaod('run', shapes.parent / 'images', '--detector', owl, '--work-dir', tmp_path / 'open')

    shutil.copytree(shapes.parent, tmp_path / 'data')
    content = read_json(shapes) | dict(categories=[dict(id=7, name='ring'), dict(id=3, name='Square')])
    (tmp_path / 'data/shapes.json').write_text(json.dumps(content))
    options = ('--cfg-options', f'load_from={checkpoint}')
    run_test(tmp_path / 'test', config, tmp_path / 'data/shapes.json', *options, method='frozen')
    squares = [entry['score'] for entry in read_json(tmp_path / 'run/predictions.json') if entry['category_id'] == 2]
    entries = predictions(tmp_path / 'test')
    assert {entry['category_id'] for entry in entries} == {3} and [entry['score'] for entry in entries] == squares
    assert 'The detector has no class ring' in capsys.readouterr().out
