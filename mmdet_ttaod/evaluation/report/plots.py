"""The report's figures, as PNG."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from ..tables import Table

_STYLE: Any = {'text.parse_math': False, 'axes.spines.top': False, 'axes.spines.right': False, 'legend.frameon': False}


def _encode_png(figure: Figure) -> bytes:
    output = io.BytesIO()
    figure.savefig(output, format='png', dpi=90)
    return output.getvalue()


@rc_context(_STYLE)
def plot_gains(gains: Table) -> bytes:
    figure = Figure((min(3 + 0.7 * len(gains.columns), 14), 3.4), layout='constrained')
    axes, width = figure.subplots(), 0.8 / len(gains.rows)
    for index, row in enumerate(gains.rows):
        axes.bar(
            np.arange(len(row.values)) - 0.4 + (index + 0.5) * width, np.array(row.values, float), width, label=row.name
        )
    axes.axhline(0, color='black', linewidth=0.8)
    axes.set_xticks(range(len(gains.columns)), gains.columns, rotation=30, ha='right')
    axes.set_title(gains.title)
    figure.legend(loc='outside lower center')
    return _encode_png(figure)


@rc_context(_STYLE)
def plot_curves(runs: Mapping[str, dict[str, Any]]) -> bytes:
    figure = Figure((12.5, 3.2), layout='constrained')
    accuracy, precision, labels = figure.subplots(1, 3)
    for index, (name, curves) in enumerate(runs.items()):
        style = dict(color='gray' if name == 'frozen' else f'C{index}', label=name)
        accuracy.plot(curves['part_ends'], np.array(curves['part_mAP'], float), marker='.', **style)
        if any(curves.get('part_pseudo_labels', ())):
            labels.plot(curves['part_ends'], curves['part_pseudo_labels'], marker='.', **style)
        precision.plot(np.linspace(0, 1, len(curves['precision_at_recall'])), curves['precision_at_recall'], **style)
    accuracy.set(title='mAP of each part of the stream', xlabel='images seen')
    labels.set(title='Pseudo-labels for each image', xlabel='images seen', ylim=(0, None), visible=bool(labels.lines))
    precision.set(title='Precision at IoU 0.5, mean over classes', xlabel='recall', ylim=(0, 1.02))
    figure.legend(handles=accuracy.lines, loc='outside lower left', ncols=4)
    return _encode_png(figure)


@rc_context(_STYLE)
def plot_timeline(edges: np.ndarray, boxes: Mapping[str, np.ndarray], actions: Mapping[str, np.ndarray]) -> bytes:
    """Plot per-image rates over the parts of a stream.

    Args:
        edges: (N + 1,) image counts at which the parts start and end.
        boxes: (N,) boxes per image, for each model.
        actions: (N,) counts per image, for each action of the method. Each is shaded relative to its maximum.
    """
    heights = [2.2, 0.3 * len(actions) + 0.1] if actions else [2.2]
    figure = Figure((12.5, sum(heights) + 1), layout='constrained')
    axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for name, values in boxes.items():
        axes[0].stairs(
            values, edges, baseline=None, label=name, color='gray' if name == 'frozen' else 'C0', linewidth=2
        )
    axes[0].set(title='Boxes per image', xlim=(0, edges[-1]), ylim=(0, None))
    axes[0].legend(ncols=2)
    if actions:
        shades = np.array([values / (values.max() or 1) for values in actions.values()])
        axes[1].pcolormesh(
            edges, range(len(actions) + 1), np.ma.masked_equal(shades, 0), cmap='Blues', vmin=-0.3, vmax=1.2
        )
        axes[1].set_yticks(np.arange(len(actions)) + 0.5, list(actions))
        axes[1].hlines(range(1, len(actions)), 0, edges[-1], 'white', linewidth=3)
        axes[1].set(title='What was switched on (darker: more often)', ylim=(len(actions), 0))
    axes[-1].set_xlabel('images seen')
    axes[-1].locator_params('x', integer=True)
    return _encode_png(figure)
