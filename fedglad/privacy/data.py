"""What data must satisfy before any budget is spent on it."""

from fedglad.data.dataset import Dataset
from fedglad.errors import InputError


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
