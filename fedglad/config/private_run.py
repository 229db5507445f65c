"""How a federated run spends its privacy budget."""

from fedglad.config.base import Condition, option
from fedglad.config.conditions import DISTILS, GENERATOR, PRIVATE, TRAINS
from fedglad.config.privacy import PrivacySettings

_MAY_BE_PRIVATE = Condition(PRIVATE.text, lambda values: PRIVATE.holds(values) or values["contributions"])


class PrivateRunSettings(PrivacySettings):
    heading = "Privacy"

    lot_size: int = option(384, "The mean batch size of DP-SGD.", ge=1, needs=(PRIVATE, TRAINS))
    weight_share: float = option(
        0.65,
        "The share of ε that training spends. The images get the rest.",
        gt=0,
        lt=1,
        needs=(PRIVATE, TRAINS, DISTILS),
    )
    generator_is_public: bool = option(
        False,
        "Vouch that a trained generator never saw the clients' data.",
        needs=(_MAY_BE_PRIVATE, DISTILS, GENERATOR),
    )
