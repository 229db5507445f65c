"""Kaiser-windowed low-pass filters, as in Karras et al., "Alias-Free Generative Adversarial Networks"."""

import numpy as np
from scipy.special import j1

from stylegan_xl.description import Band, Taps


def low_pass(count: int, band: Band, rate: float, *, radial: bool = False) -> Taps:
    """An even `count` of taps at `rate` that keep `band` and sum to 1; a square table of them if `radial`."""
    positions = (np.arange(count) - (count - 1) / 2) / rate
    attenuation_db = 2.285 * (count - 1) * np.pi * 4 * band.half_width / rate + 7.95
    window = np.kaiser(count, _kaiser_beta(attenuation_db))
    if radial:
        distances = np.hypot.outer(positions, positions)
        taps = np.outer(window, window) * j1(2 * np.pi * band.cutoff * distances) / distances
    else:
        taps = window * np.sinc(2 * band.cutoff * positions)
    return (taps / taps.sum()).astype(np.float32).tolist()


def _kaiser_beta(attenuation_db: float) -> float:
    # scipy.signal has this too, but takes most of a second to import.
    if attenuation_db > 50:
        return 0.1102 * (attenuation_db - 8.7)
    excess = max(attenuation_db - 21, 0)
    return 0.5842 * excess**0.4 + 0.07886 * excess
