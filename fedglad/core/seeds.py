"""Random streams derived from a position, so that no result depends on what ran before or beside it."""

import hashlib
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Seed:
    """A place in the tree of streams: `Seed(0).at("train", round, client).generator()`."""

    root: int
    path: tuple[str | int, ...] = ()

    def at(self, *position: str | int) -> "Seed":
        return Seed(self.root, self.path + position)

    def integer(self) -> int:
        digest = hashlib.blake2b(repr((self.root, *self.path)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1

    def generator(self) -> torch.Generator:
        """A new stream. It is on the CPU, so that every device sees the same draws."""
        return torch.Generator().manual_seed(self.integer())
