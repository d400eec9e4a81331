"""Wrapped mmdet detectors against the same models unwrapped."""

from copy import deepcopy

import pytest
import stock
import torch
from helpers import draw_shapes
from mmdet.apis import inference_detector, init_detector
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from mmengine import Config
from mmengine.structures import InstanceData
from stock_models import CLASSES
from torch.testing import assert_close

from mmdet_ttaod.compat import mmcv_lite
from mmdet_ttaod.datasets.transforms.views import View
from mmdet_ttaod.models.detectors import (
    GroundingDINODetector,
    StockDetector,
    SupportsEditing,
    SupportsPrompts,
    build_detector,
    convert_stock_config,
)
from mmdet_ttaod.models.detectors.checkpoints import read_checkpoint
from mmdet_ttaod.structures.detections import Detections
from mmdet_ttaod.utils.errors import InputError

CLOSED_SET = ['faster-rcnn', 'retinanet', 'rtmdet', 'dino']
IMAGE = (
    draw_shapes(0, (80, 64))[0]
    + torch.randint(20, (64, 80, 3), generator=torch.Generator().manual_seed(0)).byte().numpy() // 2
)
TARGETS = Detections.from_ground_truth(torch.tensor([[0.1, 0.2, 0.6, 0.9], [0.5, 0.1, 0.9, 0.5]]), torch.tensor([1, 0]))


def wrap_project(project, classes=CLASSES, **options):
    """Returns the wrapper that `--detector CONFIG` builds, and its input for `IMAGE`."""
    config, checkpoint = project
    settings = convert_stock_config(Config.fromfile(config)).detector
    detector = build_detector({**settings, 'checkpoint': str(checkpoint), 'device': 'cpu', **options})
    detector.set_classes(classes)
    return detector, View([detector.resize])(IMAGE)


def predict_pixels(detector, inputs):
    return detector.select_detections(detector.predict_queries([inputs])[0]).to_pixels(*IMAGE.shape[:2])


@pytest.mark.parametrize('name', [*CLOSED_SET, 'grounding-dino'])
def test_detections_equal_the_unwrapped_model(stock_project, name):
    project = stock_project(name)
    model = init_detector(*map(str, project), palette='random', device='cpu')
    expected = inference_detector(
        model, IMAGE[..., ::-1].copy(), text_prompt=CLASSES, custom_entities=True
    ).pred_instances
    detector, inputs = wrap_project(project, precision='fp32' if name == 'grounding-dino' else 'auto')
    detections = predict_pixels(detector, inputs)
    assert len(expected) > 5 and expected.scores.std() > 1e-4
    assert_close(detections.labels, expected.labels)
    assert_close(detections.scores, expected.scores, atol=1e-4 if name == 'grounding-dino' else 1e-6, rtol=0)
    assert_close(detections.boxes, expected.bboxes, atol=1e-2, rtol=1e-5)
    assert len(detector.select_detections(detector.predict_queries([inputs])[0], limit=3)) == 3
    if name == 'grounding-dino':
        assert isinstance(detector, GroundingDINODetector) and detector.class_names is None
        assert isinstance(detector, SupportsPrompts) and isinstance(detector, SupportsEditing)
    else:
        assert detector.class_names == CLASSES and not isinstance(detector, SupportsPrompts | SupportsEditing)
        assert list(map(type, detector.net.modules())) == list(map(type, model.modules()))
        assert not any(module._forward_hooks for module in detector.net.modules())


@pytest.mark.parametrize('name', CLOSED_SET)
def test_queries_have_every_class_score_with_its_gradient(stock_project, name):
    detector, inputs = wrap_project(stock_project(name))
    weight_name, weight = next(iter(detector.net.named_parameters()))
    weight = weight.clone().requires_grad_()
    state = deepcopy(detector.net.state_dict())
    with detector.train().enable_training_layers(), detector.use_weights({weight_name: weight}):
        (queries,) = detector.predict_queries([inputs])
        loss = detector.compute_total_loss([inputs, inputs[:, :70, :50]], [TARGETS, TARGETS[:0]])
    best_row = queries.scores[queries.scores.amax(1).argmax()]
    assert best_row.min() > 0 and len(queries.features) == len(queries.boxes) and queries.features.std(0).max() > 0
    for value in (best_row.min(), best_row.max(), loss):
        gradient = torch.autograd.grad(value, weight, retain_graph=True)[0]
        assert gradient.isfinite().all() and gradient.any()
    assert_close(detector.net.state_dict(), state, atol=0, rtol=0)  # includes the BatchNorm statistics
    assert not any(module.training for module in detector.modules())


