import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fedglad.core.errors import InputError
from fedglad.events import ignore
from fedglad.runs.train.plan import make_plan
from fedglad.training.tasks.ddpm import DiffusionTraining
from tests.fedglad import toy
from tests.fedglad.training.tasks.jobs import Jobs, command

DDPM = {"task": "ddpm", "batch_size": 8, "sampling_steps": 2, "test_size": 16}
FILE = "ddpm.safetensors"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("ddpm"))
    jobs.run(**DDPM, steps=30, lr=0.01, evaluate_every=10, sample_every=20)
    return jobs


def test_it_learns_and_logs_figures_times_and_grids(trained):
    first, _, last = trained.epochs()
    summary = json.loads((trained.folder / "run" / "summary.json").read_text())
    assert summary["test_loss"] == last["test"]["loss"] < 0.9 * first["test"]["loss"]
    assert last["validation"]["loss"] < first["validation"]["loss"]
    assert (last["keep"], last["loss"] < first["loss"], summary["conditional"]) == (1, True, True)
    assert all(0 < first["seconds"][x] < last["seconds"][x] for x in ("data", "forward", "backward"))
    grids = sorted(path.name for path in (trained.folder / "run").glob("*.png"))
    assert grids == ["samples.png", "samples_00000020.png"]


@pytest.mark.usefixtures("narrow_layers_sliced")
def test_a_stopped_sparse_run_resumes_exactly_from_its_folder_alone(tmp_path):
    jobs = Jobs(tmp_path)
    options = DDPM | {"steps": 5, "keep": 0.5, "schedule": "cosine", "sparse_period": 3, "flip": True}
    options |= {"sparse_channels": "random"}
    jobs.run("unbroken", **options)
    with pytest.raises(KeyboardInterrupt):
        jobs.run("my run", **options, stop_at=3)
    assert (
        "config.toml is for --task ddpm"
        in command("train", "--task", "classify", "--resume", "--out", tmp_path / "my run").output
    )
    with pytest.raises(InputError, match="--steps was 5, not 6"):
        jobs.run("my run", **options | {"steps": 6}, resume=True)
    assert command("train", "--resume", "--out", tmp_path / "my run").exit_code == 0
    assert jobs.weights("my run", FILE).equal(jobs.weights("unbroken", FILE))
    (resumed,), (unbroken,) = jobs.epochs("my run"), jobs.epochs("unbroken")
    assert (resumed["test"], resumed["loss"]) == (unbroken["test"], pytest.approx(unbroken["loss"]))
    assert resumed["keep"] == pytest.approx((0.5 + 0.425 + 0.275 + 0.2 + 0.275) / 5)


def test_sampling_again_repeats_the_grid_and_writes_sets(trained, tmp_path):
    run = trained.folder / "run"
    assert command("sample", run, "--out", tmp_path / "new" / "grid.png").exit_code == 0
    assert Image.open(tmp_path / "new" / "grid.png").tobytes() == Image.open(run / "samples.png").tobytes()

    def drawn(*flags):
        (tmp_path / "set.npz").unlink(missing_ok=True)
        assert (
            command("sample", run / FILE, "--count", 4, *flags, "--out", tmp_path / "set.npz").exit_code == 0
        )
        return dict(np.load(tmp_path / "set.npz"))

    whole, in_threes = drawn("--classes", 2, 0), drawn("--classes", 2, 0, "--batch-size", 3)
    assert (whole["labels"].tolist(), whole["images"].shape) == ([2, 2, 0, 0], (4, 1, 32, 32))
    assert 0 <= whole["images"].min() < whole["images"].max() <= 1
    np.testing.assert_allclose(in_threes["images"], whole["images"], atol=1e-3)
    for other in (drawn("--classes", 2, 0, "--seed", 1), drawn("--classes", 1)):
        assert np.abs(other["images"] - whole["images"]).max() > 0.05


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sample {run} --out x.jpg", "ends in .png"),
        ("sample {run} --out {run}/ddpm.safetensors", "replaces nothing"),
        ("sample {run} --classes cat", "no class 'cat'"),
        ("sample {run} --count 99999999", "Lower --count"),
        ("sample {run} --sampling-steps 1001", "only 1,000"),
        ("sample {run}/config.toml", "no diffusion model"),
        ("sample {run}/checkpoints/step_00000030.safetensors", "no diffusion model"),
        ("sample {run}/checkpoints", "not a run's folder"),
        ("train --task classify --config {run}/config.toml", "is for --task ddpm"),
        *((f"{name} {{run}}", "fedglad sample") for name in ("audit", "evaluate", "export")),
        ("train --synthetic {run}", "fedglad sample"),
        ("report {run}", "only those have reports"),
        ("report {run}/.. --out page.html", "has no report, and is left out"),
    ],
)
def test_what_cannot_be_done_with_a_run_is_refused(trained, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    result = command(*words.format(run=trained.folder / "run").split())
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.output


def test_a_lost_model_is_written_again_as_the_message_says(trained, tmp_path):
    run = shutil.copytree(trained.folder / "run", tmp_path / "run")
    (run / FILE).unlink()
    assert "Delete its summary.json" in command("sample", run).output
    (run / "summary.json").unlink()
    assert command("train", "--resume", "--out", run).exit_code == 0
    assert Jobs(tmp_path).weights("run", FILE).equal(trained.weights("run", FILE))


@pytest.mark.parametrize("labels", [{}, {"labels": torch.ones(120, 2)}])
def test_without_one_class_for_each_image_it_is_unconditional(tmp_path, labels):
    torch.save({"images": toy.arrays()[0][0]} | labels, data := tmp_path / "own.pt")
    jobs = Jobs(tmp_path)
    with pytest.raises(InputError, match="--conditional needs"):
        jobs.run(**DDPM, data_path=data, conditional=True)
    assert not jobs.run(**DDPM, data_path=data, steps=1)["conditional"]
    assert "unconditional" in command("sample", tmp_path / "run", "--classes", 0).output


@pytest.mark.parametrize(("steps", "grid_steps", "every"), [(20, 4, 334), (100, 15, 334), (5000, 50, 1000)])
def test_grids_cost_a_small_share_of_any_run(tmp_path, monkeypatch, steps, grid_steps, every):
    task = DiffusionTraining(make_plan(Jobs(tmp_path).settings(task="ddpm", steps=steps), ignore), ignore)
    passes = []
    monkeypatch.setattr(task.model, "estimate_noise", lambda noisy, t, class_ids: passes.append(t) or noisy)
    assert (len(task.samples()), len(passes), task.sample_every) == (64, grid_steps, every)


def test_tensorboard_gets_the_curves_and_the_grid(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    jobs = Jobs(tmp_path)
    jobs.run(**DDPM, steps=2, keep=0.5, tensorboard=True)
    board, (line,) = reading.EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload(), jobs.epochs()
    expected = {"loss": line["loss"], "keep": 0.5}
    expected |= {f"{split}/loss": line[split]["loss"] for split in ("validation", "test")}
    expected |= {f"seconds/{phase}": line["seconds"][phase] for phase in ("data", "forward", "backward")}
    assert {tag: board.Scalars(f"epoch/{tag}")[0].value for tag in expected} == pytest.approx(expected)
    assert [(grid.step, grid.width) for grid in board.Images("samples")] == [(2, 8 * 66 + 2)]
