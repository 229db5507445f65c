"""The manifest, which says what a synthetic set is and how to train on it."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from fedglad.config.base import leaf_types
from fedglad.config.distill import DistillSettings
from fedglad.config.evaluation import members_of
from fedglad.core.files import read_json
from fedglad.models.names import ModelSpec
from fedglad.runs.schemas import checked

FORMAT = 1
KIND = "fedglad export"
IN_FOLDER = "manifest.json"


def describe_run(summary: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The part of a manifest that holds for every set of a run."""
    data = summary["data"]
    return {
        "format": FORMAT,
        "kind": KIND,
        "classes": data["classes"],
        "normalisation": {"mean": data["mean"], "std": data["std"], "formula": "(pixel - mean) / std"},
        "preprocessing": data["preprocessing"],
        "tiles": summary["synthetic_set"]["tiles"],
        "clamped": summary["synthetic_set"]["clamped"],
        "recipe": {label: row["recipe"] for label, row in summary["evaluation"].items()},
        "privacy": summary["privacy"],
        "provenance": {
            "data": data["name"],
            "versions": summary["versions"],
            "backbones": summary.get("backbones", {}),
            "settings": (shared := shareable(settings)),
            "paths_left_out": [name for name, value in settings.items() if value and name not in shared],
        },
    }


def shareable(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's settings, without the paths of the machine that ran it."""
    fields = DistillSettings.fields()
    paths = {name for name, field in fields.items() if Path in leaf_types(field.annotation)}
    kept = {name: value for name, value in settings.items() if name not in paths}
    if kept.get("backbone"):
        kept["backbone"] = [ModelSpec(name).label for name in kept["backbone"]]
    if "/" in kept.get("eval_mode", ""):
        members = members_of(kept["eval_mode"])
        kept["eval_mode"] = ",".join(ModelSpec(name).label if "/" in name else name for name in members)
    return kept | ({"generator": Path(kept["generator"]).name} if "generator" in kept else {})


def digest(tensors: dict[str, Tensor]) -> str:
    """SHA-256 of the images' bytes, then the labels', then any soft labels'."""
    whole = hashlib.sha256()
    for name in sorted(tensors):
        whole.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return whole.hexdigest()


def beside(export: Path, file_format: str) -> Path:
    return (
        export.with_suffix(".json") if export.suffix.lower() == f".{file_format}" else Path(f"{export}.json")
    )


def read_manifest(path: Path) -> dict[str, Any]:
    manifest = read_json(path, FORMAT)
    pictures = "png" in checked(manifest, _Manifest, path)["files"].values()
    return checked(manifest, _Pictures, path) if pictures else manifest


class _Normalisation(BaseModel, allow_inf_nan=False):
    mean: list[float]
    std: list[Annotated[float, Field(gt=0)]]


class _Images(BaseModel):
    scale: Literal["pixels", "normalised"]


class _Provenance(BaseModel):
    data: str
    backbones: dict[str, str] = {}
    settings: dict[str, Any]


class _Manifest(BaseModel):
    """What reading an export relies on."""

    kind: Literal["fedglad export"]
    sha256: str
    files: dict[str, Literal["npz", "pt", "safetensors", "png"]] = Field(min_length=1)
    images: _Images
    classes: list[str]
    normalisation: _Normalisation
    tiles: Literal[1, 4, 16]
    clamped: bool
    evaluation: dict[str, dict[str, Any]]
    privacy: dict[str, Any] | None
    provenance: _Provenance


class _Shape(BaseModel):
    shape: list[int] = Field(min_length=4, max_length=4)


class _SoftLabels(BaseModel):
    values: list[list[list[float]]]


class _Pictures(BaseModel):
    """What reading a PNG export relies on besides."""

    files: dict[Annotated[str, Field(pattern=r"^[^/]+/[0-9]{1,9}\.png$")], str]
    folders: list[str]
    images: _Shape
    soft_labels: _SoftLabels | None = None
