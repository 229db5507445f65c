"""From a reader's parts to one uint8 array for each split."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from fedglad.config.data import DataSettings
from fedglad.core.errors import InputError
from fedglad.data.cache import IN_MEMORY_BYTES, Index, cached, entry_name
from fedglad.data.form import Form, Survey
from fedglad.data.levels import Levels, check_levels
from fedglad.data.source import ArrayImages, Part, Role, Source, UnreadableImage
from fedglad.events import Listener, Notice, Progress

PREVIEW_IMAGES = 64
PROGRESS_INTERVAL = 100


@dataclass(frozen=True)
class Decoded:
    forms: Sequence[Form]
    """Of each part. They differ at most in what is black and white."""
    roles: np.ndarray
    """The split of each image, through all parts in order."""
    readable: np.ndarray
    """For each of those, whether it is in its split."""
    splits: list[np.ndarray]
    """N×C×H×W images for each role."""
    entry: str | None = None

    def places(self, role: Role) -> np.ndarray:
        return np.flatnonzero(self.readable & (self.roles == role))

    def rearranged(self, roles: np.ndarray) -> "Decoded":
        """The same images in other splits."""
        if np.array_equal(roles, self.roles):
            return self
        rows = np.zeros(len(roles), np.int64)
        for role in Role:
            rows[self.places(role)] = np.arange(len(self.splits[role]))
        moved = replace(self, roles=roles)

        def images(role: Role) -> Iterable[np.ndarray]:
            return (self.splits[self.roles[place]][rows[place]] for place in moved.places(role))

        def write(paths: dict[Role, Path]) -> Index:
            with _writing(paths, size) as files:
                for role in Role:
                    files[role].writelines(image.data for image in images(role))
            return Index(list(self.forms), [len(moved.places(role)) for role in Role], {})

        size, shape = sum(split.nbytes for split in self.splits), self.splits[0].shape[1:]
        if size <= IN_MEMORY_BYTES:
            return replace(moved, splits=[np.fromiter(images(x), np.dtype((np.uint8, shape))) for x in Role])
        return replace(moved, splits=cached(self.entry and entry_name(self.entry, roles.tobytes()), write)[1])


@dataclass(frozen=True)
class Decoder:
    source: Source
    settings: DataSettings
    listener: Listener

    @property
    def parts(self) -> Sequence[Part]:
        return self.source.parts

    @cached_property
    def roles(self) -> np.ndarray:
        return self.source.roles

    @property
    def side(self) -> int | None:
        return self.settings.res or self.source.side

    def decode(self, private: bool) -> Decoded:
        return self._from_memory() or self._through_cache(private)

    def _survey(self) -> Survey:
        return Survey([Levels(part.title) for part in self.parts])

    def _from_memory(self) -> Decoded | None:
        """Arrays of bytes that need no resizing are converted whole, which is quicker than any cache."""
        arrays = [part.images.array for part in self.parts if isinstance(part.images, ArrayImages)]
        if len(arrays) < len(self.parts) or any(a.dtype != np.uint8 or a.shape[-1] % 2 == 0 for a in arrays):
            return None
        if sum(array.nbytes for array in arrays) > IN_MEMORY_BYTES:
            return None
        survey = self._survey()
        for number, array in enumerate(arrays):
            survey.see(number, array)
        forms = survey.choose(self.side, self.settings)
        if any(form.sizing is not None or form.rescales for form in forms):
            return None
        images = np.concatenate([forms[0].apply(array) for array in arrays])
        return Decoded(forms, self.roles, np.ones(len(images), bool), [images[self.roles == x] for x in Role])

    def _through_cache(self, private: bool) -> Decoded:
        fingerprints = [part.images.fingerprint() for part in self.parts]
        options = (self.side, self.settings.max_res, self.settings.fit, self.settings.window)
        name = None if None in fingerprints else entry_name(fingerprints, self.roles.tobytes(), options)
        index, splits = cached(name, self._write)
        if private and index.oddity:
            raise InputError(
                f"{self.source.name} has {index.oddity}. One image could then change all the others, "
                "which is not private. Store them alike."
            )
        readable = np.ones(len(self.roles), bool)
        if index.unreadable:
            readable[list(index.unreadable)] = False
            lines = "".join(f"\n  {self._name(place)}: {why}" for place, why in index.unreadable.items())
            self.listener(Notice(f"Left out {len(index.unreadable):,} of {len(readable):,} images:{lines}"))
        return Decoded(index.forms, self.roles, readable, splits, name)

    def _write(self, paths: dict[Role, Path]) -> Index:
        """Guess the form from a few images, and decode again only if the rest prove the guess wrong."""
        survey = self._survey()
        for number, part in enumerate(self.parts):
            count = PREVIEW_IMAGES * len(part.labels) // len(self.roles) + 2
            for index in np.unique(np.linspace(0, len(part.labels) - 1, count).astype(int)).tolist():
                with suppress(UnreadableImage):
                    survey.see(number, part.images.read(index))
        guess, survey = self._write_as(survey.choose(self.side, self.settings), paths)
        if not survey.sizes:
            raise InputError(
                f"None of the {len(self.roles):,} images can be read. The first is {self._name(0)}: "
                f"{guess.unreadable[0]}. Check that the data was copied whole."
            )
        check_levels(survey.levels, self.settings.window)
        forms = survey.choose(self.side, self.settings)
        return guess if forms == guess.forms else self._write_as(forms, paths)[0]

    def _write_as(self, forms: list[Form], paths: dict[Role, Path]) -> tuple[Index, Survey]:
        total = len(self.roles)
        survey, counts, unreadable = self._survey(), [0] * len(Role), {}
        everything = ((n, x, index) for n, x in enumerate(self.parts) for index in range(len(x.labels)))
        with _writing(paths, total * forms[0].channels * forms[0].side ** 2) as files:
            for place, (number, part, index) in enumerate(everything):
                if place % PROGRESS_INTERVAL == 0:
                    self.listener(Progress("Reading images", place, total, "image"))
                try:
                    survey.see(number, pixels := part.images.read(index))
                except UnreadableImage as error:
                    unreadable[place] = str(error)
                    continue
                files[part.role].write(forms[number].apply(pixels).data)
                counts[part.role] += 1
        self.listener(Progress("Reading images", total, total, "image"))
        return Index(forms, counts, unreadable, survey.oddity(forms[0], self.settings)), survey

    def _name(self, place: int) -> str:
        for part in self.parts:
            if place < len(part.labels):
                break
            place -= len(part.labels)
        return part.images.name(place)


@contextmanager
def _writing(paths: dict[Role, Path], size: int) -> Iterator[list[IO[bytes]]]:
    folder = paths[Role.TRAIN].parent
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"Decoding needs {size / 1e9:.1f} GB, and {folder.parent} has {free / 1e9:.1f} GB free. "
            "Lower --res, or set FEDGLAD_CACHE to a folder on a larger disk."
        )
    with ExitStack() as stack:
        files: list[IO[bytes]] = [stack.enter_context(paths[role].open("wb")) for role in Role]
        yield files
        for file in files:
            file.flush()
            os.fsync(file.fileno())
