"""Finding the synthetic set at a path: a run, an export, or another program's set."""

import re
import shlex
from pathlib import Path
from typing import Any

from fedglad.config.files import read_config
from fedglad.config.train import KIND as TRAINING
from fedglad.config.train import task_of
from fedglad.core.errors import InputError
from fedglad.core.files import is_kind
from fedglad.events import Listener, ignore
from fedglad.federation.state import SERVER
from fedglad.runs import manifest as manifests
from fedglad.runs.folder import BEST, RunFolder
from fedglad.runs.foreign import read_foreign, tensor_pair
from fedglad.runs.pictures import load_pictures
from fedglad.runs.schemas import Summary, checked
from fedglad.runs.sets import SetStore
from fedglad.runs.stored import StoredSet
from fedglad.runs.tensors import load_tensors
from fedglad.training.examples import ImageSet

_RUN_TENSOR = re.compile(rf"(?:images|labels)_(?:{BEST}|(\d{{5}}))\.pt")


def is_synthetic(path: Path) -> bool:
    """Whether `path` is a synthetic set, as opposed to real data. Nothing large is read."""
    if path.is_dir():
        return (path / f"images_{BEST}.pt").is_file() or is_kind(path / manifests.IN_FOLDER, manifests.KIND)
    return _manifest_of(path) is not None or all(file.is_file() for file in tensor_pair(path) or [Path()])


def run_of(path: Path) -> Path | None:
    """The run's folder, if `path` is that or one of its tensors."""
    folder = path.parent if _RUN_TENSOR.fullmatch(path.name) else path
    return folder if RunFolder(folder).config.is_file() and RunFolder(folder).metrics.is_file() else None


def read_synthetic(
    path: Path, round: int | None = None, client: int | None = None, listener: Listener = ignore
) -> StoredSet:
    """The set at `path`. Of a run, that is the best round's whole set, unless `round` or `client` says."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run's folder, an export, or an images_best.pt.")
    if (run := run_of(path)) is not None:
        named = _RUN_TENSOR.fullmatch(path.name)
        return read_run(run, int(named[1]) if round is None and named and named[1] else round, client)
    manifest = _manifest_of(path)
    if client is not None or (round is not None and manifest is not None):
        raise InputError(
            f"{path} is a single set. Only a run's folder has rounds and clients to choose from."
        )
    return read_foreign(path, round, listener) if manifest is None else _read_export(path, manifest)


def read_run(run: Path, round: int | None = None, client: int | None = None) -> StoredSet:
    folder = RunFolder(run)
    summary = folder.read_result()
    if summary.get("kind") == TRAINING:
        raise InputError(not_a_set(run, summary))
    checked(summary, Summary, folder.summary)
    if not (summary["synthetic_images"] and summary["synthetic_set"]):
        raise InputError(
            f"{run} has no synthetic images: either {summary['method']} makes none, or no client had "
            "enough of any class. Give a run that made some."
        )
    best = summary["synthetic_set"]["best_round"]
    store = SetStore(run)
    kept = store.load(best if round is None else round)
    images, origins = kept.images, list(kept.sizes)
    if client is not None:
        parts = kept.parts | store.behind(kept)
        parts = {origin: parts[origin] for origin in sorted(parts) if origin.client != SERVER}
        if not (origins := [origin for origin in parts if origin.client == client]):
            others = ", ".join(map(str, sorted({origin.client for origin in parts})))
            remedy = f"Choose a --client from: {others}" if others else "The server made them all"
            raise InputError(f"Client {client} has no images in round {kept.round} of {run}. {remedy}.")
        images = ImageSet.join([parts[origin] for origin in origins])
    # An extension that was stopped has raised the rounds in the config.
    rounds = {"rounds": summary["rounds"]} if folder.summary.is_file() else {}
    manifest = manifests.describe_run(summary, read_config(folder.config) | rounds)
    manifest["evaluation"] = summary["evaluation"] if (kept.round, client) == (best, None) else {}
    made = sorted({origin.round for origin in origins})
    manifest["provenance"] |= {"round": kept.round, "best_round": best, "rounds": made, "client": client}
    return StoredSet(run, images, True, manifest, origins, kept.teacher)


def not_a_set(run: Path, summary: dict[str, Any]) -> str:
    """What to tell someone who takes a training's folder for a distillation's."""
    task, path = task_of(summary), shlex.quote(str(run))
    remedies = {
        "ddpm": f"Draw a set from it: fedglad sample {path} --out samples.npz",
        "gan": f"Distil with it: fedglad distill --generator {shlex.quote(str(run / summary['file']))}",
    }
    remedy = remedies.get(task, "Its results are in summary.json. Give a run of `fedglad distill`.")
    return f"{run} is a run of `{TRAINING} --task {task}`, which holds no synthetic set. {remedy}"


def _manifest_of(path: Path) -> Path | None:
    if path.is_dir():
        return path / manifests.IN_FOLDER if (path / manifests.IN_FOLDER).is_file() else None
    places = [path] if path.suffix.lower() == ".json" else [Path(f"{path}.json"), path.with_suffix(".json")]
    return next((place for place in places if is_kind(place, manifests.KIND)), None)


def _read_export(path: Path, described_in: Path) -> StoredSet:
    manifest = manifests.read_manifest(described_in)
    files, folder = manifest["files"], described_in.parent
    if "png" in files.values():
        tensors = load_pictures(folder, manifest)
    else:
        if path == described_in:
            names = sorted(files, key=lambda name: not (folder / Path(name).name).is_file())
            path = folder / Path(names[0]).name
        content = load_tensors(path, files.get(path.name) or path.suffix.lower().lstrip("."))
        tensors = {name: content[name] for name in ("images", "labels", "soft_labels") if name in content}
    if not tensors.keys() >= {"images", "labels"} or manifests.digest(tensors) != manifest["sha256"]:
        raise InputError(f"{path} is not the set that {described_in} describes. Export it again.")
    normalised = manifest["images"]["scale"] == "normalised"
    return StoredSet(path, ImageSet.of(tensors, manifest["tiles"]), normalised, manifest)
