"""Label-free measures of how well the detector sees an image, and the statistics of their changes."""

from collections.abc import Sequence
from math import inf, log
from statistics import fmean

from ....structures.detections import Queries

_MAX_LOG_GAIN = 1.5
_TOP_COUNT = 10
_PRIOR_STD, _PRIOR_WEIGHT = 0.3, 2  # keep the standard error of a few similar gains from being too small


def compute_purity_weighted_confidence(queries: Queries, purity: float) -> float:
    """The mean of the ten best scores, each times its fraction of its box's score sum to the power `purity`.

    A degraded image raises false detections, but these seldom have just one class.
    """
    fraction = queries.scores / queries.scores.sum(1, keepdim=True).clamp_min(1e-12)
    return queries._replace(scores=queries.scores * fraction**purity).get_top_scores(_TOP_COUNT).mean().item()


def compute_peak_to_median_ratio(queries: Queries) -> float:
    """The mean of the ten best scores over the median score.

    Noise raises all scores, so with few classes a denoised image has the lower confidence.
    """
    scores = queries.get_top_scores(max(len(queries.scores), 1))
    return (scores[:_TOP_COUNT].mean() / (scores.median() + 1e-7)).item()


def compute_log_gain(changed: float, unchanged: float) -> float:
    """log(changed / unchanged), clipped so that no single image decides a test."""
    return min(max(log((changed + 1e-12) / (unchanged + 1e-12)), -_MAX_LOG_GAIN), _MAX_LOG_GAIN)


def estimate_mean(gains: Sequence[float]) -> tuple[float, float]:
    """The mean of `gains` and its standard error, which is infinite without any."""
    if not gains:
        return 0.0, inf
    mean = fmean(gains)
    squares = sum((value - mean) ** 2 for value in gains) + _PRIOR_WEIGHT * _PRIOR_STD**2
    return mean, (squares / (len(gains) - 1 + _PRIOR_WEIGHT) / len(gains)) ** 0.5
