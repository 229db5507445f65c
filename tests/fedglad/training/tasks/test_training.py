import json
import signal

import numpy as np
import pytest
import torch

from fedglad.config.classify import PRESETS, ClassifySettings
from fedglad.core.errors import InputError, RunError
from fedglad.events import ignore
from fedglad.runs.train.plan import make_plan
from fedglad.training.tasks.classifier import Classification
from tests.fedglad import toy
from tests.fedglad.training.tasks.jobs import Jobs, Killed, command


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)


def test_the_command_learns_and_its_config_repeats_it(jobs, tmp_path):
    flags = ["--data-path", jobs.data, "--width", 8, "--epochs", 4, "--batch-size", 16, "--lr", 0.02]
    result = command("train", *flags, "--epsilon", "none", "--device", "cpu", "--out", tmp_path / "run")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (result.exit_code, summary["privacy"], summary["steps"]) == (0, None, 32)
    assert summary["accuracy"] > 0.9
    assert summary["backward_seconds"] == summary["seconds"]["backward"] > 0
    assert "can reveal training examples" in result.output
    assert jobs.epochs()[0]["loss"] > jobs.epochs()[-1]["loss"]
    assert (
        command("train", "--config", tmp_path / "run" / "config.toml", "--out", tmp_path / "again").exit_code
        == 0
    )
    assert jobs.weights("again").equal(jobs.weights())


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adam", "batches": "poisson", "dsa_strategy": "crop_cutout"},
        {"norm": "batch", "milestones": [1]},
    ],
)
def test_a_resumed_run_equals_an_unbroken_one_even_past_a_damaged_checkpoint(jobs, tmp_path, options):
    options = options | {"checkpoint_every": 3}
    jobs.run("unbroken", **options)
    with pytest.raises(Killed):
        jobs.run(kill_at=7, **options)
    (tmp_path / "run" / "checkpoints" / "step_00000006.safetensors").write_bytes(b"torn")
    jobs.run(resume=True)
    assert "is damaged" in jobs.notices
    assert "3 of 8 steps are done" in jobs.notices
    assert jobs.weights().equal(jobs.weights("unbroken"))
    assert [line["loss"] for line in jobs.epochs()] == pytest.approx(
        [line["loss"] for line in jobs.epochs("unbroken")]
    )


def test_ctrl_c_ends_at_a_checkpoint(jobs, tmp_path, monkeypatch):
    step, usual = Classification.step, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(
        Classification, "step", lambda *given: (signal.raise_signal(signal.SIGINT), step(*given))
    )
    result = command("train", "--data-path", jobs.data, "--width", 8, "--out", tmp_path / "run")
    assert (result.exit_code, signal.getsignal(signal.SIGINT)) == (1, usual)
    assert "Stopped. What was finished is kept" in result.output
    assert jobs.checkpoints().numbers() == [0, 1]


def test_a_folder_is_never_overwritten_nor_continued_as_another_experiment(jobs):
    with pytest.raises(KeyboardInterrupt):
        jobs.run(stop_at=2)
    with pytest.raises(InputError, match="not empty"):
        jobs.run()
    with pytest.raises(InputError, match=r"--epochs was 2, not 3; --epsilon was unset, not 1\.0"):
        jobs.run(resume=True, epochs=3, epsilon=1)
    arrays = dict(np.load(jobs.data))
    np.savez(other := jobs.folder / "other.npz", **arrays | {"x_train": arrays["x_train"][::-1]})
    with pytest.raises(InputError, match="not the data"):
        jobs.run(resume=True, data_path=other)
    summary = jobs.run(resume=True, batch_test=7)
    assert jobs.run(resume=True) == summary
    with pytest.raises(InputError, match="not empty"):
        jobs.run()


def test_checkpoints_are_thinned_evenly(jobs, tmp_path):
    jobs.run(batch_size=10, checkpoint_every=1, model="ff")
    assert jobs.checkpoints().numbers() == [*range(0, 22, 3), 23, 24]


def test_milestones_divide_the_rate_by_ten_and_the_cosine_ends_near_zero(jobs):
    jobs.run("steps", epochs=4, lr=0.01, milestones=[1, 3], model="mlp")
    assert [line["lr"] for line in jobs.epochs("steps")] == pytest.approx([1e-2, 1e-3, 1e-3, 1e-4])
    jobs.run(lr=0.01, model="mlp")
    assert [line["lr"] for line in jobs.epochs()] == pytest.approx([0.006913, 0.000381], abs=1e-6)


def test_sparsity_says_when_it_has_nothing_to_act_on(jobs):
    for model, width, idle in (("mlp", 64, True), ("ConvNet", 32, True), ("ConvNet", 128, False)):
        jobs.run(f"{model}{width}", model=model, width=width, keep=0.2, steps=1)
        assert ("has no convolutions" in jobs.notices) == idle


@pytest.mark.usefixtures("narrow_layers_sliced")
def test_steps_end_within_an_epoch_and_the_kept_fraction_is_logged(jobs):
    options = {"steps": 14, "evaluate_every": 4, "keep": 0.25, "interleave": True}
    assert jobs.run(**options)["steps"] == 14
    logged = [(line["step"], line["epoch"], line["keep"]) for line in jobs.epochs()]
    assert logged == [(4, 1, 1), (8, 2, 0.25), (12, 3, 1), (14, 4, 0.25)]
    jobs.run("dense", steps=14, evaluate_every=4)
    same = [
        sparse["loss"] == dense["loss"]
        for sparse, dense in zip(jobs.epochs(), jobs.epochs("dense"), strict=True)
    ]
    assert same == [True, False, False, False]


