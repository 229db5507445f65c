"""Overlap between a generator's training images and the clients' is judged by content."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import stylegan_xl
from fedglad.config import generators
from fedglad.config.data import DataSettings
from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.data.loading import load_training_data
from fedglad.distillation.spaces.generator_source import check_overlap, choose_source, class_ids
from fedglad.events import Notice, ignore
from fedglad.runs.distill.plan import make_plan
from stylegan_xl import catalogue
from stylegan_xl.provenance import Provenance
from tests.fedglad import toy

PRIVATE = {"epsilon": 5}


@pytest.fixture(scope="module")
def images():
    """The toy's training images as Fashion-MNIST stores them, without the padding."""
    return toy.arrays()[0][0][:, 0, 2:-2, 2:-2].numpy()


def read(path, **options):
    return load_training_data(DataSettings(data_path=path, **options))


def stored(folder, images, **options):
    np.savez(folder / "images.npz", images=images, labels=np.arange(len(images)) % 2)
    return read(folder / "images.npz", **options)


def record_of(dataset):
    return Provenance().after(dataset.name, dataset.originals.fingerprints(ignore), dataset.classes)


def seen(record, dataset):
    return record.count_seen(dataset.originals.fingerprints(ignore))


def saved(record, path):
    generator = stylegan_xl.create("compact", channels=4, classes=3)
    generator.provenance = record
    stylegan_xl.save(generator, path)
    return str(path)


@pytest.mark.parametrize(
    ("disguise", "options"),
    [
        (lambda x: x[::-1], {}),
        (lambda x: x, {"res": 64}),
        (lambda x: np.pad(x, [(0, 0), (2, 2), (2, 2)]), {}),
        (lambda x: np.stack([x] * 3, -1), {}),
        (lambda x: (x / 255).astype(np.float16), {}),
        (lambda x: x / 127.5 - 1, {}),
        (lambda x: x.astype(np.int64), {}),
    ],
)
def test_a_copy_is_recognised_and_other_images_are_not(disguise, options, images, tmp_path):
    record = record_of(stored(tmp_path, images[:20]))
    assert seen(record, stored(tmp_path, disguise(images[17:40]), **options)) == 3


def test_files_in_an_archive_are_recognised_and_blank_or_broken_ones_are_not(images, tmp_path):
    blank = np.zeros_like(images[:1])
    record = record_of(stored(tmp_path, np.concatenate([images[:4], blank])))
    for number, image in enumerate([*blank, *images[2:8]]):
        (folder := tmp_path / "files" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    (tmp_path / "files/a/1.png").write_bytes(b"broken")
    assert seen(record, read(shutil.make_archive(tmp_path / "renamed", "gztar", tmp_path / "files"))) == 2


def test_a_run_warns_and_a_private_run_refuses_whoever_vouches(images, tmp_path):
    generator = saved(record_of(stored(tmp_path, images[50:52])), tmp_path / "g.safetensors")
    events = []
    make_plan(
        DistillSettings.resolve(toy.options(generator=generator)),
        events.append,
        toy.PythonData(toy.datasets()),
    )
    assert any("2 of the clients' 120 images" in e.text for e in events if isinstance(e, Notice))
    with pytest.raises(InputError, match="2 of the clients' 120 images"):
        toy.plan(generator=generator, generator_is_public=True, **PRIVATE)


def test_a_private_run_takes_a_generator_that_saw_only_held_out_images(tmp_path):
    record = record_of(stored(tmp_path, toy.arrays()[2][0][:, 0].numpy()))
    plan = toy.plan(generator=saved(record, tmp_path / "g.safetensors"), **PRIVATE)
    assert plan.context.renderer.space.generator.provenance == record


@pytest.mark.parametrize("gap", [{"unknown": True}, {"official": "ffhq256"}, {"sampled": True}])
def test_a_record_with_a_gap_needs_vouching_for(gap, tmp_path):
    generator = saved(Provenance(**gap), tmp_path / "g.safetensors")
    with pytest.raises(InputError, match="--generator-is-public"):
        toy.plan(generator=generator, **PRIVATE)
    toy.plan(generator=generator, generator_is_public=True, **PRIVATE)


def test_an_official_generator_is_known_by_its_family():
    imagenet = replace(toy.plan().dataset, official_generator="imagenet128", official_family="imagenet")
    settings = DistillSettings.resolve({"epsilon": 1, "method": "fedglad", "generator_is_public": True})
    assert choose_source(settings, imagenet) == "compact"
    check_overlap(Provenance(official="cifar10"), imagenet, settings, ignore)
    with pytest.raises(InputError, match="was trained on the clients' images"):
        check_overlap(Provenance(official="imagenet64"), imagenet, settings, ignore)


def test_the_settings_know_the_names_that_the_generators_package_does():
    assert generators.RELEASED == catalogue.OFFICIAL_NAMES
    for name in (*catalogue.LAYOUTS, *generators.UNTRAINED, "Lean", "RANDOM:cifar10", "random", "lean.pkl"):
        assert generators.is_untrained(name) == (catalogue.fresh_layout(name) is not None)


def test_classes_are_matched_by_name_and_the_others_take_what_is_left():
    dataset, generator = toy.plan().dataset, stylegan_xl.create("compact", channels=4, classes=4)
    generator.provenance = Provenance(classes=("bag", "boot", "coat", "shirt"))
    matches = {
        ("shirt", "Boot"): [3, 1],
        ("hat", "shirt", "bag"): [1, 3, 0],
        ("x", "y"): [0, 1],
        ("Coat", "coat"): [0, 2],
    }
    for classes, ids in matches.items():
        assert class_ids(generator, "g", replace(dataset, classes=classes)).tolist() == ids
