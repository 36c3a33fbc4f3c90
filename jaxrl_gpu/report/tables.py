"""Tables as CSV and as LaTeX, in which users' names stay text."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxrl_gpu.support.files import write_atomic
from jaxrl_gpu.support.statistics import Estimate

CsvValue = str | float | None

_IN_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, this and * would be arguments of the line break before
    "*": "{*}",
}


class NotedEstimate(NamedTuple):
    estimate: Estimate
    note: str = ""


def write_csv(path: Path, head: Sequence[str], rows: Iterable[Sequence[CsvValue]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([*map(_no_formula, row)] for row in [head, *rows])
    write_atomic(path, text.getvalue().encode(errors="replace"))


def _no_formula(cell: CsvValue) -> CsvValue:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell


def write_latex(
    path: Path, head: Sequence[str], rows: Iterable[Sequence[str | NotedEstimate]]
) -> None:
    """A `tabular` for `\\input`, which needs the booktabs package."""

    def line(cells: Sequence[str | NotedEstimate]) -> str:
        words = (_escaped(c) if isinstance(c, str) else _in_maths(c) for c in cells)
        return " & ".join(words) + r" \\"

    begin = r"\begin{tabular}{l" + "r" * (len(head) - 1) + "}"
    lines = [begin, r"\toprule", line(head), r"\midrule", *map(line, rows), r"\bottomrule"]
    write_atomic(path, "\n".join([*lines, "\\end{tabular}\n"]).encode(errors="replace"))


def _escaped(text: str) -> str:
    one_line = " ".join(text.split())
    return "".join(_IN_LATEX.get(c, c) for c in one_line).replace("--", "-{}-")


def _in_maths(cell: NotedEstimate) -> str:
    iqm, low, high = rounded(cell.estimate)
    is_point = cell.estimate.low == cell.estimate.high
    value = f"${iqm}$" if is_point else rf"${iqm}\ [{low},\ {high}]$"
    return f"{value} ({_escaped(cell.note)})" if cell.note else value


def format_number(value: float) -> str:
    """Four significant digits, with k, M or B for large numbers."""
    if abs(value) >= 1e15:
        return f"{value:.2g}"
    for least, scale, suffix in ((1e9, 1e9, "B"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= least:
            return f"{value / scale:.4g}{suffix}"
    return f"{value:,.4g}"


def rounded(estimate: Estimate) -> list[str]:
    """The three numbers with at least three digits, and enough to show the interval's width."""
    size, width = max(map(abs, estimate)) or 1, float(estimate.high - estimate.low)
    decimals = 2 - math.floor(math.log10(size))
    if width > 1e-6 * size:
        decimals = max(decimals, -math.floor(math.log10(width)))
    return [f"{value:.{max(decimals, 0)}f}" for value in estimate]
