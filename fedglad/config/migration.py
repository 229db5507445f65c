"""The settings of distillations that release 0.1.0 stored."""

from collections.abc import Mapping
from typing import Any

from fedglad.config.base import plain_key
from fedglad.config.names import CLIENT_FIT_DEFAULTS, DEFAULT_OBJECTIVE

RETIRED = frozenset(
    {"stretch", "margin", "margin_weight", "pixel_weight", "growth", "focus", "sharpen"}
    | {"condense", "condense_margin", "condense_pixel_weight"}
)
_OLD_FIT = {*CLIENT_FIT_DEFAULTS, "networks", "lr_img", "learn_g_after", "keep_latents", "pool"}
_OLD_FIT |= {"match_logits", "augment_matching", "reference"}


def is_old(values: Mapping[str, Any]) -> bool:
    return not RETIRED.isdisjoint(map(plain_key, values))


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """Without the retired settings. A run of the old default method gets today's, with a set of its size."""
    if not is_old(values):
        return values
    given = {plain_key(name): value for name, value in values.items()}
    kept = {name: value for name, value in values.items() if plain_key(name) not in RETIRED}
    ours = given.get("method", "fedglad") == "fedglad" and "epsilon" not in given
    own_set = given.get("condense") or given.get("server_ipc")
    dropped, added = set() if given.get("method") == "feddg" else {"server_ipc"}, {}
    if (
        ours and given.get("objective") == "groups" and given.keys() >= RETIRED - {"condense"}
    ):  # a run's whole record
        dropped, added = dropped | _OLD_FIT, {"objective": DEFAULT_OBJECTIVE}
    if ours and own_set and (added or "objective" not in given):
        dropped, added = dropped | {"ipc", "budget"}, added | {"ipc": own_set}
    return {name: value for name, value in kept.items() if plain_key(name) not in dropped} | added
