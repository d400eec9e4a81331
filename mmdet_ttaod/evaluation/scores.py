"""COCO's and VOC's average precision, in percent. A score without ground truth is undefined, and is None."""

from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np

from ..datasets.labelled import LabelledSet

# A box table has one row of (image, x, y, width, height, score, class) for each box, in pixels. Images and classes
# are indices into the data set's lists. In the ground truth, the score column is 1 for an ignored box.
IMAGE, XYWH, SCORE, LABEL = 0, slice(1, 5), 5, 6
STREAM_PART_COUNT = 10
COCO_MAX_DETECTIONS = 100


def to_ground_truth_table(data: LabelledSet) -> np.ndarray:
    labels = {name: label for label, name in enumerate(data.categories)}
    rows = [
        (index, *box.xywh, box.ignored, labels[box.label])
        for index, image in enumerate(data.images)
        for box in image.boxes
    ]
    return np.array(rows, float).reshape(-1, 7)


def compute_scores(
    data: LabelledSet, predictions: np.ndarray, max_detections: int = COCO_MAX_DETECTIONS
) -> dict[str, Any]:
    """`compute_table_scores` for a data set whose images were seen in order."""
    return compute_table_scores(
        to_ground_truth_table(data), predictions, list(data.categories), range(len(data.images)), max_detections
    )


def compute_table_scores(
    ground_truth: np.ndarray,
    predictions: np.ndarray,
    class_names: Sequence[str],
    order: Sequence[int] | np.ndarray,
    max_detections: int = COCO_MAX_DETECTIONS,
    pseudo_labels: np.ndarray | None = None,
) -> dict[str, Any]:
    """Compute mAP, AP50 and AP75 as pycocotools does, VOC's AP50, and the curves of a report.

    Args:
        ground_truth: An (M, 7) box table.
        predictions: An (N, 7) box table.
        class_names: The name of each class index.
        order: Every image index once, in stream order. The curves follow it.
        max_detections: How many detections of each image and class the COCO metrics count.
        pseudo_labels: A box table. If given, the curves include the pseudo-labels per image.

    Returns:
        The content of `scores.json`. `notes` lists what limits the scores or leaves them undefined.
    """
    images, class_count = np.asarray(order, int), len(class_names)

    def compute_precision(indices: np.ndarray) -> np.ndarray:
        return _compute_coco_precision(ground_truth, predictions, indices, class_count, max_detections)

    precision = compute_precision(images)
    has_ground_truth = precision[0, 0] >= 0
    parts = np.array_split(images, min(STREAM_PART_COUNT, len(images)))
    curves = dict(
        precision_at_recall=precision[0][:, has_ground_truth].mean(1).round(4).tolist()
        if has_ground_truth.any()
        else [],
        part_ends=np.cumsum([len(part) for part in parts]).tolist(),
        part_mAP=[_average_precision(compute_precision(part)) for part in parts],
    )
    if pseudo_labels is not None:
        counts = np.bincount(pseudo_labels[:, IMAGE].astype(int), minlength=images.max() + 1)
        curves['part_pseudo_labels'] = [float(counts[part].mean()) for part in parts]
    return dict(
        mAP=_average_precision(precision),
        AP50=_average_precision(precision[0]),
        AP75=_average_precision(precision[5]),
        VOC_AP50=compute_voc_ap50(ground_truth, predictions),
        images=len(images),
        boxes=len(ground_truth),
        max_detections=max_detections,
        notes=_get_score_notes(ground_truth, max_detections),
        classes={
            name: dict(AP=_average_precision(precision[..., label]), AP50=_average_precision(precision[0, :, label]))
            if has_ground_truth[label]
            else None
            for label, name in enumerate(class_names)
        },
        curves=curves,
    )


def _get_score_notes(ground_truth: np.ndarray, max_detections: int) -> list[str]:
    box_counts = np.bincount(ground_truth[ground_truth[:, SCORE] == 0, IMAGE].astype(int))
    if not box_counts.size:
        return ['The scores are undefined, because the data has no ground-truth box to score against.']
    if dense_count := (box_counts > max_detections).sum():
        cap = (
            f"COCO's cap of {max_detections}"
            if max_detections == COCO_MAX_DETECTIONS
            else f'the cap of {max_detections}'
        )
        return [
            f'{dense_count} of the images have more boxes (up to {box_counts.max()}) than {cap} detections, which '
            f'can lower the scores. Raise it with --cfg-options max_detections={2 * box_counts.max()}.'
        ]
    return []


