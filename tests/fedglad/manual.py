"""The examples in docs/, for tests to run."""

import re
import shlex
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S)
    assert found, f"{page} has no {language} example"
    return found


def commands(page):
    """The words after `fedglad` of each command line."""
    return [shlex.split(line)[1:] for block in blocks(page, "sh") for line in block.splitlines()]
