import json

import pytest
import torch
from torch.utils.data import TensorDataset

import fedglad
import stylegan_xl
from fedglad.core.seeds import Seed
from fedglad.evaluation.evaluator import RECIPE
from fedglad.federation.methods import distilling
from fedglad.runs import hardware
from fedglad.runs.folder import RunFolder
from fedglad.training.examples import ImageSet
from fedglad.training.inference import accuracy
from fedglad.training.trainer import train
from tests.fedglad import toy


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = {"rounds": 2, "local_epochs": 3, "start_steps": 8, "epoch_eval_train": 30, "num_eval": 2}
    out = tmp_path_factory.mktemp("run")
    return toy.distill(out, eval_mode="S", initial_control=True, full_control=True, **options)


def test_a_miniature_run_learns(run):
    row = run.summary["evaluation"]["ConvNet-w8"]
    assert run.summary["global_accuracy"] > 0.85
    assert min(row["synthetic"]["mean"], row["random_real"]["mean"], row["full"]["mean"]) > 0.85
    assert row["initial"]["mean"] < 0.8
    assert row["synthetic"]["runs"] == 2


def test_the_folder_holds_the_set_that_was_returned(run):
    files = {path.name for path in run.folder.iterdir()}
    tags = ("00001", "00002", "best")
    assert files >= {f"{name}_{tag}.pt" for name in ("images", "labels") for tag in tags}
    assert files >= {"config.toml", "metrics.jsonl", "checkpoints", "summary.json", "images_best.png"}
    assert json.loads((run.folder / "summary.json").read_text()) == run.summary
    torch.testing.assert_close(torch.load(run.folder / "images_best.pt") * 0.5 + 0.5, run.images)
    assert run.summary["synthetic_images"] == len(run.labels) == 12
    events = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert sum(e["upload_bytes"] for e in events if e["event"] == "round") == run.summary["upload_bytes"]


def test_the_recorded_recipe_replays_to_the_same_number(run):
    plan, row = toy.plan(), run.summary["evaluation"]["ConvNet-w8"]
    images, scores = ImageSet(torch.load(run.folder / "images_best.pt"), run.labels), []
    for repeat in range(2):
        seed = Seed(0).at("evaluation", "ConvNet-w8", repeat)
        network = plan.context.fresh_network(seed)
        train(
            network, images, RECIPE.validate_python(row["recipe"]), seed, plan.context.compute, rate_flag=""
        )
        scores.append(accuracy(network, plan.evaluator.test, 128, plan.context.compute))
    assert sum(scores) / 2 == row["synthetic"]["mean"]
    assert abs(scores[0] - scores[1]) / 2**0.5 == pytest.approx(row["synthetic"]["std"])


def test_the_same_seed_gives_the_same_bits_whatever_the_global_state(tmp_path):
    first = toy.distill(tmp_path / "a", rounds=2, jobs=2, eval_mode="ViT-w16-d1")
    torch.manual_seed(123)
    state = torch.get_rng_state()
    again = fedglad.distill(dataset=toy.datasets(), config=tmp_path / "a/config.toml", out=tmp_path / "b")
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first.images, again.images)
    assert first.summary | {"seconds": 0} == again.summary | {"seconds": 0}
    assert not torch.equal(first.images, toy.distill(tmp_path / "c", rounds=2, jobs=2, seed=1).images)


@pytest.mark.parametrize("layer", [-2, 5])
def test_a_wrong_layer_is_refused_before_anything_is_written(layer, tmp_path):
    with pytest.raises(fedglad.InputError, match="from 0 to 4, or -1"):
        toy.distill(tmp_path / "run", layer=layer)
    assert not (tmp_path / "run").exists()


def test_a_finished_run_is_never_overwritten(run):
    with pytest.raises(fedglad.InputError, match="not empty"):
        toy.distill(run.folder)


