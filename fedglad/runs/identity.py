"""What makes a run the same run: its settings and its data."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from fedglad.config.base import flag_name
from fedglad.config.data import READING
from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config
from fedglad.core.errors import InputError
from fedglad.data.dataset import Dataset, Split
from fedglad.events import Listener, Notice
from fedglad.runs import backbones
from fedglad.runs.folder import RunFolder
from stylegan_xl.catalogue import generator_digest

ROUNDING = {"device", "jobs", "memory", "sg_batch", "max_physical_batch_size"}
"""These change a result by rounding at most."""
FREE = {"engine", "keys", "quorum", "deadline", "max_upload", "logdir", "force_save", "tensorboard"}
PLACES = {"data_path", "client_dirs", "groups", "generator", *READING}
"""Files may move: their fingerprints tell whether they are the same."""

_ROWS_AT_ONCE = 1024


def fingerprints(dataset: Dataset, settings: DistillSettings) -> dict[str, str]:
    """A digest of each thing that a run reads, by the name that a message gives it."""
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    found = {f"{name} data": split_digest(split) if split else "" for name, split in splits.items()}
    division = [np.asarray(indices).tolist() for indices in dataset.client_indices or ()]
    for name, value in (("list of classes", dataset.classes), ("division among clients", division)):
        found[name] = hashlib.sha256(repr(value).encode()).hexdigest()
    found |= {f"backbone {label}": digest for label, digest in backbones.digests(settings).items()}
    return found | {"generator": generator_digest(settings.generator)}


def split_digest(split: Split) -> str:
    digest = hashlib.sha256(repr(tuple(split.images.shape)).encode())
    for tensor in (split.labels, *split.images.split(_ROWS_AT_ONCE)):
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name in now if then.get(name) != now[name]]


def with_first_schedule(settings: DistillSettings) -> DistillSettings:
    """Another --rounds must not change the schedules that the finished rounds followed."""
    config = RunFolder(settings.out).config if settings.resume and settings.out else None
    if config is None or not config.is_file() or settings.schedule_rounds is not None:
        return settings
    first = read_config(config).get("rounds")
    moved = isinstance(first, int) and first != settings.rounds
    return settings.but(schedule_rounds=first) if moved else settings


def check_continuation(config: Path, settings: DistillSettings, listener: Listener) -> int:
    """Refuse settings that would make the run another experiment. Returns the --rounds that it had."""
    now = settings.flat()
    defaults = DistillSettings.defaults()  # for settings newer than the run
    stored = DistillSettings.respell(DistillSettings.migrated(read_config(config)))
    then: dict[str, Any] = {
        name: None if now[name] is None else value for name, value in defaults.items()
    } | stored
    if now["rounds"] != then["rounds"]:
        then["schedule_rounds"] = then["schedule_rounds"] or then["rounds"]
    changed = [name for name in differences(then, now) if name not in FREE | PLACES]
    if (then["engine"] == "flower") != (now["engine"] == "flower"):
        changed.append("engine")
    if now["rounds"] != then["rounds"]:
        if settings.epsilon is not None:
            raise InputError(
                f"--rounds cannot change from {then['rounds']} in a private run: its budget was shared "
                "out over that many. Leave --rounds out, or start a new run, whose ε adds to this one's."
            )
        changed.remove("rounds")
    refuse_changes(config.parent, [name for name in changed if name not in ROUNDING], then, now)
    if changed:
        names = ", ".join(map(flag_name, changed))
        listener(Notice(f"With another {names}, the result may differ by rounding from an unbroken run's."))
    return then["rounds"]


def refuse_changes(run: Path, names: list[str], then: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := [f"{flag_name(name)} was {_show(then[name])}, not {_show(now[name])}" for name in names]:
        raise InputError(
            f"Cannot resume {run} with other settings: {'; '.join(changes)}. Give only --out and --resume, "
            "or start a new run."
        )


def _show(value: object) -> str:
    return "unset" if value in (None, []) else str(value)
