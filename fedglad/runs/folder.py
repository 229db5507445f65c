"""A run's folder, and the names of the files in it."""

import json
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedglad.errors import InputError
from fedglad.events import Event, Measurement, Notice
from fedglad.files import read_json, write_json
from fedglad.runs.grids import save_class_grid
from fedglad.training.examples import ImageSet, Normalisation
from stylegan_xl.storage import atomic_path

FORMAT = 1
BEST = "best"
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.partition = path / "partition.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.summary = path / "summary.json"
        self._logging = threading.Lock()

    @staticmethod
    def check_free(path: Path) -> None:
        existing = next(place for place in (path, *path.absolute().parents) if place.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file, so it cannot hold a run. Choose another --out.")
        if path.exists() and any(entry.name not in LITTER for entry in path.iterdir()):
            raise InputError(
                f"{path} is not empty, and a run never overwrites. Choose another --out, or delete it."
            )

    @staticmethod
    def create(out: Path | None, logdir: Path, name: str) -> "RunFolder":
        """Claim `out`, or else a new folder in `logdir`. Two runs never get the same one."""
        stem, attempt = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}", 1
        while True:
            folder = RunFolder(out or logdir / (stem if attempt == 1 else f"{stem}-{attempt}"))
            folder.path.mkdir(parents=True, exist_ok=True)
            try:
                folder.metrics.touch(exist_ok=False)
            except FileExistsError:
                if out:
                    RunFolder.check_free(out)
                attempt += 1
            else:
                return folder

    def log(self, event: Event) -> None:
        """A listener that appends notices and measurements to metrics.jsonl."""
        if isinstance(event, Measurement):
            line = {"event": event.name, **event.values}
        elif isinstance(event, Notice):
            line = {"event": "notice", **asdict(event)}
        else:
            return
        with self._logging, self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT} | line) + "\n")

    def save_set(self, images: ImageSet, tag: str) -> None:
        """Plain normalised tensors, as GLaD writes them."""
        tensors = {"images": images.images, "labels": images.labels, "soft_labels": images.soft_labels}
        for name, tensor in tensors.items():
            if tensor is not None:
                with atomic_path(self.path / f"{name}_{tag}.pt") as scratch, scratch.open("wb") as file:
                    torch.save(tensor.cpu().clone(memory_format=torch.contiguous_format), file)

    def save_grid(self, images: ImageSet, normalisation: Normalisation, tag: str) -> None:
        save_class_grid(normalisation.undo(images.images).cpu(), images.labels, self.grid(tag))

    def grid(self, tag: str) -> Path:
        return self.path / f"images_{tag}.png"

    def load_tensor(self, name: str, tag: str) -> Tensor:
        path = self.path / f"{name}_{tag}.pt"
        try:
            tensor = torch.load(path, map_location="cpu", weights_only=True)
        except Exception:  # a damaged archive fails in many ways
            tensor = None
        if not isinstance(tensor, Tensor):
            raise InputError(f"{path} is missing or damaged. Restore it, or repeat the run.")
        return tensor

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary, summary)

    def read_summary(self) -> dict[str, Any]:
        if not self.summary.is_file():
            state = "did not finish" if self.config.is_file() else "is not a run's folder"
            raise InputError(
                f"{self.path} {state}: it has no summary.json. Give the folder of a finished run."
            )
        return read_json(self.summary, FORMAT)


def round_tag(number: int) -> str:
    return f"{number:05d}"
