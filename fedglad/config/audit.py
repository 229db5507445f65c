"""The settings of `fedglad audit`."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt

from fedglad.config.base import option, section
from fedglad.config.conditions import PRIVATE
from fedglad.config.data import SourceSettings
from fedglad.config.privacy import MAX_EPSILON, MIN_EPSILON
from fedglad.config.resolution import Settings


class AuditSettings(Settings):
    heading = "Gradients"

    data: SourceSettings = section()

    checkpoints: tuple[NonNegativeInt, ...] = option(
        (),
        "Steps of a training, or rounds of a distillation.  [default: the first, middle and last kept]",
        metavar="N...",
    )
    client: int = option(0, "The client of a distillation whose examples are measured.", ge=0)
    examples: int | None = option(
        None, "The size of the measured batch.  [default: the run's batch or lot]", ge=1
    )
    points: tuple[NonNegativeInt, ...] = option(
        (), "Training examples, by row number, to put in that batch.", metavar="N..."
    )
    order: int = option(
        8, "The order α of the Rényi divergence in which the cost of a step is measured.", ge=2, le=256
    )
    noise_multiplier: float | None = option(
        None,
        "The noise σ for which that cost is computed.  [default: the run's, or 1 if it had none]",
        ge=1e-3,
        le=1e9,
    )
    max_grad_norm: float | None = option(
        None, "The norm to which each gradient is clipped.  [default: the run's]", ge=1e-6, le=1e6
    )
    save_gradients: bool = option(False, "Also write the clipped gradients themselves.")
    round: int | None = option(
        None, "The round whose set is audited.  [default: the best]", heading="Membership", ge=1
    )
    non_members: Literal["both", "validation", "test"] = option(
        "both",
        "The held-out data that a membership attack must tell from training data.",
        heading="Membership",
    )
    epsilon: float | None = option(
        None,
        "In place of PATH: test with planted canaries that private sums keep this ε.",
        heading="Canaries",
        ge=MIN_EPSILON,
        le=MAX_EPSILON,
    )
    delta: float = option(1e-5, "The δ of that guarantee.", heading="Canaries", gt=0, lt=1, needs=(PRIVATE,))
    seed: int = option(
        0, "Seed of the measured batches, and of the canaries.", heading="Compute", ge=0, lt=2**63
    )
    device: str = option("auto", "cpu, cuda, cuda:N, mps or auto.", heading="Compute")
    out: Path | None = option(
        None, "Where to write.  [default: RUN.outside-guarantee/audit]", heading="Output", metavar="DIR"
    )
