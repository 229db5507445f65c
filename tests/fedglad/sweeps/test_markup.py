import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedglad.sweeps.folder import slug
from fedglad.sweeps.markup import Table

AWKWARD = st.lists(
    st.sampled_from([*"\\`*_{}[]()<>|&~^$%#!-'\". /:a1é猫", "&amp;", "<b>", "[a](b)", "--"]), max_size=12
).map(lambda pieces: "".join(pieces).strip())
QUICK = settings(derandomize=True, database=None, deadline=None)


def table(text):
    return Table("Caption", ["name", text], [[text, "1.0"]], 1, [])


@QUICK
@given(AWKWARD.filter(bool))
def test_a_markdown_parser_reads_a_cell_back_as_plain_text(text):
    parser = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable(["table", "strikethrough"])
    cells = [token.children for token in parser.parse(table(text).markdown()) if token.type == "inline"]
    assert {part.type for parts in cells for part in parts} == {"text"}
    read = ["".join(part.content for part in parts) for parts in cells]
    assert read == ["Caption.", "name", text, text, "1.0"]


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("50% a_b & #1 $", r"50\% a\_b \& \#1 \$"),
        ("[2] *", "{[}2{]} {*}"),
        ("a--b", "a-{}-b"),
        ("^^5c", r"\textasciicircum{}\textasciicircum{}5c"),
        ("two\nlines", "two lines"),
        ("70.1 ± 0.3", r"70.1 $\pm$ 0.3"),
    ],
)
def test_latex_by_hand(text, latex):
    row = table(text).latex().split("\\midrule\n")[1].splitlines()[0]
    assert row.split() == rf"{latex} & 1.0 \\".split()


def test_text_cannot_steer_a_terminal():
    assert "\x1b" not in table("\x1b[2J").text()


@QUICK
@given(st.text() | AWKWARD | st.sampled_from(["../up", "-rf", "a" * 500]))
def test_a_slug_is_one_short_plain_name(text):
    assert re.fullmatch(r"([A-Za-z0-9=][\w.=-]{0,79})?", slug(text), re.ASCII)
