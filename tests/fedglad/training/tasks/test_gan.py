"""Miniature GANs on the toy data."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import stylegan_xl
from fedglad.commands.train import run_training
from fedglad.config.gan import GanSettings
from fedglad.core.errors import InputError, RunError
from fedglad.events import Progress, ignore
from fedglad.models.discriminator import Discriminator
from fedglad.runs.train.plan import make_plan
from fedglad.training.codes import principal_codes
from fedglad.training.examples import ImageSet
from fedglad.training.tasks.gan import GanTraining
from tests.fedglad import toy
from tests.fedglad.training.tasks.jobs import Killed, command, write_data

SMALL = {"channels": 4, "d_width": 4, "steps": 4, "batch_size": 8, "device": "cpu"}
QUIET = {"evaluate_every": 100, "sample_every": 100, "test_size": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the toy data and "first", a run of the command."""
    folder = tmp_path_factory.mktemp("gan")
    flags = [f"--{name}={value}" for name, value in (SMALL | QUIET).items()]
    data = write_data(folder / "toy.npz")
    result = command("generator", "train", *flags, "--data-path", data, "--out", folder / "first")
    assert result.exit_code == 0, result.output
    return folder


def settings(folder, **options):
    fresh = SMALL | ({"channels": None} if "generator" in options else {})
    return GanSettings.resolve(fresh, QUIET, {"data_path": folder / "toy.npz"}, options)


def task(folder, **options):
    return GanTraining(make_plan(settings(folder, **options), ignore), ignore)


def changed(before, network):
    return {name for name, x in network.state_dict().items() if not torch.equal(x, before[name])}


def snapshot(network):
    return {name: x.clone() for name, x in network.state_dict().items()}


def test_the_command_writes_a_generator_that_knows_its_data(folder):
    path = folder / "first/generator.safetensors"
    generator = stylegan_xl.load(path)
    assert (generator.c_dim, generator.img_channels, generator.img_resolution) == (3, 1, 32)
    assert generator.mapping.w_avg.norm(dim=1).min() > 0
    assert Image.open(folder / "first/samples.png").size == (530, 530)
    events = map(json.loads, (folder / "first/metrics.jsonl").read_text().splitlines())
    (figures,) = (event for event in events if event["event"] == "epoch")
    assert figures.keys() >= {"loss", "d_loss", "keep", "d_keep", "validation", "test", "seconds"}
    command("generator", "convert", path, "--out", copy := folder / "copy.safetensors")
    assert "Trained on  120 images of toy.npz\n" in command("generator", "info", copy).output
    with pytest.raises(InputError, match="120 of the clients' 120 images"):
        toy.plan(generator=str(copy), epsilon=5)


def test_a_killed_run_resumes_exactly(folder, tmp_path):
    def kill(event):
        if isinstance(event, Progress) and (event.task, event.done) == ("Training", 3):
            raise Killed

    given = settings(folder, out=tmp_path, checkpoint_every=2, resume=True)
    with pytest.raises(Killed):
        run_training(given, kill)
    assert stylegan_xl.load(tmp_path / "generator.safetensors").provenance.datasets
    assert command("train", "--resume", "--out", tmp_path).exit_code == 0
    for name in ("generator.safetensors", "samples.png"):
        assert (tmp_path / name).read_bytes() == (folder / "first" / name).read_bytes()


def test_the_discriminator_alone_teaches_what_tells_classes_apart(tmp_path):
    labels = np.arange(64) % 2
    images = np.zeros((64, 32, 32), np.uint8) + (50 + 150 * labels[:, None, None]).astype(np.uint8)
    np.savez(tmp_path / "toy.npz", images=images, labels=labels)
    training = task(
        tmp_path, steps=80, dsa_strategy="none", batch_size=4, layers=3, d_lr=0.004, pixel_weight=0
    )
    for step in range(80):
        training.step(step)
    dark, light = training.samples().view(2, -1).mean(1)
    assert light - dark > 0.25


def test_codes_are_white_in_each_class_and_follow_the_images():
    brightness = torch.randn(40, generator=torch.Generator().manual_seed(0))
    labels, rows = torch.arange(40) % 2, torch.arange(4, 40)
    images = (brightness * (1 + labels) + 9 * labels).view(-1, 1, 1, 1).expand(-1, 3, 16, 16)
    codes = principal_codes(ImageSet(images, labels), rows, labels, 2)
    for members in (rows[::2], rows[1::2]):
        deviation, mean = torch.std_mean(brightness[members], correction=0)
        expected = torch.stack([torch.zeros(18), (brightness[members] - mean) / deviation], 1)
        torch.testing.assert_close(codes[members], expected, atol=1e-3, rtol=0)


def test_every_weight_learns_and_the_average_lags(folder):
    training = task(folder)
    before = snapshot(training.generator)
    for step in range(2):
        training.step(step)
    fixed = {"mapping.w_avg", *(f"synthesis.input.{name}" for name in ("freqs", "phases", "transform"))}
    assert changed(before, training.generator) == before.keys() - fixed
    assert changed(snapshot(training.generator), training.average) == before.keys() - fixed


