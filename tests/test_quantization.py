"""int8 layers against fp32, and `precision='int8'` on whole detectors."""

import copy

import pytest
import torch
from helpers import SHAPES, build_detector, draw_shape_images, run_test
from torch import nn
from torch.testing import assert_close

from mmdet_ttaod.engine.hooks import progress
from mmdet_ttaod.ops import hardware
from mmdet_ttaod.ops.quantization import Int8Convolution, Int8Linear, quantize_linear_layers
from mmdet_ttaod.utils.errors import InputError

pytestmark = pytest.mark.skipif(not hardware.is_int8_supported(), reason='needs an x86 CPU with AVX2')


def compute_relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


def create_linear(in_features=64):
    torch.manual_seed(0)
    layer = nn.Linear(in_features, 24).requires_grad_(False)
    quantize_linear_layers(layer)
    return layer


def test_linear_tolerates_outlier_channels_and_tracks_its_weight():
    layer, x = create_linear(), torch.randn(3, 50, 64)
    x[..., 5] += 300
    for _ in range(2):
        expected = x @ layer.weight.T + layer.bias
        assert 0 < (layer(x) - expected).abs().max() < 0.05
        assert torch.equal(copy.deepcopy(layer)(x), layer(x))
        assert_close(layer(x[1:2]), layer(x)[1:2], atol=1e-4, rtol=0)
        layer.weight.neg_()


def test_largest_products_do_not_saturate():
    layer, x = create_linear(), torch.tensor([[1.0], [-1.0]]).repeat(1, 64)
    layer.weight.fill_(1)
    assert_close(layer(x), x @ layer.weight.T + layer.bias)


@pytest.mark.parametrize(('kernel_size', 'stride'), [(1, 1), (3, 2)])
def test_convolution_matches_fp32(kernel_size, stride):
    torch.manual_seed(0)
    conv = nn.Conv2d(32, 16, kernel_size, stride, kernel_size // 2).requires_grad_(False)
    convolution = Int8Convolution(conv.weight, conv.bias, conv)
    for x in (torch.randn(1, 32, 51, 67).relu(), torch.zeros(1, 32, 5, 4)):
        assert compute_relative_error(convolution(x), conv(x)) < 0.02


def test_int8_detector_predicts_like_fp32_and_refuses_gradients(any_detector):
    images, top_scores = [torch.from_numpy(draw_shape_images(1)[0]).permute(2, 0, 1)], []
    for precision in ('fp32', 'int8'):
        detector = build_detector(any_detector, precision=precision)
        detector.set_classes(SHAPES)
        top_scores.append(detector.select_detections(detector(images)[0]).scores[:5])
    assert any(isinstance(module, Int8Linear) for module in detector.modules())
    assert not torch.equal(*top_scores)
    assert_close(*top_scores, atol=0.05, rtol=0)
    prompts = [torch.ones(2, width, requires_grad=True) for width in detector.visual_prompt_widths]
    with pytest.raises(InputError, match='cannot compute gradients'), detector.use_prompts(visual=prompts):
        detector(images)


@pytest.mark.parametrize(
    ('method', 'precision', 'hint_count'), [('frozen', 'auto', 1), ('tent', 'auto', 0), ('auto', 'int8', 0)]
)
def test_slow_run_suggests_int8_once(owl, shapes, tmp_path, monkeypatch, capsys, method, precision, hint_count):
    monkeypatch.setattr(progress, '_INT8_HINT_SECONDS', 1e-9)
    monkeypatch.setattr(hardware, 'is_bf16_faster', lambda _: False)
    run_test(tmp_path, owl, shapes, '--precision', precision, method=method)
    assert capsys.readouterr().err.count('--precision int8') == hint_count


def test_gradient_method_is_refused_in_int8(owl, shapes, tmp_path):
    with pytest.raises(InputError, match='cannot compute gradients'):
        run_test(tmp_path, owl, shapes, '--precision', 'int8', method='ttaod')


def test_int8_is_refused_on_a_gpu():
    with pytest.raises(InputError, match="needs device='cpu'"):
        hardware.choose_dtype('int8', torch.device('cuda'))
