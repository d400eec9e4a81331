"""The report over finished runs of `ttaod test`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...utils.errors import require
from ...utils.storage import FORMAT_VERSION, read_json
from ..summary import RESULTS, SCORES, Scores, group_notes
from ..tables import (
    METRIC_NAMES,
    Row,
    Table,
    build_class_table,
    build_domain_table,
    build_robustness_table,
    to_cell_value,
)
from .document import Report, to_data_url
from .plots import plot_curves, plot_gains

Run = dict[str, Any]  # the content of results.json, and `work_dir`
_PICTURES = {'examples.jpg': 'the last images', 'memory.jpg': "the memory's crops", 'hallucinated.jpg': 'hallucination'}


def build_benchmark_report(work_dirs: Sequence[Path], metric: str | None) -> Report:
    runs = _read_runs(work_dirs)
    metric = metric or next(iter(runs.values()))['metric']
    domains = list(dict.fromkeys(domain for run in runs.values() for domain in run['domains']))
    gains = _build_gain_table(runs, domains, metric)
    notes = [f'{name} on {note}' for name, run in runs.items() for note in group_notes(run['domains'])]
    return Report(
        summary=[_describe_run(name, run) for name, run in runs.items()]
        + [f'{name} on {note}' for name, run in runs.items() for note in group_notes(run['domains'], 'scores')],
        tables=[build_domain_table(runs, metric), gains, build_robustness_table(runs, metric), build_class_table(runs)],
        template='benchmark.html.jinja',
        context=dict(
            notes=notes,
            gains=gains.rows and to_data_url(plot_gains(gains), 'png'),
            domains=[_build_domain_section(domain, runs) for domain in domains],
        ),
    )


def _read_runs(work_dirs: Sequence[Path]) -> dict[str, Run]:
    """Name each run by its method, and also by its directory if the method occurs twice."""
    runs: list[Run] = []
    for work_dir in work_dirs:
        require(
            (work_dir / RESULTS).is_file(),
            f'{work_dir} has no {RESULTS} and no baseline. Name a finished run of `ttaod test`, '
            'or a run of `ttaod run --baseline`.',
        )
        run = read_json(work_dir / RESULTS)
        require(
            isinstance(run, dict) and 'domains' in run and run.get('format_version') in range(1, FORMAT_VERSION + 1),
            f'{work_dir / RESULTS} was not written by `ttaod test` of this version or an earlier one.',
        )
        runs.append(dict(run, work_dir=work_dir))
    counts = Counter(run['method'] for run in runs)
    return {run['method'] + (f' ({run["work_dir"]})' if counts[run['method']] > 1 else ''): run for run in runs}


def _describe_run(name: str, run: Run) -> str:
    settings, image_count = run['settings'], sum(scores['images'] for scores in run['domains'].values())
    return (
        f'{name}: {run["detector"]} on {settings["data"]["path"] or "the data set of its config"}, {image_count} '
        f'images in {len(run["domains"])} domains, protocol {settings["protocol"]}, seed {run["seed"]}. '
        f'{run["note"] or ""}'
    )


def _get_conditions(run: Run, scores: Scores) -> list[Any]:
    """What the frozen detector's scores on a domain depend on, apart from its weights, the data's path and the seed."""
    settings = run['settings']
    detector, data = settings['model']['detector'], settings['data']
    return [
        run['detector'],
        data.get('images') and Path(data['images']).resolve(),
        detector.get('resize'),
        data.get('prompts') or {},
        settings.get('dataset'),
        scores['severity'] and settings.get('corruption_jpeg_quality'),
        [scores[key] for key in ('digest', 'corruption', 'severity')],
        scores.get('max_detections', 100),
    ]


def _has_same_weights(run: Run, other: Run) -> bool:
    first, second = run['settings'], other['settings']
    if 'fingerprint' in first and 'fingerprint' in second:  # Version 0.1 recorded only the paths.
        return first['fingerprint'] == second['fingerprint']
    detectors = first['model']['detector'], second['model']['detector']
    return all(detectors[0].get(key) == detectors[1].get(key) for key in ('checkpoint', 'pretrained'))


def _has_same_data_path(run: Run, other: Run) -> bool:
    """A copy elsewhere may have equal labels and other pixels. A file and the directory that holds it are the same."""
    first, second = (Path(entry['settings']['data']['path'] or '').resolve() for entry in (run, other))
    return first.is_relative_to(second) or second.is_relative_to(first)


def _find_baseline(run: Run, scores: Scores, runs: Sequence[Run]) -> Scores | None:
    """The frozen scores on the same images: the run's own, else any run's, preferably with the same seed."""
    if 'frozen' in scores:
        return scores['frozen']
    conditions = _get_conditions(run, scores)
    runs = [other for other in runs if _has_same_weights(run, other) and _has_same_data_path(run, other)]
    for other in sorted(runs, key=lambda other: other['seed'] != run['seed']):
        for other_scores in other['domains'].values():
            baseline = other_scores if other['method'] == 'frozen' else other_scores.get('frozen')
            if baseline and _get_conditions(other, other_scores) == conditions:
                return baseline
    return None


def _build_gain_table(runs: dict[str, Run], domains: list[str], metric: str) -> Table:
    def compute_gain(run: Run, domain: str) -> float | None:
        scores = run['domains'].get(domain)
        baseline = scores and _find_baseline(run, scores, list(runs.values()))
        return to_cell_value(scores[metric]) - to_cell_value(baseline[metric]) if baseline else None

    rows = [
        Row(name, [compute_gain(run, domain) for domain in domains])
        for name, run in runs.items()
        if run['method'] != 'frozen'
    ]
    rows = [row for row in rows if any(value is not None for value in row.values)]
    return Table(f'Gain over frozen, {METRIC_NAMES[metric]}', domains, rows)


def _build_domain_section(domain: str, runs: dict[str, Run]) -> dict[str, Any]:
    """The curves and pictures of a domain's first seed."""
    curves, pictures = {}, []
    for name, run in runs.items():
        if domain not in run['domains']:
            continue
        directory = run['work_dir'] / run['domains'][domain]['folder']
        require(
            run['work_dir'].resolve() in directory.resolve().parents,
            f'{run["work_dir"] / RESULTS} names the directory {directory}, which is outside the run.',
        )
        scores = read_json(directory / SCORES)
        if 'frozen' in scores:
            curves['frozen'] = scores['frozen']['curves']
        curves[name] = scores['curves']
        for file_name, caption in _PICTURES.items():
            if (directory / file_name).is_file():
                pictures.append((f'{name}: {caption}', to_data_url((directory / file_name).read_bytes(), 'jpeg')))
    return dict(name=domain, curves=to_data_url(plot_curves(curves), 'png'), pictures=pictures)
