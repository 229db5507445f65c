"""The randomness that a guarantee rests on. It follows from no seed, and is never stored."""

import math
import ssl
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

DRAWS = 4
"""One Gaussian draw can take only some floating-point values, and the gaps can betray what it was added to.

A sum of four fills them, as in Opacus's secure mode (arXiv 2107.10138, section 5.1).
"""

_VALUES_AT_ONCE = 1 << 13  # so that their draws stay in the cache
_TWISTER_WORDS = slice(3, 3 + 624)  # in the state of PyTorch's CPU generator, read as 64-bit integers


class Secret:
    """Draws from OpenSSL's cryptographic generator. Tests pass a seeded one in its place."""

    def __init__(self, generator: np.random.Generator | None = None) -> None:
        self._bytes = generator.bytes if generator else ssl.RAND_bytes

    def lot(self, size: int, rate: float) -> Tensor:
        """The rows of a Poisson lot, which takes each of `size` examples with probability `rate`."""
        return (self._uniform(size) <= rate).nonzero()[:, 0]

    def noised(self, total: Tensor, deviation: float) -> Tensor:
        """`total` plus Gaussian noise, added in double precision and rounded once."""
        noised = total.detach().cpu().to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        for part in noised.view(-1).split(_VALUES_AT_ONCE):
            part.add_(self._normal(len(part)), alpha=deviation)
        return torch.empty_like(total).copy_(noised.to(total.dtype))

    def draws(self) -> torch.Generator:
        """A stream for dropout and augmentation. A seed keeps only 32 bits, so all its state is drawn."""
        generator = torch.Generator()
        state = generator.get_state()
        state.view(torch.int64)[_TWISTER_WORDS] = self._integers(624, bits=32)
        return generator.set_state(state)

    def _normal(self, count: int) -> Tensor:
        """By Box and Muller's method, in which a radius and an angle give two values."""
        pairs = math.ceil(count / 2)
        radius, angle = self._uniform(2 * DRAWS * pairs).view(2, DRAWS, pairs)
        radius, angle = radius.log_().mul_(-2 / DRAWS).sqrt_(), angle.mul_(math.tau)
        return torch.cat([wave(angle).mul_(radius).sum(0) for wave in (torch.cos, torch.sin)])[:count]

    def _uniform(self, count: int) -> Tensor:
        """Above 0, and at most 1."""
        return self._integers(count, bits=53).double().add_(1).mul_(2.0**-53)

    def _integers(self, count: int, bits: int) -> Tensor:
        return torch.from_numpy(np.frombuffer(self._bytes(8 * count), np.int64) & (1 << bits) - 1)

    def __reduce__(self) -> NoReturn:
        raise TypeError("Secret randomness cannot be copied or stored: noise used twice protects nothing.")
