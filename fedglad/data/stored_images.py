"""Recognising training images by their stored pixels, whatever their name, order, container or --res."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedglad.core.errors import InputError
from fedglad.data.conversion import over_white
from fedglad.data.source import Part, UnreadableImage
from fedglad.events import Listener, Progress

PROGRESS_INTERVAL = 500


@dataclass(frozen=True, eq=False)
class StoredImages:
    """A split's images as they are stored, before any resizing."""

    parts: Sequence[Part] = ()
    places: Sequence[int] | np.ndarray = ()
    """Of the split's images, through all parts."""

    def fingerprints(self, listener: Listener, rows: Sequence[int] | None = None) -> np.ndarray:
        """A 64-bit hash of each image but the blank ones, which any two datasets may share by chance."""
        everything = [(part.images, index) for part in self.parts for index in range(len(part.labels))]
        chosen = [everything[self.places[row]] for row in (range(len(self.places)) if rows is None else rows)]
        digests = []
        for done, (images, index) in enumerate(chosen, 1):
            try:
                digests.append(_digest(images.read(index)))
            except UnreadableImage as error:
                raise InputError(f"{images.name(index)} can no longer be read: {error}. Run again.") from None
            if done % PROGRESS_INTERVAL == 0 or done == len(chosen):
                listener(Progress("Fingerprinting images", done, len(chosen), "image"))
        return np.frombuffer(b"".join(digests), "<u8")


def _digest(pixels: np.ndarray) -> bytes:
    """Generator files hold these, so a change here needs a new `Provenance.format`."""
    pixels = _plain_values(_without_alpha(pixels))
    if (pixels == pixels[0, 0]).all():
        return b""
    if pixels.shape[2] > 1 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    rows, columns = np.flatnonzero(pixels.any((1, 2))), np.flatnonzero(pixels.any((0, 2)))
    inside_black = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    shape = np.array(inside_black.shape, "<u4")
    return hashlib.blake2b(shape.tobytes() + inside_black.tobytes(), digest_size=8).digest()


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[-1] in (1, 3):
        return pixels
    if pixels.dtype == np.uint8:
        return over_white(pixels)
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    white, opaque = float(colour.max()), float(alpha.max())  # a digest must follow from the image alone
    return white - (white - colour) * (alpha / opaque) if opaque > 0 else colour


def _plain_values(pixels: np.ndarray) -> np.ndarray:
    """Bytes if the values are bytes in one of their usual disguises, and otherwise float32."""
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype("<f4")
    for black, white in ((0, 1), (-1, 1), (0, 255)) if pixels.dtype.kind == "f" else ((0, 255),):
        levels = (values - black) * (255 / (white - black))
        if np.abs(levels - levels.round().clip(0, 255)).max() < 0.2:  # float16 is off by an eighth
            return levels.round().astype(np.uint8)
    return values
