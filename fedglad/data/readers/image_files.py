"""Image files, decoded to the values that a viewer would show."""

import hashlib
import io
import sys
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from fedglad.data.source import UnreadableImage
from fedglad.data.tree import READ_ERRORS, Tree

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 1 << 30

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")  # not all of Pillow's: EPS runs a program

_WHITE_IS_ZERO = 0
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


@dataclass(frozen=True, eq=False)
class ImageFiles:
    tree: Tree
    names: list[str]

    def name(self, index: int) -> str:
        return self.tree.where(self.names[index])

    def read(self, index: int) -> np.ndarray:
        try:
            content = self.tree.read(self.names[index], MAX_FILE_BYTES)
        except READ_ERRORS as error:
            raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from None
        return decode_image(content)

    def fingerprint(self) -> str:
        return f"{self.tree.fingerprint} {hashlib.sha256(ascii(self.names).encode()).hexdigest()}"


def decode_image(content: bytes) -> np.ndarray:
    """H×W×C values, upright, at the file's own depth."""
    try:
        image = _open(content)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        layout = _raw_layout(image)
        if layout.partition(";")[2] in _OTHER_BYTE and image.mode in ("RGB", "RGBA"):
            return _with_colour_key(_deep_colour(content, layout), image)
        if image.mode.startswith(("I", "F")):
            return _deep_grey(image)
        return _upright(image)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it is above the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage("it is not an image" if content else "it is empty") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise UnreadableImage(f"it is damaged ({error})") from None


def pixels_of(image: Image.Image) -> np.ndarray:
    """H×W×C: grey or RGB, with alpha last if there is any."""
    if not image.mode.startswith(("I", "F")):
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        mode += "A" if image.has_transparency_data else ""
        image = image if image.mode == mode else image.convert(mode)
    return np.atleast_3d(np.asarray(image))


def _open(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=_FORMATS)


def _upright(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return pixels_of(image)


def _raw_layout(image: ImageFile.ImageFile) -> str:
    """Pillow's name for how the file stores a pixel, such as "RGB;16B"."""
    if image.format not in ("PNG", "TIFF"):
        return ""
    arguments = image.tile[0].args
    return arguments[0] if isinstance(arguments, tuple) else str(arguments)


def _deep_grey(image: ImageFile.ImageFile) -> np.ndarray:
    """Pillow turns only 8-bit TIFFs round if white is zero in them."""
    tags = dict(getattr(image, "tag_v2", {}))
    pixels = _with_colour_key(_upright(image), image)
    if tags.get(ExifTags.Base.PhotometricInterpretation) != _WHITE_IS_ZERO:
        return pixels
    if pixels.dtype.kind == "f":
        raise UnreadableImage("white is zero in it, and it does not say what black is")
    depth = tags[ExifTags.Base.BitsPerSample][0]
    black = np.max(tags.get(ExifTags.Base.MaxSampleValue, 2**depth - 1))
    return black - pixels.astype(np.int64)


def _with_colour_key(pixels: np.ndarray, image: Image.Image) -> np.ndarray:
    """A PNG may declare one value to be transparent."""
    if (key := image.info.get("transparency")) is None:
        return pixels
    return np.dstack([pixels, (pixels != key).any(axis=2) * np.uint16(65535)])


def _deep_colour(content: bytes, layout: str) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, which leaves 12-bit values nearly black.

    Decoding again as if the byte order were the opposite yields the low byte.
    """
    if layout == "LA;16B":  # four bytes a pixel, which can be taken all at once
        return np.ascontiguousarray(_decode_as(content, "RGBA")).view(">u2")
    channels, _, order = layout.partition(";")
    high, low = (_decode_as(content, f"{channels};{depth}") for depth in (order, _OTHER_BYTE[order]))
    return high.astype(np.uint16) << 8 | low


def _decode_as(content: bytes, layout: str) -> np.ndarray:
    image = _open(content)
    image.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
        for tile in image.tile
    ]
    return _upright(image)
