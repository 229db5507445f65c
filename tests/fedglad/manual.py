"""The examples in docs/ and examples/, for tests to run."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
PROGRAMS = ("fedglad", "scripts/run")


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S)
    assert found, f"{page} has no {language} example"
    return found


def example(name):
    return (ROOT / "examples" / name).read_text(encoding="utf-8")


def commands(page):
    """The words after `fedglad` of each command line."""
    return [words for block in blocks(page, "sh") for words in commands_in(block)]


def commands_in(script):
    for line in script.replace("\\\n", " ").splitlines():
        if any(program in line for program in PROGRAMS):
            words = shlex.split(line, comments=True)
            if starts := [place for place, word in enumerate(words) if word in PROGRAMS]:
                yield words[starts[0] + 1 :]
