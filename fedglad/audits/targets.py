"""What there is to audit in a training's folder, in a distillation's, or in an exported set."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedglad.config.audit import AuditSettings
from fedglad.config.classify import ClassifySettings
from fedglad.config.data import DataSettings
from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.config.names import METHODS
from fedglad.config.train import KIND, task_of
from fedglad.core.checkpoints import ROUNDS, STEPS, CheckpointStore
from fedglad.core.errors import InputError
from fedglad.core.records import Record, Tensors
from fedglad.data.dataset import Dataset
from fedglad.data.loading import load_dataset
from fedglad.data.partition import partition
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener, Notice, ignore
from fedglad.federation.checkpoints import stored_state
from fedglad.models.build import build_model
from fedglad.models.network import Network
from fedglad.runs.folder import RunFolder
from fedglad.runs.hardware import choose_device
from fedglad.runs.identity import check_same_data, split_digest
from fedglad.runs.reading import not_a_set, read_synthetic, run_of
from fedglad.runs.real_data import data_of, given_source
from fedglad.runs.schemas import Summary, TrainingSummary, checked
from fedglad.runs.sets import SetStore
from fedglad.runs.stored import StoredSet
from fedglad.runs.train.plan import make_plan, real_examples
from fedglad.training.examples import Examples, ImageSet, Normalisation, RealExamples
from fedglad.training.tasks.base import MODEL
from fedglad.training.tasks.budget import WEIGHTS
from fedglad.training.tasks.classifier import starting_network

_OF_A_DISTILLATION = {*DataSettings.fields(), "model", "width", "depth", "norm", "model_options"}
_OF_A_DISTILLATION |= {"backbone", "fine_tune", "batch_train", "lot_size", "max_grad_norm"}


@dataclass(frozen=True)
class History:
    """A model's checkpoints, and how it was trained on some examples."""

    unit: str
    """What checkpoints are numbered by."""
    kept: list[int]
    weights: Callable[[int], Tensors]
    network: Network
    examples: Examples
    rows: Tensor
    batch_size: int
    nominal_size: int
    max_grad_norm: float
    noise_multiplier: float | None


@dataclass(frozen=True)
class AuditTarget:
    out: Path
    dataset: Dataset
    members: RealExamples
    non_members: list[RealExamples]
    privacy: dict[str, Any] | None
    synthetic: ImageSet | None = None
    history: History | None = None
    sends_sums: bool = False


def open_target(
    path: Path,
    settings: AuditSettings,
    plugins: Iterable[str],
    listener: Listener,
    data: PythonData | None = None,
) -> AuditTarget:
    if (run := run_of(path)) is None:
        return _stored_set(path, settings, listener, data)
    if run != path:  # one of the run's tensors, which names a round
        number = read_synthetic(path, settings.round).manifest["provenance"]["round"]
        settings = settings.but(round=number)
    folder = RunFolder(run)
    summary = folder.read_summary()
    opened = _training if summary.get("kind") == KIND else _distillation
    return opened(folder, summary, settings, plugins, listener, data)


def _training(
    folder: RunFolder,
    summary: dict[str, Any],
    audit: AuditSettings,
    plugins: Iterable[str],
    listener: Listener,
    data: PythonData | None,
) -> AuditTarget:
    if task_of(summary) != ClassifySettings.task_name:
        raise InputError(f"An audit needs a classifier or a synthetic set. {not_a_set(folder.path, summary)}")
    if checked(summary, TrainingSummary, folder.summary)["data"].get("multi_label"):
        raise InputError(
            f"{folder.path} is a multi-label training, and an audit needs one class for each image. "
            "Train with --attribute NAME, and audit that run."
        )
    if audit.round is not None or audit.client:
        raise InputError(f"{folder.path} is a training: it has no --round or --client. Use --checkpoints.")
    given = given_source(audit.data) | {"device": audit.device, "tensorboard": False}
    plan = make_plan(
        ClassifySettings.resolve(read_config(folder.config), given, plugins=plugins), listener, data
    )
    check_same_data(folder, {"training data": plan.fingerprint})
    checkpoints, privacy = CheckpointStore(folder.checkpoints, STEPS), summary["privacy"]
    history = History(
        unit="step",
        kept=checkpoints.numbers(),
        weights=lambda step: Record.load(checkpoints.path(step)).parts[MODEL],
        network=starting_network(plan, ignore),
        examples=plan.training,
        rows=plan.batches.members,
        batch_size=plan.settings.batch_size,
        nominal_size=len(plan.batches.rows),
        max_grad_norm=plan.settings.privacy.max_grad_norm,
        noise_multiplier=privacy and privacy["mechanism"]["noise_multiplier"],
    )
    real = real_examples(plan.dataset, plan.dataset.train, plan.compute.device)
    members = real if plan.synthetic else real.subset(plan.batches.members)
    privacy = summary["synthetic_set"]["privacy"] if plan.synthetic else privacy
    others = _non_members(plan.dataset, audit, plan.compute.device)
    return AuditTarget(folder.outside / "audit", plan.dataset, members, others, privacy, history=history)