@pytest.mark.parametrize('name', ['faster-rcnn', 'retinanet'])
def test_loss_equals_the_unwrapped_model(stock_project, name):
    project = stock_project(name)
    model = init_detector(*map(str, project), palette='random', device='cpu')
    detector, inputs = wrap_project(project, classes=CLASSES[::-1])
    pixels, (sample,) = stock.prepare_batch(model, [inputs], CLASSES)
    sample.gt_instances = InstanceData(bboxes=TARGETS.to_pixels(*inputs.shape[1:]).boxes, labels=1 - TARGETS.labels)
    torch.manual_seed(0)
    expected = model.parse_losses(model.loss(pixels, [sample]))[0]
    torch.manual_seed(0)
    assert_close(detector.compute_total_loss([inputs], [TARGETS]), expected)


def test_non_finite_outputs_give_a_nan_loss(stock_project):
    detector, inputs = wrap_project(stock_project('dino'))
    name = 'bbox_head.cls_branches.0.bias'
    with detector.use_weights({name: detector.net.get_parameter(name) * torch.nan}):
        assert detector.compute_total_loss([inputs], [TARGETS]).isnan()


def test_classes_are_selected_by_name(stock_project):
    detector, inputs = wrap_project(stock_project('faster-rcnn'))
    both = predict_pixels(detector, inputs)
    label = both.labels[0].item()
    detector.set_classes([f'a {{{CLASSES[label]}}}'])
    assert_close(predict_pixels(detector, inputs).scores, both.scores[both.labels == label])
    detector.set_classes(CLASSES[::-1])
    assert_close(predict_pixels(detector, inputs).labels, 1 - both.labels)
    with pytest.raises(InputError, match="'disk'.*disc.*--prompt"):
        detector.set_classes(['disk'])


def test_an_image_without_detections_has_one_empty_query(stock_project):
    detector, inputs = wrap_project(stock_project('retinanet'), overrides=dict(test_cfg=dict(score_thr=1.0)))
    (queries,) = detector.predict_queries([inputs])
    assert queries.scores.tolist() == [[0, 0]] and len(detector.select_detections(queries)) == 0


def test_bf16_changes_scores_only_slightly(stock_project):
    expected, actual = (
        predict_pixels(*wrap_project(stock_project('retinanet'), precision=precision)).scores
        for precision in ('fp32', 'bf16')
    )
    assert 0 < (actual - expected).abs().median() < 0.01


