"""Bringing images of any size, depth and colour mode to one form."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from fedglad.config.data import SIDES, DataSettings, Fit
from fedglad.data.source import UnreadableImage

LARGEST_CHOSEN_SIDE = 128
"""Photographs are reduced to this unless --res asks for more, since time grows with the area."""


@dataclass(frozen=True)
class Form:
    """The recipe that turns stored values into uint8 C×side×side images."""

    side: int
    channels: int
    sizing: Fit | None
    """How images are resized. None if all have the right size, or lack only the `border`."""
    border: int
    black: float
    white: float
    deep: bool
    """Whether some images have more than 8 bits. `black` and `white` then apply to those alone."""

    @property
    def rescales(self) -> bool:
        return (self.black, self.white) != (0, 255)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Convert H×W×C values. Where there is no `sizing`, they may be a whole batch."""
        if pixels.dtype != np.uint8 or (self.rescales and not self.deep):
            levels = (pixels.astype(np.float64) - self.black) * (255 / (self.white - self.black))
            pixels = levels.clip(0, 255).round().astype(np.uint8)
        pixels = pixels[..., : self.channels]
        if self.sizing is not None and pixels.shape[:2] != (self.side, self.side):
            pixels = self._resize(pixels)
        height, width = pixels.shape[-3:-1]
        top, left = (self.side - height) // 2, (self.side - width) // 2
        canvas = np.zeros((*pixels.shape[:-3], self.channels, self.side, self.side), np.uint8)
        canvas[..., top : top + height, left : left + width] = pixels.swapaxes(-1, -3).swapaxes(-1, -2)
        return canvas

    def describe(self) -> str:
        size = f"{self.side}×{self.side}"
        steps = {
            "crop": f"cropped to the central square and resized to {size} (bilinear, antialiased)",
            "pad": f"resized to fit {size} (bilinear, antialiased) and centred on black",
            "stretch": f"stretched to {size} (bilinear, antialiased)",
            None: f"padded to {size} with {self.border} black pixels a side" if self.border else size,
        }
        levels = f", with {self.black:g} as black and {self.white:g} as white" if self.rescales else ""
        return f"{'Grey' if self.channels == 1 else 'RGB'} images, {steps[self.sizing]}{levels}."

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


@dataclass
class Survey:
    """What has been seen of some images: enough to choose their form."""

    sizes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    colour: bool = False
    low: float = math.inf
    """The range of the images that are not uint8."""
    high: float = -math.inf

    def see(self, pixels: np.ndarray) -> None:
        """Take note of H×W×C values, or of a batch of them."""
        if pixels.dtype != np.uint8:
            low, high = float(pixels.min()), float(pixels.max())
            if not math.isfinite(high - low):
                raise UnreadableImage("it holds NaN or infinite values")
            self.low, self.high = min(self.low, low), max(self.high, high)
        self.sizes[pixels.shape[-3:-1]] += 1
        if not self.colour and pixels.shape[-1] == 3:  # grey is often saved as three equal channels
            self.colour = any((pixels[..., 0] != pixels[..., channel]).any() for channel in (1, 2))

    def choose(self, side: int | None, settings: DataSettings) -> Form:
        side = side or self._natural_side()
        border = 2 if side == 32 and self.sizes.keys() == {(28, 28)} else 0
        sizing = None if border or self.sizes.keys() == {(side, side)} else settings.fit
        deep = self.low <= self.high
        black, white = settings.window or (self._natural_window() if deep else (0, 255))
        return Form(side, 3 if self.colour else 1, sizing, border, black, white, deep)

    def _natural_side(self) -> int:
        for side in SIDES:
            if self.sizes.keys() == {(side, side)}:
                return side
        typical = np.median([min(size) for size in self.sizes.elements()] or [1])
        return min(max(2 ** round(math.log2(typical)), SIDES[0]), LARGEST_CHOSEN_SIDE)

    def _natural_window(self) -> tuple[float, float]:
        """The customary range that holds the values. One range serves all, so brightness stays comparable."""
        for black in (0, -1):
            if self.low > black - 0.1 and self.high < 1.1:  # resampled floats overshoot a little
                return black, 1
        if self.low >= 0:
            return 0, 2 ** math.ceil(self.high).bit_length() - 1
        return self.low, max(self.high, self.low + 1)


def without_alpha(pixels: np.ndarray) -> np.ndarray:
    """H×W×C values with any transparency laid over white, as image viewers show it."""
    if pixels.shape[-1] in (1, 3):
        return pixels
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if pixels.dtype == np.uint8:
        return (255 - (255 - colour) * (alpha / np.float32(255))).round().astype(np.uint8)
    white, opaque = float(colour.max()), float(alpha.max())  # deep values have no fixed range
    return white - (white - colour) * (alpha / opaque) if opaque > 0 else colour
