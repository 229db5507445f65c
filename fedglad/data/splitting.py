"""Making the validation and test splits that data lacks."""

import numpy as np

from fedglad.core.errors import InputError
from fedglad.data.duplicates import linked
from fedglad.data.partitioners import places_by_key
from fedglad.data.source import Role
from fedglad.events import Listener, Notice

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1
SPARING_SHARE, SPARING_IMAGES = 0.05, 256
"""A generative model needs every image that it can get, and only a few to show overfitting."""

_SEED = 0  # fixed, so that runs with different seeds are tested on the same images


def complete_splits(
    roles: np.ndarray, labels: np.ndarray, groups: np.ndarray, holdout: int | None, sparing: bool = False
) -> np.ndarray:
    """Each image's role, once training images have been set aside. Images of one group stay together.

    If `sparing`, a missing test split is small, and comes without a validation split.
    """
    roles, random = roles.copy(), np.random.RandomState(_SEED)
    sizes = np.bincount(labels[roles == Role.TRAIN], minlength=labels.max() + 1)

    def set_aside(role: Role, quotas: np.ndarray) -> None:
        train = np.flatnonzero(roles == Role.TRAIN)
        chosen = train[_choose(labels[train], groups[train], quotas, random)]
        roles[chosen] = role

    if not (roles == Role.TEST).any():
        share = min(SPARING_SHARE, SPARING_IMAGES / sizes.sum()) if sparing else TEST_SHARE
        set_aside(Role.TEST, np.maximum(np.round(sizes * share), 1))
        if holdout is None and not sparing and not (roles == Role.VALIDATION).any():
            set_aside(Role.VALIDATION, np.maximum(np.round(sizes * VALIDATION_SHARE), 1))
    if holdout is not None:
        set_aside(Role.VALIDATION, _apportion(holdout, np.bincount(labels[roles == Role.TRAIN])))
    return roles


def with_copies(groups: np.ndarray, copies: np.ndarray, labels: np.ndarray, roles: np.ndarray) -> np.ndarray:
    """Groups that also hold all copies of a picture. Both give each image the place of another.

    If that would leave nothing to set aside, as when all images are one picture, the groups stay as they are.
    """
    places = np.arange(len(groups))
    joined = linked(np.column_stack([np.tile(places, 2), np.concatenate([groups, copies])]), len(groups))
    train = roles == Role.TRAIN
    _, members = np.unique(joined[train], return_inverse=True)
    divisible = np.bincount(_strata(labels[train], members, members.max() + 1)).max() > 1
    return joined if divisible else groups


def report_set_aside(before: np.ndarray, after: np.ndarray, listener: Listener, private: bool) -> None:
    counts = {role: int(((after == role) & (before != role)).sum()) for role in (Role.TEST, Role.VALIDATION)}
    made = [f"{'some' if private else f'{n:,}'} as {x.name.lower()} data" for x, n in counts.items() if n]
    if made:
        left = "" if private else f", which leaves {(after == Role.TRAIN).sum():,}"
        listener(Notice(f"Of the training images, set aside {' and '.join(made)}{left}."))


def report_overlap(roles: np.ndarray, copies: np.ndarray, listener: Listener, private: bool) -> None:
    pairs = {
        "training": (Role.TRAIN, (Role.TEST, Role.VALIDATION)),
        "validation": (Role.VALIDATION, (Role.TEST,)),
    }
    for name, (seen, later) in pairs.items():
        for role in later:
            if (shared := np.isin(copies[roles == role], copies[roles == seen])).any():
                count = "Some" if private else f"{shared.sum():,} of the {len(shared):,}"
                listener(
                    Notice(
                        f"{count} {role.name.lower()} images are exact or near copies of {name} images, "
                        "so scores on them flatter."
                    )
                )


def _apportion(total: int, sizes: np.ndarray) -> np.ndarray:
    """Quotas in proportion to `sizes` that sum to `total` and leave one of each, by largest remainder."""
    spare = np.maximum(sizes - 1, 0)
    if total > spare.sum():
        raise InputError(
            f"--holdout {total} would leave a class with no training images. "
            f"There are {sizes.sum():,} in all: hold out {spare.sum():,} or fewer."
        )
    quotas, remainders = np.divmod(total * spare, spare.sum())
    quotas[np.argsort(-remainders, kind="stable")[: total - quotas.sum()]] += 1
    return quotas


def _choose(
    labels: np.ndarray, groups: np.ndarray, quotas: np.ndarray, random: np.random.RandomState
) -> np.ndarray:
    """A mask of whole groups that comes close to each class's quota, and never takes a class's last group."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    taken = np.zeros(len(sizes), bool)
    strata = places_by_key(_strata(labels, groups, len(sizes)), len(quotas))
    for members, quota, count in zip(strata, quotas, np.bincount(labels, minlength=len(quotas)), strict=True):
        candidates = random.permutation(members)[:-1]
        if quota > 0 and len(candidates):
            target = quota * sizes[members].sum() / count  # groups that mix classes bring other images along
            taken[candidates[: np.abs(np.cumsum(sizes[candidates]) - target).argmin() + 1]] = True
    return taken[groups]


def _strata(labels: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """The class that each group stands for: the rarest that it holds, which is the hardest to spread."""
    by_rarity = np.argsort(np.bincount(labels), kind="stable")
    rarest = np.full(count, len(by_rarity) - 1)
    np.minimum.at(rarest, groups, np.argsort(by_rarity)[labels])
    return by_rarity[rarest]
