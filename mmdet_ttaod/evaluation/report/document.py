"""A report's content, and its four output formats."""

import base64
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from ...utils.errors import require
from ...utils.storage import check_overwritable, write_text
from ..tables import Table, escape_markdown

_MARKER = 'Written by ttaod report'
# How a report of each format starts, with or without the marker, which version 0.1 did not write.
_SIGNATURES = {
    'md': rf'<!-- {_MARKER} -->|# Adaptation report\n\n- .* images in \d+ domains, protocol ',
    'csv': r'table,row,column,value,std\r\n',
    'tex': rf'% {_MARKER}|\\begin{{table}}\n\\caption{{(COCO|VOC2007) \w+}}\n\\begin{{tabular}}{{lr+}}\n\\hline\n & ',
    'html': r'<!doctype html>\n(.*\n){4}.*img-src data:.*\n<title>Adaptation report</title>',
}


def check_report_paths(directory: Path) -> None:
    """Raise `InputError` if a report in `directory` would replace a file that is not an earlier report."""
    require(directory.is_dir() or not directory.exists(), f'--out must be a directory; {directory} is a file.')
    for suffix, signature in _SIGNATURES.items():
        check_overwritable(directory / f'report.{suffix}', partial(_starts_with, signature))


def _starts_with(pattern: str, path: Path) -> bool:
    with path.open('rb') as file:
        return bool(re.match(pattern.encode(), file.read(8192)))


def to_data_url(content: bytes, image_format: str) -> str:
    return f'data:image/{image_format};base64,{base64.b64encode(content).decode()}'


@dataclass
class Report:
    """The content of a report. All strings are plain text, and each format escapes them.

    Args:
        summary: The sentences at the top.
        tables: The tables of every format. Empty ones are left out.
        template: The name of the HTML template.
        context: The template's other variables.
    """

    summary: list[str]
    tables: list[Table]
    template: str
    context: dict[str, Any]

    def write(self, directory: Path) -> list[Path]:
        tables = [table for table in self.tables if table.rows]
        environment = Environment(loader=PackageLoader('mmdet_ttaod', 'evaluation/report'), autoescape=True)
        summary = '\n'.join(f'- {escape_markdown(line)}' for line in self.summary)
        markdown = [f'<!-- {_MARKER} -->\n# Adaptation report', summary, *(table.to_markdown() for table in tables)]
        texts = {
            'md': '\n\n'.join(markdown) + '\n',
            'csv': 'table,row,column,value,std\r\n' + ''.join(table.to_csv() for table in tables),
            'tex': f'% {_MARKER}\n' + '\n\n'.join(table.to_latex() for table in tables) + '\n',
            'html': environment.get_template(self.template).render(self.context, summary=self.summary, tables=tables),
        }
        for suffix, text in texts.items():
            write_text(directory / f'report.{suffix}', text)
        return [directory / f'report.{suffix}' for suffix in texts]
