"""The randomness that a guarantee rests on. It follows from no seed, and is never stored."""

import secrets
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

_TWISTER_WORDS = slice(3, 3 + 624)  # in the state of PyTorch's CPU generator, read as 64-bit integers


class Secret:
    """NumPy's generator with 128 bits from the system. It is not cryptographic. Tests pass their own."""

    def __init__(self, generator: np.random.Generator | None = None) -> None:
        self._generator = generator or np.random.default_rng(secrets.randbits(128))

    def lot(self, size: int, rate: float) -> Tensor:
        """The rows of a Poisson lot, which takes each of `size` examples with probability `rate`."""
        return torch.from_numpy(np.flatnonzero(self._generator.random(size) < rate))

    def noised(self, total: Tensor, deviation: float) -> Tensor:
        """`total` plus Gaussian noise. It is drawn in double precision, whose tails reach further."""
        noise = torch.from_numpy(self._generator.normal(0, deviation, tuple(total.shape)))
        return total + noise.to(total.dtype).to(total.device, non_blocking=True)

    def draws(self) -> torch.Generator:
        """A stream for dropout and augmentation. A seed keeps only 32 bits, so all its state is drawn."""
        generator = torch.Generator()
        state = generator.get_state()
        state.view(torch.int64)[_TWISTER_WORDS] = torch.from_numpy(self._generator.integers(2**32, size=624))
        return generator.set_state(state)

    def __reduce__(self) -> NoReturn:
        raise TypeError("Secret randomness cannot be copied or stored: noise used twice protects nothing.")
