"""Tests that need a GPU: CUDA graphs against eager passes, and whole commands against the CPU."""

import copy
import sys

import pytest
import torch
from helpers import (
    adapt,
    apply_prompts,
    build_adapter,
    draw_shape_images,
    predictions,
    run_test,
    ttaod,
)
from safetensors.torch import load_file
from torch.testing import assert_close

from mmdet_ttaod.ops import cuda_graphs, deformable
from mmdet_ttaod.structures.detections import NO_PROMPTS, Prompts

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')


@pytest.fixture(params=[(name, precision) for name in ('owl', 'gdino') for precision in ('fp32', 'bf16')], ids='-'.join)
def detector(request):
    name, precision = request.param
    return build_adapter(
        request.getfixturevalue(name), 'frozen', detector=dict(device='cuda', precision=precision)
    ).detector


def check_predictions(detector, repeats=5, size=(64, 64), use_prompts=False, batch_size=1):
    """Compares passes on new inputs each time. The reference has gradients enabled, so it is never replayed."""
    actual, expected = [], []
    for _ in range(repeats):
        images, prompts = list(torch.randint(256, (batch_size, 3, *size), dtype=torch.uint8)), NO_PROMPTS
        if use_prompts:
            visual = [torch.randn(2, width, device='cuda') for width in detector.visual_prompt_widths]
            prompts = Prompts(torch.randn(detector.text_prompt_shape, device='cuda'), visual)
        with torch.no_grad():
            actual += apply_prompts(detector, prompts, detector, images)
        expected += apply_prompts(detector, prompts, detector, images)
    assert_close(actual, expected)


def test_replayed_predictions_match_eager(detector):
    for _ in range(2):
        check_predictions(detector)
        check_predictions(detector, use_prompts=True, batch_size=2)
        check_predictions(detector, size=(32, 48))
    assert len(detector._graphs.graphs) == 3


def test_graphs_track_weights_and_vocabulary(detector):
    check_predictions(detector)
    for layer in detector.get_ffn_outputs().values():
        layer.weight.mul_(1.5)
    check_predictions(detector)
    with detector.use_weights({f'{name}.weight': -layer.weight for name, layer in detector.get_ffn_outputs().items()}):
        detector([torch.zeros(3, 64, 64, dtype=torch.uint8)])
    check_predictions(detector)
    detector.set_classes(['cat', 'dog', 'traffic light'])
    check_predictions(detector)
    check_predictions(copy.deepcopy(detector))
    assert detector._graphs.graphs


def test_graphs_outlive_cached_constants_and_the_oldest_is_evicted(detector, monkeypatch):
    monkeypatch.setattr(cuda_graphs, '_MAX_GRAPHS', 2)
    with torch.inference_mode():
        for _ in range(3):
            detector([torch.zeros(3, 64, 64, dtype=torch.uint8)])
    for index in range(70):
        check_predictions(detector, 1, (32 + index // 9, 32 + index % 9))
    check_predictions(detector)
    for side in (48, 32, 64):
        check_predictions(detector, size=(side, 64))
    assert len(detector._graphs.graphs) == 2


def test_hooks_observe_every_image(detector):
    check_predictions(detector)
    calls, layer = (
        [],
        next(name for name in detector.get_ffn_outputs() if not name.startswith(detector.language_prefix)),
    )
    detector.observe_keys([torch.zeros(3, 64, 64, dtype=torch.uint8)] * 6, [layer], lambda *_: calls.append(1))
    assert len(calls) == 6


def test_fallback_without_triton_warns_and_matches(monkeypatch):
    levels = deformable.FeatureLevels.from_shapes(((2, 3),), 'cuda')
    value, locations, weights = torch.randn(1, 6, 2, 32), torch.rand(1, 4, 2, 1, 3, 2), torch.rand(1, 4, 2, 1, 3)
    inputs = value.cuda(), levels, locations.cuda(), weights.cuda()
    expected = deformable.sample_features(*inputs)
    monkeypatch.setitem(sys.modules, 'mmdet_ttaod.ops.deformable_triton', None)
    monkeypatch.setattr(deformable, 'get_gpu_kernel', deformable.get_gpu_kernel.__wrapped__)
    monkeypatch.setattr(deformable, 'has_mmcv_cuda_op', lambda: False)
    with pytest.warns(UserWarning, match='slower'):
        assert_close(deformable.sample_features(*inputs), expected)


@pytest.mark.parametrize('method', ['ttaod', 'mean-teacher', 'tent', 'auto'])
def test_gpu_state_gives_equal_predictions_on_cpu(any_detector, method, tmp_path):
    torch.backends.cudnn.allow_tf32 = False
    on_gpu, on_cpu = (build_adapter(any_detector, method, detector=dict(device=device)) for device in ('cuda', 'cpu'))
    adapt(on_gpu, draw_shape_images(12))
    assert on_gpu.counts['rescored' if method == 'auto' else 'steps'] and not on_gpu.counts['non_finite_steps']
    on_gpu.save_state(tmp_path / 'state')
    on_cpu.load_state(tmp_path / 'state')
    samples = [adapt(adapter, draw_shape_images(1))[0] for adapter in (on_gpu, on_cpu)]
    assert_close(*(sample.pred_instances.scores[:5].cpu() for sample in samples), atol=1e-3, rtol=0)


def test_learn_merge_and_test_agree_with_the_cpu(any_detector, shapes, tmp_path):
    torch.backends.cudnn.allow_tf32 = False
    task, fp32_flags = tmp_path / 'shapes.task', ('--precision', 'fp32', '--detector', any_detector)
    ttaod(
        'abme', 'learn', '--data', shapes, '--shots', 3, '--out', task, '--device', 'cuda', '--detector', any_detector
    )
    merged, top_scores = [], []
    for device in ('cuda', 'cpu'):
        out = tmp_path / f'{device}.safetensors'
        ttaod(
            'abme', 'merge', task, '--retain', shapes.parent / 'images', '--out', out, '--device', device, *fp32_flags
        )
        run_test(tmp_path / device, any_detector, shapes, f'load_from={out}', '--device', device, method='frozen')
        merged.append(load_file(out))
        top_scores.append(sorted(box['score'] for box in predictions(tmp_path / device))[-10:])
    assert_close(*merged, atol=1e-4, rtol=0)
    assert_close(*top_scores, atol=1e-3, rtol=0)
