"""Lowers the scores of boxes that are a group of objects, or a part of one."""

import torch
from mmdet.registry import MODELS
from torchvision.ops import box_area

from ...structures.detections import Queries
from ...utils.errors import require
from .base import AdaptationComponent, Batch, PredictFunction
from .hazard import to_hazard, to_score

_MAX_CLASSES, _MAX_QUERIES = 16, 300  # The image's best ones are compared, as the cost is classes x queries².


@MODELS.register_module()
class ContainmentSuppression(AdaptationComponent):
    """Multiplies a class's hazard h by (h / (h + r)) ** exponent, where r is a competing hazard of that class.

    It expects one query for each object, as `BoxClustering` gives.

    Args:
        group_exponent: For r = the second-highest among the boxes inside this one.
        part_exponent: For r = the highest among the boxes that contain this one.
        min_overlap: The fraction of a box's area that must lie in a larger box for it to be inside.
    """

    priority = 65

    def __init__(self, group_exponent: float = 1.0, part_exponent: float = 0.5, min_overlap: float = 0.8) -> None:
        super().__init__()
        require(
            min(group_exponent, part_exponent) >= 0,
            f'The exponents of ContainmentSuppression must be >= 0; got {group_exponent} and {part_exponent}.',
        )
        self.group_exponent, self.part_exponent, self.min_overlap = group_exponent, part_exponent, min_overlap

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        return [self.suppress_scores(queries) for queries in predict_next(batch)]

    def suppress_scores(self, queries: Queries) -> Queries:
        if len(queries.scores) < 2:
            return queries
        rows = queries.scores.amax(1).topk(min(_MAX_QUERIES, len(queries.scores))).indices
        columns = queries.scores.amax(0).topk(min(_MAX_CLASSES, queries.scores.shape[1])).indices
        boxes, areas = queries.boxes, box_area(queries.boxes)
        sides = torch.minimum(boxes[:, None, 2:], boxes[rows, 2:]) - torch.maximum(boxes[:, None, :2], boxes[rows, :2])
        is_nested = sides.clamp_min(0).prod(2) > self.min_overlap * torch.minimum(areas[:, None], areas[rows])
        hazards = to_hazard(queries.scores[:, columns].T)  # (classes, Q)
        for is_rival, rank, exponent in (
            (is_nested & (areas[:, None] > areas[rows]), 2, self.group_exponent),
            (is_nested & (areas[:, None] < areas[rows]), 1, self.part_exponent),
        ):
            rivals = (is_rival * hazards[:, None, rows]).topk(rank, 2).values[..., -1]
            hazards = hazards * (hazards / (hazards + rivals + 1e-20)) ** exponent
        return queries._replace(scores=queries.scores.index_copy(1, columns, to_score(hazards.T)))