def test_runs_without_a_folder_each_get_their_own(tmp_path):
    for _ in range(3):
        with RunFolder.claim(None, tmp_path, "fedglad"):
            pass
    assert len(list(tmp_path.glob("fedglad-*"))) == 3


def test_divergence_keeps_the_last_good_round(tmp_path, monkeypatch):
    fit = distilling.Fit

    def poisoned(problem, renderer, latents, *rest):
        if problem.networks.reference is not None:
            latents["f"][0] = torch.nan
        return fit(problem, renderer, latents, *rest)

    monkeypatch.setattr(distilling, "Fit", poisoned)
    with pytest.raises(fedglad.RunError, match="Lower --lr-img or --lr-w"):
        toy.distill(tmp_path, rounds=3)
    assert torch.load(tmp_path / "images_00001.pt").isfinite().all()
    assert (tmp_path / "checkpoints/server_round_00001.safetensors").exists()
    assert not (tmp_path / "summary.json").exists()


def test_running_out_of_memory_names_the_option(tmp_path, monkeypatch):
    monkeypatch.setattr(distilling, "Fit", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(fedglad.RunError, match="Lower --sg-batch"):
        toy.distill(tmp_path, space="p")


def test_the_automatic_chunk_fits_the_budget():
    cpu, settings = torch.device("cpu"), toy.plan(space="p", objective="dm", ipc=50).settings
    per_image = toy.plan(generator="cifar10").context.renderer.space.working_bytes()
    for gigabytes in (2.0, 8.0):
        auto = settings.but(sg_batch="auto", memory=gigabytes)
        assert (
            gigabytes / 8
            < hardware.choose_chunk(auto, cpu, per_image, jobs=1) * per_image / 1e9
            <= gigabytes / 2
        )


def test_a_generator_file_of_another_size_and_colour(tmp_path):
    stylegan_xl.save(stylegan_xl.create("compact", resolution=64, channels=8), tmp_path / "g.safetensors")
    assert toy.distill(tmp_path / "run", generator=tmp_path / "g.safetensors").images.shape[1:] == (1, 32, 32)


def test_a_generator_with_too_few_classes_is_refused(tmp_path):
    stylegan_xl.save(stylegan_xl.create("compact", classes=2), tmp_path / "g.safetensors")
    with pytest.raises(fedglad.InputError, match="has 2 classes, and the data has 3"):
        toy.distill(tmp_path / "run", generator=tmp_path / "g.safetensors")


@pytest.mark.parametrize(("classes", "side", "channels"), [(100, 32, 3), (2, 128, 1)])
def test_other_shapes_of_data(classes, side, channels, tmp_path):
    images = torch.randint(256, (classes * 10, channels, side, side), generator=Seed(0).generator()).byte()
    data = TensorDataset(images, torch.arange(classes * 10) % classes)
    result = fedglad.distill(dataset=(data, data), out=tmp_path, **toy.options(nworkers=1, ipc=1, res=side))
    assert result.images.shape == (classes, channels, side, side)
    assert result.labels.tolist() == list(range(classes))
    assert (tmp_path / "images_best.png").exists()


def test_bfloat16_is_recorded_and_close(tmp_path):
    half, full = (
        toy.distill(tmp_path / name, precision=name, iterations=0, start_steps=8) for name in ("bf16", "fp32")
    )
    assert half.summary["precision"] == "bf16"
    assert (half.images - full.images).abs().mean() < 0.05
    weights = (torch.nn.utils.parameters_to_vector(run.model.parameters()) for run in (half, full))
    assert 0 < torch.sub(*weights).abs().max() < 0.01


@pytest.mark.skipif(
    not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a GPU"
)
@pytest.mark.parametrize("method", ["fedglad", "fedaf", "feddg"])
def test_a_gpu_agrees_with_the_cpu(method, tmp_path):
    gpu, cpu = (
        toy.distill(tmp_path / name, device=name, method=method, eval_mode="S") for name in ("auto", "cpu")
    )
    assert (gpu.images - cpu.images).abs().mean() < 0.05
