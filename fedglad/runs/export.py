"""A run's synthetic set in a form that opens without fedglad, beside a manifest that says how to use it."""

import hashlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from fedglad.config.files import read_config
from fedglad.errors import InputError
from fedglad.files import read_json, write_json
from fedglad.runs.folder import BEST, RunFolder
from fedglad.training.examples import Normalisation
from stylegan_xl.storage import atomic_path

FORMAT = 1
KIND = "fedglad export"
FILE_FORMATS = ("npz", "pt", "safetensors")
LOCAL_SETTINGS = {"data_path", "client_dirs", "groups", "logdir"}
"""Paths on the machine that ran, which an export is not to publish."""


def export_run(run: Path, file_format: str | None = None, out: Path | None = None) -> tuple[Path, Path]:
    """Write the set that the run evaluated. Returns its path and the manifest's."""
    folder = RunFolder(run)
    summary = folder.read_summary()
    file_format, out = _destination(run, file_format, out)
    try:
        if not summary["synthetic_images"]:
            raise InputError(
                f"{run} has no images to export: it ran {summary['method']}. Use --method fedglad."
            )
        tensors = _tensors(folder, summary)
        manifest = _manifest(tensors, summary, read_config(folder.config))
    except (KeyError, TypeError, RuntimeError):
        raise InputError(
            f"The files in {run} do not fit together. Restore them, or repeat the run."
        ) from None

    if file_format == "png":
        _write_folders(out, tensors, manifest)
        return out, out / "manifest.json"
    beside = out.with_suffix(".json") if out.suffix.lower() == f".{file_format}" else Path(f"{out}.json")
    files = _files_sharing(beside, out, manifest["sha256"]) | {out.name: file_format}
    with atomic_path(out) as scratch, scratch.open("wb") as file:
        if file_format == "npz":
            arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
            np.savez_compressed(file, **arrays)
        elif file_format == "pt":
            torch.save(tensors, file)
        else:
            file.write(safetensors.torch.save(tensors))
    write_json(beside, manifest | {"files": files})
    return out, beside


def _destination(run: Path, file_format: str | None, out: Path | None) -> tuple[str, Path]:
    suffix = out.suffix.lower().lstrip(".") if out else ""
    if suffix in FILE_FORMATS and file_format not in (None, suffix):
        raise InputError(f"--format is {file_format}, but {out} ends in .{suffix}. Make them agree.")
    file_format = file_format or (suffix if suffix in FILE_FORMATS else "npz")
    if file_format == "png":
        return file_format, out or run / "export"
    out = out or run
    return file_format, out / f"export.{file_format}" if out.is_dir() else out


def _tensors(folder: RunFolder, summary: dict[str, Any]) -> dict[str, Tensor]:
    data, described = summary["data"], summary["synthetic_set"]
    pixels = Normalisation(data["mean"], data["std"]).undo(folder.load_tensor("images", BEST))
    tensors = {
        "images": pixels.clamp(0, 1) if described["clamped"] else pixels,
        "labels": folder.load_tensor("labels", BEST).long().view(len(pixels)),
    }
    if described["soft_labels"]:
        tensors["soft_labels"] = folder.load_tensor("soft_labels", BEST)
    return tensors


def _manifest(
    tensors: dict[str, Tensor], summary: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    images, data, tiles = tensors["images"], summary["data"], summary["synthetic_set"]["tiles"]
    if "generator" in settings:
        settings = settings | {"generator": Path(settings["generator"]).name}
    manifest = {
        "format": FORMAT,
        "kind": KIND,
        "sha256": hashlib.sha256(
            b"".join(tensor.numpy().tobytes() for tensor in tensors.values())
        ).hexdigest(),
        "images": {
            "key": "images",
            "dtype": "float32",
            "layout": "NCHW",
            "shape": list(images.shape),
            "range": [0.0, 1.0],
            "observed_range": [float(images.min()), float(images.max())],
        },
        "labels": {"key": "labels", "dtype": "int64", "meaning": "places in classes"},
        "classes": data["classes"],
        "normalisation": {"mean": data["mean"], "std": data["std"], "formula": "(image - mean) / std"},
        "preprocessing": data["preprocessing"],
        "tiles": tiles,
        "evaluation": summary["evaluation"],
        "privacy": summary["privacy"],
        "provenance": {
            "data": data["name"],
            "versions": summary["versions"],
            "rounds": summary["synthetic_set"]["rounds"],
            "settings": {name: value for name, value in settings.items() if name not in LOCAL_SETTINGS},
        },
    }
    if tiles > 1:
        manifest["tile_use"] = (
            "Cut each image into a square of tiles, row by row, and enlarge each bilinearly."
        )
    if "soft_labels" in tensors:
        manifest["soft_labels"] = {"key": "soft_labels", "layout": "image, tile, class probability"}
    return manifest


def _files_sharing(manifest: Path, out: Path, sha256: str) -> dict[str, str]:
    """The other exports that a manifest describes. It is replaced only if that wrongs none of them."""
    if not manifest.exists():
        if out.exists():
            raise InputError(f"{out} exists and is not an export. Choose another --out, or delete it.")
        return {}
    try:
        old = read_json(manifest, FORMAT)
    except InputError:
        old = {}
    if old.get("kind") == KIND and isinstance(files := old.get("files"), dict):
        others = {
            name: kind for name, kind in files.items() if name != out.name and (out.parent / name).exists()
        }
        if not others or old.get("sha256") == sha256:
            return others
    raise InputError(
        f"The manifest would replace {manifest}, which belongs to other files. Choose another --out."
    )


def _write_folders(out: Path, tensors: dict[str, Tensor], manifest: dict[str, Any]) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another --out, or delete it.")
    out.parent.mkdir(parents=True, exist_ok=True)
    # Numbered, so that sorting the folders gives the labels, and no class name can collide or leave `out`.
    digits = len(str(len(manifest["classes"]) - 1))
    folders = [
        f"{i:0{digits}d}_" + re.sub(r"[^\w-]+", "_", name)[:60] for i, name in enumerate(manifest["classes"])
    ]
    files = [f"{folders[label]}/{row:06d}.png" for row, label in enumerate(tensors["labels"].tolist())]
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as scratch:
        root = Path(scratch) / "export"
        for name, image in zip(files, tensors["images"], strict=True):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            levels = (image.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2)
            Image.fromarray(levels.numpy()).save(root / name)
        manifest = manifest | {"folders": folders, "files": dict.fromkeys(files, "png")}
        manifest["images"] = {"dtype": "uint8", "range": [0, 255], "shape": manifest["images"]["shape"]}
        manifest["labels"] = {"meaning": "the place of an image's folder in folders"}
        if "soft_labels" in tensors:
            manifest["soft_labels"] = manifest["soft_labels"] | {"values": tensors["soft_labels"].tolist()}
        write_json(root / "manifest.json", manifest)
        if out.exists():
            out.rmdir()
        shutil.move(root, out)
