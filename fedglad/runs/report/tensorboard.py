"""Events, as TensorBoard's scalars and text, and pictures."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from fedglad.events import Event, Measurement, Notice

STEP_KEYS = ("step", "round", "epoch")
LABEL_KEYS = ("model", "set")
"""Text that tells one measurement's curves from another's."""


class TensorBoardLog:
    """A listener that, while it is open and `enabled`, writes to the folder's tensorboard/."""

    def __init__(self, folder: Path, enabled: bool = True) -> None:
        self.folder, self.enabled = folder / "tensorboard", enabled
        self._writer: Any = None
        self._writing = threading.Lock()
        self._step = 0

    def __enter__(self) -> Self:
        if self.enabled:
            from torch.utils.tensorboard import SummaryWriter  # an extra, which the setting checks for

            self._writer = SummaryWriter(str(self.folder), flush_secs=5)
        return self

    def __exit__(self, *exception: object) -> None:
        with self._writing:
            if self._writer is not None:
                self._writer.close()
            self._writer = None

    def __call__(self, event: Event) -> None:
        with self._writing:
            if self._writer is None:
                return
            if isinstance(event, Notice):
                self._writer.add_text("notices", f"    {event.text}", self._step)  # indented, so not Markdown
            elif isinstance(event, Measurement):
                self._log(event)

    def picture(self, tag: str, path: Path, step: int) -> None:
        with self._writing:
            if self._writer is not None:
                with Image.open(path) as image:
                    self._writer.add_image(tag, np.asarray(image.convert("RGB")), step, dataformats="HWC")

    def _log(self, measurement: Measurement) -> None:
        values = dict(measurement.values)
        if clock := next((key for key in STEP_KEYS if isinstance(values.get(key), int)), None):
            self._step = values.pop(clock)
        labels = [values[key] for key in LABEL_KEYS if isinstance(values.get(key), str)]
        for tag, number in _numbers("/".join([measurement.name, *labels]), values):
            self._writer.add_scalar(tag, number, self._step)


def _numbers(tag: str, value: Any) -> Iterator[tuple[str, float]]:
    """Every number in nested tables, with the path to it. Lists, such as of clients, are not curves."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(f"{tag}/{key}", inner)
    elif isinstance(value, int | float):
        yield tag, float(value)
