"""The fast layers against their reference implementations, and the patches in `compat`."""

import copy

import pytest
import torch
from helpers import apply_prompts, build_adapter, draw_shape_images
from hypothesis import given
from hypothesis import strategies as st
from mmcv.cnn.bricks.transformer import FFN
from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch
from mmdet.models.utils.vlfuse_helper import BiMultiHeadAttention
from mmengine import Config
from torch.testing import assert_close

from mmdet_ttaod.compat.mmcv_lite import has_compiled_ops
from mmdet_ttaod.ops import attention, deformable, hardware, linear
from mmdet_ttaod.ops.accelerate import accelerate
from mmdet_ttaod.ops.deformable import FeatureLevels
from mmdet_ttaod.structures.detections import Detections, Prompts

DEVICES = ['cpu', *(['cuda'] if torch.cuda.is_available() else [])]


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('sample', [deformable.sample_features, deformable.sample_with_torch])
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=3), st.sampled_from([32, 5]))
def test_deformable_sampling_and_its_gradients(device, sample, shapes, depth):
    torch.manual_seed(sum(map(sum, shapes)))
    value = torch.randn(2, sum(height * width for height, width in shapes), 3, depth, device=device)
    locations = torch.rand(2, 5, 3, len(shapes), 2, 2, device=device) * 1.8 - 0.4
    inputs = [x.requires_grad_() for x in (value, locations, torch.rand(2, 5, 3, len(shapes), 2, device=device))]
    actual = sample(value, FeatureLevels.from_shapes(tuple(shapes), device), *inputs[1:])
    expected = multi_scale_deformable_attn_pytorch(value, torch.tensor(shapes), *inputs[1:])
    assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    grad = torch.randn_like(actual)
    assert_close(
        torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(('device', 'threads'), [('cpu', 2), ('cpu', 7), *((device, 1) for device in DEVICES)])
def test_kernels_match_reference_across_blocks_and_threads(monkeypatch, dtype, device, threads):
    monkeypatch.setattr(torch, 'get_num_threads', lambda: threads)
    torch.manual_seed(0)
    value, shapes = torch.randn(2, 47, 5, 32).to(dtype), ((5, 7), (3, 4))
    inputs = value, torch.rand(2, 150, 5, 2, 4, 2), torch.rand(2, 150, 5, 2, 4)
    inputs = [x.to(device).requires_grad_() for x in inputs]
    actual = deformable.sample_features(inputs[0], FeatureLevels.from_shapes(shapes, device), *inputs[1:]).to(dtype)
    expected = multi_scale_deformable_attn_pytorch(inputs[0].float(), torch.tensor(shapes), *inputs[1:]).to(dtype)
    grad = torch.randn_like(actual)
    results = ((y, torch.autograd.grad(y, inputs, grad)) for y in (actual, expected))
    assert_close(*results, atol=1e-4, rtol=1e-4 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize('batch', [1, 5])
@pytest.mark.parametrize('mask', ['none', 'bias', 'visible'])
def test_bf16_attention_matches_fp32(monkeypatch, batch, mask):
    monkeypatch.setattr(attention, '_SCORE_CHUNK_SIZE', 200 * min(batch, 3))
    torch.manual_seed(0)
    inputs = [torch.randn(batch, length, 24).bfloat16().requires_grad_() for length in (9, 11, 11)]
    mask = dict(none=None, bias=torch.randn(1, 3, 9, 11).bfloat16(), visible=torch.rand(1, 1, 9, 11) > 0.3)[mask]
    actual = attention.attend(*inputs, 3, mask)
    fp32_inputs = [x if x is None or x.dtype == torch.bool else x.float() for x in (*inputs, mask)]
    expected, grad = attention.attend(*fp32_inputs[:3], 3, fp32_inputs[3]).bfloat16(), torch.randn_like(actual)
    assert_close(*((y, torch.autograd.grad(y, inputs, grad)) for y in (actual, expected)), atol=0.04, rtol=0.02)


def test_bf16_linear_tracks_weight_changes_and_supports_deepcopy():
    torch.manual_seed(0)
    layer, x = linear.FastLinear(40, 24).requires_grad_(False), torch.randn(3, 7, 40, requires_grad=True)
    layer.compute_dtype = torch.bfloat16
    for _ in range(2):
        actual, expected, grad = layer(x).float(), x @ layer.weight.T + layer.bias, torch.randn(3, 7, 24)
        assert_close(*((y, torch.autograd.grad(y, x, grad)) for y in (actual, expected)), atol=0.03, rtol=0.02)
        assert torch.equal(copy.deepcopy(layer)(x).float(), actual)
        layer.weight.neg_()


@pytest.mark.parametrize('device', DEVICES)
def test_non_finite_sampling_locations_give_zero(device):
    locations = torch.tensor([torch.nan, torch.inf, -1e30, 1e30]).view(1, 4, 1, 1, 1, 1).expand(-1, -1, -1, -1, -1, 2)
    value, weights = torch.ones(1, 4, 1, 32, device=device), torch.ones(1, 4, 1, 1, 1, device=device)
    assert not deformable.sample_features(
        value, FeatureLevels.from_shapes(((2, 2),), device), locations.to(device), weights
    ).any()


@pytest.mark.parametrize('onednn', [False, *([True] if torch.backends.mkldnn.is_available() else [])])
@pytest.mark.parametrize('activation', ['none', 'relu', 'gelu'])
def test_frozen_linear_layers_and_their_gradients(monkeypatch, onednn, activation):
    monkeypatch.setattr(linear, '_USE_ONEDNN', onednn)
    torch.manual_seed(0)
    layer, x = linear.FastLinear(12, 21).requires_grad_(False), torch.randn(2, 600, 12, requires_grad=True)
    actual, expected = layer(x, activation), x @ layer.weight.T + layer.bias
    expected = expected if activation == 'none' else getattr(torch.nn.functional, activation)(expected)
    assert_close((actual, layer(x.detach(), activation)), (expected, expected))
    grad = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(y, x, grad) for y in (actual, expected)))


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('onednn', [False, *([True] if torch.backends.mkldnn.is_available() else [])])
@pytest.mark.parametrize('activation', ['ReLU', 'GELU'])
def test_frozen_ffns_and_their_gradients(monkeypatch, device, onednn, activation):
    monkeypatch.setattr(linear, '_USE_ONEDNN', onednn)
    torch.manual_seed(0)
    layer = FFN(12, 21, act_cfg=dict(type=activation)).requires_grad_(False).to(device)
    x = torch.randn(2, 600, 12, device=device, requires_grad=True)
    expected = layer(x)
    accelerate(layer, torch.float32)
    actual, grad = layer(x), torch.randn_like(x)
    assert_close(*((y, torch.autograd.grad(y, x, grad)) for y in (actual, expected)))


