"""The README and docs/ say nothing that cannot be typed, and link to nothing that is not there."""

import re
import socket
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from torch.testing import assert_close

import fedglad
import stylegan_xl
from fedglad.cli.console import Console
from fedglad.config.evaluate import evaluation_settings
from tests.fedglad import manual
from tests.fedglad.finished import command

BRIEF = "--rounds 1 --frac 0.1 --budget 60 --iterations 2 --eval-mode S --epoch-eval-train 1"
RELEASED = Path(__file__).with_name("released_commands.md")
WORK = {
    "audit": ["open_target", "canaries_alone"],
    "contribute": ["write_contribution"],
    "distill": ["launch"],
    "evaluate": ["SetEvaluation"],
    "partition": ["load_dataset"],
    "sweep": ["choose_slots"],
    "train": ["run_training"],
}
"""What each function calls once it has its settings. The other commands open a console then."""


class Resolved(BaseException):
    """A command has its settings, and is about to work."""


def tokens(page):
    for block in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        yield from (block, *(block.children or ()))


def commands(page):
    """Those in shell blocks and in running text. One that is only named there is asked for its --help."""
    for token in tokens(page):
        if token.type == "fence" and token.info == "sh":
            yield from manual.commands_in(token.content)
        elif token.type == "code_inline":
            for words in filter(None, manual.commands_in(token.content)):
                yield words if any(word.startswith("--") for word in words) else [*words, "--help"]


def anchors(page):
    """As GitHub makes them."""
    found = list(tokens(page))
    headings = [found[k + 1] for k, token in enumerate(found) if token.type == "heading_open"]
    texts = ("".join(part.content for part in heading.children) for heading in headings)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


@pytest.fixture
def resolve(outside, monkeypatch):
    """Runs a command up to the point where it would read data, with the files that it reads before then."""

    def stop(*_):
        raise Resolved

    def evaluate(stored, given, plugins, *_):
        stop(evaluation_settings({}, given, plugins))

    def run(words):
        for flag, path in zip(words, map(Path, words[1:]), strict=False):
            if flag == "--config":
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("seed = 0")
        with monkeypatch.context() as patch:
            if words[0] not in WORK and list(words[:2]) != ["generator", "train"]:
                patch.setattr(Console, "__enter__", stop)
            try:
                command(*words)
            except Resolved:
                return

    outside("mine", manual.example("mine.py"))
    for name, functions in WORK.items():
        for function in functions:
            monkeypatch.setattr(
                f"fedglad.commands.{name}.{function}", evaluate if name == "evaluate" else stop
            )
    monkeypatch.setattr("fedglad.commands.evaluate.read_synthetic", lambda *_: SimpleNamespace(origins=[0]))
    monkeypatch.setattr(socket, "socket", None)  # should a command ever get further, it can reach nothing
    return run


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(words, id=" ".join(words))
        for words in dict.fromkeys(tuple(x) for page in (*manual.PAGES, RELEASED) for x in commands(page))
    ],
)
def test_a_documented_command_resolves_its_settings(words, resolve):
    if words[0] == "silo":
        pytest.importorskip("flwr", reason="needs the flower extra")
    resolve(words)


@pytest.mark.parametrize(
    "line", ["distil", "distill --rounds 0", "train --beta 1", "evaluate run --num-eval x", "sweep --ipcs 1"]
)
def test_a_wrong_command_would_be_noticed(line, resolve):
    with pytest.raises(AssertionError, match="Error"):
        resolve(line.split())


def test_the_readmes_first_command_runs_briefly(outside):
    command(*next(commands(manual.PAGES[0])), *BRIEF.split(), "--width", 4, "--out", "run")
    images = fedglad.load_synthetic("run").images
    assert len(images) > 0
    assert images.std() > 0.1


def test_the_generators_example_runs(outside):
    exec(*manual.blocks("generators.md", "python"), names := {})
    assert names["images"].shape == (2, 3, 32, 32)
    assert_close(names["again"], names["images"])
    assert_close(stylegan_xl.load("compact.safetensors").synthesis(names["ws"]), names["images"])


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_anchors_and_scripts_exist(page):
    links = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    links += re.findall(r'<\w+ (?:src|href)="([^"]+)"', text := page.read_text(encoding="utf-8"))
    for link in map(urlsplit, filter(None, links)):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or unquote(link.fragment) in anchors(target), link.geturl()
    for name in re.findall(r"\bscripts[/.](\w+)", text):
        assert list(manual.ROOT.glob(f"scripts/{name}*")), name


def test_the_readme_lists_every_page():
    readme, *pages = manual.PAGES
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text("utf-8")] == []
