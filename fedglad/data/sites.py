"""The sites of data that came divided: their names, their images, and the one that is held out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fedglad.core.errors import InputError, suggestion
from fedglad.data.dataset import Site, Split
from fedglad.data.decoding import Decoded
from fedglad.data.partitioners import places_by_key
from fedglad.data.source import Role, some
from fedglad.events import Listener, Notice

UNUSED = -1
"""The role of an image that is in no split."""


def site_names(paths: Sequence[Path]) -> list[str]:
    """The last parts of the paths, with as many before them as tell all apart. A file loses its suffix."""
    whole = [path.resolve() if path.name == ".." else path for path in paths]
    bare = [path.with_suffix("") if path.is_file() else path for path in whole]
    for length in range(1, max(len(path.parts) for path in whole)):
        for spelling in (bare, whole):
            if len(set(names := ["/".join(path.parts[-length:]) for path in spelling])) == len(paths):
                return names
    return [path.as_posix() for path in whole]


def divide(
    decoded: Decoded,
    labels: np.ndarray,
    names: Sequence[str],
    owners: np.ndarray,
    held_out: str | None,
    listener: Listener,
) -> tuple[Decoded, tuple[Site, ...]]:
    """The splits with only the test images of the site that is `held_out`, and every site's places in them.

    `owners` has each image's place in `names`.
    """
    apart = None
    if held_out is not None:
        check_held_out(held_out, names)
        own, tested = owners == names.index(held_out), decoded.roles == Role.TEST
        if not (own & tested).any():
            listener(Notice(f"{held_out} gives no test images, so all its images join the test data."))
            decoded, tested = decoded.rearranged(np.where(own, Role.TEST, decoded.roles)), tested | own
        places = decoded.places(Role.TRAIN)
        images = decoded.splits[Role.TRAIN][own[places]]
        apart = Split(torch.from_numpy(images), torch.from_numpy(labels[places][own[places]]))
        decoded = decoded.rearranged(np.where(own & ~tested, UNUSED, decoded.roles))
    # Images of no site are gathered under one more key.
    keys = np.where(owners < 0, len(names), owners)
    train, test = (
        places_by_key(keys[decoded.places(role)], len(names) + 1) for role in (Role.TRAIN, Role.TEST)
    )
    sites = [
        Site(name, train[k], test[k], apart if name == held_out else None) for k, name in enumerate(names)
    ]
    if empty := [site.name for site in sites if site.name != held_out and not len(site.train)]:
        raise InputError(f"{empty[0]} is left with no training images. Add some, or leave that client out.")
    return decoded, tuple(sites)


def check_held_out(held_out: str, names: Sequence[str]) -> None:
    if len(names) < 2:
        raise InputError(
            f"--held-out {held_out} needs data from several sites. Give them to --client-dirs, or "
            "give --held-out none."
        )
    if held_out not in names:
        raise InputError(
            f"--held-out names {held_out!r}, which is not one of the sites.{suggestion(held_out, names)} "
            f"Choose from: {some(names)}."
        )
