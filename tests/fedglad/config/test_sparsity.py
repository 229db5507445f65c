import pytest

from fedglad.config.distill import DistillSettings
from fedglad.config.evaluate import evaluation_settings
from fedglad.config.gan import GanSettings
from fedglad.config.sparsity import DENSE, Sparsity
from fedglad.core.errors import InputError

FALLING = {"keep": 0.8, "min_keep": 0.2}


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"keep": 0.8}, [0.8] * 4),
        (FALLING | {"schedule": "linear"}, [0.8, 0.6, 0.4, 0.2]),
        (FALLING | {"schedule": "cosine"}, [0.8, 0.65, 0.35, 0.2]),
        (FALLING | {"schedule": "bar"}, [0.8, 0.8, 0.2, 0.2, 0.2]),
        (FALLING | {"schedule": "bar"}, [0.8]),
        (FALLING | {"schedule": "linear"}, [0.8]),
        ({"schedule": "linear"}, [1, 0.6, 0.2]),
        (FALLING | {"schedule": "linear", "sparse_warmup": 2}, [1, 1, 0.8, 0.5, 0.2]),
        (FALLING | {"schedule": "linear", "interleave": True}, [1, 0.6, 1, 0.2]),
        ({"keep": 0.2, "interleave": True, "sparse_warmup": 1}, [1, 1, 0.2, 1, 0.2]),
    ],
)
def test_by_epoch(options, wanted):
    found = [Sparsity(**options).kept(step, 3, len(wanted)) for step in range(3 * len(wanted))]
    assert found == pytest.approx([share for share in wanted for _ in range(3)])


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        ("linear", [0.8, 0.6, 0.4, 0.8, 0.6, 0.4, 0.8]),
        ("cosine", [0.8, 0.65, 0.35, 0.2, 0.35, 0.65, 0.8]),
        ("bar", [0.8, 0.2, 0.2, 0.8, 0.2, 0.2, 0.8]),
    ],
)
def test_by_step(schedule, wanted):
    sparsity = Sparsity(**FALLING, schedule=schedule, sparse_period=3)
    assert [sparsity.kept(step, 5, 2) for step in range(7)] == pytest.approx(wanted)


@pytest.mark.parametrize("schedule", ["linear", "cosine", "bar"])
def test_added_epochs_stay_at_the_end(schedule):
    assert Sparsity(**FALLING, schedule=schedule).kept(9, 1, 4) == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"keep": 0}, "--keep cannot be 0"),
        ({"keep": 20}, "--keep cannot be 20"),
        ({"keep": 0.1, "schedule": "linear"}, "Give a --min-keep below 0.1"),
        ({"keep": 0.5, "min_keep": 0.2}, "--min-keep does nothing"),
        ({"keep": 0.5, "sparse_period": 4}, "--sparse-period does nothing"),
        ({"interleave": True}, "--interleave does nothing"),
        ({"sparse_in": "server"}, "--sparse-in does nothing"),
        ({"keep": 0.5, "sparse_in": "judges"}, "--sparse-in cannot be 'judges'"),
        ({"keep": 0.5, "epsilon": 1}, "Add --sparse-channels random"),
        ({"schedule": "bar", "epsilon": 1, "sparse_weights_only": True}, "Add --sparse-channels random"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(InputError, match=message):
        DistillSettings.resolve(given)


def test_what_is_allowed():
    assert DistillSettings.resolve({"keep": 1, "interleave": True}).sparse_stages == ()
    released = DistillSettings.resolve({"keep": 0.5, "epsilon": 1, "sparse_in": "Server, evaluation"})
    assert released.sparse_stages == ("evaluation", "server")


def test_the_discriminator_has_its_own_flags():
    assert GanSettings.resolve({"d-keep": 0.5}).d_sparse.d_sparsity == Sparsity(keep=0.5)
    with pytest.raises(InputError, match=r"--d-interleave does nothing.*--d-keep"):
        GanSettings.resolve({"d-interleave": True})


@pytest.mark.parametrize(
    ("stages", "given", "wanted"),
    [
        ([], {}, DENSE),
        ([], {"schedule": "bar"}, Sparsity(schedule="bar")),
        (["evaluation"], {}, Sparsity(keep=0.5, interleave=True)),
        (["evaluation"], {"interleave": False}, Sparsity(keep=0.5)),
        (["evaluation"], {"keep": 1}, DENSE),
    ],
)
def test_evaluate_inherits_only_the_evaluations_sparsity(stages, given, wanted):
    recorded = {"keep": 0.5, "interleave": True, "sparse_in": stages}
    assert evaluation_settings(recorded, given, ()).sparsity_in("evaluation") == wanted