def test_fusion_dropout_matches_stock_mean_and_std():
    torch.manual_seed(0)
    layer = BiMultiHeadAttention(8, 6, 16, 2, dropout=0.3).requires_grad_(False)
    for weight in layer.parameters():
        weight.normal_(std=0.4)
    inputs = torch.randn(1, 9, 8).expand(20_000, -1, -1), torch.randn(1, 4, 6).expand(20_000, -1, -1)
    stock = layer(*inputs)
    accelerate(layer, torch.float32)
    for actual, expected in zip(layer(*inputs), stock, strict=True):
        assert_close(torch.std_mean(actual, 0), torch.std_mean(expected, 0), atol=0.06, rtol=0.04)


def test_bf16_keeps_boxes_scores_and_losses_in_fp32(any_detector):
    results = []
    for precision in ('fp32', 'bf16'):
        adapter = build_adapter(any_detector, 'frozen', detector=dict(precision=precision))
        detector, view = adapter.detector, adapter.test_view(draw_shape_images(1)[0])
        prompts = [torch.full((2, width), 0.1).cumsum(1).requires_grad_() for width in detector.visual_prompt_widths]
        queries = detector([view])[0]
        torch.manual_seed(0)
        losses = apply_prompts(
            detector,
            Prompts(None, prompts),
            detector.compute_target_losses,
            [view],
            [Detections.from_ground_truth(torch.tensor([[0.1, 0.2, 0.7, 0.8]]), torch.tensor([1]))],
        )
        assert {x.dtype for x in (queries.boxes, queries.scores, *losses.values())} == {torch.float32}
        assert all(grad.isfinite().all() for grad in torch.autograd.grad(sum(losses.values()), prompts))
        results.append(detector.select_detections(queries).scores[:5])
    assert not torch.equal(*results)
    assert_close(*results, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ('bf16', 'amx', 'amd', 'dtype'),
    [
        pytest.param(False, False, True, torch.float32, id='Zen 3'),
        pytest.param(True, False, True, torch.bfloat16, id='Zen 5'),
        pytest.param(True, False, False, torch.float32, id='Xeon without AMX'),
        pytest.param(True, True, False, torch.bfloat16, id='Xeon with AMX'),
    ],
)
def test_auto_precision_depends_on_cpu_features(monkeypatch, bf16, amx, amd, dtype):
    monkeypatch.setattr(torch.cpu, '_is_avx512_bf16_supported', lambda: bf16, raising=False)
    monkeypatch.setattr('llvmlite.binding.get_host_cpu_features', lambda: {'amx-bf16': amx, 'sse4a': amd})
    assert hardware.choose_dtype('auto', torch.device('cpu')) == dtype


def test_text_is_encoded_once_until_its_encoder_changes(gdino):
    adapter = build_adapter(gdino, 'frozen')
    detector, view, calls = adapter.detector, adapter.test_view(draw_shape_images(1)[0]), []
    detector.net.language_model.register_forward_hook(lambda *_: calls.append(1))
    before = [detector([view])[0].scores for _ in range(2)][1]
    assert len(calls) == 1
    next(layer for name, layer in detector.get_ffn_outputs().items() if 'language' in name).weight.mul_(3)
    assert not torch.allclose(detector([view])[0].scores, before)


def test_missing_mmcv_op_error_names_the_op():
    from mmcv.ops import box_iou_rotated

    def run_op():
        return box_iou_rotated(*[torch.tensor([[0.0, 0, 2, 2, 0]])] * 2)

    if has_compiled_ops():
        assert run_op().item() == pytest.approx(1)
    else:
        with pytest.raises(NotImplementedError, match='box_iou_rotated'):
            run_op()


@pytest.mark.parametrize(
    ('base', 'field'),
    [('mmdet::_base_/schedules/schedule_1x.py', 'train_cfg'), ('mmdet_ttaod::ttaod/coco_c.py', 'corruption')],
)
def test_bases_from_other_packages_resolve(tmp_path, base, field):
    (tmp_path / 'config.py').write_text(f'_base_ = [{base!r}]')
    assert field in Config.fromfile(tmp_path / 'config.py')
