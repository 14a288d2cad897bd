"""A model summary that renders as plain text and as HTML."""

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

_WIDTH = 100
_MAX_ROWS = 60
_MIN_P_VALUE = 2e-16  # smaller ones print as this bound
# The classes that make MathJax 2 and 3 skip an element, in Jupyter and in exported pages.
_MATHJAX_IGNORE_CLASSES = "tex2jax_ignore mathjax_ignore"


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """A report that prints as text, and as HTML in a notebook.

    Attributes:
        title: The heading.
        facts: Scalar results by name.
        tables: Tables by name, with every row at full precision. Printing shows up to 60 rows each.
            It labels the column "statistic" with the table's `attrs["statistic"]`, such as "F".
        notes: Paragraphs printed after the tables.
    """

    title: str
    facts: dict[str, object]
    tables: dict[str, pd.DataFrame]
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        width = max(map(len, self.facts), default=0)
        heading = [self.title, "=" * min(len(self.title), _WIDTH)]
        facts = [f"{name:<{width}}  {_format_value(value)}" for name, value in self.facts.items()]
        blocks = [heading + facts]
        blocks += [
            [name, *_align_text_rows(_format_cells(table))]
            for name, table in self._get_nonempty_tables()
        ]
        blocks += [textwrap.wrap(note, _WIDTH, break_long_words=False) for note in self.notes]
        return "\n\n".join("\n".join(lines) for lines in blocks)

    def _repr_html_(self) -> str:
        facts = [
            _format_html_row([name, _format_value(value)], "left")
            for name, value in self.facts.items()
        ]
        parts = [f"<p><strong>{_escape_html(self.title)}</strong></p>"]
        parts.append(f"<table><tbody>{''.join(facts)}</tbody></table>")
        for name, table in self._get_nonempty_tables():
            header, *rows = _format_cells(table)
            parts.append(
                f"<p><strong>{_escape_html(name)}</strong></p>"
                f"<table><thead>{_format_html_row(header, 'right', 'th')}</thead>"
                f"<tbody>{''.join(_format_html_row(row, 'right') for row in rows)}</tbody></table>"
            )
        parts += [f"<p>{_escape_html(note)}</p>" for note in self.notes]
        return f'<div class="{_MATHJAX_IGNORE_CLASSES}">\n' + "\n".join(parts) + "\n</div>"

    def _get_nonempty_tables(self) -> list[tuple[str, pd.DataFrame]]:
        return [(name, table) for name, table in self.tables.items() if not table.empty]


def _format_value(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e5 <= abs(float(value)) < 1e9 else f"{value:.5g}"
    if isinstance(value, tuple):
        return " ".join(map(_format_value, value))
    return str(value)


def _format_cell(column: object, value: Any) -> str:
    if pd.isna(value) is True:
        return ""
    is_below_bound = column == "p_value" and value < _MIN_P_VALUE
    return f"<{_MIN_P_VALUE:g}" if is_below_bound else _format_value(value)


def _format_cells(table: pd.DataFrame) -> list[list[str]]:
    """Return the header and rows as strings, each label first. Missing values are empty."""
    index_header = " ".join(str(name) for name in table.index.names if name is not None)
    headers = (table.attrs.get(name, name) if name == "statistic" else name for name in table)
    rows = [[index_header, *map(_format_value, headers)]]
    for label, *values in table.head(_MAX_ROWS).itertuples(name=None):
        rows.append([_format_value(label), *map(_format_cell, table.columns, values)])
    if len(table) > _MAX_ROWS:
        rows.append([f"... {len(table) - _MAX_ROWS:,} more", *[""] * table.shape[1]])
    return rows


def _align_text_rows(rows: list[list[str]]) -> list[str]:
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in rows
    ]


def _format_html_row(row: list[str], align: str, tag: str = "td") -> str:
    cells = "".join(f'<{tag} style="text-align:{align}">{_escape_html(c)}</{tag}>' for c in row[1:])
    return f'<tr><th style="text-align:left">{_escape_html(row[0])}</th>{cells}</tr>'


def _escape_html(text: str) -> str:
    # Some front ends ignore the MathJax classes, but none matches delimiters in separate elements.
    return html.escape(text).replace("$", "<span>&#36;</span>").replace("\\", "<span>&#92;</span>")
