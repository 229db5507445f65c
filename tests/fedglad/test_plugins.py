import sys
import tomllib
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import fedglad
from fedglad.cli.main import main
from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config, write_config
from fedglad.core.errors import InputError
from fedglad.events import ignore
from fedglad.runs.distill.plan import make_plan
from tests.fedglad import manual, toy

DOCUMENTED = manual.example("mine.py")
TELLTALE = "open('imported', 'w').close()\n" + DOCUMENTED
OPTIONS = """
from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fedglad.plugins import Objective

if TYPE_CHECKING:
    from fedglad.plugins import Problem

class Typed(Objective):
    def __init__(
        self, problem: Problem, *, steps: int, rate=0.5, on: bool = False, sizes: tuple[int, ...] = (1,),
        kind: Literal["a", "b"] = "a", file: Path = Path("x"), cap: float | None = None,
    ): ...
    def measure(self, seed, position): ...

class Unstorable(Typed):
    def __init__(self, problem, *, activation: Callable = abs): ...

class Positional(Typed):
    def __init__(self, problem, weight=1): ...

class Incomplete(Objective): ...
"""


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def resolve(objective, *options):
    given = {"objective": objective, "objective_options": options}
    return DistillSettings.resolve(given, plugins=[objective])


def test_options_are_typed_and_survive_their_file(outside):
    outside("mine", OPTIONS)
    settings = resolve("mine:Typed", "steps=3", "rate=2", "on=true", "sizes=[2,4]", "file=a b", "cap=none")
    expected = {"steps": 3, "rate": 2.0, "on": True, "sizes": (2, 4), "kind": "a", "file": Path("a b")}
    assert repr(settings.objective_options) == repr(expected)
    write_config(Path("c.toml"), settings)
    assert DistillSettings.resolve(read_config(Path("c.toml")), plugins=["mine:Typed"]) == settings


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mine:Typed", [], "needs a value for steps"),
        ("mine:Typed", ["steps=1.5"], "steps of mine:Typed cannot be '1.5'.*integer"),
        ("mine:Typed", ["steps=1", "rate=nan"], "finite"),
        ("mine:Typed", ["steps=1", "kind=c"], "'a' or 'b'"),
        ("mine:Typed", ["step=1"], "Did you mean steps"),
        ("mine:Typed", ["steps"], "NAME=VALUE"),
        ("mine:Typed", ["sizes=[1,"], "cannot read the list"),
        ("mine:Unstorable", [], "stores only numbers"),
        ("mine:Positional", ["weight=2"], r"after `\*`"),
        ("mine:Incomplete", [], "Define its measure"),
        ("mine:Path", [], "subclass of Objective"),
        ("mine:Absent", [], "no attribute 'Absent'"),
        ("mine.py:Typed", [], "mine:Thing for the class Thing"),
        ("broken:Loss", [], r"ZeroDivisionError.*broken.py, line 2"),
        ("script:Loss", [], "SystemExit"),
    ],
)
def test_a_wrong_plugin_is_explained(name, options, message, outside):
    outside("mine", OPTIONS)
    outside("broken", "\n1 / 0\n")
    outside("script", "raise SystemExit(2)\n")
    with pytest.raises(InputError, match=message):
        resolve(name, *options)


@pytest.mark.parametrize("verb", ["distill", "sweep"])
@pytest.mark.parametrize(
    "line",
    [
        'objective = "mine:Moments"',
        'Method = " mine:ServerRate "',
        'model = "mine:TwoLayers"',
        'space = "mine:HalfSize"',
        'features = "mine:Global"',
        'eval-mode = "S,mine:TwoLayers"',
    ],
)
def test_a_file_alone_loads_no_code(verb, line, outside):
    outside("mine", TELLTALE)
    Path("c.toml").write_text(line)
    for allowed in ([], ["--plugin", "mine:Other"]):
        result = command(verb, "--config", "c.toml", *allowed)
        assert result.exit_code == 2
        assert "add --plugin mine:" in result.output
    assert not Path("imported").exists()


def test_settings_that_arrive_as_data_load_no_code(outside):
    outside("mine", TELLTALE)
    sys.path.append(str(Path.cwd()))
    with pytest.raises(ValueError, match="add --plugin mine:ServerRate"):
        DistillSettings.model_validate_json('{"method": "mine:ServerRate"}')
    assert not Path("imported").exists()


def test_a_stored_run_repeats_only_once_its_plugins_are_allowed(outside, tmp_path):
    outside("mine", DOCUMENTED)
    flags = toy.flags(tmp_path, space="p", width=None, model="mine:TwoLayers", objective="mine:Moments")
    first = command("distill", *flags, "--model-options", "hidden=5", "--out", "first")
    assert first.exit_code == 0, first.output
    stored = tomllib.loads(Path("first/config.toml").read_text())
    assert (stored["model_options"], stored["objective_options"]) == ({"hidden": 5}, {"thumbnails": 1.0})

    again = ["distill", "--config", "first/config.toml", "--out", "again", "--plugin", "mine:Moments"]
    for words in (again, ["distill", "--resume", "--out", "first"], ["evaluate", "first"]):
        assert "add --plugin mine:" in command(*words).output
    assert command(*again, "--plugin", "mine:TwoLayers").exit_code == 0
    assert torch.equal(torch.load("first/images_best.pt"), torch.load("again/images_best.pt"))


