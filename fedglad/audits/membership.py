"""How well a score tells the examples that were trained on from others like them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import beta, binom, norm, rankdata

FALSE_POSITIVES = 0.01
CONFIDENCE = 0.95
SPLIT_ALLOWANCE = 0.01
"""Published test splits differ a little from their training splits, and that alone lifts the AUC."""
FEWEST = 10
"""With fewer members or non-members, there is no test."""

Scores = NDArray[np.floating]


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Attack:
    members: int
    non_members: int
    auc: Estimate
    true_positives: Estimate | None
    """At 1% false positives. None if there are too few non-members to set that threshold."""
    flagged: bool
    """Whether either interval lies wholly above chance and its allowance."""


def attack(scores: Scores, member: NDArray[np.bool_], classes: NDArray[np.integer]) -> Attack | None:
    """Guess "member" for high scores. They are ranked by class, so the mix of classes tells nothing."""
    ranks = np.full(len(scores), np.nan)
    for label in np.intersect1d(classes[member], classes[~member]):
        alike = classes == label
        ranks[alike] = (rankdata(scores[alike]) - 0.5) / alike.sum()
    inside, outside = (np.sort(ranks[side & ~np.isnan(ranks)]) for side in (member, ~member))
    if min(len(inside), len(outside)) < FEWEST:
        return None
    auc, found = _auc(inside, outside), _true_positives(inside, outside)
    flagged = auc.low > 0.5 + SPLIT_ALLOWANCE or (found is not None and found.low > FALSE_POSITIVES)
    return Attack(len(inside), len(outside), auc, found, flagged)


def _auc(inside: Scores, outside: Scores) -> Estimate:
    """With the interval of DeLong, DeLong and Clarke-Pearson (1988). Both arrays are sorted."""
    beaten, beating = _share_below(outside, inside), _share_below(inside, outside)
    deviation = np.sqrt(beaten.var(ddof=1) / len(inside) + beating.var(ddof=1) / len(outside))
    value, reach = float(beaten.mean()), float(norm.ppf((1 + CONFIDENCE) / 2) * deviation)
    return Estimate(value, max(value - reach, 0.0), min(value + reach, 1.0))


def _share_below(ordered: Scores, values: Scores) -> Scores:
    """A tie counts as half."""
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(ordered))


def _true_positives(inside: Scores, outside: Scores) -> Estimate | None:
    """The threshold is uncertain too: the interval is Clopper and Pearson's, at the threshold's limits."""
    count, tail = len(inside), (1 - CONFIDENCE) / 4
    thresholds = np.concatenate([[np.inf], outside[::-1]])

    def above(place: float) -> int:
        return int((inside > thresholds[int(place)]).sum())

    if not (place := int(FALSE_POSITIVES * (len(outside) + 1))):
        return None
    strict, lax = binom.ppf([tail, 1 - tail], len(outside), FALSE_POSITIVES)
    fewest, most = above(strict), above(lax + 1)
    low = beta.ppf(tail, fewest, count - fewest + 1) if fewest else 0
    high = beta.ppf(1 - tail, most + 1, count - most) if most < count else 1
    return Estimate(above(place) / count, float(low), float(high))
