import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedglad.config.classify import ClassifySettings
from fedglad.config.ddpm import DdpmSettings
from fedglad.config.distill import DistillSettings
from fedglad.config.files import write_config
from fedglad.config.gan import GanSettings
from fedglad.config.names import METHODS, OBJECTIVES
from fedglad.core.errors import InputError
from fedglad.sweeps import grid

load = DistillSettings.load

CHOICES = {
    DistillSettings: {
        "method": METHODS.entries,
        "objective": OBJECTIVES.entries,
        "epsilon": [2, "none"],
        "space": ["p"],
        "budget": [800],
        "storage": [1.0],
        "bias": [0.0],
        "rand_gan_un": [True],
        "lr_net": [0.2],
        "backbone": ["timm/resnet18.a1_in1k"],
    },
    ClassifySettings: {"epsilon": [2], "optimizer": ["Adam"], "steps": [5], "milestones": [[2]]},
    GanSettings: {"epochs": [2], "keep": [0.5]},
    DdpmSettings: {"epochs": [2]},
}


@st.composite
def requests(draw):
    kind = draw(st.sampled_from([*CHOICES, *[DistillSettings] * 6]))
    names = draw(st.lists(st.sampled_from(list(CHOICES[kind])), max_size=3, unique=True))
    flags = {name: draw(st.sampled_from(list(CHOICES[kind][name]))) for name in names}
    return kind, flags, draw(st.none() | st.sampled_from([None, *kind.presets]))


@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(requests())
@example((DistillSettings, {}, None))
@example((DistillSettings, {"epsilon": 2}, None))
@example((DistillSettings, {"epsilon": 2, "rounds": 3}, None))
@example((DistillSettings, {"backbone": "timm/resnet18.a1_in1k"}, None))
def test_giving_a_setting_the_value_that_it_has_changes_nothing(asked):
    kind, flags, preset = asked
    try:
        before = kind.load(flags, preset)
    except InputError:
        return
    values, unused = before.flat(), before.unused()
    for name in values.keys() - unused.keys():
        assert kind.load(flags | {name: values[name]}, preset) == before, name
    assert kind.resolve(values) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"delta": 1e-5}, "--delta would have no effect: it needs --epsilon"),
        ({"method": "fedavg", "ipc": 10}, "--ipc .* a method that makes images"),
        ({"space": "p", "generator": "/no/such.pkl"}, "--generator .* --space wp"),
        ({"mu": 0.1}, "--method fedprox"),
        ({"method": "feddm", "lr_net": 0.1}, "clients train"),
        ({"method": "feddg", "server_momentum": 0.1}, "other than feddg"),
        ({"targets": 2}, "--objective clusters"),
        ({"method": "feddm", "blend": (0, 1)}, "--features trained or blend"),
        ({"dsa": "True"}, "--dsa-strategy"),
        ({"fedDM": True}, "--method feddm"),
        ({"buffer_path": "experts"}, "no stored experts"),
        ({"match_logits": True}, "is gone"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        load(flags)


def test_presets_stored_files_and_flags_that_turn_things_off_may_hold_more(tmp_path):
    assert load({"method": "fedavg", "learn_g": False, "eval_mode": "none"}, "tiny").synthesis.budget == 100
    write_config(path := tmp_path / "stored.toml", stored := load({"method": "fedavg"}, "tiny"))
    assert load({}, config=path) == stored


def test_a_written_file_may_serve_several_methods_but_not_none(tmp_path):
    (path := tmp_path / "mine.toml").write_text("ipc = 3\ndelta = 1e-6")
    assert load({"method": "fedavg", "epsilon": 1}, config=path).privacy.delta == 1e-6
    with pytest.raises(InputError, match="--delta would have no effect"):
        load({}, config=path)


def test_each_value_says_where_it_came_from(tmp_path):
    (path := tmp_path / "mine.toml").write_text("width = 8")
    found = load({"epsilon": 2}, "tiny", path).but(device="cpu", seed=0)
    lines = {" ".join(line.split()) for line in found.explained().splitlines()}
    assert lines >= {
        "epsilon = 2.0 # given",
        f"width = 8 # {path}",
        "rounds = 2 # --preset tiny",
        "lr_net = 1.3 # default with --epsilon",
        "seed = 0 # default",
        'device = "cpu" # chosen for this data and machine',
    }
    assert not any(line.startswith("mu =") for line in lines)
    path.write_text(found.explained())
    assert load({}, config=path) == found


def test_a_preset_that_was_tuned_without_privacy_does_not_mix_with_epsilon():
    with pytest.raises(InputError, match=r"--lr-net 1\.3 --server-momentum 0\.6 --final-rate 0\.2$"):
        load({"epsilon": 1, "method": "fedglad", "local_epochs": 1}, "single-cifar10")
    assert load({"epsilon": 1, "lr_net": 1, "final_rate": 0.1}, "cpu-cifar10").training.lr_net == 1
    assert load({"epsilon": 4}, "private").privacy.epsilon == 4


def test_feddgs_flags_mean_what_they_mean_there():
    assert load({"Iteration": 7}, "fedavg-cifar10").training.local_epochs == 7
    feddg = load({"Iteration": 7, "lr_net": 0.05}, "feddg-cifar10")
    assert (feddg.fitting.iterations, feddg.training.local_epochs, feddg.training.lr_server) == (7, 20, 0.05)
    feddm = load({"lr_server": 0.3}, "feddm-cifar10")
    assert (feddm.prior.space, feddm.training.momentum, feddm.training.lr_server) == ("p", 0, 0.3)


def test_a_sweep_may_share_a_flag_among_methods_if_one_uses_it():
    def check(**choices):
        grid.check_used(grid.points(choices, ()), choices)

    check(method=["fedavg", "fedglad"], ipc=[1], epsilon=["none", 1], delta=[1e-6])
    with pytest.raises(InputError, match="--mu would have no effect in any cell"):
        check(method=["fedavg", "fedglad"], mu=[0.1, 0.2])


def test_epsilon_alone_takes_sums_at_the_size_of_its_features_and_a_width_means_training():
    alone, shaped = load({"epsilon": 3}), load({"epsilon": 3, "width": 8, "lot_size": 8})
    assert (alone.method, alone.res, shaped.method, shaped.res) == ("sums", 32, "fedglad", None)
