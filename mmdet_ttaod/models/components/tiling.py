"""Adaptive tiling: predicts again on magnified parts of an image where its objects are small."""

from collections.abc import Mapping
from math import ceil, prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor
from torchvision.ops import box_area

from ...datasets.transforms.views import replace_image
from ...structures.detections import Queries
from ...structures.samples import AdaptationSample
from ...utils.errors import require
from .base import AdaptationComponent, Batch, PredictFunction
from .clustering import BoxClustering, cluster_queries, compute_group_maxima
from .hazard import to_hazard, to_score

# A window is a tile's (x1, y1, x2, y2), normalized by the image's size.
_WHOLE_IMAGE = torch.tensor([[0.0, 0.0, 1.0, 1.0]])
_OVERLAP = 1 / 3  # of a tile's side with the next tile
_EDGE_MARGIN = 0.01  # A box this close to an inner edge of its tile is cut off.
_COVERED_DISCOUNT = 0.3  # on a box's utility, for each selected tile that has it already
_MAX_FINE_TILES = 24
_MIN_FINE_UTILITY = 0.5


def build_grid(columns: int, rows: int) -> Tensor:
    """The (rows * columns, 4) windows of equal, overlapping tiles that cover an image."""
    sides = 1 / (1 + (1 - _OVERLAP) * (torch.tensor([columns, rows]) - 1))
    origins = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1) * (1 - _OVERLAP) * sides
    return torch.cat([origins, origins + sides], 1).round(decimals=5)


def _is_inside(boxes: Tensor, windows: Tensor) -> Tensor:
    """(boxes, windows) bool."""
    return ((boxes[:, None, :2] >= windows[:, :2]) & (boxes[:, None, 2:] <= windows[:, 2:])).all(2)


