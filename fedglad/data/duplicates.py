"""Finding copies of a picture: exact ones, and those that were saved again, lightly noised or brightened."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

SIDE = 16
TOLERANCES = {4: 0.045, 8: 0.055, SIDE: 0.14}
"""At each side, the root-mean-square difference that copies may have, as a share of their contrast.

Noise and JPEG's errors average out as a picture shrinks, and differences of shape do not.
"""
COLOUR_TOLERANCE = 0.15
MAX_GAIN, MAX_SHIFT = 1.5, 48
"""How far contrast may differ, as a ratio, and brightness, in levels."""
FLAT = 1.0
"""A picture with less contrast than this, in levels, has only exact copies."""

_NEIGHBOURS = 8
_BYTES_AT_ONCE = 1 << 20
_PAIRS_AT_ONCE = 8192
_LUMA = (0.299, 0.587, 0.114)


def duplicate_ids(*batches: Tensor) -> Tensor:
    """For uint8 N×C×H×W images, an int64 id each, which copies share: the place of the first of them.

    Several batches count as one, in order. They may be mapped from files larger than memory. Crops, mirror
    images and rotations are not recognised.
    """
    chunks = [
        chunk
        for batch in batches
        if len(batch)
        for chunk in batch.split(max(_BYTES_AT_ONCE // batch[0].numel(), 1))
    ]
    if not chunks:
        return torch.zeros(0, dtype=torch.int64)
    ids, thumbnails = _exact_ids(chunks), _Thumbnails.of(chunks)
    searched = thumbnails.contrast >= FLAT
    while True:  # many copies crowd each other out of a search, so search again among what is left
        firsts = np.flatnonzero((ids == np.arange(len(ids))) & searched)
        pairs = thumbnails.copies_among(firsts)
        if not len(pairs):
            return torch.from_numpy(ids)
        ids = linked(pairs, len(ids))[ids]


def linked(pairs: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` places, the first that a chain of these P×2 pairs leads to."""
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    components = connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def _exact_ids(chunks: list[Tensor]) -> np.ndarray:
    first: dict[bytes, int] = {}
    images = (image for chunk in chunks for image in chunk.cpu().contiguous().numpy())
    digests = (hashlib.sha256(image.data).digest() for image in images)
    return np.array([first.setdefault(digest, place) for place, digest in enumerate(digests)], np.int64)


@dataclass(frozen=True)
class _Thumbnails:
    brightness: np.ndarray
    contrast: np.ndarray
    shapes: dict[int, np.ndarray]
    """At each side, grey values less the brightness and over the contrast."""
    colours: np.ndarray

    @classmethod
    def of(cls, chunks: list[Tensor]) -> Self:
        # Filled in place: small results kept between large temporaries would fragment the heap.
        count, start = sum(map(len, chunks)), 0
        arrays = [np.empty((count, *x.shape[1:]), x.dtype) for x in _shrink(chunks[0][:1])]
        for chunk in chunks:
            for array, values in zip(arrays, _shrink(chunk), strict=True):
                array[start : start + len(chunk)] = values
            start += len(chunk)
        brightness, contrast, colours, *shapes = arrays
        return cls(brightness, contrast, dict(zip(TOLERANCES, shapes, strict=True)), colours)

    def copies_among(self, places: np.ndarray) -> np.ndarray:
        """P×2 places. Only each picture's nearest neighbours at the smallest side are compared."""
        side = min(TOLERANCES)
        points = self.shapes[side][places]
        radius = TOLERANCES[side] * side
        near = KDTree(points).query(points, _NEIGHBOURS, eps=2, distance_upper_bound=radius)[1]
        rows, columns = np.nonzero((near < len(places)) & (near != np.arange(len(places))[:, None]))
        pairs = np.stack([places[rows], places[near[rows, columns]]], axis=1)
        batches = np.array_split(pairs, len(pairs) // _PAIRS_AT_ONCE + 1)
        return np.concatenate([batch[self._alike(*batch.T)] for batch in batches])

    def _alike(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        def apart(values: np.ndarray) -> np.ndarray:
            return np.sqrt(np.square(values[these] - values[those], dtype=np.float32).mean(axis=1))

        checks = [apart(self.shapes[side]) <= tolerance for side, tolerance in TOLERANCES.items()]
        checks.append(apart(self.colours) <= COLOUR_TOLERANCE)
        checks.append(np.abs(self.brightness[these] - self.brightness[those]) <= MAX_SHIFT)
        checks.append(np.abs(np.log(self.contrast[these] / self.contrast[those])) <= np.log(MAX_GAIN))
        return np.all(checks, axis=0)


def _shrink(images: Tensor) -> list[np.ndarray]:
    small = F.adaptive_avg_pool2d(images.cpu().float(), SIDE)
    weights = torch.tensor(_LUMA if small.shape[1] == len(_LUMA) else [1 / small.shape[1]] * small.shape[1])
    grey = (small * weights.view(-1, 1, 1)).sum(1, keepdim=True)
    contrast, brightness = torch.std_mean(grey, (1, 2, 3), keepdim=True)
    scale = contrast.clamp(min=FLAT)
    colours = F.adaptive_avg_pool2d((small - grey) / scale, min(TOLERANCES))
    shapes = [F.adaptive_avg_pool2d((grey - brightness) / scale, side) for side in TOLERANCES]
    rows = [values.flatten(1).half().numpy() for values in (colours, *shapes)]
    return [brightness.flatten().numpy(), contrast.flatten().numpy(), *rows]
