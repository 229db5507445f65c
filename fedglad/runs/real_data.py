"""Finding the real data that a synthetic set stands for."""

from typing import Any, TypeVar

from fedglad.config.data import SourceSettings
from fedglad.core.errors import InputError
from fedglad.data.named.sample import SAMPLE_NAME
from fedglad.runs.stored import StoredSet

Sourced = TypeVar("Sourced", bound=SourceSettings)


def data_of(stored: StoredSet, settings: Sourced) -> Sourced:
    """`settings`, with the set's own account of its data in every place that they leave open."""
    recorded, given = stored.recorded, given_source(settings)
    kept = {name: recorded[name] for name in SourceSettings.fields() if name in recorded}
    if "dataset" in given and given["dataset"] != kept.get("dataset"):
        kept = {name: value for name, value in kept.items() if name in ("res", "fit")}
    check_source(stored, source := SourceSettings.resolve(kept, given))
    return settings.but(**dict(source))


def check_source(stored: StoredSet, source: SourceSettings) -> None:
    """An export holds no paths, and a run on data in memory never had any."""
    made_from = stored.manifest["provenance"]["data"] if stored.manifest else SAMPLE_NAME
    if made_from != SAMPLE_NAME and not any(source.flat({"dataset", "data_path", "client_dirs"}).values()):
        raise InputError(
            f"{stored.path} was made from {made_from}, and does not say where that is. "
            "Name the data with --data-path or --dataset, or give it again from Python."
        )


def given_source(settings: SourceSettings) -> dict[str, Any]:
    """The data options that are not at their defaults."""
    fields = SourceSettings.fields().items()
    return {name: value for name, field in fields if (value := getattr(settings, name)) != field.default}
