"""Bringing images of any size, depth and colour mode to one form."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from fedglad.config.data import SIDES, DataSettings, Fit
from fedglad.data.ranges import ValueRange, choose_windows


@dataclass(frozen=True)
class Conversion:
    """The recipe that turns stored values into uint8 C×side×side images."""

    side: int
    channels: int
    sizing: Fit | None
    """How images are resized. None if all have the right size, or lack only the `border`."""
    border: int
    black: float
    white: float
    deep: bool
    """Whether some of the images have more than 8 bits. `black` and `white` then apply to those alone."""

    @property
    def rescales(self) -> bool:
        return (self.black, self.white) != (0, 255)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Convert H×W×C values. Where there is no `sizing`, they may be a whole batch."""
        if pixels.dtype == np.uint8 and pixels.shape[-1] % 2 == 0:
            pixels = over_white(pixels)
        if pixels.dtype != np.uint8 or (self.rescales and not self.deep):
            levels = ((pixels.astype(np.float64) - self.black) * (255 / (self.white - self.black))).clip(
                0, 255
            )
            if pixels.shape[-1] % 2 == 0:
                levels = 255 - (255 - levels[..., :-1]) * _opacity(pixels[..., -1:])
            pixels = levels.round().astype(np.uint8)
        pixels = pixels[..., : self.channels]
        if self.sizing is not None and pixels.shape[:2] != (self.side, self.side):
            pixels = self._resize(pixels)
        height, width = pixels.shape[-3:-1]
        top, left = (self.side - height) // 2, (self.side - width) // 2
        square = np.zeros((*pixels.shape[:-3], self.channels, self.side, self.side), np.uint8)
        square[..., top : top + height, left : left + width] = pixels.swapaxes(-1, -3).swapaxes(-1, -2)
        return square

    def _resize(self, pixels: np.ndarray) -> np.ndarray:
        height, width, channels = pixels.shape
        size = (self.side, self.side)
        if self.sizing == "crop":
            short = min(height, width)
            pixels = pixels[(height - short) // 2 :, (width - short) // 2 :][:short, :short]
        elif self.sizing == "pad":
            scale = self.side / max(height, width)
            size = (max(round(width * scale), 1), max(round(height * scale), 1))
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))


def describe_conversions(conversions: Sequence[Conversion]) -> str:
    """What was done to the stored images, given each part's conversion."""
    conversion, size = conversions[0], f"{conversions[0].side}×{conversions[0].side}"
    steps = {
        "crop": f"cropped to the central square and resized to {size} (bilinear, antialiased)",
        "pad": f"resized to fit {size} (bilinear, antialiased) and centred on black",
        "stretch": f"stretched to {size} (bilinear, antialiased)",
        None: f"padded to {size} with {conversion.border} black pixels a side" if conversion.border else size,
    }
    windows = dict.fromkeys(
        f"{x.black:g} as black and {x.white:g} as white" for x in conversions if x.rescales
    )
    levels = f", with {' or, in other parts, '.join(windows)}" if windows else ""
    return f"{'Grey' if conversion.channels == 1 else 'RGB'} images, {steps[conversion.sizing]}{levels}."


@dataclass
class ImageStats:
    """What has been seen of some images: enough to choose their conversion."""

    ranges: list[ValueRange]
    """Of each part."""
    sizes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    colour: bool = False

    def update(self, part: int, pixels: np.ndarray) -> None:
        """Take note of H×W×C values, or of a batch of bytes."""
        if pixels.shape[-1] % 2 == 0:
            pixels = over_white(pixels) if pixels.dtype == np.uint8 else pixels[..., :-1]
        self.ranges[part].update(pixels)
        self.sizes[pixels.shape[-3:-1]] += 1
        if not self.colour and pixels.shape[-1] == 3:  # grey is often saved as three equal channels
            self.colour = any((pixels[..., 0] != pixels[..., channel]).any() for channel in (1, 2))

    def choose(self, side: int | None, settings: DataSettings) -> list[Conversion]:
        side = side or self._natural_side(settings.max_res)
        border = 2 if side == 32 and self.sizes.keys() == {(28, 28)} else 0
        sizing = None if border or self.sizes.keys() == {(side, side)} else settings.fit
        windows = choose_windows(self.ranges, settings.window)
        return [
            Conversion(side, 3 if self.colour else 1, sizing, border, black, white, part.deep)
            for part, (black, white) in zip(self.ranges, windows, strict=True)
        ]

    def inconsistency(self, conversion: Conversion, settings: DataSettings) -> str | None:
        """Any way in which a few images decide how all the others are prepared."""
        if conversion.side == 32 and len(self.sizes) > 1 and self.sizes.most_common(1)[0][0] == (28, 28):
            return "images of 28×28, which alone would be padded, and of other sizes"
        deep, shallow = (any(getattr(x, name) for x in self.ranges) for name in ("deep", "highest_byte"))
        return (
            "8-bit images and deeper ones, which alone take --window"
            if settings.window and deep and shallow
            else None
        )

    def _natural_side(self, largest: int) -> int:
        for side in SIDES:
            if self.sizes.keys() == {(side, side)}:
                return side
        typical = np.median([min(size) for size in self.sizes.elements()] or [1])
        return min(max(2 ** round(math.log2(typical)), SIDES[0]), largest)


def over_white(pixels: np.ndarray) -> np.ndarray:
    """Bytes with their last channel, the opacity, laid over white, as image viewers show it."""
    return (255 - (255 - pixels[..., :-1]) * (pixels[..., -1:] / np.float32(255))).round().astype(np.uint8)


def _opacity(alpha: np.ndarray) -> np.ndarray:
    """From 0 to 1. Deep values have no fixed range, so the first customary one that holds them is taken."""
    high = float(alpha.max())
    return np.nan_to_num(alpha / next((x for x in (1, 255, 4095, 65535) if high < 1.01 * x), high)).clip(0, 1)
