"""LEAF's JSON (Caldas et al., 2018), in which each user is a client."""

import json
import math
from dataclasses import replace

import numpy as np

from fedglad.config.data import NO_COLUMN, SourceSettings
from fedglad.core.errors import InputError
from fedglad.data.readers.values import array_part
from fedglad.data.source import Part, Role
from fedglad.data.tree import READ_ERRORS, Tree

MAX_BYTES = 2 << 30

_KEYS = (b'"users"', b'"user_data"', b'"num_samples"', b'"hierarchies"')


def is_leaf(tree: Tree, name: str) -> bool:
    if not name.lower().endswith(".json") or tree.stamps[name] is None:
        return False
    try:
        with tree.open(name) as file:
            start = file.read(256)
    except READ_ERRORS:
        return False
    return any(key in start for key in _KEYS)


def read_leaf(tree: Tree, roles: dict[str, Role], settings: SourceSettings) -> list[Part]:
    parts = [_read(tree, name, role) for name, role in roles.items()]
    pooled = (settings.client_column or "").lower() == NO_COLUMN
    return [replace(part, clients=None) for part in parts] if pooled else parts


def _read(tree: Tree, name: str, role: Role) -> Part:
    where = tree.where(name)
    try:
        users = json.loads(tree.read(name, MAX_BYTES))["user_data"]
        if uneven := [user for user, own in users.items() if len(own["x"]) != len(own["y"])]:
            raise ValueError(f"x and y of {uneven[0]} differ in length")
        images = np.concatenate([np.array(own["x"], np.float32) for own in users.values() if own["x"]])
        labels = [label for own in users.values() for label in own["y"]]
        clients = np.array([user for user, own in users.items() for _ in own["y"]], object)
    except (*READ_ERRORS, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"Cannot read {where} as LEAF's images: {str(error)[:100]}. Under user_data, each user needs x, "
            "a list of images of one size as numbers, and y, a list of their labels."
        ) from None
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1]:
        images = images.reshape(-1, side, side)
    return replace(array_part(role, images, labels, None, where), clients=clients)
