"""Everything that is read, chosen and checked before a training writes anything."""

from functools import partial
from typing import Any

import torch

from fedglad.config.train import GenerativeSettings
from fedglad.core.compute import Compute
from fedglad.core.errors import InputError
from fedglad.core.seeds import Seed
from fedglad.data.attributes import Needs
from fedglad.data.dataset import Dataset, Split
from fedglad.data.loading import load_dataset
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener, Notice
from fedglad.runs.hardware import choose_device
from fedglad.runs.identity import split_digest
from fedglad.runs.manifest import digest
from fedglad.runs.reading import is_synthetic, read_synthetic
from fedglad.runs.real_data import data_of
from fedglad.runs.stored import StoredSet
from fedglad.training.examples import Normalisation, RealExamples
from fedglad.training.tasks.batches import FIXED, Batches, check_points, choose_rows, some_of
from fedglad.training.tasks.plan import TaskSettings, TrainingPlan


def make_plan(
    settings: TaskSettings, listener: Listener, data: PythonData | None = None
) -> TrainingPlan[TaskSettings]:
    device = choose_device(settings.compute.device)
    settings, synthetic = _with_synthetic(settings.but(device=str(device)), listener, data)
    needs: Needs = "images" if isinstance(settings, GenerativeSettings) else "labels"
    private = bool(getattr(settings, "epsilon", None) or (synthetic and synthetic.manifest.get("privacy")))
    needs = "classes" if synthetic else needs
    dataset = load_dataset(settings.data.undivided(), listener, data, needs, private=private)
    real = partial(real_examples, dataset, device=device)
    training = synthetic.for_dataset(dataset, device, listener) if synthetic else real(dataset.train)

    rows = choose_rows(len(training), settings)
    removed = check_points(settings.removed_rows, rows, "--remove-points")
    seed = Seed(settings.compute.seed).at("batches")
    batches = Batches(rows, settings.batch_size, settings.poisson, seed, removed)
    if len(removed) == len(rows):
        raise InputError("--remove-points leaves nothing to train on. Remove fewer.")

    held_out = {"validation": real(dataset.validation)} if dataset.validation else {}
    tested = some_of(len(dataset.test), settings.data.test_size or len(dataset.test), FIXED.at("test"))
    held_out["test"] = real(dataset.test).subset(tested)
    compute = Compute(device, settings.compute.precision)
    fingerprint = digest(synthetic.images.tensors()) if synthetic else split_digest(dataset.train)
    described = {"privacy": synthetic.manifest.get("privacy")} if synthetic else None
    return TrainingPlan(
        settings, compute, dataset, described, training, batches, held_out, fingerprint, private
    )


def real_examples(dataset: Dataset, split: Split, device: torch.device) -> RealExamples:
    return RealExamples.of(split, Normalisation(dataset.mean, dataset.std, device))


def _with_synthetic(
    settings: TaskSettings, listener: Listener, data: PythonData | None
) -> tuple[TaskSettings, StoredSet | None]:
    """The set to train on, if any, and settings that name the real data to test on."""
    update: dict[str, Any] = {}
    path = settings.data.synthetic
    if path is None and settings.data.data_path and is_synthetic(settings.data.data_path):
        if not read_synthetic(settings.data.data_path).manifest:  # bare tensors may well be real data
            return settings, None
        path, update = settings.data.data_path, {"synthetic": settings.data.data_path, "data_path": None}
        listener(Notice(f"{path} is a synthetic set, so it is taken as --synthetic."))
    if path is None:
        return settings, None
    stored, settings = read_synthetic(path), settings.but(**update)
    return settings if data else settings.but(**dict(data_of(stored, settings.data))), stored
