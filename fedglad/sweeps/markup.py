"""A table as plain text, Markdown or LaTeX. Whatever its cells hold stays text."""

import re
from collections.abc import Callable
from dataclasses import dataclass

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

    def text(self) -> str:
        lines = ["  ".join(cells).rstrip() for cells in self._aligned(_one_line)]
        return "\n".join([f"{self.caption}:", *lines, *map(_one_line, self.notes)]) + "\n"

    def markdown(self) -> str:
        headings, *rows = self._aligned(_markdown)
        dashes = ["-" * max(len(title) - 1, 2) for title in headings]
        rule = [f":{line}" if column < self.labels else f"{line}:" for column, line in enumerate(dashes)]
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows))
        return "\n\n".join([f"{_markdown(self.caption)}.", table, *map(_markdown, self.notes)]) + "\n"

    def latex(self) -> str:
        """It needs the package booktabs."""
        headings, *rows = (" & ".join(cells) + r" \\" for cells in self._aligned(_latex))
        columns = "l" * self.labels + "r" * (len(self.headings) - self.labels)
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{_latex(self.caption)}.}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", headings, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}"]
        lines += [rf"\par{{\footnotesize {_latex(note)}}}" for note in self.notes]
        return "\n".join([*lines, r"\end{table}"]) + "\n"

    def _aligned(self, escape: Callable[[str], str]) -> list[list[str]]:
        lines = [[escape(cell) for cell in cells] for cells in (self.headings, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return [
            [f"{cell:{'<' if i < self.labels else '>'}{widths[i]}}" for i, cell in enumerate(cells)]
            for cells in lines
        ]


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _markdown(text: str) -> str:
    """An underscore between letters or digits means nothing, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", _one_line(text).translate(_LATEX))  # two would join into a dash
