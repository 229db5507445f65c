"""A loss's gradient to the latents, with generator memory that follows the chunk and not the set.

GLaD renders every image twice: once without a graph, to take the loss's gradient to the images, and again
chunk by chunk, to push that gradient through the generator. Most losses are sums of terms that each involve a
few images. Where a chunk holds whole terms, one rendering is enough.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedglad.distillation.latents import chunks, on_device
from fedglad.distillation.spaces.base import Latents, Space
from fedglad.training.tiles import unpack_tiles


class Target(Protocol):
    """What an objective measured on real data. Scoring against it touches no real example."""

    @property
    def terms(self) -> Sequence[int]:
        """The loss is a sum of terms, each over this many consecutive pictures."""

    def score(self, pictures: Tensor, rows: slice) -> Tensor:
        """The sum of the terms over `rows` of the set's pictures, which never cut through a term."""


@dataclass(frozen=True)
class Renderer:
    space: Space
    device: torch.device
    chunk_size: int
    tiles: int = 1
    """How many pictures each image holds."""

    @torch.no_grad()
    def render(self, latents: Latents, rows: slice | None = None) -> Tensor:
        rows = rows or slice(0, len(next(iter(latents.values()))))
        parts = (on_device(latents, chunk, self.device) for chunk in chunks(rows, self.chunk_size))
        return torch.cat([self.space.render(part) for part in parts])

    def pictures(self, latents: Latents) -> Tensor:
        return unpack_tiles(self.render(latents), self.tiles)

    def backward(self, latents: Latents, target: Target, consume: Callable[[slice, Latents], None]) -> Tensor:
        """Hand each chunk's gradients to `consume`, which may step those rows at once. Returns the loss.

        Gradients to the generator, and to an objective's own parameters, accumulate in their `.grad`.
        """
        total = torch.zeros((), device=self.device)
        for span in self._spans(target.terms):
            pictures = slice(span.start * self.tiles, span.stop * self.tiles)
            whole = span.stop - span.start <= self.chunk_size
            leaves = self._leaves(latents, span) if whole else {}
            images = self.space.render(leaves) if whole else self.render(latents, span).requires_grad_()
            loss = target.score(unpack_tiles(images, self.tiles), pictures)
            loss.backward()
            total += loss.detach()
            if whole:
                consume(span, _gradients(leaves))
                continue
            assert images.grad is not None
            for rows, gradient in zip(
                chunks(span, self.chunk_size), images.grad.split(self.chunk_size), strict=True
            ):
                leaves = self._leaves(latents, rows)
                self.space.render(leaves).backward(gradient)
                consume(rows, _gradients(leaves))
        return total

    def _leaves(self, latents: Latents, rows: slice) -> Latents:
        part = on_device(latents, rows, self.device)
        return {name: tensor.detach().requires_grad_() for name, tensor in part.items()}

    def _spans(self, terms: Sequence[int]) -> Iterator[slice]:
        """Runs of images that hold whole terms: as long as a chunk allows, and longer only if a term is."""
        start = stop = 0
        for end in (end // self.tiles for end in itertools.accumulate(terms) if end % self.tiles == 0):
            if end - start > self.chunk_size and stop > start:
                yield slice(start, stop)
                start = stop
            stop = end
        yield slice(start, stop)


def _gradients(leaves: Latents) -> Latents:
    return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