@pytest.mark.parametrize(("keep", "d_keep"), [(0.25, 1.0), (1.0, 0.25)])
@pytest.mark.usefixtures("narrow_layers_sliced")
def test_each_network_has_its_own_sparsity(keep, d_keep, folder):
    training = task(folder, keep=keep, d_keep=d_keep)
    watched = training.generator.synthesis.input.weight, training.discriminator.body[0].bias
    before = [weight.detach().clone() for weight in watched]
    training.step(0)
    moved = [(old != new).view(4, -1).any(1).float().mean() for old, new in zip(before, watched, strict=True)]
    assert moved == [keep, d_keep]


def test_a_head_is_grown_on_a_frozen_stem_and_the_record_adds_up(folder):
    start = folder / "first/generator.safetensors"
    training = task(folder, generator=str(start), res=64, grow=True, freeze_stem=True, fraction=0.5)
    before = snapshot(training.generator)
    training.step(0)
    old = stylegan_xl.load(start)
    assert changed(before, training.generator) == before.keys() - old.state_dict().keys()
    assert training.generator.img_resolution == 64
    assert training.provenance.describe() == ["120 images of toy.npz", "60 images of toy.npz"]
    assert training.provenance.fingerprints == old.provenance.fingerprints


def test_a_grey_conditional_generator_goes_on_with_unlabelled_colour_images(folder, tmp_path):
    colours = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
    np.savez(tmp_path / "toy.npz", images=colours)
    start = str(folder / "first/generator.safetensors")
    run_training(settings(tmp_path, generator=start, steps=1, out=tmp_path / "run"))
    generator = stylegan_xl.load(tmp_path / "run/generator.safetensors")
    assert (generator.c_dim, generator.img_channels, len(generator.provenance.datasets)) == (0, 3, 2)
    assert generator.provenance.datasets[-1].images == 19


def test_an_unconditional_layout_stays_so(folder):
    assert task(folder, generator="random:unconditional", channels=4, layers=3).generator.c_dim == 0


def test_flip_joins_the_default_augmentation(folder):
    assert "flip" not in task(folder).augmentation.families
    assert set(task(folder, flip=True).augmentation.families) == {"color", "crop", "cutout", "flip"}
    assert settings(folder, flip=True).strategy(images=10**6, epochs=1) == "flip"


def test_a_refused_resume_leaves_the_run_able_to_resume(folder, tmp_path):
    run = shutil.copytree(folder / "first", tmp_path / "run")
    (run / "summary.json").unlink()
    refused = command("generator", "train", "--resume", "--out", run, "--generator", "random:cifar10")
    assert refused.exit_code == 2 and "did not start from" in refused.output
    assert command("generator", "train", "--resume", "--out", run).exit_code == 0


def test_a_run_resumes_only_from_the_generator_that_it_began_with(folder, tmp_path):
    save = partial(stylegan_xl.save, path=(start := tmp_path / "start.safetensors"))
    save(stylegan_xl.create("compact", channels=4))
    state = task(folder, generator=str(start)).state()
    save(stylegan_xl.create("compact", channels=4, seed=1))
    with pytest.raises(InputError, match="did not start from"):
        task(folder, generator=str(start)).restore(state)


def test_a_diverged_run_writes_no_generator(folder, tmp_path):
    with pytest.raises(RunError, match="Lower --lr"):
        run_training(settings(folder, lr=1e30, out=tmp_path))
    assert not (tmp_path / "generator.safetensors").exists() and not (tmp_path / "samples.png").exists()
    assert '"loss"' not in (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epsilon 1", "--epsilon belongs to"),
        ("--model cnn", "--model belongs to"),
        ("--grow", "adds to a trained generator"),
        ("--freeze-stem", "Add --grow"),
        ("--kernel 2", "kernel"),
        ("--dsa-strategy blur", "no augmentation called"),
        ("--d-keep 0.5 --d-sparse-warmup 9 --steps 3", "No step of this run would be sparse"),
        ("--generator START --channels 8", "shapes an untrained generator"),
        ("--generator START --res 64", "Add --grow"),
        ("--generator RUN", "Give the generator in it"),
        ("--generator START --grow", "give a larger --res"),
        ("--generator START --grow --res 64 --freeze-stem --unconditional", "keeps the mapping"),
    ],
)
def test_what_does_not_apply_is_refused_before_anything_is_written(flags, message, folder):
    paths = {"RUN": folder / "first", "START": folder / "first/generator.safetensors"}
    words = [paths.get(word, word) for word in flags.split()]
    result = command("generator", "train", *words, "--data-path", folder / "toy.npz", "--out", folder / "no")
    assert result.exit_code == 2 and message in result.output
    assert not (folder / "no").exists()


def test_the_discriminator_judges_real_and_generated_batches_apart():
    torch.manual_seed(0)
    discriminator = Discriminator((3, 64, 64), 3, 4).eval()
    images, class_ids = torch.randn(6, 3, 64, 64), torch.arange(6) % 3
    apart = torch.cat(
        [discriminator(*batch) for batch in zip(images.chunk(2), class_ids.chunk(2), strict=True)]
    )
    torch.testing.assert_close(discriminator(images, class_ids, batches=2), apart)
    assert not torch.allclose(discriminator(images, class_ids), apart, atol=1e-7, rtol=0)
