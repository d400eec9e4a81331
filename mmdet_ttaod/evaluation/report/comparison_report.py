"""The report of `ttaod run --baseline`: what adaptation changed and what it cost. It has no labels to score."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.errors import require
from ...utils.storage import read_json
from ..comparison_log import (
    MATCH_IOU,
    SIDES,
    ImageRecord,
    count_boxes,
    get_picture_path,
    read_comparison_log,
    select_most_changed,
)
from ..tables import Row, Table
from .document import Report, to_data_url
from .plots import plot_timeline

_CHANGE_KEYS = ('kept', 'gained', 'lost')
_TIMELINE_BIN_COUNT = 100
# The counts of `Adapter.adapt_step` that are bookkeeping, and not an action of the method.
_BOOKKEEPING = ('images', 'batches', 'passes', 'symptom', 'tiles')
_ACTION_NAMES = {
    'corrected': 'filter for {} images',
    'fallbacks': 'filter for {} images switched off',
    'trials': 'trial passes',
    'tiled': 'tiled images',
    'rescored': 'rescored images',
    'steps': 'optimizer steps',
    'non_finite_steps': 'dropped non-finite steps',
    'pseudo_labels': 'pseudo-labels',
    'hallucinated': 'hallucinated images',
}


class _Totals:
    """Accumulates the batches of a comparison log."""

    def __init__(self) -> None:
        self.by_class: dict[int, Counter[str]] = defaultdict(Counter)
        self.counts: Counter[str] = Counter()  # includes the seconds
        self.most_changed: list[ImageRecord] = []
        self.changed_count = 0
        self.boxes: list[list[int]] = []  # for each image: kept, gained, lost
        self.actions: dict[str, list[tuple[int, int, float]]] = defaultdict(list)  # (start, end, count) of a batch

    def add_batch(self, batch: dict[str, Any]) -> None:
        start = len(self.boxes)
        for record in batch['images']:
            self.boxes.append([count_boxes(record, key) for key in _CHANGE_KEYS])
            self.changed_count += any(self.boxes[-1][1:])
            for key in _CHANGE_KEYS:
                for label, count in record[key]:
                    self.by_class[label][key] += count
        self.most_changed = select_most_changed([*self.most_changed, *batch['images']])
        self.counts.update({key: batch[key] for key in ('seconds', 'frozen_seconds')})
        self.counts['passes'] += batch['counts'].get('passes', len(batch['images']))
        for key, count in batch['counts'].items():
            kind, _, argument = key.partition('/')
            if kind not in _BOOKKEEPING and batch['images']:
                name = _ACTION_NAMES[kind].format(argument) if kind in _ACTION_NAMES else key.replace('_', ' ')
                self.actions[name].append((start, len(self.boxes), count))


def build_comparison_report(work_dir: Path) -> Report:
    class_names, batches = read_comparison_log(work_dir)
    totals = _Totals()
    for batch in batches:
        totals.add_batch(batch)
    require(totals.boxes, f'The run in {work_dir} has not finished any image.')
    examples = [_build_example(work_dir, record, class_names) for record in totals.most_changed]
    return Report(
        summary=_summarize(work_dir, totals),
        tables=[_build_class_table(totals, class_names), _build_action_table(totals), _build_cost_table(totals)],
        template='comparison.html.jinja',
        context=dict(examples=examples, timeline=to_data_url(_plot_totals(totals), 'png')),
    )


def _summarize(work_dir: Path, totals: _Totals) -> list[str]:
    path = work_dir / 'summary.json'
    run = read_json(path) if path.is_file() else {}
    kept, gained, lost = np.sum(totals.boxes, 0)
    return [
        f'{run["method"]} on {run["detector"]}, compared with the frozen detector.'
        if run
        else 'The run is unfinished.',
        'These images have no labels, so accuracy was not measured. A gained box can be an object or a false positive, '
        'and a lost box can be either too. Judge by the pictures, or label some images and use ttaod test --baseline.',
        f'The boxes changed in {totals.changed_count} of {len(totals.boxes)} images: {gained} gained, {lost} lost and '
        f'{kept} kept. A box is kept if both models have it, with the same class and an IoU of at least {MATCH_IOU}.',
        *run.get('adaptation', {}).get('notes', ()),
    ]


def _build_class_table(totals: _Totals, class_names: Sequence[str]) -> Table:
    rows = []
    for label, name in enumerate(class_names):
        kept, gained, lost = (totals.by_class[label][key] for key in _CHANGE_KEYS)
        rows.append(Row(name, [kept + lost, kept + gained, gained, lost]))
    rows.sort(key=lambda row: -sum(filter(None, row.values[2:])))
    return Table('Boxes for each class', ['frozen', 'adapted', 'gained', 'lost'], rows, decimals=0)


def _build_action_table(totals: _Totals) -> Table:
    rows = [
        Row(name, [sum(count for *_, count in spans), spans[0][0] + 1, spans[-1][1]])
        for name, spans in totals.actions.items()
    ]
    return Table('What was switched on, and when', ['count', 'from image', 'to image'], rows, decimals=0)


def _build_cost_table(totals: _Totals) -> Table:
    image_count, (seconds, frozen_seconds) = (
        len(totals.boxes),
        (totals.counts[key] for key in ('seconds', 'frozen_seconds')),
    )
    ratio, passes = seconds / frozen_seconds if frozen_seconds else None, totals.counts['passes'] / image_count
    rows = [
        Row('seconds per image', [frozen_seconds / image_count, seconds / image_count, ratio]),
        Row('forward passes per image', [1, passes, passes]),
    ]
    return Table('Cost', ['frozen', 'adapted', 'ratio'], rows, decimals=3)


def _plot_totals(totals: _Totals) -> bytes:
    """Average the boxes and the actions over equal parts of the stream."""
    image_count = len(totals.boxes)
    edges = np.linspace(0, image_count, min(image_count, _TIMELINE_BIN_COUNT) + 1).round().astype(int)

    def average_bins(per_image: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_image, edges[:-1]) / np.diff(edges)

    rates = {}
    for name, spans in totals.actions.items():
        per_image = np.zeros(image_count)
        for start, end, count in spans:
            per_image[start:end] = count / (end - start)
        rates[name] = average_bins(per_image)
    kept, gained, lost = map(average_bins, np.transpose(totals.boxes))
    return plot_timeline(edges, dict(frozen=kept + lost, adapted=kept + gained), rates)


def _build_example(work_dir: Path, record: ImageRecord, class_names: Sequence[str]) -> dict[str, Any]:
    changes = [
        f'{key} ' + ', '.join(f'{count} × {class_names[label]}' for label, count in record[key])
        for key in ('gained', 'lost')
        if record[key]
    ]
    pictures = [
        (f'{side}, boxes: {count_boxes(record, "kept", key)}', to_data_url(path.read_bytes(), 'jpeg'))
        for side, key in zip(SIDES, ('lost', 'gained'), strict=True)
        if (path := get_picture_path(work_dir, record['id'], side)).is_file()
    ]
    return dict(name=record['name'], changes='; '.join(changes), pictures=pictures)