@MODELS.register_module()
class AdaptiveTiling(AdaptationComponent):
    """Selects tiles from the whole image's boxes, crops them from the original pixels, and fuses all views.

    A box's utility is its share of the image's squared hazards, times how much smaller than `max_box_size` it is. Up
    to four tiles of a 2 x 2 grid are selected greedily by the utility inside them. An image with far more pixels than
    the detector's input also gets a finer grid if its objects are still small then, or if none was found.

    Args:
        max_passes: The limit on the stream's mean passes an image. A stream starts with a reserve of one fine grid.
        min_utility: A tile with less is not predicted. This is the threshold at 2.5 passes with a full reserve. It
            falls with `max_passes`, and rises as the reserve runs out. Below 0, every tile is predicted.
        max_box_size: The square root of the normalized area from which a box gains nothing from a tile.
        reduced_scale: With `max_passes` of 3 or more, each image also has a whole view of this relative size, which
            suits large objects. None leaves it out.
    """

    priority = 70
    state_transfer = 'reset'

    def __init__(
        self,
        max_passes: float = 2.5,
        min_utility: float = 0.08,
        max_box_size: float = 0.35,
        reduced_scale: float | None = 2 / 3,
    ) -> None:
        super().__init__()
        require(
            max_passes >= 1 and max_box_size > 0,
            f'AdaptiveTiling needs max_passes >= 1 and max_box_size > 0; got {max_passes} and {max_box_size}.',
        )
        self.max_passes, self.max_box_size = max_passes, max_box_size
        self.min_utility = min_utility * 1.5 / max(max_passes - 1, 1e-3)
        self.reduced_scale = reduced_scale if max_passes >= 3 else None
        self.whole_view_count = 2 if self.reduced_scale else 1
        self.max_budget = (_MAX_FINE_TILES + 4.0) * (max_passes > 1)
        self.budget = self.max_budget  # passes that may be spent on tiles now

    def setup(self) -> None:
        require(self.adapter.find_component(BoxClustering), 'AdaptiveTiling needs the component clustering.')

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        outputs, budget = [], self.budget
        for sample, queries in zip(batch, predict_next(batch), strict=True):
            budget = self._refill_budget(budget)
            windows, views = _WHOLE_IMAGE, [queries]
            if self.reduced_scale:
                windows, views = windows.repeat(2, 1), views + predict_next([self._reduce_input(sample)])
                queries = self.fuse_views(views, windows)
            for select_tiles in (self._select_coarse_tiles, self._select_fine_tiles):
                if len(tiles := select_tiles(sample, queries, budget)):
                    budget -= len(tiles)
                    windows = torch.cat([windows, tiles])
                    views += predict_next([self._crop_tile(sample, window) for window in tiles.tolist()])
                    queries = self.fuse_views(views, windows)
            sample.tiles = windows[self.whole_view_count :]
            outputs.append(queries)
        return outputs

    def _refill_budget(self, budget: float) -> float:
        return min(budget + self.max_passes - self.whole_view_count, self.max_budget)

    def _compute_utilities(self, queries: Queries) -> Tensor:
        weights = to_hazard(queries.scores.amax(1)).square()
        smallness = (1 - box_area(queries.boxes).sqrt() / self.max_box_size).clamp_min(0)
        return (weights / weights.sum().clamp_min(1e-20) * smallness).cpu()

    def _count_fine_tiles(self, sample: AdaptationSample) -> tuple[int, int]:
        """The columns and rows of tiles that have about the pixels of the detector's input, within the limit."""
        ratios = np.array(sample.original_image.shape[1::-1]) / prod(sample.inputs.shape[1:]) ** 0.5
        while (
            prod(counts := [max(ceil((ratio - _OVERLAP) / (1 - _OVERLAP) - 0.5), 1) for ratio in ratios])
            > _MAX_FINE_TILES
        ):
            ratios /= 1.1
        return counts[0], counts[1]

    def _is_unresolved(self, sample: AdaptationSample, queries: Queries) -> bool:
        """Whether a large image shows no object, as it would if its objects were too small for the input."""
        is_large = prod(self._count_fine_tiles(sample)) >= 9
        return is_large and queries.get_top_scores(1).item() < self.adapter.detector.show_above

    def _select_coarse_tiles(self, sample: AdaptationSample, queries: Queries, budget: float) -> Tensor:
        grid = build_grid(2, 2)
        if budget >= len(grid) and self._is_unresolved(sample, queries):
            return grid
        utilities = (_is_inside(queries.boxes.cpu(), grid) * self._compute_utilities(queries)[:, None]).numpy()
        min_utility = self.min_utility * (self.max_budget / max(budget, 1)) ** 0.5
        selected: list[int] = []
        while len(selected) < min(len(grid), int(budget)) and utilities.sum(0).max() > min_utility:
            selected.append(int(utilities.sum(0).argmax()))
            utilities[utilities[:, selected[-1]] > 0] *= _COVERED_DISCOUNT
            utilities[:, selected[-1]] = -np.inf
        return grid[selected]

    def _select_fine_tiles(self, sample: AdaptationSample, queries: Queries, budget: float) -> Tensor:
        counts = self._count_fine_tiles(sample)
        is_useful = 9 <= prod(counts) <= budget and (
            self._is_unresolved(sample, queries) or self._compute_utilities(queries).sum() > _MIN_FINE_UTILITY
        )
        return build_grid(*counts) if is_useful else _WHOLE_IMAGE[:0]

    def _reduce_input(self, sample: AdaptationSample) -> AdaptationSample:
        size = [max(round(side * self.reduced_scale / 32), 1) * 32 for side in sample.inputs.shape[1:]]
        inputs = F.interpolate(sample.inputs[None].float(), size, mode='bilinear', antialias=True)[0].round().byte()
        return self._build_view(sample, sample.image, inputs)

    def _crop_tile(self, sample: AdaptationSample, window: list[float]) -> AdaptationSample:
        image = sample.original_image
        x1, y1, x2, y2 = (round(value * side) for value, side in zip(window, image.shape[1::-1] * 2, strict=True))
        x1, y1 = min(x1, image.shape[1] - 1), min(y1, image.shape[0] - 1)
        return self._build_view(sample, image[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)])

    def _build_view(
        self, sample: AdaptationSample, image: np.ndarray, inputs: Tensor | None = None
    ) -> AdaptationSample:
        view = replace_image(sample, image, self.adapter.test_view, inputs)
        view.symptoms = []  # Input correction has run on the whole image.
        return view

    def fuse_views(self, views: list[Queries], windows: Tensor) -> Queries:
        """Clusters the boxes of all views. A cluster's hazard is the root mean square over the views that contain it.

        Args:
            views: The queries of each view, normalized by that view.
            windows: (views, 4), with the whole image first.
        """
        windows = windows.to(views[0].boxes.device)
        boxes, scores, features = map(torch.cat, zip(*views, strict=True))
        view_indices = torch.cat([torch.full((len(view.boxes),), index) for index, view in enumerate(views)]).to(
            boxes.device
        )
        low, high = windows[view_indices].split(2, 1)
        is_cut = (((boxes[:, :2] < _EDGE_MARGIN) & (low > 0)) | ((boxes[:, 2:] > 1 - _EDGE_MARGIN) & (high < 1))).any(1)
        boxes = boxes * (high - low).repeat(1, 2) + low.repeat(1, 2)
        queries = Queries(boxes[~is_cut], scores[~is_cut], features[~is_cut])
        clustering: Any = self.adapter.find_component(BoxClustering)
        boxes, features, assignment = cluster_queries(queries, clustering.iou_threshold)
        groups = assignment * len(views) + view_indices[~is_cut]
        by_view = compute_group_maxima(queries.scores, groups, len(boxes) * len(views)).unflatten(0, (len(boxes), -1))
        is_visible = _is_inside(boxes, windows) | (by_view.amax(2) > 0)
        scores = to_score((to_hazard(by_view).square().sum(1) / is_visible.sum(1, keepdim=True).clamp_min(1)).sqrt())
        return Queries(boxes, scores, features).select_top(max(2 * len(views[0].boxes), 60 * len(views), 300))

    def update_state(self, batch: Batch) -> dict[str, float]:
        tile_counts = [len(sample.tiles) for sample in batch]
        for tile_count in self.adapter.communicator.concatenate(tile_counts):
            self.budget = self._refill_budget(self.budget) - tile_count
        passes = sum(tile_counts) + len(batch) * (self.whole_view_count - 1)
        return dict(tiled=sum(map(bool, tile_counts)), tiles=sum(tile_counts), passes=passes)

    def get_notes(self, counts: Mapping[str, float]) -> list[str]:
        if not counts['tiled']:
            return ['Used no tiles.']
        return [f'Zoomed in on {counts["tiled"]} of {counts["images"]} images, with {counts["tiles"]} tiles.']

    def get_extra_state(self) -> float:
        return self.budget

    def set_extra_state(self, state: float) -> None:
        self.budget = state
