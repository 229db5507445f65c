"""Whether a generator has seen the clients' images. If so, it leaks them, whatever noise is added later."""

from string import digits

from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.data.dataset import Dataset
from fedglad.events import Listener, Notice
from stylegan_xl.provenance import Provenance


def check_overlap(
    record: Provenance, dataset: Dataset, settings: DistillSettings, listener: Listener
) -> None:
    """Warn of overlap. A private run refuses it, and also a record that cannot rule it out."""
    source, seen = settings.prior.generator, _seen(record, dataset, listener)
    if settings.privacy.epsilon is None:
        if seen:
            listener(
                Notice(
                    f"The generator {source} was trained on {seen}. The synthetic images may show them, "
                    "and accuracy is not that of a public prior."
                )
            )
    elif seen:
        raise InputError(
            f"--epsilon cannot give its guarantee: the generator {source} was trained on {seen}. "
            "Use one that was trained on other images, or --generator compact, which is random."
        )
    elif (record.unknown or record.official or record.sampled) and not settings.privacy.generator_is_public:
        raise InputError(
            f"--epsilon cannot give its guarantee if the generator {source} was trained on the clients' "
            "images, and its file does not list all that it has seen. Add --generator-is-public if it was "
            "not, or use --generator compact, which is random."
        )


def _seen(record: Provenance, dataset: Dataset, listener: Listener) -> str | None:
    if record.official and record.official.rstrip(digits) == dataset.official_family:
        return "the clients' images"
    if record.fingerprints and (count := record.count_seen(dataset.originals.fingerprints(listener))):
        return f"{'at least ' * record.sampled}{count:,} of the clients' {len(dataset.train):,} images"
    return None
