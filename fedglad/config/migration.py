"""The settings that release 0.1.0 stored."""

from collections.abc import Mapping
from typing import Any

from fedglad.config.base import plain_key
from fedglad.config.defaults import CLIENT_FIT
from fedglad.config.names import DEFAULT_OBJECTIVE

LEGACY = "legacy"
"""The --layout by which that release read folders."""

RETIRED = frozenset(
    {"stretch", "margin", "margin_weight", "pixel_weight", "growth", "focus", "sharpen"}
    | {"condense", "condense_margin", "condense_pixel_weight"}
)
"""Those of its default method."""
CONSTANT = frozenset(
    {
        "label_weight",
        "logit_weight",
        "target_clip",
        "start_members",
        "match_logits",
        "reference",
        "full_epochs",
    }
)
"""Those that now always have the value that was their default."""
_OLD_FIT = CLIENT_FIT.values.keys() - {"budget"}
_OLD_FIT |= {"networks", "lr_img", "learn_g_after", "keep_latents", "pool", "augment_matching"}


def as_recorded(values: dict[str, Any]) -> dict[str, Any]:
    """A run's stored settings. One from that release reads and splits its data as it did then."""
    return values if "duplicates" in values else {"layout": LEGACY, "duplicates": "anywhere"} | values


def is_old(values: Mapping[str, Any]) -> bool:
    return not RETIRED.isdisjoint(map(plain_key, values))


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """Without the retired settings. A run of the old default method gets today's, with a set of its size."""
    values = {
        name: "clusters" if plain_key(name) in ("objective", "pix_init") and value == "groups" else value
        for name, value in values.items()
        if plain_key(name) not in CONSTANT
    }
    if not is_old(values):
        return values
    given = {plain_key(name): value for name, value in values.items()}
    kept = {name: value for name, value in values.items() if plain_key(name) not in RETIRED}
    ours = given.get("method", "fedglad") == "fedglad" and "epsilon" not in given
    own_set = given.get("condense") or given.get("server_ipc")
    dropped, added = set() if given.get("method") == "feddg" else {"server_ipc"}, {}
    whole_record = given.keys() >= RETIRED - {"condense"}
    if ours and whole_record and given.get("objective") == "clusters":
        dropped, added = dropped | _OLD_FIT, {"objective": DEFAULT_OBJECTIVE}
    if ours and own_set and (added or "objective" not in given):
        dropped, added = dropped | {"ipc", "budget"}, added | {"ipc": own_set}
    return {name: value for name, value in kept.items() if plain_key(name) not in dropped} | added