@pytest.mark.parametrize('name', ['retinanet', 'mm-grounding-dino'])
def test_weights_load_strictly_after_construction(stock_project, name):
    config, checkpoint = stock_project(name)
    reference, inputs = wrap_project((config, checkpoint), precision='fp32')
    detector = build_detector(Config.fromfile(config).model)
    assert type(detector) is type(reference) and build_detector(detector) is detector
    detector.set_classes(CLASSES)
    with pytest.raises(InputError, match='has no weights'):
        detector.predict_queries([inputs])
    weights = read_checkpoint(checkpoint).weights
    with pytest.raises(InputError, match='cut.pth is not a checkpoint of .*missing keys'):
        detector.load_weights(dict(list(weights.items())[1:]), 'cut.pth')
    detector.load_weights({key: value // 2 for key, value in weights.items()}, 'other.pth')
    detector.predict_queries([inputs])
    assert detector.fingerprint != reference.fingerprint
    detector.load_weights(weights, checkpoint)
    detector.to('cpu').eval().init_weights()
    assert detector.fingerprint == reference.fingerprint
    assert_close(detector.predict_queries([inputs]), reference.predict_queries([inputs]), atol=0, rtol=0)


def test_grounding_dino_with_an_unsupported_option_keeps_its_own_layers(stock_project):
    config, checkpoint = stock_project('mm-grounding-dino')
    model = Config.fromfile(config).model
    model.language_model.num_layers_of_embedded = 2
    detector = build_detector(model)
    detector.load_weights(read_checkpoint(checkpoint).weights, checkpoint)
    detector.set_classes(CLASSES)
    assert isinstance(detector, StockDetector) and detector.class_names is None
    assert len(predict_pixels(detector, View([dict(type='Resize', scale=(96, 96))])(IMAGE))) == 20


def test_torchvision_focal_loss_equals_mmdet():
    logits, labels = torch.randn(6, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 1, 2, 3, 3, 1])
    expected = py_sigmoid_focal_loss(logits, torch.eye(4)[labels, :3], None, 1.5, 0.3, 'none')
    assert_close(mmcv_lite._sigmoid_focal_loss(logits, labels, 1.5, 0.3, None, 'none'), expected)


@pytest.mark.skipif(not mmcv_lite.has_compiled_ops(), reason='needs compiled mmcv as the reference')
def test_torchvision_ops_equal_compiled_mmcv():
    from mmcv import ops

    torch.manual_seed(0)
    x, rois = torch.randn(2, 4, 9, 11), torch.tensor([[0, 1.5, 2, 30, 20], [1, -3, 4, 12, 40]])
    for aligned in (True, False):
        arguments = x, rois, (3, 2), 0.25, 0, 'avg', aligned
        assert_close(mmcv_lite._roi_align(*arguments), ops.roi_align(*arguments))
    arguments = x, torch.randn(2, 18, 9, 11), torch.randn(6, 4, 3, 3), 1, 1, 1, 1, 1
    assert_close(mmcv_lite._deform_conv2d(*arguments), ops.deform_conv2d(*arguments), atol=1e-4, rtol=1e-4)


def test_context_words_are_neither_scored_nor_loss_targets(stock_project):
    project = stock_project('mm-grounding-dino')
    model = init_detector(*map(str, project), palette='random', device='cpu')
    detector, inputs = wrap_project(project, classes=['a {traffic light} on dog', '{cat}'], precision='fp32')
    pixels, samples = stock.prepare_batch(model, [inputs], ['signal', 'cat'])
    samples[0].caption_prompt = dict(signal=dict(prefix='a ', name='traffic light', suffix=' on dog'))
    with torch.no_grad():
        expected = model.predict(pixels, samples)[0].pred_instances
    detections = predict_pixels(detector, inputs)
    assert_close((detections.scores, detections.labels), (expected.scores, expected.labels), atol=1e-4, rtol=0)
    (caption,) = detector.captions
    targets = detector._create_instances(caption, TARGETS).positive_maps[:, : caption.tokens.shape[1]]
    words = [detector.net.language_model.tokenizer.decode(caption.tokens[0, row > 0]) for row in targets]
    assert words == ['cat', 'traffic light']


def test_max_detections_raises_the_limit_of_the_model(stock_project):
    assert len(predict_pixels(*wrap_project(stock_project('rtmdet'), max_detections=30))) == 30


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
@pytest.mark.parametrize('name', [*CLOSED_SET, 'mm-grounding-dino'])
def test_wrapper_follows_a_move_to_the_gpu(stock_project, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, 'allow_tf32', False)
    detector, inputs = wrap_project(stock_project(name), precision='fp32')
    expected = predict_pixels(detector, inputs)
    torch.nn.Sequential(detector).to('cuda')
    actual = predict_pixels(detector, inputs)
    assert detector.device.type == 'cuda' and actual.scores.is_cuda
    assert_close(actual.scores[:5].cpu(), expected.scores[:5], atol=1e-3, rtol=0)
    assert detector.compute_total_loss([inputs], [TARGETS]).isfinite()