def test_divergence_names_the_rate(jobs):
    with pytest.raises(RunError, match="Lower --lr"):
        jobs.run(model="ff", lr=1e9)


def test_blocks_are_disjoint_and_complete_and_like_the_test_subset_ignore_the_seed(jobs):
    def plan(*blocks, seed=0):
        return make_plan(jobs.settings(blocks=7, use_blocks=blocks, seed=seed, test_size=25), ignore)

    blocks = [plan(block, seed=block).batches.rows for block in range(7)]
    assert sorted(torch.cat(blocks).tolist()) == list(range(120))
    assert {len(block) for block in blocks} == {17, 18}
    assert plan(5, 2).batches.rows.equal(torch.cat([blocks[2], blocks[5]]))
    first, second = (plan(seed=seed).held_out["test"] for seed in (1, 2))
    assert first.indices.equal(second.indices)
    assert (len(first), len(first.class_ids.unique())) == (25, 3)


@pytest.mark.parametrize("kind", ["shuffled", "poisson"])
def test_removing_points_leaves_the_rest_of_the_sequence(jobs, kind):
    whole = make_plan(jobs.settings(batches=kind, fraction=0.5, batch_size=8), ignore).batches
    gone = whole.rows[[3, 40]].tolist()
    paired = make_plan(
        jobs.settings(batches=kind, fraction=0.5, batch_size=8, remove_points=gone), ignore
    ).batches
    sequence = [whole.at(step).tolist() for step in range(80)]
    assert [paired.at(step).tolist() for step in range(80)] == [
        [row for row in batch if row not in gone] for batch in sequence
    ]
    assert sorted({row for batch in sequence for row in batch}) == whole.rows.tolist()
    assert (len(whole.rows), sequence[0] == sequence[8]) == (60, False)


def test_a_synthetic_set_is_trained_on_and_its_real_data_is_tested_on(jobs, tmp_path):
    assert command("distill", *toy.flags(tmp_path), "--out", tmp_path / "distilled").exit_code == 0
    assert command("export", tmp_path / "distilled", "--out", tmp_path / "set.npz").exit_code == 0
    of_run = jobs.run(data_path=tmp_path / "distilled", epochs=15, lr=0.01)
    assert "taken as --synthetic" in jobs.notices
    assert of_run["data"]["examples"] < 60 == of_run["data"]["test_images"]
    assert of_run["accuracy"] > 0.8
    of_export = jobs.run("export", synthetic=tmp_path / "set.npz", epochs=15, lr=0.01)
    assert of_export["accuracy"] == pytest.approx(of_run["accuracy"], abs=0.04)
    with pytest.raises(InputError, match=r"made from toy\.npz"):
        jobs.run("nameless", data_path=tmp_path / "set.npz")
    with pytest.raises(InputError, match="not the real ones"):
        jobs.run("private", synthetic=tmp_path / "set.npz", epsilon=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((f"--epsilon {bad}", "--epsilon") for bad in ("nan", "inf", "-1", "1e9", "high")),
        ("--epsilon 0", "--epsilon none"),
        *((f"--epsilon 1 --delta {bad}", "--delta") for bad in ("0", "1", "nan", "-0.1")),
        ("--epsilon 1 --max-grad-norm 0", "--max-grad-norm"),
        ("--reduction mean", "Give --epsilon too"),
        ("--epsilon 1 --batches poisson --ceiling 5", "follow from the seed"),
        ("--use-blocks 1", "--blocks N"),
        ("--blocks 3 --use-blocks 1 3", "from 0 to 2"),
        ("--blocks 3 --use-blocks 1 1", "twice"),
        ("--blocks 121", "120 training examples"),
        ("--remove-points 5 120", "row 120"),
        ("--anneal --milestones 2", "only one"),
        ("--model resnet20 --depth 3", "fixed depth"),
        ("--depth 9", "at least 512 px"),
        ("--dsa-strategy crap", "crop"),
        ("--preset dp-svn", "dp-svhn"),
        ("--epochs 2 --steps 5", "Give only one"),
        ("--epsilon 1 --keep 0.5", "--sparse-channels random"),
        ("--keep 0.5 --interleave --epochs 1", "No step of this run would be sparse"),
        ("--task ddmp", "ddpm"),
        ("--timesteps 5", "--timesteps belongs to --task ddpm"),
        ("--task ddpm --epsilon 1", "--epsilon belongs to --task classify"),
        ("--task=DDPM --no_anneal", "--no-anneal belongs to --task classify"),
        ("--task ddpm --timesteps 10 --sampling-steps 50", "--sampling-steps is 50"),
        ("--task ddpm --width 12", "multiple of 8"),
        ("--attribute smiling", "is for multi-label data"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(jobs, tmp_path, flags, message):
    result = command("train", "--data-path", jobs.data, "--out", tmp_path / "run", *flags.split())
    assert (result.exit_code, (tmp_path / "run").exists()) == (2, False)
    assert message in result.output


def test_presets_keep_their_published_values_under_the_private_defaults():
    emnist, svhn = (ClassifySettings.resolve(PRESETS[name]) for name in ("dp-emnist", "dp-svhn"))
    assert (emnist.dataset, emnist.lr, emnist.batch_size, emnist.anneal) == (
        "EMNIST-balanced",
        1e-3,
        1024,
        False,
    )
    assert (svhn.network.spec(32).norm, svhn.lr, svhn.batch_size, svhn.weight_decay) == (
        "group",
        0.01,
        128,
        0,
    )
