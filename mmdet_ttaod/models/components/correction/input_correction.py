"""Input correction: applies a restoration filter while the detector's own scores show that it helps."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

from mmdet.registry import MODELS

from ....datasets.transforms.views import View, replace_image
from ....structures.detections import Queries
from ....structures.samples import AdaptationSample
from ....utils.errors import require, require_choice
from ..base import AdaptationComponent, Batch, PredictFunction
from .evidence import compute_log_gain, compute_peak_to_median_ratio, compute_purity_weighted_confidence, estimate_mean
from .filters import FILTERS, apply_filters
from .statistics import compute_image_statistics

_MIN_TRIAL_COUNT = 6


@dataclass
class FilterRecord:
    """The stream's evidence on the filter for one symptom."""

    gains: list[float] = field(default_factory=list)  # of the latest trials
    adopted: bool = False
    images: int = 0  # that had the symptom
    trials: int = 0


class CorrectionResult(NamedTuple):
    """The `correction` field of a sample."""

    symptoms: list[str]
    treated: set[str]  # the symptoms whose filters the prediction used
    gains: dict[str, float]  # log(confidence with the filter / confidence without it), if there was a trial


@MODELS.register_module()
class InputCorrection(AdaptationComponent):
    """Each symptom has a filter, which is applied while a sequential test favors it.

    A trial predicts an image with and without one filter, at one more pass. An image without a symptom costs none.

    Args:
        margin: The mean gain that a filter must be shown to exceed.
        certainty: By how many standard errors.
        window: How many of the latest trials count.
        recheck_interval: Once a test is decided, one image in this many has a trial, in case the stream changes.
        purity: The exponent with which a score is discounted when other classes share it. 0 is plain confidence.
        symptoms: The symptoms to treat. None is all.
    """

    priority = 80
    state_transfer = 'keep'

    def __init__(
        self,
        margin: float = 0.02,
        certainty: float = 1.64,
        window: int = 32,
        recheck_interval: int = 8,
        purity: float = 3.0,
        symptoms: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        require(
            window >= _MIN_TRIAL_COUNT and recheck_interval >= 1,
            f'InputCorrection needs window >= {_MIN_TRIAL_COUNT} and recheck_interval >= 1; '
            f'got window={window}, recheck_interval={recheck_interval}.',
        )
        for symptom in symptoms or ():
            require_choice('symptom', symptom, tuple(FILTERS))
        self.margin, self.certainty, self.window, self.recheck_interval = margin, certainty, window, recheck_interval
        self.purity = purity
        self.symptoms = [symptom for symptom in FILTERS if symptoms is None or symptom in symptoms]
        self.set_extra_state({})

    def get_preprocessor(self) -> Callable[[AdaptationSample], None]:
        # Beside a GPU, idle workers filter in advance, whether or not the result will be used.
        is_speculative = self.adapter.detector.device.type != 'cpu'
        return partial(_precompute_fields, self.symptoms, self.adapter.test_view if is_speculative else None)

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        candidates = [self._plan_trial(sample, offset) for offset, sample in enumerate(batch)]
        remaining = iter(predict_next([candidate for of_sample in candidates for candidate in of_sample]))
        selected = []
        for sample, of_sample in zip(batch, candidates, strict=True):
            outputs, index = [next(remaining) for _ in of_sample], 0
            for symptom in sample.correction.gains:
                gain = compute_log_gain(*(self._compute_confidence(symptom, queries) for queries in outputs[::-1]))
                sample.correction.gains[symptom] = gain
                if self._is_helpful(self.records[symptom], gain):
                    sample.correction.treated.add(symptom)
                    index = 1
            sample.set_data(dict(of_sample[index].items()))
            selected.append(outputs[index])
        return selected

    def _plan_trial(self, sample: AdaptationSample, offset: int) -> Batch:
        """The filtered sample or, for a trial, the sample without and with the filter on trial."""
        if 'symptoms' not in sample:
            _precompute_fields(self.symptoms, None, sample)
        records = {symptom: self.records[symptom] for symptom in sample.symptoms}
        treated = {symptom for symptom, record in records.items() if self._is_helpful(record)}
        due = [symptom for symptom, record in records.items() if sample.explore and self._is_trial_due(record, offset)]
        tried = {min(due, key=lambda symptom: records[symptom].trials)} if due else set()
        sample.correction = CorrectionResult(sample.symptoms, treated - tried, dict.fromkeys(tried, 0.0))
        choices = [treated - tried, treated | tried] if tried else [treated]
        return [_filter_sample(sample, choice, self.adapter.test_view) for choice in choices]

    def update_state(self, batch: Batch) -> dict[str, float]:
        communicator = self.adapter.communicator
        counts = [self.record_results(results) for results in communicator.gather([item.correction for item in batch])]
        return counts[communicator.rank]

    def record_results(self, results: Sequence[CorrectionResult]) -> dict[str, float]:
        """Updates each filter's record, and returns the counts of these results."""
        counts: Counter[str] = Counter()
        for result in results:
            counts.update(f'symptom/{symptom}' for symptom in result.symptoms)
            counts.update(f'corrected/{symptom}' for symptom in sorted(result.treated))
            for symptom in result.symptoms:
                self.records[symptom].images += 1
            for symptom, gain in result.gains.items():
                record = self.records[symptom]
                record.gains, record.trials = [*record.gains, gain][-self.window :], record.trials + 1
                is_helpful = self._is_helpful(record)
                counts.update(['trials', 'passes', *[f'fallbacks/{symptom}'] * (record.adopted and not is_helpful)])
                record.adopted = is_helpful and len(record.gains) >= _MIN_TRIAL_COUNT
        return dict(counts)

    def _compute_confidence(self, symptom: str, queries: Queries) -> float:
        if FILTERS[symptom].removes_noise:
            return compute_peak_to_median_ratio(queries)
        return compute_purity_weighted_confidence(queries, self.purity)

    def _is_helpful(self, record: FilterRecord, *new_gains: float) -> bool:
        """An adopted filter has a lower bar, or a borderline one would alternate between on and off."""
        mean, error = estimate_mean([*record.gains, *new_gains][-self.window :])
        return (mean if record.adopted else mean - self.certainty * error) > self.margin

    def _is_trial_due(self, record: FilterRecord, offset: int) -> bool:
        if len(record.gains) < _MIN_TRIAL_COUNT or (record.images + offset) % self.recheck_interval == 0:
            return True
        mean, error = estimate_mean(record.gains)
        is_undecided = not record.adopted and mean + error > 3 * self.margin and len(record.gains) < self.window
        is_contradicted = record.gains[-1] < 0 if record.adopted else record.gains[-1] > 3 * self.margin
        return is_undecided or is_contradicted

    def get_notes(self, counts: Mapping[str, float]) -> list[str]:
        notes = []
        for symptom in sorted(FILTERS, key=lambda symptom: -counts[f'corrected/{symptom}']):
            name = FILTERS[symptom].name
            if corrected_count := counts[f'corrected/{symptom}']:
                status = 'It is in use' if self._is_helpful(self.records[symptom]) else 'It is not in use now'
                notes.append(
                    f'Applied {name} to {corrected_count} of {counts[f"symptom/{symptom}"]} {symptom} images. {status}.'
                )
            if fallback_count := counts[f'fallbacks/{symptom}']:
                notes.append(f'Fallbacks from {name}, when it stopped helping: {fallback_count}.')
        return [*(notes or ['Applied no image filter.']), f'Ran {counts["trials"]} trial passes.']

    def get_extra_state(self) -> dict[str, Any]:
        return {symptom: asdict(record) for symptom, record in self.records.items()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.records = {symptom: FilterRecord(**state.get(symptom, {})) for symptom in FILTERS}


def _precompute_fields(enabled_symptoms: Sequence[str], view: View | None, sample: AdaptationSample) -> None:
    """Sets the statistics and symptoms of a sample and, given a `view`, its copies under up to two filters."""
    sample.image_statistics = compute_image_statistics(sample.image)
    present = sample.image_statistics.detect_symptoms()
    sample.symptoms = [symptom for symptom in enabled_symptoms if symptom in present]
    if view and 'scale_factor' not in sample:
        subsets = [frozenset(subset) for size in (1, 2) for subset in combinations(sample.symptoms, size)]
        sample.filtered_copies = {subset: _filter_sample(sample, subset, view) for subset in subsets}


def _filter_sample(sample: AdaptationSample, symptoms: Collection[str], view: View) -> AdaptationSample:
    if not symptoms:
        return sample
    if (copy := sample.get('filtered_copies', {}).get(frozenset(symptoms))) is not None:
        return replace_image(sample, copy.image, view, copy.inputs)
    return replace_image(sample, apply_filters(sample.image, sample.image_statistics, symptoms), view)
