"""The privacy budget, and the clipping that `distill` and `train` share."""

from pydantic import field_validator

from fedglad.config.base import Condition, Section, option
from fedglad.config.conditions import DISTILS, GENERATOR, PRIVATE, TRAINS

MIN_EPSILON, MAX_EPSILON = 0.01, 1000
_MAY_BE_PRIVATE = Condition(PRIVATE.text, lambda values: PRIVATE.holds(values) or values["contributions"])


class PrivacySettings(Section):
    heading = "Privacy"

    epsilon: float | None = option(
        None,
        "Make the run differentially private, with this budget ε. Smaller is more private.  [default: "
        "none, and nothing is protected]",
    )
    delta: float = option(
        1e-5, "The δ of the guarantee. It must be below 1 / examples.", gt=0, lt=1, needs=(PRIVATE,)
    )
    max_grad_norm: float = option(
        1.0, "DP-SGD clips each example's gradient to this norm.", ge=1e-6, le=1e6, needs=(PRIVATE,)
    )
    max_physical_batch_size: int = option(
        64,
        "Examples of a DP-SGD batch that are in memory at once. Lower it to save memory.",
        ge=1,
        needs=(PRIVATE,),
    )

    @field_validator("epsilon")
    @classmethod
    def _reachable_epsilon(cls, epsilon: float | None) -> float | None:
        if epsilon is not None and not MIN_EPSILON <= epsilon <= MAX_EPSILON:
            raise ValueError(
                f"--epsilon cannot be {epsilon:g}. Give a number from {MIN_EPSILON} to {MAX_EPSILON}, where "
                "smaller is more private, or --epsilon none for no privacy."
            )
        return epsilon


class PrivateRunSettings(PrivacySettings):
    """How a federated run spends its budget."""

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
