"""Compares the COCO mAP of `detr-r50` with that of transformers' own DETR, which needs `timm`.

python benchmarks/detr_parity.py ANNOTATIONS.json IMAGE_DIRECTORY --limit 200
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision.ops import box_convert
from transformers import DetrForObjectDetection, DetrImageProcessor

from mmdet_ttaod import config_path
from mmdet_ttaod.datasets.transforms.views import View
from mmdet_ttaod.models.detectors import build_detector


def create_rows(image_id: int, boxes: Tensor, scores: Tensor, category_ids: list[int]) -> list[dict[str, Any]]:
    """Returns COCO results for (N, 4) xyxy `boxes` in pixels."""
    rows = zip(box_convert(boxes, 'xyxy', 'xywh').tolist(), scores.tolist(), category_ids, strict=True)
    return [dict(image_id=image_id, bbox=box, score=score, category_id=category) for box, score, category in rows]


def compute_map(ground_truth: COCO, rows: list[dict[str, Any]], image_ids: list[int]) -> float:
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(rows), 'bbox')
    evaluation.params.imgIds = image_ids
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[0]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('annotations')
    parser.add_argument('images', type=Path)
    parser.add_argument('--limit', type=int)
    options = parser.parse_args()

    ground_truth = COCO(options.annotations)
    ground_truth.dataset.setdefault('info', {})
    category_ids, image_ids = sorted(ground_truth.cats), sorted(ground_truth.imgs)[: options.limit]
    config = Config.fromfile(config_path('_base_/detectors/detr-r50.py')).detector
    detector = build_detector(config)
    detector.set_classes([ground_truth.cats[category]['name'] for category in category_ids])
    reference = DetrForObjectDetection.from_pretrained(config.checkpoint).eval()
    processor = DetrImageProcessor.from_pretrained(config.checkpoint)

    results: dict[str, list[dict[str, Any]]] = {'detr-r50': [], 'transformers': []}
    for image_id in image_ids:
        image = Image.open(options.images / ground_truth.imgs[image_id]['file_name']).convert('RGB')
        (queries,) = detector.predict_queries([View([detector.resize])(np.array(image))])
        detections = detector.select_detections(queries).to('cpu').to_pixels(image.height, image.width)
        categories = [category_ids[label] for label in detections.labels]
        results['detr-r50'] += create_rows(image_id, detections.boxes, detections.scores, categories)
        outputs = reference(**processor(images=image, return_tensors='pt'))
        (expected,) = processor.post_process_object_detection(outputs, 0, [(image.height, image.width)])
        results['transformers'] += create_rows(
            image_id, expected['boxes'], expected['scores'], expected['labels'].tolist()
        )
    scores = {name: compute_map(ground_truth, rows, image_ids) for name, rows in results.items()}
    for name, score in scores.items():
        print(f'{name}: {score:.2f} mAP on {len(image_ids)} images')


if __name__ == '__main__':
    main()
