"""From a reader's parts to one uint8 array for each split."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from fedglad.config.data import DataSettings
from fedglad.core.errors import InputError
from fedglad.data.cache import IN_MEMORY_BYTES, Index, cached, entry_name
from fedglad.data.conversion import Conversion, ImageStats
from fedglad.data.ranges import ValueRange, check_ranges
from fedglad.data.source import ArrayImages, Role, Source, UnreadableImage
from fedglad.events import Listener, Notice, Progress

PREVIEW_IMAGES = 64
PROGRESS_INTERVAL = 100


@dataclass(frozen=True)
class Decoded:
    conversions: Sequence[Conversion]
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
            return Index(list(self.conversions), [len(moved.places(role)) for role in Role], {})

        size, shape = sum(split.nbytes for split in self.splits), self.splits[0].shape[1:]
        if size <= IN_MEMORY_BYTES:
            return replace(moved, splits=[np.fromiter(images(x), np.dtype((np.uint8, shape))) for x in Role])
        return replace(moved, splits=cached(self.entry and entry_name(self.entry, roles.tobytes()), write)[1])


class Decoder:
    def __init__(self, source: Source, settings: DataSettings, listener: Listener) -> None:
        self.source, self.settings, self.listener = source, settings, listener
        self.parts, self.roles, self.side = source.parts, source.roles, settings.res or source.side

    def decode(self, private: bool) -> Decoded:
        return self._from_memory() or self._through_cache(private)

    def _new_stats(self) -> ImageStats:
        return ImageStats([ValueRange(part.title) for part in self.parts])

    def _from_memory(self) -> Decoded | None:
        """Arrays of bytes that need no resizing are converted whole, which is quicker than any cache."""
        arrays = [part.images.array for part in self.parts if isinstance(part.images, ArrayImages)]
        if len(arrays) < len(self.parts) or any(a.dtype != np.uint8 or a.shape[-1] % 2 == 0 for a in arrays):
            return None
        if sum(array.nbytes for array in arrays) > IN_MEMORY_BYTES:
            return None
        stats = self._new_stats()
        for number, array in enumerate(arrays):
            stats.update(number, array)
        conversions = stats.choose(self.side, self.settings)
        if any(one.sizing is not None or one.rescales for one in conversions):
            return None
        images = np.concatenate([conversions[0].apply(array) for array in arrays])
        splits = [images[self.roles == role] for role in Role]
        return Decoded(conversions, self.roles, np.ones(len(images), bool), splits)

    def _through_cache(self, private: bool) -> Decoded:
        fingerprints = [part.images.fingerprint() for part in self.parts]
        options = (self.side, self.settings.max_res, self.settings.fit, self.settings.window)
        name = None if None in fingerprints else entry_name(fingerprints, self.roles.tobytes(), *options)
        index, splits = cached(name, self._write)
        if private and index.inconsistency:
            raise InputError(
                f"{self.source.name} has {index.inconsistency}. One image could then change all the others, "
                "which is not private. Store them alike."
            )
        readable = np.ones(len(self.roles), bool)
        if index.unreadable:
            readable[list(index.unreadable)], names = False, self.source.names()
            lines = "".join(f"\n  {names[place]}: {why}" for place, why in index.unreadable.items())
            self.listener(Notice(f"Left out {len(index.unreadable):,} of {len(readable):,} images:{lines}"))
        return Decoded(index.conversions, self.roles, readable, splits, name)

    def _write(self, paths: dict[Role, Path]) -> Index:
        """Guess the conversion from a few images, and decode again only if the rest prove the guess wrong."""
        stats = self._new_stats()
        for number, part in enumerate(self.parts):
            count = PREVIEW_IMAGES * len(part.labels) // len(self.roles) + 2
            for index in np.unique(np.linspace(0, len(part.labels) - 1, count).astype(int)).tolist():
                with suppress(UnreadableImage):
                    stats.update(number, part.images.read(index))
        guess, stats = self._write_as(stats.choose(self.side, self.settings), paths)
        if not stats.sizes:
            raise InputError(
                f"None of the {len(self.roles):,} images can be read. The first is {self.source.names()[0]}: "
                f"{guess.unreadable[0]}. Check that the data was copied whole."
            )
        check_ranges(stats.ranges, self.settings.window)
        conversions = stats.choose(self.side, self.settings)
        return guess if conversions == guess.conversions else self._write_as(conversions, paths)[0]

    def _write_as(self, conversions: list[Conversion], paths: dict[Role, Path]) -> tuple[Index, ImageStats]:
        total, first = len(self.roles), conversions[0]
        stats, counts, unreadable = self._new_stats(), [0] * len(Role), {}
        everything = ((n, x, index) for n, x in enumerate(self.parts) for index in range(len(x.labels)))
        with _writing(paths, total * first.channels * first.side**2) as files:
            for place, (number, part, index) in enumerate(everything):
                if place % PROGRESS_INTERVAL == 0:
                    self.listener(Progress("Reading images", place, total, "image"))
                try:
                    stats.update(number, pixels := part.images.read(index))
                except UnreadableImage as error:
                    unreadable[place] = str(error)
                    continue
                files[part.role].write(conversions[number].apply(pixels).data)
                counts[part.role] += 1
        self.listener(Progress("Reading images", total, total, "image"))
        return Index(conversions, counts, unreadable, stats.inconsistency(first, self.settings)), stats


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
