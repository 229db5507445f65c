"""From a reader's parts to one uint8 array for each split."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedglad.config.data import DataSettings
from fedglad.data.cache import IN_MEMORY_BYTES, Index, cached, entry_name
from fedglad.data.form import Form, Survey, without_alpha
from fedglad.data.source import ArrayImages, Images, Part, Role, UnreadableImage
from fedglad.errors import InputError
from fedglad.events import Listener, Notice, Progress

PREVIEW_IMAGES = 64
PROGRESS_INTERVAL = 100


@dataclass(frozen=True)
class Decoded:
    form: Form
    splits: list[np.ndarray]
    """N×C×H×W images for each role."""
    readable: np.ndarray
    """For each image of the parts, whether it is in its split."""


@dataclass(frozen=True)
class Decoder:
    parts: Sequence[Part]
    roles: np.ndarray
    """The split of each image, through all parts in order."""
    side: int | None
    settings: DataSettings
    listener: Listener

    def decode(self) -> Decoded:
        return self._from_memory() or self._through_cache()

    def _from_memory(self) -> Decoded | None:
        """Arrays of bytes that need no resizing are converted whole, which is quicker than any cache."""
        arrays = [part.images.array for part in self.parts if isinstance(part.images, ArrayImages)]
        if len(arrays) < len(self.parts) or any(a.dtype != np.uint8 or a.shape[-1] % 2 == 0 for a in arrays):
            return None
        if sum(array.nbytes for array in arrays) > IN_MEMORY_BYTES:
            return None
        survey = Survey()
        for array in arrays:
            survey.see(array)
        form = survey.choose(self.side, self.settings)
        if form.sizing is not None or form.rescales:
            return None
        images = np.concatenate([form.apply(array) for array in arrays])
        return Decoded(form, [images[self.roles == role] for role in Role], np.ones(len(images), bool))

    def _through_cache(self) -> Decoded:
        fingerprints = [part.images.fingerprint() for part in self.parts]
        options = (self.side, self.settings.fit, self.settings.window)
        name = None if None in fingerprints else entry_name(fingerprints, self.roles.tobytes(), options)
        index, splits = cached(name, self._write)
        readable = np.ones(len(self.roles), bool)
        if index.unreadable:
            readable[list(index.unreadable)] = False
            lines = "".join(f"\n  {self._name(place)}: {why}" for place, why in index.unreadable.items())
            self.listener(Notice(f"Left out {len(index.unreadable):,} of {len(readable):,} images:{lines}"))
        return Decoded(index.form, splits, readable)

    def _write(self, paths: dict[Role, Path]) -> Index:
        """Guess the form from a few images, and decode again only if the rest prove the guess wrong."""
        survey = Survey()
        for place in np.unique(np.linspace(0, len(self.roles) - 1, PREVIEW_IMAGES).astype(int)):
            with suppress(UnreadableImage):
                survey.see(_read(*self._locate(place)))
        index, survey = self._write_as(survey.choose(self.side, self.settings), paths)
        if not survey.sizes:
            raise InputError(
                f"None of the {len(self.roles):,} images can be read. The first is {self._name(0)}: "
                f"{index.unreadable[0]}. Check that the data was copied whole."
            )
        form = survey.choose(self.side, self.settings)
        return index if form == index.form else self._write_as(form, paths)[0]

    def _write_as(self, form: Form, paths: dict[Role, Path]) -> tuple[Index, Survey]:
        total = len(self.roles)
        survey, counts, unreadable = Survey(), [0] * len(Role), {}
        everything = ((part.images, index) for part in self.parts for index in range(len(part.labels)))
        with ExitStack() as stack:
            files = [stack.enter_context(paths[role].open("wb")) for role in Role]
            _check_space(paths[Role.TRAIN].parent, total * form.channels * form.side**2)
            for place, (image, role) in enumerate(zip(everything, self.roles.tolist(), strict=True)):
                if place % PROGRESS_INTERVAL == 0:
                    self.listener(Progress("Reading images", place, total, "image"))
                try:
                    survey.see(pixels := _read(*image))
                except UnreadableImage as error:
                    unreadable[place] = str(error)
                    continue
                files[role].write(form.apply(pixels).data)
                counts[role] += 1
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        self.listener(Progress("Reading images", total, total, "image"))
        return Index(form, counts, unreadable), survey

    def _locate(self, place: int) -> tuple[Images, int]:
        for part in self.parts:
            if place < len(part.labels):
                break
            place -= len(part.labels)
        return part.images, int(place)

    def _name(self, place: int) -> str:
        images, index = self._locate(place)
        return images.name(index)


def _read(images: Images, index: int) -> np.ndarray:
    return without_alpha(images.read(index))


def _check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"Decoding needs {needed / 1e9:.1f} GB, and {folder.parent} has {free / 1e9:.1f} GB free. "
            "Lower --res, or set FEDGLAD_CACHE to a folder on a larger disk."
        )
