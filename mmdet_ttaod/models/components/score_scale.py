"""Components that follow the scale of a stream's scores, which differs tenfold between domains."""

import numpy as np
import torch
from mmdet.registry import MODELS

from ...structures.detections import Queries
from ...utils.errors import require
from .base import AdaptationComponent, Batch, PredictFunction
from .hazard import to_hazard, to_score

_QUANTILE = 0.9  # high, so that the scale is that of images with objects even if most have none


class ScoreScale(AdaptationComponent):
    """Tracks each image's peak, which is its best score. The scale is a high quantile of the latest `window` peaks."""

    state_transfer = 'reset'

    def __init__(self, window: int = 256) -> None:
        super().__init__()
        require(window >= 1, f'window of {type(self).__name__} must be >= 1; got {window}.')
        self.window = window
        self.peaks: list[float] = []

    def compute_scale(self, peak: float) -> float:
        """The scale, counting the `peak` of an image that is not recorded yet."""
        return float(np.quantile([*self.peaks, peak], _QUANTILE))

    def record_peaks(self, peaks: list[float]) -> None:
        self.peaks = [*self.peaks, *self.adapter.communicator.concatenate(peaks)][-self.window :]

    def get_extra_state(self) -> list[float]:
        return self.peaks

    def set_extra_state(self, state: list[float]) -> None:
        self.peaks = list(state)


@MODELS.register_module()
class PeakNormalization(ScoreScale):
    """Evens out the score level between images, which varies with lighting, viewpoint and object size.

    An image's hazards are multiplied by ((1 + offset) * scale / (peak + offset * scale)) ** exponent, where scale and
    peak are hazards too. With an exponent below 1, images keep their order by peak.

    Args:
        offset: Limits the factor for an image without objects.
    """

    priority = 62

    def __init__(self, exponent: float = 0.4, offset: float = 0.2, window: int = 256) -> None:
        super().__init__(window)
        require(
            0 <= exponent < 1 and offset > 0,
            f'PeakNormalization needs exponent in [0, 1) and offset > 0; got exponent={exponent}, offset={offset}.',
        )
        self.exponent, self.offset = exponent, offset

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        outputs = []
        for sample, queries in zip(batch, predict_next(batch), strict=True):
            sample.unnormalized_peak = peak = queries.get_top_scores(1).item()
            peak, scale = to_hazard(torch.tensor([peak, self.compute_scale(peak) + 1e-12])).tolist()
            factor = ((1 + self.offset) * scale / (peak + self.offset * scale)) ** self.exponent
            outputs.append(queries._replace(scores=to_score(to_hazard(queries.scores) * factor)))
        return outputs

    def update_state(self, batch: Batch) -> dict[str, float]:
        self.record_peaks([sample.unnormalized_peak for sample in batch])
        return {}


@MODELS.register_module()
class LabelThreshold(ScoreScale):
    """The default threshold of pictures and exported labels. It changes no prediction, and every adapter has one.

    With t the detector's `show_above`, the threshold is sqrt(t) * max(scale, t). All classes share it, so a class
    that is absent gets few boxes, and the lower bound does the same for a stream that has none of the classes.
    """

    priority = 0

    def compute_threshold(self, queries: Queries) -> float:
        nominal = self.adapter.detector.show_above
        return nominal**0.5 * max(self.compute_scale(queries.get_top_scores(1).item()), nominal)

    def update_state(self, batch: Batch) -> dict[str, float]:
        self.record_peaks([sample.queries.get_top_scores(1).item() for sample in batch])
        return {}
