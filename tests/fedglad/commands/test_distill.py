import base64
import json
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import fedglad
from fedglad.cli.main import main
from fedglad.config.presets import PRESETS
from tests.fedglad import manual, toy


@pytest.fixture
def reduced(outside, monkeypatch):
    """The preset that the documentation uses, on the toy data and in pixels."""
    toy.flags(Path.cwd())
    smaller = {"data_path": Path("toy.npz"), "nworkers": 2, "space": "p", "budget": 12, "epoch_eval_train": 1}
    monkeypatch.setitem(PRESETS, "tiny", PRESETS["tiny"] | smaller)


def test_the_documented_examples_run_and_print_only_what_they_ask_for(reduced, capfd):
    names = {}
    for block in manual.blocks("python.md", "python"):
        exec(block, names)
    result = names["result"]
    assert capfd.readouterr() == (f"{result.images.shape} {result.summary['global_accuracy']}\n", "")
    assert result.images.shape == (result.summary["synthetic_images"], 1, 32, 32)
    assert names["batch"].shape == (8, 1, 32, 32)
    assert names["own"].classes == ["dark", "light"]
    assert set(names["guesses"]) <= set(result.classes)
    assert names["again"].images.equal(result.images)
    assert "Did you mean nworkers?" in names["advice"]


PLUGGED_IN = """
fedglad sweep --preset tiny --objective dm mine:Moments --objective-options thumbnails=0,1 --seed 0 1
fedglad distill --config runs/earlier/config.toml --plugin mine:Moments
"""


@pytest.mark.parametrize(
    "words", [*manual.commands("python.md"), *manual.commands_in(PLUGGED_IN)], ids=" ".join
)
def test_the_documented_plugin_commands_run(words, reduced, outside):
    outside("mine", manual.example("mine.py"))
    if "--config" in words:
        fedglad.distill(preset="tiny", objective="mine:Moments", out="runs/earlier")
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_keywords_reach_their_settings(monkeypatch):
    monkeypatch.setattr("fedglad.commands.distill.launch", lambda settings, *_: settings)
    given = {"dataset": "MNIST", "data_path": Path.cwd(), "nworkers": 3, "beta": 0.25, "rounds": 7, "ipc": 4}
    given |= {"seed": 9, "model": "VGG11", "objective": "dc", "method": "feddm", "out": Path("here")}
    settings = fedglad.distill(**given)
    assert {name: getattr(settings, name) for name in given} == given
    assert fedglad.distill(Iteration=np.int64(3), lr_net=np.float32(0.5)).iterations == 3


def test_a_file_needs_its_plugins_allowed_from_python_too(outside):
    Path("c.toml").write_text('method = "mine:ServerRate"')
    with pytest.raises(fedglad.InputError, match=r"plugins=\['mine:ServerRate'\]"):
        fedglad.distill(config="c.toml")


def test_the_notebook_runs_and_shows_its_result(reduced):
    names, notebook = {}, json.loads((manual.ROOT / "examples/three_labs.ipynb").read_text(encoding="utf-8"))
    del PRESETS["tiny"]["nworkers"]
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    result = names["result"]
    assert names["accuracy"] == pytest.approx(result.summary["global_accuracy"])
    assert (len(names["synthetic"]), result.classes) == (9, names["classes"])
    assert result.tables["rounds"][-1]["test"] == result.summary["global_accuracy"]
    (picture,) = re.findall(r'src="data:image/png;base64,(.*?)"', shown := result._repr_html_())
    assert base64.b64decode(picture) == (result.folder / "images_best.png").read_bytes()
    assert "random_real" in shown
