"""Report elements (text, tables, plots and galleries) and their text formats."""

import dataclasses
import html
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from rankmatch_jax.metrics import HIGHER_IS_BETTER

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "−": "$-$",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "*": "{*}",
    "[": "{[}",
    "]": "{]}",
}
_LATEX_DOCUMENT = r"""\documentclass{article}
\begin{document}
\begin{table}
\centering\scriptsize
%s\par\smallskip %s
\caption{Test results.}
\end{table}
\end{document}
"""


def escape_latex(text: str) -> str:
    """Escapes `text`, and replaces characters that plain LaTeX cannot typeset by `?`."""
    return re.sub(r"[^ -~À-ÏÑ-Ýß-ïñ-ýÿ]", "?", text.translate(str.maketrans(_LATEX_ESCAPES)))


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of formatted cells.

    Attributes:
      name: The stem of the exported files.
      caption: The text above the table.
      rows: The header, then the body.
      bold_cells: The (row, column) indices of the best values.
      is_collapsed: Whether the page initially shows only the caption.
      notes: The protocol differences that a dagger in a cell refers to.
      combined_title: The table's title in `combined.tex`; if empty, it is not included there.
    """

    name: str
    caption: str
    rows: Sequence[Sequence[str]]
    bold_cells: frozenset[tuple[int, int]] = frozenset()
    is_collapsed: bool = False
    notes: Sequence[str] = ()
    combined_title: str = ""

    def _format_cells(
        self, escape_cell: Callable[[str], str], bold_template: str
    ) -> list[list[str]]:
        cells = [[escape_cell(" ".join(cell.split())) for cell in row] for row in self.rows]
        for row, column in self.bold_cells:
            cells[row][column] = bold_template % cells[row][column]
        return cells

    def to_markdown(self) -> str:
        def escape_cell(cell: str) -> str:
            return re.sub(r"([\\|*`\[]|\b_|_\b)", r"\\\1", html.escape(cell, quote=False))

        header, *body = self._format_cells(escape_cell, "**%s**")
        return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])

    def to_latex_rows(self) -> list[str]:
        rows = self._format_cells(escape_latex, r"\textbf{%s}")
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        return [header, r"\hline", *body]

    def to_latex(self) -> str:
        return _wrap_in_tabular(self.to_latex_rows(), len(self.rows[0]))


def _wrap_in_tabular(lines: Sequence[str], column_count: int) -> str:
    begin = rf"\begin{{tabular}}{{l{'r' * (column_count - 1)}}}"
    return "\n".join([begin, r"\hline", *lines, r"\hline", r"\end{tabular}", ""])


def format_protocol_notes(notes: Iterable[str]) -> str:
    """Returns the footnote for published results whose protocol differs, or an empty string."""
    text = "; ".join(dict.fromkeys(notes))
    return f" † The protocol differs: {text}." if text else ""


def format_combined_latex(tables: Sequence[Table]) -> str:
    """Returns a LaTeX document that needs no package, with `tables` as blocks of one table."""
    column_count, lines = max(len(table.rows[0]) for table in tables), []
    for table in tables:
        title = rf"\textit{{{escape_latex(table.combined_title)}}}"
        lines += [r"\hline", rf"\multicolumn{{{column_count}}}{{l}}{{{title}}} \\"]
        lines += table.to_latex_rows()
    footnote = "Cells are the mean ± the standard deviation over runs."
    footnote += format_protocol_notes(note for table in tables for note in table.notes)
    return _LATEX_DOCUMENT % (_wrap_in_tabular(lines[1:], column_count), escape_latex(footnote))


@dataclasses.dataclass(frozen=True)
class Plot:
    """A figure, which is exported as `<name>.pdf`."""

    name: str
    caption: str
    figure: Figure


class Tile(NamedTuple):
    """One sample of a gallery. Each of `values` is a target's name, label and prediction."""

    image: np.ndarray | None
    name: str
    note: str = ""
    values: Sequence[tuple[str, float, float]] = ()


@dataclasses.dataclass(frozen=True)
class Gallery:
    """A grid of samples. With `has_bars`, values in [0, 1] are also drawn as bars."""

    caption: str
    tiles: Sequence[Tile]
    has_bars: bool = False


@dataclasses.dataclass(frozen=True)
class PreformattedText:
    """Text that is shown with its line breaks and indentation."""

    lines: Sequence[str]


ReportElement = str | Table | Plot | Gallery | PreformattedText


@dataclasses.dataclass(frozen=True)
class Section:
    """A titled list of elements. `csv_files` are rows by file stem, exported but not shown."""

    title: str
    elements: Sequence[ReportElement]
    csv_files: Mapping[str, Sequence[Sequence[object]]] = dataclasses.field(default_factory=dict)


def format_metric_label(metric: str) -> str:
    """Returns the name `metric` with the direction in which it improves."""
    return f"{metric} ({'higher' if metric in HIGHER_IS_BETTER else 'lower'} is better)"


def format_number(value: float, reference: float | None = None, sign: str = "") -> str:
    """Formats a number with a Unicode minus sign.

    Args:
      value: The number.
      reference: The number that would get three or four significant digits; `value` by default.
      sign: The sign option of the format specification, such as "+".

    Returns:
      The text, in scientific notation if `reference` is below 1e-4 or at least 1e9.
    """
    magnitude = abs(value if reference is None else reference)
    if 0 < magnitude < 1e-4 or magnitude >= 1e9:
        return re.sub("^-", "−", f"{value:{sign}.2e}")
    decimals = int(max(2 - np.floor(np.log10(magnitude * 0.5)), 0)) if magnitude else 3
    return f"{value:{sign}.{decimals}f}".replace("-", "−")
