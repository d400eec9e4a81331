"""The test-time baselines: each update rule against values worked out by hand, and each on a small trained model."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from math import log, sqrt
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from command_helpers import run_unlabelled
from helpers import (
    SHAPES,
    adapt,
    build_adapter,
    build_detector,
    config,
    draw_shapes,
    get_prediction_tensors,
    pack_batch,
    run_test,
    write_shapes,
)
from mmdet.registry import MODELS
from mmengine import DefaultScope
from PIL import Image
from stock_models import ARCHITECTURES, RESNET, TRANSFORMER
from torch import nn, tensor
from torch.testing import assert_close

from mmdet_ttaod.datasets.transforms.corruptions import corrupt
from mmdet_ttaod.datasets.vocabulary import Vocabulary
from mmdet_ttaod.engine.config import resolve_adapter_config
from mmdet_ttaod.models.components.baselines.bn import BatchNormAdaptation
from mmdet_ttaod.models.components.baselines.cttaod import MeanAlignment
from mmdet_ttaod.models.components.baselines.cttaod_skip import DistanceSkipping
from mmdet_ttaod.models.components.baselines.shot import InformationMaximization
from mmdet_ttaod.models.components.baselines.source_statistics import Features, SourceAlignment, compute_statistics
from mmdet_ttaod.models.components.baselines.stfar import GaussianAlignment, compute_symmetric_kl
from mmdet_ttaod.models.components.baselines.t3a import PrototypeClassifier
from mmdet_ttaod.models.detectors.batch_norm import use_batch_statistics
from mmdet_ttaod.models.detectors.model_configs import read_stock_config
from mmdet_ttaod.structures.detections import Detections
from mmdet_ttaod.structures.samples import AdaptationSample
from mmdet_ttaod.utils.communication import LocalCommunicator
from mmdet_ttaod.utils.errors import InputError

METHODS = ['bn', 't3a', 'shot', 'stfar', 'cttaod', 'cttaod-skip']
RESIZE = dict(type='ResizeView', short_side=64, long_side=96)
SMALL_VIEWS = dict(pseudo_labels=dict(weak_view=None), objective=dict(strong_view=[RESIZE]))
IMAGES = [corrupt(draw_shapes(seed)[0], 'brightness', 4, 0, str(seed)) for seed in range(8)]
TRAINING_STEPS, TRAINING_BATCH = 160, 4


def write_detector(directory, base, architecture, overrides):
    """A shipped detector with a small model and random weights. Returns its file."""
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        torch.save(MODELS.build(read_stock_config(architecture, overrides)).state_dict(), directory / 'weights.pth')
    detector = dict(checkpoint=str(directory / 'weights.pth'), overrides=overrides, class_names=SHAPES)
    detector['resize'] = dict(RESIZE, _delete_=True)
    (directory / 'detector.py').write_text(
        f"_base_ = [__import__('mmdet_ttaod').config_path('_base_/detectors/{base}.py')]\n"
        f'detector = {detector!r}\nmethod_settings = {dict(stfar=SMALL_VIEWS)!r}\n'
    )
    return str(directory / 'detector.py')


@pytest.fixture(scope='session')
def trained(tmp_path_factory):
    """The file of a small Faster R-CNN that is trained on drawn shapes."""
    directory, (architecture, small) = tmp_path_factory.mktemp('trained'), ARCHITECTURES['faster-rcnn']
    overrides = dict(
        small,
        backbone=dict(
            RESNET,
            norm_eval=False,
            frozen_stages=-1,
            num_stages=2,
            strides=(1, 2),
            dilations=(1, 1),
            out_indices=(0, 1),
        ),
        neck=dict(in_channels=[8, 16], out_channels=16, num_outs=2),
        rpn_head=dict(small['rpn_head'], anchor_generator=dict(scales=[3], ratios=[1.0], strides=[4, 8])),
        roi_head=dict(small['roi_head'], bbox_roi_extractor=dict(out_channels=16, featmap_strides=[4, 8])),
        train_cfg=dict(small['train_cfg'], rcnn=dict(sampler=dict(num=16))),
    )
    file = write_detector(directory, 'faster-rcnn-r50', architecture, overrides)
    detector = build_detector(file)
    detector.set_classes(SHAPES)
    weights = list(detector.net.train().requires_grad_().parameters())
    optimizer = torch.optim.AdamW(weights)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=TRAINING_STEPS, pct_start=0.1)
    for step in range(TRAINING_STEPS):
        drawn = [draw_shapes(1000 + step * TRAINING_BATCH + index) for index in range(TRAINING_BATCH)]
        images = [torch.from_numpy(image).permute(2, 0, 1) for image, _, _ in drawn]
        targets = [Detections.from_ground_truth(tensor(boxes) / 64, tensor(labels)) for _, boxes, labels in drawn]
        detector.compute_total_loss(images, targets).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.save(detector.net.state_dict(), directory / 'weights.pth')
    return file


@pytest.fixture(scope='session')
def detr(tmp_path_factory):
    overrides = dict(
        num_queries=10,
        backbone=dict(RESNET, depth=50, base_channels=2),
        neck=dict(in_channels=[64]),
        encoder=TRANSFORMER,
        decoder=TRANSFORMER,
        bbox_head=dict(num_classes=2),
        test_cfg=dict(max_per_img=10),
    )
    return write_detector(tmp_path_factory.mktemp('detr'), 'detr-r50', 'detr/detr_r50_8xb2-150e_coco.py', overrides)


@pytest.fixture(scope='session')
def source(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp('source'), range(500, 532)).parent / 'images'


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path_factory.getbasetemp() / 'torch'))
    return tmp_path_factory.getbasetemp() / 'torch/hub/source_statistics'


def build_baseline(detector, method, source, checkpoint=None, **model):
    fields = dict(detector=str(detector), load_from=checkpoint, source_images=source and str(source))
    adapter = MODELS.build(resolve_adapter_config(config(method=method, model=dict(model, batch_size=2), **fields)))
    adapter.reset_state(Vocabulary.from_names(SHAPES), 0)
    return adapter


def attach_component(component, net=None):
    detector = SimpleNamespace(net=net, device=torch.device('cpu'), batches_on_cpu=False, pad_batches=False)
    component.adapter = SimpleNamespace(detector=detector, communicator=LocalCommunicator())
    return component


def create_features(level, boxes=(), labels=()):
    """Features of width 1, with one level."""
    return Features([tensor(level)[:, None]], tensor(boxes).view(-1, 1), tensor(labels, dtype=torch.long))


# The level has mean 1 and variance 1. The classes have means 1 and 5 and variance 1; all boxes, mean 3 and variance 5.
SOURCE_FEATURES = create_features([0.0, 2.0], [0.0, 2.0, 4.0, 6.0], [0, 0, 1, 1])


def test_bn_mixes_each_batch_into_the_running_statistics():
    layer = nn.BatchNorm1d(1, eps=1e-12).eval()  # mean 0, variance 1
    component = attach_component(BatchNormAdaptation(prior_images=6), nn.Sequential(layer))
    component.reset_state()
    batch, inputs = [AdaptationSample(), AdaptationSample()], tensor([[1.0], [7.0]])  # mean 4, variance 9
    for mean, variance in ((1, 3), (1.75, 4.5)):  # The weight is 2 / (6 + 2).
        for _ in range(2):  # Predicting changes nothing.
            assert_close(component.predict(batch, lambda _: layer(inputs)), (inputs - mean) / sqrt(variance))
        component.update_state(batch)
        assert component.statistics['0'].flatten().tolist() == [mean, variance]
    assert (layer.running_mean, layer.running_var) == (0, 1)


def test_batch_statistics_normalize_the_batch_and_leave_the_layer_unchanged():
    layer = nn.BatchNorm1d(1, eps=1e-12).eval()
    with use_batch_statistics(attach_component(SimpleNamespace(), nn.Sequential(layer)).adapter.detector):
        assert_close(layer(tensor([[1.0], [7.0]])), tensor([[-1.0], [1.0]]))
        assert_close(layer(tensor([[7.0]])), tensor([[7.0]]))  # A single value has no variance.
    assert not layer.training and layer.track_running_stats and layer.running_mean == layer.num_batches_tracked == 0


@pytest.mark.parametrize(
    ('rows', 'capacity', 'expected'),
    [
        # (3, 0) and (4, 3) are predicted as class 0, the first with less entropy. Row 0 is dropped first.
        ([[2.0, 0.0], [0.0, 2.0]], 1, [[3, 0], [4, 3]]),
        ([[2.0, 0.0], [0.0, 2.0]], 2, [[9 / sqrt(10), 0], [15 / sqrt(10), 3]]),  # (1, 0) + (0.8, 0.6) ∝ (3, 1)
        # A sigmoid: the logits are 3 and -2, so the class has (1, 0) and the background (0.8, 0.6).
        ([[1.0, -2.0]], 1, [[3 - 2.4], [4 - 5]]),
    ],
)
def test_t3a_replaces_rows_with_prototypes_of_the_lowest_entropy(rows, capacity, expected):
    layer = nn.Linear(2, len(rows), bias=False).requires_grad_(False)
    layer.weight.copy_(tensor(rows))
    component, batch = attach_component(PrototypeClassifier(capacity)), [AdaptationSample()]
    component.classifiers = dict(head=(layer, len(rows) == 1))
    component.reset_state()
    (logits,) = component.predict(batch, lambda _: [layer(tensor([[3.0, 0.0], [4.0, 3.0]]))])
    assert_close(logits, tensor(expected).float())
    assert component.supports['head'].entropies.isinf().all()
    component.update_state(batch)
    supports = component.supports['head']
    assert_close(supports.features[supports.labels == 0], tensor([[1.0, 0.0], [0.8, 0.6]])[:capacity])


def test_shot_loss_terms():
    terms = InformationMaximization().compute_terms(tensor([[0.95, 0.05], [0.45, 0.55], [0.0, 0.0]]))
    # H(0.95) = 0.19852, H(0.45) = 0.68814, and the mean distribution has H(0.7) = 0.61086.
    expected = dict(loss_entropy=0.44333, loss_diversity=-0.61086, loss_pseudo_labels=-0.1 * log(0.95))
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, abs=1e-5)


def test_symmetric_kl_equals_torch():
    first, second = (tensor([0.0, 1]), tensor([[2.0, 1], [1, 3]])), (tensor([2.0, -1]), tensor([[1.0, 0], [0, 4]]))
    p, q = (torch.distributions.MultivariateNormal(*gaussian) for gaussian in (first, second))
    expected = torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)
    assert_close(compute_symmetric_kl(first, second), expected)


def test_stfar_updates_running_gaussians_and_their_divergence(source):
    component = GaussianAlignment(source_images=source, rate=0.5, regularization=1.0)
    component.source = compute_statistics(SOURCE_FEATURES, 2)
    terms = component.align_features(create_features([5.0], [3.0], [0]))
    # The level: half N(1, 1) and half the point 5 have mean 3 and variance 4.5. The boxes: mean 3 and variance 2.5.
    assert [value.item() for value in component.running.values()] == [3, 4.5, 3, 2.5]
    assert terms['loss_level0'].item() == pytest.approx(0.1 * (((5.5 + 4) / 2 + (2 + 4) / 5.5) / 2 - 1))
    assert terms['loss_boxes'].item() == pytest.approx(0.1 * ((3.5 / 6 + 6 / 3.5) / 2 - 1))
    component.align_features(create_features([torch.nan]))
    assert list(component.align_features(create_features([7.0, 7.0]))) == ['loss_level0']
    assert component.running['level0/mean'] == 3 + 0.75 * 4


def test_cttaod_distances_and_class_weights(source, monkeypatch):
    monkeypatch.setattr(SourceAlignment, 'reset_state', lambda self: None)
    component = attach_component(MeanAlignment(source_images=source, rate=0.5, regularization=1.0))
    component.source = compute_statistics(SOURCE_FEATURES, 2)
    component.reset_state()
    terms = component.align_features(create_features([5.0], [4.0, 6.0, 13.0], [0, 0, 1]))
    # The means move by 0.5 * 4 for the level, 0.75 * 4 for class 0 and 0.5 * 8 for class 1. Each variance is 1 + 1.
    assert terms['loss_image'].item() == pytest.approx(2**2 / 2 / 2)
    assert terms['loss_classes'].item() == pytest.approx(0.01 * 3**2 / 2 / 2 + (log(2) + 0.01) * 4**2 / 2 / 2)
    assert component.compute_source_distance().item() == pytest.approx(2**2 / 2 / 2)


def test_cttaod_skip_criteria():
    component = DistanceSkipping(interval=4)
    component.source_distance = component.average_distance = 1.0
    assert [component.observe_distance(distance) for distance in (1.0, 1.04, 2.0, 0.0)] == [False, False, True, True]
    assert component.average_distance == pytest.approx(0.99 * (0.99 * 1.0004 + 0.02))
    component.average_distance = 10.0
    assert [component.observe_distance(distance) for distance in (2.1, 2.3)] == [False, True]


def test_cttaod_adapters_start_as_the_identity_and_take_a_clipped_sgd_step(trained, source):
    adapter = build_baseline(trained, 'cttaod', source, alignment=dict(rate=0.5), adapters=dict(reduction=4))
    data = pack_batch(adapter, IMAGES[:2])
    samples = adapter.test_step(data)
    adapter.adapt_step(samples, 'update_state')
    assert_close(get_prediction_tensors(adapter.test_step(data)), get_prediction_tensors(samples), atol=0, rtol=0)
    adapter.adapt_step(samples, 'optimize')
    values = adapter.components.adapters.values
    assert len(values) == 2 * 4 and values['layer2.0.down'].shape == (16 // 4, 8)
    step = torch.cat([value.flatten() for name, value in values.items() if name.endswith('.up')])
    assert step.norm().item() == pytest.approx(1e-3 * 5, rel=1e-3)


@pytest.mark.parametrize('method', [*METHODS, 'tent'])
def test_state_is_saved_resumed_and_reset(trained, source, method, tmp_path):
    def assert_equal_predictions(actual, expected):
        assert_close(get_prediction_tensors(actual), get_prediction_tensors(expected), atol=0, rtol=0)

    model = dict(skipping=dict(interval=2)) if method == 'cttaod-skip' else {}
    adapter, resumed = (build_baseline(trained, method, source, **model) for _ in range(2))
    weights = {name: value.clone() for name, value in adapter.detector.net.state_dict().items()}
    first = adapt(adapter, IMAGES[:4])
    adapter.save_state(tmp_path / 'state')
    unadapted = resumed.test_step(pack_batch(resumed, IMAGES[4:6]))
    resumed.load_state(tmp_path / 'state')
    later = adapt(adapter, IMAGES[4:])
    assert not all(torch.equal(a.queries.scores, b.queries.scores) for a, b in zip(later[:2], unadapted, strict=True))
    assert_equal_predictions(adapt(resumed, IMAGES[4:]), later)
    adapter.reset_state()
    assert_equal_predictions(adapt(adapter, IMAGES[:4]), first)
    assert_close(adapter.detector.net.state_dict(), weights, atol=0, rtol=0)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in adapter.detector.modules())
    if method in ('shot', 'stfar'):
        assert {name.split('.')[0] for name in adapter.components.weights.values} == {'backbone'}


class ThreadCommunicator(LocalCommunicator):
    count = 2

    def __init__(self, rank, slots, barrier):
        self.rank, self.slots, self.barrier = rank, slots, barrier

    def gather(self, value):
        self.slots[self.rank] = value
        self.barrier.wait()
        values = list(self.slots)
        self.barrier.wait()
        return values

    def all_reduce(self, tensors):
        for value, *parts in zip(tensors, *self.gather([value.clone() for value in tensors]), strict=True):
            value.copy_(sum(parts))


@pytest.mark.parametrize('method', METHODS)
def test_ranks_that_share_a_stream_keep_equal_states(trained, source, method):
    adapters, slots, barrier = (
        [build_baseline(trained, method, source) for _ in range(2)],
        [0, 0],
        Barrier(2, timeout=60),
    )

    def run_rank(rank):
        adapter = adapters[rank]
        adapter.communicator = ThreadCommunicator(rank, slots, barrier)
        for images in (IMAGES[2 * rank : 2 * rank + 2], [] if rank else IMAGES[4:6]):
            adapter.adapt_step(adapter.test_step(pack_batch(adapter, images) if images else dict(inputs=[])))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_rank, range(2)))
    first, second = (get_prediction_tensors(adapter.test_step(pack_batch(adapter, IMAGES[6:]))) for adapter in adapters)
    assert_close(first, second, atol=0, rtol=0)
    if alignment := adapters[0].find_component(SourceAlignment):
        assert alignment.running
        assert_close(alignment.running, adapters[1].components.alignment.running, atol=0, rtol=0)


@pytest.fixture(scope='session')
def score_method(trained, source, tmp_path_factory):
    """A function from a method, a corruption and config options to the scores on 48 images."""
    data = write_shapes(tmp_path_factory.mktemp('stream'), range(48))

    def run_method(method, corruption, *options):
        flags = ('--corruption', corruption, '--severity', 2, '--baseline', '--source-images', source)
        flags += ('--cfg-options', *options) if options else ()
        (scores,) = run_test(tmp_path_factory.mktemp(method), trained, data, *flags, method=method)['domains'].values()
        return scores

    return run_method


@pytest.mark.parametrize('method', ['bn', 'tent'])
def test_batch_statistics_recover_accuracy_under_a_shift(score_method, method):
    scores = score_method(method, 'contrast')
    assert scores['AP50'] > scores['frozen']['AP50'] + 5


def test_stfar_self_trains_without_losing_accuracy_on_clean_images(score_method):
    # These settings suit a stream of 12 steps, and the low scores of a briefly trained model.
    scores = score_method('stfar', 'none', 'model.teacher.momentum=0.8', 'model.pseudo_labels.threshold=0.3')
    assert scores['adaptation']['steps'] == 12 and scores['adaptation']['pseudo_labels'] > 12
    assert scores['AP50'] > scores['frozen']['AP50'] - 10


def test_t3a_prototypes_detect_on_clean_images(score_method):
    scores = score_method('t3a', 'none')
    assert 15 < scores['frozen']['AP50'] / 2 < scores['AP50'] != scores['frozen']['AP50']


def test_cttaod_skip_takes_more_steps_under_a_shift(score_method):
    runs = (score_method('cttaod-skip', name, 'model.alignment.rate=0.03') for name in ('none', 'contrast'))
    clean, shifted = (scores['adaptation']['steps'] for scores in runs)
    assert 1 <= clean < shifted


@pytest.mark.parametrize(('method', 'component'), [('shot', 'weights'), ('stfar', 'weights'), ('cttaod', 'adapters')])
def test_steps_reduce_the_loss_under_a_shift(trained, source, method, component):
    # Without pseudo-labels, STFAR's loss is its alignment alone, which has no random augmentation.
    model, losses = dict(pseudo_labels=dict(threshold=1.0)) if method == 'stfar' else {}, []
    for settings in (dict(lr=0.0), {}):
        adapter = build_baseline(trained, method, source, **model, **{component: settings})
        for _ in range(8):
            counts = adapter.adapt_step(adapter.test_step(pack_batch(adapter, IMAGES[:4])))
        losses.append(counts['loss'])
    assert losses[1] < losses[0]


@pytest.mark.parametrize('name', ['detr', 'dino', 'retinanet'])
def test_methods_adapt_other_architectures(name, detr, stock_project, source):
    detector, checkpoint = (detr, None) if name == 'detr' else map(str, stock_project(name))
    images = [IMAGES[0], IMAGES[1][:48]]
    for method in ['tent', *METHODS[:-1]]:
        if (name, method) == ('retinanet', 't3a'):
            with pytest.raises(InputError, match='needs a linear classifier'):
                build_baseline(detector, method, source, checkpoint)
            continue
        model = dict(SMALL_VIEWS, teacher=dict(momentum=0)) if method == 'stfar' else {}
        if method == 'shot':  # A random model's uniform scores give a small gradient.
            model['weights'] = dict(lr=0.1)
        if method in ('stfar', 'cttaod'):
            model['alignment'] = dict(max_source_images=3, threshold=0.1)
        adapter = build_baseline(detector, method, source, checkpoint, **model)
        adapt(adapter, images)
        data = pack_batch(adapter, images)
        adapted, frozen = adapter.test_step(data)[0].queries.scores, adapter.predict_frozen(data)[0].queries.scores
        assert adapted.isfinite().all() and not torch.equal(adapted, frozen), method
        assert adapter.counts['steps'] == (method not in ('bn', 't3a')), method


def test_adapters_follow_the_blocks_of_other_backbones(stock_project, source):
    detector, checkpoint = map(str, stock_project('rtmdet'))
    adapter = build_baseline(detector, 'cttaod', source, checkpoint, alignment=dict(max_source_images=2))
    adapt(adapter, IMAGES[:2])
    blocks = adapter.components.adapters.blocks
    assert {type(block).__name__ for block in blocks.values()} == {'CSPNeXtBlock', 'SPPBottleneck'}
    assert any(adapter.components.adapters.values[f'{name}.up'].any() for name in blocks)


def test_folded_resnet_runs_the_hooks_of_its_layers(detr):
    adapter = build_adapter(detr, 'bn')
    initial = dict(adapter.components.batch_norm.statistics)
    adapt(adapter, IMAGES[:2])
    assert not any(map(torch.equal, initial.values(), adapter.components.batch_norm.statistics.values()))


@pytest.mark.parametrize(
    ('method', 'message'),
    [('bn', 'needs BatchNorm'), ('t3a', 'linear classifier'), ('shot', "'backbone'"), ('cttaod', 'stock mmdet')],
)
def test_unsuitable_detector_raises(owl, source, method, message):
    with pytest.raises(InputError, match=message):
        build_baseline(owl, method, source)


@pytest.mark.parametrize('method', ['stfar', 'cttaod', 'cttaod-skip'])
def test_invalid_source_images_raise_before_weights_are_loaded(method, source, tmp_path):
    cases = ((None, '--source-images DIR'), (tmp_path, 'no images at'), (source / '00500.png', 'at least 2'))
    for images, message in cases:
        with pytest.raises(InputError, match=message):
            build_baseline('faster-rcnn-r50', method, images, checkpoint='missing.pth')


def test_source_statistics_are_cached_by_weights_and_images(trained, source, tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'torch'))
    calls, compute = [], SourceAlignment._compute_source_statistics
    monkeypatch.setattr(SourceAlignment, '_compute_source_statistics', lambda self: calls.append(1) or compute(self))
    images = tmp_path / 'images'
    images.mkdir()
    for file in sorted(source.iterdir())[:3]:
        shutil.copy(file, images)
    run_unlabelled(tmp_path / 'run', trained, images, '--source-images', images, method='stfar')
    adapter = build_baseline(trained, 'cttaod', images)
    adapter.save_state(tmp_path / 'state')
    assert len(calls) == 1
    (file,) = (tmp_path / 'torch').rglob('*.safetensors')
    file.write_bytes(file.read_bytes()[:100])
    adapter.reset_state()
    assert len(calls) == 2
    weights = adapter.detector.net.state_dict()
    adapter.detector.load_weights(weights | {'backbone.bn1.bias': weights['backbone.bn1.bias'] + 1}, 'other')
    adapter.reset_state()
    assert len(calls) == 3
    Image.fromarray(IMAGES[0]).save(images / '00500.png')
    with pytest.raises(InputError, match='other source images'):
        build_baseline(trained, 'cttaod', images).load_state(tmp_path / 'state')
    assert len(calls) == 4


@pytest.mark.parametrize(('suite', 'metric', 'fog'), [('coco_c', 'mAP', 41.5), ('pascal_c', 'AP50', 67.5)])
def test_faster_rcnn_has_published_rows(trained, shapes, suite, metric, fog, tmp_path, capsys):
    flags = ('--limit', 1, '--corruption', 'fog', '--cfg-options', 'published.images=1')
    results = run_test(tmp_path, trained, shapes, *flags, config=f'ttaod/{suite}.py', method='shot')
    assert list(results['published'][metric]) == ['frozen', 'shot']
    assert results['published'][metric]['shot']['fog'] == fog
    assert 'shot (published, other weights)' in capsys.readouterr().out
