"""Tables of results, for a terminal and as Markdown, CSV and LaTeX. Names are escaped in each."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import isnan, nan
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ..datasets.transforms.corruptions import BENCHMARK
from .summary import compute_mean, select_averaged_domains

_PAPER_HEADINGS = 'Gauss Shot Impul Defoc Glass Motn Zoom Snow Frost Fog Brit Contr Elast Pixel Jpeg'
_SHORT_NAMES = dict(zip(BENCHMARK, _PAPER_HEADINGS.split(), strict=True))
METRIC_NAMES = {'mAP': 'COCO mAP', 'AP50': 'COCO AP50', 'AP75': 'COCO AP75', 'VOC_AP50': 'VOC2007 AP50'}
_LATEX_ESCAPES = {'\\': r'\textbackslash{}', '~': r'\textasciitilde{}', '^': r'\textasciicircum{}', '±': r'$\pm$'} | {
    '<': r'\textless{}',
    '>': r'\textgreater{}',
    '|': r'\textbar{}',
    '[': '{[}',
    '*': '{*}',
    **{character: '\\' + character for character in '&%$#_{}'},
}


class Row(NamedTuple):
    """A value of None is an empty cell, and NaN is an undefined score."""

    name: str
    values: Sequence[float | None]
    stds: Sequence[float | None] = ()


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[Row]
    decimals: int = 1

    def to_grid(self) -> list[list[str]]:
        """The header row and then each row, as text."""
        body = (
            [row.name, *(_format_cell(value, std, self.decimals) for value, std in zip_longest(row.values, row.stds))]
            for row in self.rows
        )
        return [['', *self.columns], *body]

    def show(self, console: Console) -> None:
        """Print the table, transposed if the terminal is too narrow for it."""
        grid = self.to_grid()
        width = sum(max(map(len, column)) + 1 for column in zip(*grid, strict=True))
        if console.is_terminal and width > console.width:
            grid = [list(column) for column in zip(*grid, strict=True)]
        table = RichTable(box=box.SIMPLE_HEAD, padding=(0, 0 if len(grid[0]) > 10 else 1), show_edge=False)
        for index, heading in enumerate(grid[0]):
            table.add_column(Text(heading), justify='right' if index else 'left', no_wrap=True)
        for cells in grid[1:]:
            table.add_row(*map(Text, cells))
        console.print(Text(f'\n{self.title}', 'bold'), soft_wrap=True)
        (console if console.is_terminal else Console(file=console.file, width=10_000)).print(table)

    def to_markdown(self) -> str:
        header, *body = ('| ' + ' | '.join(map(escape_markdown, cells)) + ' |' for cells in self.to_grid())
        return '\n'.join(
            [f'## {escape_markdown(self.title)}', '', header, '|---|' + '---:|' * len(self.columns), *body]
        )

    def to_csv(self) -> str:
        """A line of (table, row, column, value, std) for each cell. An undefined value is an empty field."""
        output = io.StringIO()
        csv.writer(output).writerows(
            (
                *map(_escape_csv, (self.title, row.name, column)),
                None if isnan(value) else round(value, 4),
                std and round(std, 4),
            )
            for row in self.rows
            for column, value, std in zip_longest(self.columns, row.values, row.stds)
            if value is not None
        )
        return output.getvalue()

    def to_latex(self) -> str:
        header, *body = (' & '.join(map(_escape_latex, cells)) + r' \\' for cells in self.to_grid())
        start = [
            r'\begin{table}',
            rf'\caption{{{_escape_latex(self.title)}}}',
            rf'\begin{{tabular}}{{l{"r" * len(self.columns)}}}',
        ]
        return '\n'.join([*start, r'\hline', header, r'\hline', *body, r'\hline', r'\end{tabular}', r'\end{table}'])


def escape_markdown(text: str) -> str:
    return re.sub(r'([\\`*_\[\]<>|&#!~$])', r'\\\1', ' '.join(text.split()))


def _escape_csv(text: str) -> str:
    """A spreadsheet would evaluate a cell that starts like a formula."""
    return "'" + text if text.lstrip().startswith(('=', '+', '-', '@')) else text


def _escape_latex(text: str) -> str:
    return ''.join(_LATEX_ESCAPES.get(character, character) for character in ' '.join(text.split()))


def _format_cell(value: float | None, std: float | None, decimals: int) -> str:
    if value is None:
        return ''
    if isnan(value):
        return 'undefined'
    return f'{value:.{decimals}f}' + ('' if std is None else f' ± {std:.{decimals}f}')


def to_cell_value(score: float | None) -> float:
    """Convert a stored score, which is None without ground truth, to a `Row` value."""
    return nan if score is None else score


def build_domain_table(runs: Mapping[str, dict[str, Any]], metric: str) -> Table:
    """The paper's layout: a column for each domain, then their mean, and a row for each run."""
    domains = list(dict.fromkeys(name for run in runs.values() for name in run['domains']))
    averaged = set().union(*(select_averaged_domains(run['domains']) for run in runs.values()))

    def build_row(name: str, values: Mapping[str, Any], stds: Mapping[str, Any], mean: float | None = None) -> Row:
        if mean is None and averaged <= values.keys():
            mean = to_cell_value(compute_mean(values[domain] for domain in averaged))
        cells = [to_cell_value(values[domain]) if domain in values else None for domain in domains]
        if len(domains) == 1:
            return Row(name, cells, [stds.get(domains[0], {}).get(metric)])
        return Row(name, [*cells, mean], [stds.get(domain, {}).get(metric) for domain in (*domains, '')])

    rows: dict[str, Row] = {}
    published: dict[str, Row] = {}
    for name, run in runs.items():
        by_domain = run['domains']
        if frozen := {domain: scores['frozen'][metric] for domain, scores in by_domain.items() if 'frozen' in scores}:
            label = 'frozen' if len(runs) == 1 and name != 'frozen' else f'{name}, unadapted'
            rows[label] = build_row(label, frozen, {})
        stds = {domain: scores.get('std', {}) for domain, scores in by_domain.items()} | {'': run.get('std', {})}
        rows[name] = build_row(name, {domain: scores[metric] for domain, scores in by_domain.items()}, stds)
        paper = run.get('published') or {}
        for method, values in paper.get(metric, {}).items():
            mean = values.get('mean') if averaged >= values.keys() - {'mean'} else None
            label = f'{method} (published, {paper["note"]})' if 'note' in paper else f'{method} (published)'
            published[label] = build_row(label, values, {}, mean)
    columns = [_SHORT_NAMES.get(domain, domain) if len(domains) > 4 else domain for domain in domains]
    return Table(METRIC_NAMES[metric], columns + ['Avg'] * (len(domains) > 1), [*rows.values(), *published.values()])


def build_class_table(runs: Mapping[str, dict[str, Any]]) -> Table:
    """A row for each class, with its AP averaged over the domains that have ground truth for it."""
    precisions: dict[str, dict[str, list[float]]] = {}
    for name, run in runs.items():
        for scores in select_averaged_domains(run['domains']).values():
            for class_name, class_scores in scores['classes'].items():
                if class_scores:
                    precisions.setdefault(class_name, {}).setdefault(name, []).append(class_scores['AP'])
    rows = [
        Row(class_name, [compute_mean(by_run.get(name, ())) for name in runs])
        for class_name, by_run in precisions.items()
    ]
    return Table('COCO AP for each class', list(runs), rows)


def build_robustness_table(runs: Mapping[str, dict[str, Any]], metric: str) -> Table:
    rows = [
        Row(name, [to_cell_value(run[key][metric]) for key in ('mPC', 'rPC')])
        for name, run in runs.items()
        if 'rPC' in run
    ]
    return Table(f'Robustness, {METRIC_NAMES[metric]}', ['mPC', 'rPC (%)'], rows)
