"""The defaults that depend on other settings. All others stand beside their setting.

In each list, the first entry that holds and names a setting decides it. A condition sees what was given and
what the entries above it decided, so it must stand below every entry that can set what it reads.
"""

from collections import ChainMap
from dataclasses import dataclass
from typing import Any

from fedglad.config.base import Condition, Values
from fedglad.config.conditions import PRIVATE, absent, chosen, given
from fedglad.config.names import DEFAULT_OBJECTIVE
from fedglad.models.names import SCATTERING


class Defaults:
    def __init__(self, when: Condition, **values: Any) -> None:
        self.when, self.values = when, values


@dataclass(frozen=True)
class SameAs:
    """In a preset: whatever value another setting has."""

    name: str


def _both(first: Condition, second: Condition) -> Condition:
    return Condition(
        f"{first.text} and {second.text}", lambda values: first.holds(values) and second.holds(values)
    )


BACKBONE = Defaults(given("backbone"), max_res=256)
FINE_TUNING = Condition("--fine-tune", lambda values: str(values["fine_tune"]).strip() != "0")
HEAD_ONLY = Condition(
    "a frozen --backbone",
    lambda values: bool(values["backbone"]) and not (FINE_TUNING.holds(values) or PRIVATE.holds(values)),
)
"""A head on cached features costs little to train, and no budget limits its steps."""
ADAM = chosen("optimizer", "adam")
DP_SGD = Defaults(PRIVATE, local_epochs=1, lr_net=1.3, momentum=0.5, server_momentum=0.6, final_rate=0.2)
"""These were tuned together, so a preset that was made without privacy may not replace some of them."""
CLIENT_FIT = Defaults(
    Condition(
        f"an objective other than {DEFAULT_OBJECTIVE}",
        lambda values: values["objective"] != DEFAULT_OBJECTIVE,
    ),
    budget=300,
    features="blend",
    blend=(0.5, 1.0),
    iterations=40,
    distil_every=3,
    start_steps=6,
    latent_optimizer="adam",
    lr_g=1e-4,
)
RESNET20 = Condition("ResNet20", lambda values: str(values["model"]).lower().startswith("resnet20"))


def _suits_one_shot(values: Values) -> bool:
    """Asking for rounds, an architecture or an objective means a method that trains."""
    given = values.maps[0] if isinstance(values, ChainMap) else values
    shaped = values["width"] or values["depth"] or str(given.get("model", SCATTERING)).lower() != SCATTERING
    fixed = values["backbone"] or (PRIVATE.holds(values) and not shaped)
    one_round = str(given.get("rounds", 1)) == "1"
    return (
        bool(fixed)
        and one_round
        and not FINE_TUNING.holds(values)
        and values["objective"] == DEFAULT_OBJECTIVE
    )


SUMS = chosen("method", "sums")
SCATTERED = Condition("sums and no --backbone", lambda values: SUMS.holds(values) and not values["backbone"])
SCATTERED_PIXELS = Condition(
    f"{SCATTERED.text}, in pixels", lambda values: SCATTERED.holds(values) and values["space"] == "p"
)

DISTILL = (
    BACKBONE,
    Defaults(given("contributions"), method="sums"),
    Defaults(Condition("--backbone or --epsilon, and one round", _suits_one_shot), method="sums"),
    Defaults(SCATTERED, model=SCATTERING, res=32, ipc=50, iterations=150, space="p", eval_mode="ConvNet-w64"),
    Defaults(SCATTERED_PIXELS, latent_optimizer="adam", lr_img=0.03),
    Defaults(SUMS, rounds=1, iterations=300),
    Defaults(given("backbone"), eval_mode="S"),
    Defaults(HEAD_ONLY, local_epochs=10),
    Defaults(FINE_TUNING, lr_net=1e-3, lr_server=1e-4),
    Defaults(chosen("method", "feddm"), objective="dm", features="perturbed"),
    Defaults(chosen("method", "fedaf"), objective="dm", blend=(0.9, 0.9)),
    Defaults(chosen("method", "feddg"), objective="mtt", pix_init="noise"),
    Defaults(chosen("method", "feddm", "fedaf", "feddg"), distil_every=1, server_epochs=30, lr_server=0.02),
    DP_SGD,
    Defaults(
        Condition("--epsilon and rounds", lambda values: PRIVATE.holds(values) and not SUMS.holds(values)),
        objective="clusters",
        distil_every=0,
        iterations=90,
        targets=30,
        batch_real=100,
        augment_matching=True,
        blend=(0.0, 1.0),
    ),
    CLIENT_FIT,
)

CLASSIFY = (
    BACKBONE,
    Defaults(HEAD_ONLY, optimizer="adam"),
    Defaults(FINE_TUNING, optimizer="adam"),
    Defaults(_both(HEAD_ONLY, absent("steps")), epochs=30),
    Defaults(_both(HEAD_ONLY, ADAM), lr=0.03),
    Defaults(_both(FINE_TUNING, ADAM), lr=2e-4),
    Defaults(FINE_TUNING, lr=1e-3),
    Defaults(ADAM, lr=1e-3),
    Defaults(PRIVATE, batch_size=512, lr=0.6, weight_decay=0.0, norm="auto"),
    Defaults(RESNET20, norm="batch"),  # group norm, which DP needs, learns slowly
)
