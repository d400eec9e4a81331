"""Our scores as an MMEngine metric, and the replay of recorded predictions through any metric."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from mmdet.registry import METRICS
from mmdet.structures.bbox import get_box_tensor
from mmengine.dataset import BaseDataset
from mmengine.evaluator import BaseMetric

from .coco_results import round_detections, to_box_table
from .scores import COCO_MAX_DETECTIONS, IMAGE, LABEL, SCORE, XYWH, compute_table_scores
from .summary import METRICS as SCORE_NAMES


@METRICS.register_module()
class DetectionMetric(BaseMetric):
    """COCO's mAP, AP50 and AP75 and VOC2007's AP50, in percent.

    Args:
        max_detections: How many detections of each image and class the COCO scores count.
    """

    default_prefix = 'detection'

    def __init__(self, max_detections: int = COCO_MAX_DETECTIONS, **options: Any) -> None:
        super().__init__(**options)
        self.max_detections = max_detections

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            tables = [np.zeros((0, 7))]
            for is_ignored, instances in enumerate((sample['gt_instances'], sample['ignored_instances'])):
                if instances:
                    boxes, labels = get_box_tensor(instances['bboxes']), instances['labels']
                    tables.append(to_box_table(0, boxes, torch.full_like(labels, is_ignored), labels))
            predicted = sample['pred_instances']
            predictions = to_box_table(0, predicted['bboxes'], predicted['scores'], predicted['labels'])
            self.results.append((np.concatenate(tables), round_detections(predictions)))

    def compute_scores(self, results: list[Any], order: Sequence[int], **options: Any) -> dict[str, Any]:
        """The content of `scores.json`. `order` has the indices of `results` in stream order."""
        for index, tables in enumerate(results):
            for table in tables:
                table[:, IMAGE] = index
        ground_truth, predictions = (np.concatenate(tables) for tables in zip(*results, strict=True))
        class_names = self.dataset_meta['classes']
        return compute_table_scores(ground_truth, predictions, class_names, order, self.max_detections, **options)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        scores = self.compute_scores(results, range(len(results)))
        return {name: scores[name] for name in SCORE_NAMES if scores[name] is not None}


def iterate_scored_samples(
    dataset: BaseDataset, predictions: np.ndarray, dtype: torch.dtype = torch.float32
) -> Iterator[dict[str, Any]]:
    """Joins an (N, 7) box table with the ground truth, as the dicts that an `Evaluator` passes to its metrics."""
    predictions = predictions[np.argsort(predictions[:, IMAGE], kind='stable')]
    tables = np.split(predictions, np.searchsorted(predictions[:, IMAGE], np.arange(1, len(dataset))))
    for index, table in enumerate(tables):
        sample, rows = dataset.get_data_info(index), torch.from_numpy(table)
        for key, is_ignored in (('gt_instances', False), ('ignored_instances', True)):
            instances = [item for item in sample.get('instances', ()) if bool(item.get('ignore_flag')) == is_ignored]
            sample[key] = dict(
                bboxes=torch.tensor([item['bbox'] for item in instances], dtype=dtype).view(-1, 4),
                labels=torch.tensor([item['bbox_label'] for item in instances], dtype=torch.long),
            )
        corners, sizes = rows[:, XYWH].chunk(2, 1)
        boxes = torch.cat([corners, corners + sizes], 1).to(dtype)
        sample['pred_instances'] = dict(bboxes=boxes, scores=rows[:, SCORE].to(dtype), labels=rows[:, LABEL].long())
        yield sample | dict(ori_shape=(sample.get('height'), sample.get('width')))


def compute_metric_values(metric: BaseMetric) -> dict[str, Any]:
    """`metric.evaluate` within this process, with JSON values. Other ranks may be busy with other streams."""
    values = metric.compute_metrics(metric.results) or {}
    prefix = f'{metric.prefix}/' if metric.prefix else ''
    return {prefix + name: value.tolist() if hasattr(value, 'tolist') else value for name, value in values.items()}
