import tomllib

import pytest
import tomli_w

from fedglad.cli.sweep import sweep
from fedglad.core.errors import InputError
from fedglad.sweeps import grid
from tests.fedglad import manual

PLUGIN = """
from fedglad.plugins import Objective

class Loss(Objective):
    def __init__(self, problem, *, weight: float = 1.0, sizes: list[int] = [4]): ...
    def measure(self, seed, position): ...
"""


def from_flags(line):
    words = line.split() if isinstance(line, str) else line
    flags = sweep.make_context("sweep", words).params
    return grid.flag_choices({name: flags[name] for name in flags if name in (*grid.FIELDS, "preset")})


def from_file(text):
    return grid.file_choices(tomllib.loads(text))


def cells(choices):
    return [point.settings() for point in grid.points(choices, ["mine:Loss"])]


def values(choices, *names):
    return [tuple(getattr(cell, name) for name in names) for cell in cells(choices)]


@pytest.mark.parametrize(
    ("line", "text", "name", "expected"),
    [
        ("--ipc 1 10", "ipc = [1, 10]", "ipc", [1, 10]),
        ("--ipc 1,10 --ipc=50", "IPC = [1, 10, 50]", "ipc", [1, 10, 50]),
        ("--layer -1 2", "layer = [-1, 2]", "layer", [-1, 2]),
        ("--epsilon none 1", 'epsilon = ["none", 1]', "epsilon", [None, 1]),
        ("--soft-labels --no-soft-labels", "soft-labels = [true, false]", "soft_labels", [True, False]),
        ("--blend 0 1 --blend .5 1", "blend = [[0, 1], [0.5, 1]]", "blend", [(0, 1), (0.5, 1)]),
        ("--blend 0 1", "blend = [0, 1]", "blend", [(0, 1)]),
        ("--eval-mode S,VGG11 none", 'eval_mode = ["S,VGG11", "none"]', "eval_mode", ["S,VGG11", "none"]),
        ("--best-by recall:a,b", 'best_by = "recall:a,b"', "best_by", ["recall:a,b"]),
        ("--preset tiny glad-cifar10", 'preset = ["tiny", "glad-cifar10"]', "width", [16, 128]),
    ],
)
def test_flags_and_files_give_the_same_axis(line, text, name, expected):
    recorded = tomli_w.dumps(grid.file_content(from_flags(line)))
    for choices in (from_flags(line), from_file(text), from_file(recorded)):
        assert values(choices, name) == [(value,) for value in expected]


def test_the_documented_command_and_file_are_one_grid():
    typed = cells(from_flags(manual.commands("comparing.md")[0][1:]))
    stored = cells(from_file(manual.blocks("comparing.md", "toml")[0]))
    assert len(typed) == 12
    assert sorted(map(repr, typed)) == sorted(map(repr, stored))


def test_every_row_gets_its_first_seed_before_any_gets_a_second():
    assert values(from_file("ipc = [1, 2]\nseed = [7, 8]"), "seed", "ipc") == [(7, 1), (7, 2), (8, 1), (8, 2)]


def test_rivals_share_an_axis():
    found = values(from_flags("--beta 0.1 0.5 --bias 0.8"), "beta", "bias")
    assert sorted(found, key=str) == [(0.1, None), (0.5, None), (None, 0.8)]


def test_a_flag_replaces_the_files_axis_and_its_rivals():
    choices = grid.override(from_file("beta = [0.1, 0.5]\nipc = [1, 2]"), from_flags("--bias 0.8 --ipc 3"))
    assert values(choices, "beta", "bias", "ipc") == [(None, 0.8, 3)]


def test_an_option_varies_only_where_its_plugin_runs(outside):
    outside("mine", PLUGIN)
    found = cells(from_flags("--objective dm mine:Loss --objective-options weight=0,2"))
    weights = {(cell.objective, cell.objective_options.get("weight")) for cell in found}
    assert weights == {("dm", None), ("mine:Loss", 0), ("mine:Loss", 2)}


@pytest.mark.parametrize(("text", "sizes"), [("[1, 2]", [[1, 2]]), ("[[1], [2]]", [[1], [2]]), ("[]", [[]])])
def test_an_option_that_is_a_list_takes_a_list_of_lists_to_vary(text, sizes, outside):
    outside("mine", PLUGIN)
    found = cells(from_file(f'objective = "mine:Loss"\nobjective_options.sizes = {text}'))
    assert [cell.objective_options["sizes"] for cell in found] == sizes


def test_options_go_with_the_plugin_that_a_flag_replaces():
    stored = from_file('objective = "mine:Loss"\nobjective_options.weight = [1, 2]')
    assert values(grid.override(stored, from_flags("--objective dm")), "objective_options") == [({},)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds = [1, 2]", "Did you mean seed"),
        ("seed = []", "seed is empty"),
        ("parallel = 2", "give --parallel"),
        ("resume = true", "Remove it"),
        (f"seed = {list(range(101))}\nipc = {list(range(1, 101))}", "10,100 cells"),
        ('method = ["fedavg", "other:Method"]', "--plugin other:Method"),
        ("objective_options.weight = [1, 2]", "is for plug-ins"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_grid_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        cells(from_file(text))
