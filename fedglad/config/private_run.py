"""How a federated run spends its privacy budget."""

from typing import Any

from fedglad.config.base import option
from fedglad.config.privacy import PrivacySettings

PRIVATE_DEFAULTS: dict[str, Any] = {
    "local_epochs": 1,
    "lr_net": 1.3,
    "momentum": 0.5,
    "server_momentum": 0.6,
    "final_rate": 0.2,
    "distil_every": 0,
    "objective": "groups",
    "iterations": 90,
    "targets": 30,
    "batch_real": 100,
    "augment_matching": True,
    "blend": (0.0, 1.0),
}
"""Where the defaults differ under --epsilon."""


class PrivateRunSettings(PrivacySettings):
    lot_size: int = option(384, "The expected number of examples in a step of DP-SGD.", group="Privacy", ge=1)
    weight_share: float = option(
        0.65, "The share of the budget for weights, if clients send images too.", group="Privacy", gt=0, lt=1
    )
    target_clip: float = option(
        0.5,
        "Embeddings are clipped this far from their centre's, as a share of its norm.",
        group="Privacy",
        ge=1e-6,
        le=1e6,
    )
    generator_is_public: bool = option(
        False, "Vouch that a trained generator never saw the clients' data.", group="Privacy"
    )