def test_the_documented_method_scales_fedavgs_step(outside, tmp_path):
    outside("mine", DOCUMENTED)

    def step(folder, **given):
        settings = DistillSettings.resolve(toy.options(**given), plugins=["mine:ServerRate"])
        plan = make_plan(settings, ignore, toy.PythonData(toy.datasets()))
        [outcome] = toy.rounds(plan, tmp_path / folder)
        return {name: outcome.state.weights[name] - old for name, old in plan.method.start().weights.items()}

    plain = step("plain", method="fedavg")
    doubled = step("doubled", method="mine:ServerRate", method_options={"rate": 2})
    assert all(change.any() for name, change in plain.items() if name.endswith("weight"))
    torch.testing.assert_close(doubled, {name: 2 * change for name, change in plain.items()})


class Tiny(torch.nn.Sequential):
    def __init__(self, shape, classes, *, hidden: int = 4):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(1024, hidden), torch.nn.Linear(hidden, classes))


class Softmaxed(Tiny):
    def forward(self, x):
        return super().forward(x).softmax(1)


class Colour(torch.nn.Conv2d):
    def __init__(self, shape, classes):
        super().__init__(3, classes, 32)


def test_python_takes_a_class(tmp_path):
    result = toy.distill(tmp_path, method="fedavg", width=None, model=Tiny, model_options={"hidden": 2})
    assert result.summary["global_model"] == f"{__name__}:Tiny"
    parameters = 1025 * 2 + 3 * 3
    assert result.summary["upload_bytes"] == pytest.approx(2 * 4 * parameters, rel=0.2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Softmaxed, "does not end in a linear layer"),
        (Colour, "fails on 1×32×32 images"),
        (torch.nn.Flatten(), "Pass the class itself"),
        (type("Unreachable", (Tiny,), {"__module__": __name__}), "at the top level"),
    ],
)
def test_a_wrong_model_is_refused_before_anything_is_written(model, message, tmp_path):
    with pytest.raises(fedglad.InputError, match=message):
        toy.distill(tmp_path / "run", method="fedavg", width=None, model=model)
    assert not (tmp_path / "run").exists()


SEARCHED = """
class Searched(HalfSize):
    def encode(self, images):
        return None

class Small(HalfSize):
    def render(self, latents):
        return latents["small"]

class Unrated(HalfSize):
    def rates(self, settings):
        return {"pixels": 0.1}
"""


@pytest.mark.parametrize(
    ("space", "message"), [("Small", r"as \(1, 1, 16, 16\)"), ("Unrated", "'small' with no")]
)
def test_a_wrong_space_is_refused_before_anything_is_written(space, message, outside, tmp_path):
    outside("mine", DOCUMENTED + SEARCHED)
    with pytest.raises(InputError, match=message):
        toy.distill(tmp_path / "run", space=f"mine:{space}")
    assert not (tmp_path / "run").exists()


def test_the_documented_method_that_distils_is_fedglad_with_clients_sets(outside, tmp_path):
    outside("mine", DOCUMENTED)
    sets, unused = [], dict.fromkeys(("start_steps", "syn_steps"))
    for method in ("mine:TrainThenDistil", "fedglad"):
        toy.distill(out := tmp_path / method[-3:], method=method, space="p", objective="dm", **unused)
        sets.append(fedglad.load_synthetic(out).images)
    assert torch.equal(*sets)


@pytest.mark.parametrize(("space", "objective"), [("HalfSize", "ridge"), ("Searched", "dm")])
def test_an_outside_space_and_feature_source_make_the_set(space, objective, outside, tmp_path):
    outside("mine", DOCUMENTED + SEARCHED)
    parts = {"space": f"mine:{space}", "features": "mine:Global", "objective": objective}
    flags = toy.flags(tmp_path, **parts, syn_steps=None)
    result = command("distill", *flags, "--no-clamp", "--out", "run")
    assert result.exit_code == 0, result.output

    # What was enlarged from half the size has no more than half the rank.
    images = fedglad.load_synthetic("run", normalised=True).images
    assert 1 < torch.linalg.matrix_rank(images, rtol=1e-4).max() <= 16
    assert command("export", "run").exit_code == 0
    assert "no latents" in command("export", "run", "--latents", "--out", "other.npz").output


QUERYING = """
from fedglad.plugins import Queries

class Undeclared(Moments):
    queries = None

class Greedy(Moments):
    def measure(self, seed, position):
        super().measure(seed, position)
        return super().measure(seed, position)

class Twice(Greedy):
    queries = Queries(by_class=2)
"""


def test_a_private_ledger_follows_what_plugins_declare(outside, tmp_path):
    outside("mine", "\n".join([manual.example("mine.py"), QUERYING]))

    def run(name):
        private = {"epsilon": 500, "space": "p", "nworkers": 1, "lot_size": 120, "iterations": 3}
        plugins = {"objective": f"mine:{name}", "method": "mine:TrainThenDistil"}
        return toy.distill(tmp_path / name, **private, **plugins).summary

    for name, queries in (("Moments", 3), ("Twice", 6)):
        summary = run(name)
        spent = summary["privacy"]["clients"][0]["mechanisms"]
        assert (summary["synthetic_images"], spent["targets"]["count"], spent["weights"]["count"]) == (
            6,
            queries,
            1,
        )
        assert 490 < summary["privacy"]["epsilon"] <= 500
    summary = run("Greedy")
    assert (summary["synthetic_images"], summary["privacy"]["epsilon"] <= 500) == (0, True)
    with pytest.raises(InputError, match="declares no `queries`"):
        run("Undeclared")
