"""Measures one implementation for `step.py`, in its own process. Takes a JSON case and prints JSON timings."""

import itertools
import json
import resource
import sys
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
import weights
from torch import Tensor

BOXES = torch.tensor([[1, 1, 4, 5], [3, 2, 9, 8], [5, 5, 7, 9], [0, 6, 3, 9], [6, 0, 9, 3]]) / 10  # the pseudo-labels
PROMPT_WIDTHS = [96] * 2 + [192] * 2 + [384] * 6 + [768] * 2
BatchFunction = Callable[[list[Tensor]], Any]


def measure_seconds(function: Callable[[], Any]) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def get_class_names(count: int) -> list[str]:
    from mmdet.evaluation.functional import coco_classes, voc_classes

    return voc_classes()[:count] if count <= 20 else [name.replace('_', ' ') for name in coco_classes()[:count]]


def create_prompts(tokens: int, device: str) -> tuple[Tensor, list[Tensor]]:
    text = torch.zeros(tokens, 768, device=device, requires_grad=True)
    return text, [torch.randn(10, width, device=device, requires_grad=True) for width in PROMPT_WIDTHS]


def build_stock_side(case: dict[str, Any], classes: list[str]) -> tuple[BatchFunction, BatchFunction]:
    import stock

    model = weights.build_stock_model('mm-gdino-t')
    model.load_state_dict(torch.load(weights.get_checkpoint(), mmap=True)['state_dict'])
    model.to(case['device'])
    text, visual = create_prompts(model.get_tokens_and_prompts(classes, True)[0].input_ids.shape[1], case['device'])
    autocast = torch.autocast(case['device'], torch.bfloat16, case['side'] == 'stock-bf16')

    @torch.no_grad()
    def predict(images: list[Tensor]) -> None:
        with autocast:
            model.predict(*stock.prepare_batch(model, images, classes))

    def step(images: list[Tensor]) -> None:
        targets = [(BOXES * torch.tensor(image.shape[:0:-1] * 2), torch.arange(5) % len(classes)) for image in images]
        with stock.apply_prompts(model, text, visual):
            for _ in range(2 * case['teacher']):
                predict(images)
        model.train()
        model.language_model.eval()
        with stock.apply_prompts(model, text, [F.dropout(tokens, 0.1) for tokens in visual]), autocast:
            loss = sum(model.loss(*stock.prepare_batch(model, images, classes, targets)).values())
        loss.backward()
        model.eval()

    return predict, step


def build_our_side(case: dict[str, Any], classes: list[str]) -> tuple[BatchFunction, BatchFunction]:
    from mmdet_ttaod import AdaptiveDetector
    from mmdet_ttaod.structures.detections import NO_PROMPTS, Detections, Prompts

    precision = 'fp32' if case.get('side') == 'ours-fp32' else case['precision']
    options = dict(checkpoint=weights.get_checkpoint(), device=case['device'], precision=precision)
    detector = AdaptiveDetector(classes, method='frozen', **options).detector
    text, visual = create_prompts(detector.text_prompt_shape[0], case['device'])

    @torch.no_grad()
    def predict(images: list[Tensor], prompts: Prompts = NO_PROMPTS) -> None:
        with detector.use_prompts(**prompts._asdict()):
            for queries in detector(images):
                detector.select_detections(queries)

    def step(images: list[Tensor]) -> None:
        targets = [Detections.from_ground_truth(BOXES, torch.arange(5) % len(classes))] * len(images)
        for _ in range(2 * case['teacher']):
            predict(images, Prompts(text, visual))
        with (
            detector.enable_training_layers(),
            detector.use_prompts(text=text, visual=[F.dropout(tokens, 0.1) for tokens in visual]),
        ):
            detector.compute_total_loss(images, targets).backward()

    return predict, step


def build_transformers_side(case: dict[str, Any], classes: list[str]) -> tuple[BatchFunction, None]:
    """The same architecture, with transformers' own random weights."""
    from transformers import AutoTokenizer, MMGroundingDinoConfig, MMGroundingDinoForObjectDetection

    model = MMGroundingDinoForObjectDetection(MMGroundingDinoConfig()).eval().to(case['device'])
    tokenizer = AutoTokenizer.from_pretrained('google-bert/bert-base-uncased')

    @torch.no_grad()
    def predict(images: list[Tensor]) -> None:
        tokens = tokenizer(['. '.join(classes) + '.'] * len(images), return_tensors='pt').to(case['device'])
        model(pixel_values=torch.stack(images).to(case['device']) / 64 - 2, **tokens)

    return predict, None


def measure_case(case: dict[str, Any]) -> dict[str, float]:
    from skimage import data

    def create_batch(size: Sequence[int], count: int = case['batch']) -> list[Tensor]:
        photo = torch.from_numpy(data.coffee()).permute(2, 0, 1)[None].float()
        return [F.interpolate(photo, size, mode='bilinear')[0].byte()] * count

    def measure_median(function: BatchFunction) -> float:
        """Returns the median over repeats of the mean time over sizes."""
        means = []
        for _ in range(case['repeats']):
            offset = next(size_offsets)
            batches = [create_batch((height + offset, width + offset)) for height, width in case['sizes']]
            means.append(
                measure_seconds(lambda batches=batches: [function(images) for images in batches]) / len(batches)
            )
        return median(means)

    size_offsets = itertools.count(0, int(len(case['sizes']) > 1))  # Mixed sizes never repeat.
    on_gpu = case['device'] == 'cuda'
    sides = {'ours': build_our_side, 'ours-fp32': build_our_side, 'transformers': build_transformers_side}
    torch.manual_seed(0)
    predict, step = sides.get(case['side'], build_stock_side)(case, get_class_names(case['classes']))
    for _ in range(5 * case['teacher'] if on_gpu else 1):
        predict(create_batch(case['sizes'][0]) if on_gpu else create_batch(case['warm_up'], 1))
    timings = dict(predict_s=measure_median(predict)) if case['teacher'] else {}
    if step and case['step']:
        for _ in range(5 if on_gpu else 1):
            step(create_batch(case['sizes'][0]) if on_gpu else create_batch((224, 256), 1))
        timings['step_s'] = measure_median(step)
        host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == 'darwin' else 1024)
        timings['peak_gb'] = (torch.cuda.max_memory_reserved() if on_gpu else host_peak) / 1e9
    return timings


if __name__ == '__main__':
    print(json.dumps(measure_case(json.loads(sys.argv[1]))))
