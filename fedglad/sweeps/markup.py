"""A table as plain text, Markdown or LaTeX. Whatever its cells hold stays text."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from tabulate import tabulate

from fedglad.core.errors import printable

_one_line = partial(printable, filler=" ")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # these would be arguments of the `\\` above
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "–": r"\textendash{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "ε": r"$\varepsilon$",
        "β": r"$\beta$",
        "δ": r"$\delta$",
    }
)


@dataclass(frozen=True)
class Table:
    caption: str
    headings: list[str]
    rows: list[list[str]]
    labels: int
    """How many columns, from the left, hold labels. The rest hold figures, and are aligned right."""
    notes: list[str]
    bold: Collection[tuple[int, int]] = ()
    """The row and column of each cell that stands out."""

    def text(self) -> str:
        table = self._tabulated(_one_line, "*{}*", "plain")
        return "\n".join([f"{self.caption}:", table, *map(_one_line, self.notes)]) + "\n"

    def markdown(self) -> str:
        table = self._tabulated(_markdown, "**{}**", "pipe")
        return "\n\n".join([f"{_markdown(self.caption)}.", table, *map(_markdown, self.notes)]) + "\n"

    def latex(self) -> str:
        """It needs the package booktabs. tabulate's own escapes would let a `[` or a `<` through."""
        table = self._tabulated(_latex, r"\textbf{{{}}}", "latex_raw")
        for rule in ("toprule", "midrule", "bottomrule"):
            table = table.replace(r"\hline", "\\" + rule, 1)
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{_latex(self.caption)}.}}", table]
        lines += [rf"\par{{\footnotesize {_latex(note)}}}" for note in self.notes]
        return "\n".join([*lines, r"\end{table}"]) + "\n"

    def _tabulated(self, escape: Callable[[str], str], bold: str, style: str) -> str:
        rows = [[escape(cell) for cell in row] for row in self.rows]
        for row, column in self.bold:
            rows[row][column] = bold.format(rows[row][column])
        sides = ["left"] * self.labels + ["right"] * (len(self.headings) - self.labels)
        return tabulate(rows, list(map(escape, self.headings)), style, colalign=sides, disable_numparse=True)


def _markdown(text: str) -> str:
    """An underscore between letters or digits means nothing, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", _one_line(text).translate(_LATEX))  # two would join into a dash
