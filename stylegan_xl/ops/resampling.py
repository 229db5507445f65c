"""The constants of one filtered leaky ReLU, and its filters as sums of separable terms."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from stylegan_xl.errors import ConfigurationError

Plan = TypeVar("Plan")

# Terms this much smaller than the first vanish in the rounding. Half precision allows more.
_RANK_TOLERANCES = {torch.float64: 1e-15, torch.float32: 2e-6}


class Terms(NamedTuple):
    """A 2-D operator as a sum of separable terms, each with one factor for either axis."""

    vertical: Tensor
    horizontal: Tensor


@dataclass(frozen=True, eq=False)
class Resampling:
    """How a layer upsamples, activates and downsamples (Karras et al. 2021, section 3.2).

    A 1-D filter acts along both axes, a 2-D filter acts once, and None is the identity. Keep an
    instance for as long as its layer: it caches what the back ends derive from it.
    """

    up_filter: Tensor | None
    down_filter: Tensor | None
    up: int
    down: int
    padding: tuple[int, int, int, int]  # left, right, top, bottom; negative amounts crop
    gain: float
    slope: float
    clamp: float | None
    _plans: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if min(self.up, self.down) < 1:
            raise ConfigurationError(f"Resampling factors must be at least 1, not {self.up} and {self.down}.")
        if not (self.gain > 0 and 0 <= self.slope <= 1 and (self.clamp is None or self.clamp >= 0)):
            raise ConfigurationError(
                "The activation needs gain > 0, 0 ≤ slope ≤ 1 and clamp ≥ 0, "
                f"not {self.gain}, {self.slope} and {self.clamp}."
            )
        for name in ("up_filter", "down_filter"):
            if (taps := getattr(self, name)) is not None:
                if taps.ndim not in (1, 2) or not taps.numel() or not taps.isfinite().all():
                    raise ConfigurationError(f"{name} must be a vector or a matrix of finite taps.")
                object.__setattr__(self, name, taps.detach().to("cpu", copy=True))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Copies start without plans, which hold addresses and device memory."""
        return type(self), tuple(getattr(self, item.name) for item in fields(self) if item.init)

    @property
    def is_pointwise(self) -> bool:
        """Whether only the activation is left, as in the RGB layer."""
        unfiltered = self.up_filter is None and self.down_filter is None
        return unfiltered and self.up == self.down == 1 and not any(self.padding)

    def upsampled_size(self, height: int, width: int) -> tuple[int, int]:
        """The size of the map that the activation sees."""
        left, right, top, bottom = self.padding
        rows, columns = extent(self.up_filter)
        return height * self.up + top + bottom - rows + 1, width * self.up + left + right - columns + 1

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        """The size of the result for an input of this size."""
        height, width = self.upsampled_size(height, width)
        rows, columns = extent(self.down_filter)
        return (height - rows) // self.down + 1, (width - columns) // self.down + 1

    def plan(self, make: Callable[..., Plan], *arguments: Hashable) -> Plan:
        """`make(self, *arguments)`, computed once."""
        key = (make, *arguments)
        if key not in self._plans:
            with torch.inference_mode(False), torch.no_grad():  # a later call may need gradients
                self._plans.setdefault(key, make(self, *arguments))
        return self._plans[key]


def extent(taps: Tensor | None) -> tuple[int, int]:
    """The rows and columns that a filter covers."""
    return (1, 1) if taps is None else (taps.shape[0], taps.shape[-1])


def separable_taps(resampling: Resampling, dtype: torch.dtype) -> tuple[Terms, Terms]:
    """The up filter, with every gain, and the down filter, for values of `dtype`: float64 [terms, taps]."""
    tolerance = _RANK_TOLERANCES.get(dtype, 2e-4)
    vertical, horizontal = _separate(resampling.up_filter, tolerance)
    up_taps = Terms(vertical * resampling.up * resampling.gain, horizontal * resampling.up)
    return up_taps, _separate(resampling.down_filter, tolerance)


def _separate(taps: Tensor | None, tolerance: float) -> Terms:
    """Radial filters are nearly separable: a few of their twelve singular values matter."""
    taps = torch.ones(1, dtype=torch.float64, device="cpu") if taps is None else taps.double()
    if taps.ndim == 1:
        return Terms(taps[None], taps[None])
    left, values, right = torch.linalg.svd(taps, full_matrices=False)
    rank = max(1, int((values > tolerance * values[0]).sum()))
    roots = values[:rank, None].sqrt()
    return Terms(left.T[:rank] * roots, right[:rank] * roots)
