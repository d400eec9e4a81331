"""Aggregates the scores of domains and seeds into the content of `results.json`."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from ..datasets.transforms.corruptions import BENCHMARK, CLEAN

RESULTS, SCORES = 'results.json', 'scores.json'  # the files of a run, and of each domain in it
METRICS = ('mAP', 'AP50', 'AP75', 'VOC_AP50')
Scores = dict[str, Any]


def compute_mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are defined, or None if there are none."""
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def compute_std(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return stdev(defined) if len(defined) > 1 else None


def _average_metrics(scores: Sequence[Scores]) -> Scores:
    return {key: compute_mean(entry[key] for entry in scores) for key in METRICS}


def aggregate_seeds(runs: Sequence[Scores]) -> Scores:
    """One domain's mean scores and, with several seeds, their standard deviation and each seed's scores."""
    aggregate = {key: value for key, value in runs[0].items() if key not in ('curves', 'seed')}
    if 'frozen' in aggregate:
        aggregate['frozen'] = aggregate_seeds([run['frozen'] for run in runs])
    if len(runs) == 1:
        return aggregate
    aggregate |= _average_metrics(runs)
    aggregate |= {key: fmean(run[key] for run in runs) for key in ('seconds', 'pseudo_labels') if key in aggregate}
    aggregate['classes'] = {
        name: scores and {key: fmean(run['classes'][name][key] for run in runs) for key in scores}
        for name, scores in aggregate['classes'].items()
    }
    for key, value in aggregate.get('metrics', {}).items():  # the values of the user's own metrics
        if isinstance(value, int | float):
            aggregate['metrics'] = aggregate['metrics'] | {key: compute_mean(run['metrics'].get(key) for run in runs)}
    aggregate['std'] = {key: compute_std(run[key] for run in runs) for key in METRICS}
    aggregate['seeds'] = [{key: run[key] for key in METRICS} for run in runs]
    return aggregate


def select_averaged_domains(domains: dict[str, Scores]) -> dict[str, Scores]:
    """The domains that a mean covers: all except the clean one of a corruption benchmark."""
    return {name: scores for name, scores in domains.items() if scores['corruption'] != CLEAN} or domains


def aggregate_domains(domains: dict[str, Scores]) -> Scores:
    """The mean over domains with ground truth, and mPC and rPC as in mmdet's robustness benchmark."""
    averaged = list(select_averaged_domains(domains).values())
    summary: Scores = dict(mean=_average_metrics(averaged))
    if seeds := [
        _average_metrics(seed) for seed in zip(*(scores.get('seeds', ()) for scores in averaged), strict=True)
    ]:
        summary['std'] = {key: compute_std(seed[key] for seed in seeds) for key in METRICS}
    if corrupted := [scores for scores in averaged if scores['corruption'] in BENCHMARK]:
        summary['mPC'] = _average_metrics(corrupted)
        if clean := [scores for scores in domains.values() if scores['corruption'] == CLEAN]:
            summary['rPC'] = {
                key: 100 * summary['mPC'][key] / value if value else None
                for key, value in _average_metrics(clean).items()
            }
    return summary


def group_notes(domains: dict[str, Scores], topic: str = 'adaptation') -> list[str]:
    """A line of `DOMAINS: NOTES` for each distinct text, since the domains of one stream share their notes.

    Args:
        domains: The `domains` of `results.json`.
        topic: `adaptation` for what the method did, or `scores` for what limits the scores.
    """
    names_by_text: dict[str, list[str]] = {}
    for name, scores in domains.items():
        if notes := (scores if topic == 'scores' else scores[topic]).get('notes'):
            names_by_text.setdefault(' '.join(notes), []).append(name)
    return [f'{", ".join(names)}: {text}' for text, names in names_by_text.items()]
