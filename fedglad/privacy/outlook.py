"""Whether noised sums can give a useful set, judged from public facts before anything is spent."""

import math
from collections.abc import Sequence

from fedglad.config.privacy import MAX_EPSILON
from fedglad.privacy.accounting import epsilon_of
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.sums import SUMS

USEFUL, WEAK = 0.25, 0.5
"""The most noise in a class's mean, over the features' spread. docs/privacy.md has the accuracy at each."""


def relative_noise(multiplier: float, width: int, classes: int, sizes: Sequence[int]) -> float:
    """Every site adds as much noise, and the server weighs it by size, so the sizes add in squares."""
    return multiplier * math.sqrt(width) * classes / math.hypot(*sizes)


def outlook(
    mechanisms: dict[str, Mechanism], delta: float, width: int, classes: int, sizes: Sequence[int]
) -> str:
    noise = relative_noise(mechanisms[SUMS].noise_multiplier, width, classes, sizes)
    verdict = (
        "a useful set is likely"
        if noise <= USEFUL
        else "expect a weak set"
        if noise <= WEAK
        else "TOO NOISY for a useful set"
    )
    text = f"{verdict}: the noise in a class's mean is about {noise:.2g} of the images' own spread"
    if noise <= USEFUL:
        return text
    excess = noise / USEFUL
    quieter = [Mechanism(1.0, max(x.noise_multiplier / excess, 1e-3), x.count) for x in mechanisms.values()]
    remedies = [f"{_rounded_up(excess * sum(sizes)):,.0f} images"]
    if (epsilon := _rounded_up(epsilon_of(quieter, delta))) <= MAX_EPSILON:
        remedies.append(f"ε = {epsilon:g}")
    fewer = " Fewer, larger clients need less." * (len(sizes) > 1)
    return f"{text}\nA useful one, at {USEFUL}, would take about {' or '.join(remedies)}.{fewer}"


def _rounded_up(value: float) -> float:
    """To two digits."""
    unit = 10 ** (math.floor(math.log10(max(value, 0.01))) - 1)
    return math.ceil(value / unit) * unit
