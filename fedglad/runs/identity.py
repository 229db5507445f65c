"""What makes a run the same run: its settings and its data."""

import hashlib
from typing import Any

import numpy as np

from fedglad.config.base import flag_name
from fedglad.config.data import READING
from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.config.generators import generator_digest
from fedglad.config.resolution import Settings
from fedglad.config.train import LENGTHS
from fedglad.core.errors import InputError
from fedglad.data.dataset import Dataset, Split
from fedglad.events import Listener, Notice
from fedglad.runs import backbones
from fedglad.runs.folder import RunFolder

ROUNDING = {"device", "jobs", "memory", "sg_batch", "max_physical_batch_size"}
"""These change a result by rounding at most."""
FREE = {"engine", "keys", "quorum", "deadline", "max_upload", "logdir", "force_save", "tensorboard"}
FREE |= {"batch_test", "evaluate_every", "checkpoint_every", "sample_every", "ledgers"}
PLACES = {"data_path", "client_dirs", "groups", "generator", "synthetic", "contributions", *READING}
"""Files may move: their fingerprints tell whether they are the same."""

_ROWS_AT_ONCE = 1024


def fingerprints(dataset: Dataset, settings: DistillSettings) -> dict[str, str]:
    """A digest of each thing that a run reads, by the name that a message gives it."""
    pretrained = {f"backbone {label}": digest for label, digest in backbones.digests(settings).items()}
    return data_fingerprints(dataset) | pretrained | {"generator": generator_digest(settings.prior.generator)}


def data_fingerprints(dataset: Dataset) -> dict[str, str]:
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    found = {f"{name} data": split_digest(split) if split else "" for name, split in splits.items()}
    division = [np.asarray(indices).tolist() for indices in dataset.client_indices or ()]
    for name, value in (("list of classes", dataset.classes), ("division among clients", division)):
        found[name] = hashlib.sha256(repr(value).encode()).hexdigest()
    return found


def split_digest(split: Split) -> str:
    digest = hashlib.sha256(repr(tuple(split.images.shape)).encode())
    for tensor in (split.labels, *split.images.split(_ROWS_AT_ONCE)):
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name in now if then.get(name) != now[name]]


def with_first_schedule(settings: DistillSettings) -> DistillSettings:
    """Another --rounds must not change the schedules that the finished rounds followed."""
    config = RunFolder(settings.output.out).config if settings.output.resume and settings.output.out else None
    if config is None or not config.is_file() or settings.federation.schedule_rounds is not None:
        return settings
    first = read_config(config).get("rounds")
    moved = isinstance(first, int) and first != settings.federation.rounds
    return settings.but(schedule_rounds=first) if moved else settings


def stored_settings(folder: RunFolder, settings: Settings) -> dict[str, Any]:
    """Those of the run in the folder. Any that are newer than it had their defaults."""
    kind, now = type(settings), settings.flat()
    stored = kind.respell(kind.read(folder.config))
    unset = {name for name in now if now[name] is None}
    unset |= set(LENGTHS)  # a training stores the one that it goes by
    return kind.defaults() | dict.fromkeys(unset) | stored


def check_same_settings(
    folder: RunFolder, then: dict[str, Any], now: dict[str, Any], listener: Listener
) -> None:
    """Refuse settings that would make the run another experiment."""
    changed = [name for name in differences(then, now) if name not in FREE | PLACES]
    if (then.get("engine") == "flower") != (now.get("engine") == "flower"):
        changed.append("engine")
    if refused := [name for name in changed if name not in ROUNDING]:
        changes = (f"{flag_name(name)} was {_show(then[name])}, not {_show(now[name])}" for name in refused)
        raise InputError(
            f"Cannot resume {folder.path} with other settings: {'; '.join(changes)}. "
            "Give only --out and --resume, or start a new run."
        )
    if changed:
        names = ", ".join(map(flag_name, changed))
        listener(Notice(f"With another {names}, the result may differ by rounding from an unbroken run's."))


def check_same_data(folder: RunFolder, now: dict[str, str]) -> None:
    """Refuse other data than the run's, if the folder still says what that was."""
    if changed := differences(folder.read_fingerprints().get("data", now), now):
        raise InputError(
            f"This is not the data that {folder.path} was made from: its {' and '.join(changed)} changed. "
            "Restore the files that it read, give their new path, or start a new run."
        )


def _show(value: object) -> str:
    return "unset" if value in (None, []) else str(value)
