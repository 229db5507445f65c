"""`fedglad.export`: a run's set in a form that opens without fedglad, with a manifest that describes it."""

from pathlib import Path
from typing import Any

from torch import Tensor

from fedglad.config.names import OBJECTIVES
from fedglad.core.errors import InputError
from fedglad.core.files import PathLike, as_path, atomic_folder, write_json
from fedglad.events import Listener, Notice, ignore
from fedglad.runs import manifest as manifests
from fedglad.runs.folder import RunFolder
from fedglad.runs.grids import as_levels
from fedglad.runs.latents import RunLatents, read_latents
from fedglad.runs.pictures import save_pictures
from fedglad.runs.reading import read_run
from fedglad.runs.sets import SetStore
from fedglad.runs.stored import StoredSet
from fedglad.runs.tensors import FILE_FORMATS, save_tensors
from fedglad.training.examples import Normalisation

FORMATS = (*FILE_FORMATS, "png")
LATENT_FILES = ("latents.safetensors", "generator.safetensors")


def export(
    run: PathLike,
    out: PathLike | None = None,
    *,
    format: str | None = None,
    round: int | None = None,
    client: int | None = None,
    normalised: bool = False,
    latents: bool = False,
    dry_run: bool = False,
    listener: Listener = ignore,
) -> list[Path]:
    """Run `fedglad export` on a result or a run's folder. Returns the paths written, the set's first.

    A dry run checks the same, and writes nothing.
    """
    run = as_path(run)
    choices = {f"_round{round}": round is not None, f"_client{client}": client is not None}
    name = "export" + "".join(part for part, chosen in choices.items() if chosen) + "_normalised" * normalised
    file_format, out = _destination(run, name, format, None if out is None else as_path(out))
    if normalised and file_format == "png":
        raise InputError(
            "A PNG holds pixels, not normalised values. Choose another --format, or drop --normalised."
        )
    stored = read_run(run, round, client)
    if not RunFolder(run).summary.is_file():
        _say_unfinished(stored, listener)
    found = read_latents(stored) if latents else None
    tensors = stored.images.tensors() | {"images": stored.scaled(normalised)}
    if file_format == "png":
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} is not an empty folder. Choose another --out, or delete it.")
        if not dry_run:
            _write_folders(out, stored, tensors, found, listener)
        return [out, out / manifests.IN_FOLDER, *(out / name for name in LATENT_FILES if found)]

    manifest, beside = _manifest(stored, tensors, normalised), manifests.beside(out, file_format)
    extras = [beside.with_suffix(f".{name}") for name in LATENT_FILES] if found else []
    manifest |= _shared_entries(beside, out, extras, manifest["sha256"])
    manifest["files"][out.name] = file_format
    if not dry_run:
        save_tensors(out, file_format, tensors)
        write_json(beside, manifest | ({"latents": found.save(*extras)} if found else {}))
    return [out, beside, *extras]


def _say_unfinished(stored: StoredSet, listener: Listener) -> None:
    number = stored.manifest["provenance"]["round"]
    listener(Notice(f"{stored.path} did not finish. This is the set of its round {number}, with no scores."))
    objective = OBJECTIVES.built_in(stored.settings.get("objective", ""))
    if objective and objective.federated and not SetStore(stored.path).load(number).fit:
        remedy = f"--resume --rounds {number + 1} fits it in one more round"
        listener(Notice(f"It has not been fitted yet. {remedy}."))


def _destination(run: Path, name: str, file_format: str | None, out: Path | None) -> tuple[str, Path]:
    if file_format not in (None, *FORMATS):
        raise InputError(f"There is no format called {file_format!r}. Choose from: {', '.join(FORMATS)}.")
    suffix = out.suffix.lower().lstrip(".") if out else ""
    if suffix in FILE_FORMATS and file_format not in (None, suffix):
        raise InputError(f"--format is {file_format}, but {out} ends in .{suffix}. Make them agree.")
    file_format = file_format or (suffix if suffix in FILE_FORMATS else "npz")
    if file_format == "png":
        return file_format, out or run / name
    out = out or run
    return file_format, out / f"{name}.{file_format}" if out.is_dir() else out


def _manifest(stored: StoredSet, tensors: dict[str, Tensor], normalised: bool) -> dict[str, Any]:
    images, statistics = tensors["images"], stored.manifest["normalisation"]
    ends = images.new_tensor([0, 1]).view(2, 1, 1, 1)
    if normalised:
        ends = Normalisation(statistics["mean"], statistics["std"]).apply(ends)
    manifest = stored.manifest | {
        "sha256": manifests.digest(tensors),
        "images": {
            "key": "images",
            "dtype": "float32",
            "layout": "NCHW",
            "shape": list(images.shape),
            "scale": "normalised" if normalised else "pixels",
            "range": [float(ends.min()), float(ends.max())],
            "observed_range": [float(images.min()), float(images.max())],
        },
        "labels": {"key": "labels", "dtype": "int64", "meaning": "places in classes"},
    }
    if stored.images.tiles > 1:
        manifest["tile_use"] = (
            "Cut each image into a square of tiles, row by row, and enlarge each bilinearly."
        )
    if "soft_labels" in tensors:
        manifest["soft_labels"] = {"key": "soft_labels", "layout": "image, tile, class probability"}
    return manifest


def _shared_entries(manifest: Path, out: Path, extras: list[Path], sha256: str) -> dict[str, Any]:
    """What an existing manifest says of other files. It is replaced only if that wrongs none of them."""
    try:
        old = manifests.read_manifest(manifest) if manifest.exists() else {"files": {}}
    except InputError:
        raise _in_the_way(manifest) from None
    for path in (out, *extras):
        if path.exists() and not (path.name in old["files"] or (path in extras and "latents" in old)):
            raise _in_the_way(path)
    others = {
        name: kind for name, kind in old["files"].items() if name != out.name and (out.parent / name).exists()
    }
    if old.get("sha256") == sha256:
        return {"files": others} | ({"latents": old["latents"]} if "latents" in old else {})
    if others or ("latents" in old and not extras):
        raise _in_the_way(manifest)
    return {"files": {}}


def _in_the_way(path: Path) -> InputError:
    return InputError(
        f"This export would replace {path}, which belongs to other files. Choose another --out."
    )


def _write_folders(
    out: Path, stored: StoredSet, tensors: dict[str, Tensor], found: RunLatents | None, listener: Listener
) -> None:
    pixels = tensors["images"]
    clipped = float(((pixels < 0) | (pixels > 1)).float().mean())
    if clipped:
        listener(
            Notice(f"{clipped:.1%} of the values lie beyond black or white. PNG clips them; npz does not.")
        )
    manifest = _manifest(stored, tensors | {"images": as_levels(pixels) / 255}, normalised=False)
    manifest["images"] = {
        "dtype": "uint8",
        "layout": "one PNG file for each image; shape is NCHW",
        "shape": list(pixels.shape),
        "scale": "pixels",
        "range": [0, 255],
        "clipped": clipped,
    }
    manifest["labels"] = {"meaning": "the place of an image's folder in folders"}
    if "soft_labels" in tensors:
        manifest["soft_labels"] = {
            "layout": manifest["soft_labels"]["layout"],
            "values": tensors["soft_labels"].tolist(),
        }
    with atomic_folder(out) as root:
        manifest |= save_pictures(root, pixels, tensors["labels"], manifest["classes"])
        if found:
            manifest["latents"] = found.save(*(root / name for name in LATENT_FILES))
        write_json(root / manifests.IN_FOLDER, manifest)
