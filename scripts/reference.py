"""Write docs/reference.md from the flags of `fedglad distill`: python scripts/reference.py"""

from pathlib import Path

import click

from fedglad.cli.distill import distill

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Flags of `fedglad distill`

This is `fedglad distill --help-all`, as `scripts/reference.py` writes it. Each flag is also a line of a
[config file](runs.md#settings) and a [Python keyword](python.md). Where several defaults are listed,
the first whose condition holds is taken, and otherwise the one without a condition. `--dry-run` shows the
outcome. Other commands list their own flags under `--help`.
"""


def page() -> str:
    parts = [INTRODUCTION]
    for heading, records in distill.headed_options(click.Context(distill, help_option_names=[])).items():
        rows = [" | ".join([f"`{flag}`", text]) for flag, text in (map(_cell, record) for record in records)]
        table = "".join(f"| {row} |\n" for row in rows)
        parts.append(f"## {heading}\n\n| Flag | Meaning |\n|---|---|\n{table}")
    return "\n".join(parts)


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