def _average_precision(precision: np.ndarray) -> float | None:
    defined = precision[precision >= 0]
    return 100 * float(defined.mean()) if defined.size else None


def _compute_coco_precision(
    ground_truth: np.ndarray, predictions: np.ndarray, images: np.ndarray, class_count: int, max_detections: int
) -> np.ndarray:
    """The precision on the given image indices: (IoU thresholds, recalls, classes), -1 without ground truth."""
    ground_truth, predictions = (
        rows[np.isin(rows[:, IMAGE].astype(int), images)] for rows in (ground_truth, predictions)
    )
    if not len(predictions) or not len(ground_truth):
        has_ground_truth = np.isin(np.arange(class_count), ground_truth[ground_truth[:, SCORE] == 0, LABEL])
        return np.broadcast_to(has_ground_truth - 1.0, (10, 101, class_count))
    annotations = [
        dict(
            id=number, image_id=int(image), category_id=int(label), bbox=box, area=box[2] * box[3], iscrowd=int(ignored)
        )
        for number, (image, *box, ignored, label) in enumerate(ground_truth.tolist(), 1)
    ]
    coco = hotcoco.COCO(
        dict(
            images=[dict(id=int(image), width=1, height=1) for image in sorted(images)],
            categories=[dict(id=label, name=str(label)) for label in range(class_count)],
            annotations=annotations,
        )
    )
    evaluation = hotcoco.COCOeval(coco, coco.load_res(np.ascontiguousarray(predictions)), 'bbox')
    parameters = evaluation.params
    parameters.area_rng, parameters.area_rng_lbl, parameters.max_dets = [[0, 1e10]], ['all'], [max_detections]
    evaluation.params = parameters
    evaluation.evaluate()
    evaluation.accumulate()
    return np.asarray(evaluation.eval['precision'])[..., 0, 0]


def compute_voc_ap50(ground_truth: np.ndarray, predictions: np.ndarray) -> float | None:
    """VOC2007's protocol: 11 recall points, inclusive pixel coordinates, difficult boxes ignored."""
    predictions = predictions[np.lexsort((-predictions[:, SCORE], predictions[:, LABEL]))]
    matches = _match_ground_truth(ground_truth, predictions)
    ignored = np.append(ground_truth[:, SCORE], 0)[matches] == 1
    is_true_positive = np.zeros(len(predictions), bool)
    is_true_positive[np.unique(matches, return_index=True)[1]] = True  # Only the highest-scoring match of a box counts.
    is_true_positive &= matches >= 0
    averages = []
    for label, count in zip(
        *np.unique(ground_truth[ground_truth[:, SCORE] == 0, LABEL], return_counts=True), strict=True
    ):
        class_rows = slice(*np.searchsorted(predictions[:, LABEL], [label, label + 1]))
        true_positives = is_true_positive[class_rows][~ignored[class_rows]].cumsum()
        recall, precision = true_positives / count, true_positives / np.arange(1, len(true_positives) + 1)
        averages.append(np.mean([precision[recall >= level].max(initial=0) for level in np.arange(11) * 0.1]))
    return 100 * float(np.mean(averages)) if averages else None


def _match_ground_truth(ground_truth: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """For each prediction, the row of its class's best-overlapping ground-truth box, or -1 below an IoU of 0.5."""
    reference_keys, keys = (rows[:, IMAGE] * 2**20 + rows[:, LABEL] for rows in (ground_truth, predictions))
    order = np.argsort(reference_keys, kind='stable')
    first, last = (np.searchsorted(reference_keys[order], keys, side) for side in ('left', 'right'))  # type: ignore[call-overload]
    matches, best_iou = np.full(len(keys), -1), np.zeros(len(keys))
    active = np.flatnonzero(first < last)
    while len(active):
        candidates = order[first[active]]
        predicted, reference = predictions[active, XYWH], ground_truth[candidates, XYWH]
        top_left = np.maximum(predicted[:, :2], reference[:, :2])
        bottom_right = np.minimum(predicted[:, :2] + predicted[:, 2:], reference[:, :2] + reference[:, 2:])
        overlap = (bottom_right - top_left + 1).clip(0).prod(1)
        iou = overlap / ((predicted[:, 2:] + 1).prod(1) + (reference[:, 2:] + 1).prod(1) - overlap)
        better = (iou >= 0.5) & (iou > best_iou[active])
        matches[active[better]], best_iou[active[better]] = candidates[better], iou[better]
        first[active] += 1
        active = active[first[active] < last[active]]
    return matches
