"""The privacy budget, and the clipping that `distill` and `train` share."""

from pydantic import field_validator

from fedglad.config.base import Settings, option

MIN_EPSILON, MAX_EPSILON = 0.01, 1000


class PrivacySettings(Settings):
    epsilon: float | None = option(
        None, "The ε of differential privacy.  [default: none, and nothing is protected]", group="Privacy"
    )
    delta: float = option(1e-5, "Its δ. It must be below 1 / examples.", group="Privacy", gt=0, lt=1)
    max_grad_norm: float = option(
        1.0, "DP-SGD clips each example's gradient to this norm.", group="Privacy", ge=1e-6, le=1e6
    )
    max_physical_batch_size: int = option(
        64, "Examples of a lot that are in memory at once. It changes no result.", group="Privacy", ge=1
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
