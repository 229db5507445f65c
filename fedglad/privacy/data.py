"""What data must satisfy before any budget is spent on it."""

import math

from fedglad.core.errors import InputError
from fedglad.data.dataset import Dataset

SCORES_WITHHELD = (
    "Test or validation images come from the private data, so scores choose nothing and are kept "
    "out of the run's folder. To publish scores, supply those splits apart from the training data."
)


def check_whole(dataset: Dataset) -> None:
    """Other runs go on without a bad image. A private one cannot be repeated for free."""
    if dataset.left_out:
        raise InputError(
            f"{dataset.name} has images that are unreadable or hold NaN pixels ({dataset.left_out:,}), "
            "and a privacy budget cannot be spent twice. Mend or remove them first."
        )


def check_window(dataset: Dataset, window: tuple[float, float] | None) -> None:
    """A range that follows the data lets one image rescale all the others, and is written in summaries."""
    if window is None and "as black" in dataset.preprocessing:
        raise InputError(
            f"The range of {dataset.name}'s values was judged from all its images, which is not private. "
            "State it with --window LOW HIGH, such as --window 0 1."
        )


def check_delta_for(examples: int, delta: float) -> None:
    """Publishing each example whole with a chance of δ would meet the guarantee."""
    if delta * examples >= 1:
        raise InputError(
            f"--delta {delta:g} would let whole examples leak: it must be below 1 / {examples:,}, one over "
            f"their number. Try --delta 1e-{math.floor(math.log10(examples)) + 2}."
        )


def is_scored_on_own_data(dataset: Dataset) -> bool:
    """Whether test or validation images were taken from the private data, and so are private too."""
    return any(split.set_aside for split in (dataset.validation, dataset.test) if split)