def _distillation(
    folder: RunFolder,
    summary: dict[str, Any],
    audit: AuditSettings,
    plugins: Iterable[str],
    listener: Listener,
    data: PythonData | None,
) -> AuditTarget:
    checked(summary, Summary, folder.summary)
    recorded = DistillSettings.respell(DistillSettings.read(folder.config))
    device = choose_device(audit.device)
    if recorded.get("engine") == "flower" or recorded.get("contributions"):
        raise InputError(
            f"The sites of {folder.path} keep their data. Export its set, and audit that at a site: "
            "fedglad audit SET --data-path DATA."
        )
    kept = {name: value for name, value in recorded.items() if name in _OF_A_DISTILLATION}
    settings = DistillSettings.resolve(kept, given_source(audit.data), plugins=plugins)
    dataset = load_dataset(settings.data, listener, data)
    check_same_data(folder, {"training data": split_digest(dataset.train)})  # other data would look harmless
    clients = partition(dataset, settings.data)
    if audit.client >= len(clients):
        raise InputError(f"{folder.path} has no client {audit.client}. Choose from 0 to {len(clients) - 1}.")
    members, privacy = real_examples(dataset, dataset.train, device), summary["privacy"]
    synthetic = None
    if summary["synthetic_images"] or audit.round is not None:
        stored = _with_uploads(read_synthetic(folder.path, audit.round), listener)
        synthetic = stored.for_dataset(dataset, device, listener)

    def weights(number: int) -> Tensors:
        state = stored_state(folder.checkpoints, number, None)
        if not state.parts:
            raise InputError(
                f"Round {number}'s checkpoint in {folder.path} is damaged. Choose --checkpoints."
            )
        return state.parts[f"model/{state.values['models'][0]}"]

    _, channels, side, _ = dataset.train.images.shape
    levels = Normalisation(dataset.mean, dataset.std)
    network = build_model(
        settings.network.spec(side), (channels, side, side), len(dataset.classes), torch.Generator(), levels
    )
    spent = privacy and privacy["clients"][audit.client]["mechanisms"].get(WEIGHTS)
    history = History(
        unit="round",
        kept=CheckpointStore(folder.checkpoints, ROUNDS).numbers(),
        weights=weights,
        network=network.to(device),
        examples=members,
        rows=torch.from_numpy(clients[audit.client]),
        batch_size=settings.privacy.lot_size if privacy else settings.training.batch_train,
        nominal_size=len(clients[audit.client]),
        max_grad_norm=settings.privacy.max_grad_norm,
        noise_multiplier=spent and spent["noise_multiplier"],
    )
    others, method = _non_members(dataset, audit, device), METHODS.built_in(summary["method"])
    sums = bool(method and method.sends_sums)
    return AuditTarget(folder.outside / "audit", dataset, members, others, privacy, synthetic, history, sums)


def _with_uploads(stored: StoredSet, listener: Listener) -> StoredSet:
    """A copy that condensing blurs has reached the server all the same, and lies in the run's folder."""
    store = SetStore(stored.path)
    if not (sent := store.behind(store.load(stored.manifest["provenance"]["round"]))):
        return stored
    images = ImageSet.join([replace(stored.images, soft_labels=None), *sent.values()])
    own = len(stored.images.labels)
    listener(
        Notice(
            f"Auditing the server's {own:,} images and, after them, the {len(images.labels) - own:,} that "
            "clients sent. For the server's alone, audit an export."
        )
    )
    return replace(stored, images=images)


def _stored_set(path: Path, audit: AuditSettings, listener: Listener, data: PythonData | None) -> AuditTarget:
    stored, device = read_synthetic(path, audit.round), choose_device(audit.device)
    source = audit.data if data else data_of(stored, audit.data)
    if not stored.manifest and not (data or source.dataset or source.data_path):
        listener(
            Notice("No --dataset or --data-path was given, so the set is compared with the bundled sample.")
        )
    dataset = load_dataset(source.undivided(), listener, data)
    if stored.manifest and (origin := stored.manifest["provenance"]["data"]) != dataset.name:
        listener(Notice(f"The set was made from {origin}. It is compared with {dataset.name}, as you asked."))
    out = RunFolder(path.parent).outside / f"audit-{path.name}"
    images = stored.for_dataset(dataset, device, listener)
    members, others = real_examples(dataset, dataset.train, device), _non_members(dataset, audit, device)
    return AuditTarget(out, dataset, members, others, stored.manifest.get("privacy"), images)


def _non_members(dataset: Dataset, audit: AuditSettings, device: torch.device) -> list[RealExamples]:
    splits = {"validation": dataset.validation, "test": dataset.test}
    chosen = [split for name, split in splits.items() if split and audit.non_members in (name, "both")]
    if not chosen:
        raise InputError(
            "There is no validation data. Use --non-members test, or repeat the run with --holdout N."
        )
    return [real_examples(dataset, split, device) for split in chosen]
