"""Our detectors against stock mmdet on the same weights. TTAOD_CLASSIC_PYTHON names the stock side's Python."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from helpers import apply_prompts, build_detector
from stock_reference import ARCHITECTURES, BATCHES, CLASSES
from torch.testing import assert_close

from mmdet_ttaod.structures.detections import NO_PROMPTS, Detections, Prompts

TESTS = Path(__file__).parent
DEVICES = ['cpu', *(['cuda'] if torch.cuda.is_available() else [])]


@pytest.fixture(scope='module')
def reference(tmp_path_factory):
    directory = tmp_path_factory.mktemp('stock')
    python = os.environ.get('TTAOD_CLASSIC_PYTHON', sys.executable)
    environment = dict(os.environ, PYTHONPATH=str(TESTS.parent / 'benchmarks'))
    subprocess.run([python, TESTS / 'stock_reference.py', directory], check=True, env=environment)
    return directory


@pytest.fixture(scope='module', params=[(name, device) for name in ARCHITECTURES for device in DEVICES], ids='-'.join)
def pair(request, reference):
    name, device = request.param
    torch.backends.cudnn.allow_tf32 = False
    overrides = tiny.overrides(ARCHITECTURES[name], str(reference / f'{name}-bert'))
    detector = build_detector(
        name, checkpoint=str(reference / f'{name}.pth'), overrides=overrides, max_detections=20, device=device
    )
    detector.set_classes(CLASSES)
    return detector, torch.load(reference / f'{name}.cases')


def pin_random_choices(detector, recorded):
    """Fixes the proposals, after checking that ours are the same ones, and the denoising noise."""
    stack = ExitStack()
    if 'denoising' in recorded:
        topk, indices = torch.topk, recorded['topk'].to(detector.device)

        def pinned_topk(scores, *args, **kwargs):
            assert_close(scores.gather(1, indices), topk(scores, *args, **kwargs)[0], atol=1e-3, rtol=1e-4)
            return None, indices

        denoising = [part.to(detector.device) if torch.is_tensor(part) else part for part in recorded['denoising']]
        stack.enter_context(mock.patch('torch.topk', pinned_topk))
        stack.enter_context(
            mock.patch.object(type(detector.net.dn_query_generator), '__call__', return_value=denoising)
        )
    return stack


def create_prompts(detector, cases, mode):
    tensors = [prompt.to(detector.device, copy=True).requires_grad_() for prompt in cases['prompts']]
    return (Prompts(tensors[0], tensors[1:]), tensors) if mode == 'prompted' else (NO_PROMPTS, [])


def test_state_dict_keys(pair):
    detector, cases = pair
    assert sorted(detector.net.state_dict()) == sorted(cases['keys'])


@pytest.mark.parametrize('mode', ['plain', 'prompted'])
@pytest.mark.parametrize('batch', BATCHES)
def test_predictions(pair, batch, mode):
    detector, cases = pair
    images, recorded = cases[batch]['images'], cases[batch][mode]
    with torch.no_grad(), pin_random_choices(detector, recorded):
        queries = detector._predict_queries(images, create_prompts(detector, cases, mode)[0])
    for image, image_queries, (boxes, scores, labels) in zip(images, queries, recorded['predictions'], strict=True):
        detections = detector.select_detections(image_queries).to('cpu')
        assert scores.std() > 1e-3, 'the reference scores are too uniform to detect an error'
        assert_close(detections.scores, scores, atol=1e-4, rtol=0)
        assert_close(detections.labels, labels)
        boxes = boxes - torch.tensor([0, 0, 1, 1]) * detector.box_end_offset
        assert_close(detections.boxes, boxes / torch.tensor([image.shape[2], image.shape[1]] * 2), atol=1e-4, rtol=0)


@pytest.mark.parametrize(('mode', 'recompute'), [('plain', False), ('prompted', False), ('prompted', True)])
@pytest.mark.parametrize('batch', BATCHES)
def test_losses_and_prompt_gradients(pair, batch, mode, recompute, monkeypatch):
    detector, cases = pair
    monkeypatch.setattr(detector, 'recompute_above', 0 if recompute else 10**9)
    images, recorded = cases[batch]['images'], cases[batch][mode]
    targets = [
        Detections.from_ground_truth(boxes / torch.tensor([image.shape[2], image.shape[1]] * 2), labels)
        for image, (boxes, labels) in zip(images, cases[batch]['targets'], strict=True)
    ]
    errors, noise = [], torch.Generator().manual_seed(0)
    # A gradient jumps where a ReLU's input crosses zero, and rounding decides the side for a few inputs.
    # So it has to agree at the prompts themselves, or at a point that differs from them only by rounding.
    for perturbation in [0] + [3e-6] * 11:
        prompts, tensors = create_prompts(detector, cases, mode)
        for tensor in tensors:
            tensor.data += perturbation * torch.randn(tensor.shape, generator=noise).to(tensor)
        with pin_random_choices(detector, recorded):
            losses = {
                name: term.sum()
                for name, term in apply_prompts(
                    detector, prompts, detector.compute_target_losses, images, targets
                ).items()
            }
        assert_close(losses, recorded['losses'], atol=1e-4, rtol=1e-4, check_device=False)
        if not tensors:
            return
        pairs = zip(torch.autograd.grad(sum(losses.values()), tensors), recorded['gradients'], strict=True)
        errors.append(
            torch.stack([(actual.cpu() - expected).norm() / expected.norm() for actual, expected in pairs]).max()
        )
        if errors[-1] <= 1e-4:
            return
    pytest.fail(f'The gradients differ by {errors}')
