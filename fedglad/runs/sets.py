"""The synthetic sets in a run's folder: each round's, who made each image, and how the set scored."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise, starmap
from pathlib import Path
from typing import Any

from fedglad.core.errors import InputError
from fedglad.core.records import Record, Tensors
from fedglad.federation.state import Origin, ServerState
from fedglad.runs.folder import round_tag
from fedglad.runs.schemas import fitting_together, mismatch
from fedglad.runs.tensors import load_tensor, save_tensor
from fedglad.training.examples import ImageSet


@dataclass(frozen=True)
class RoundSet:
    """The run's set as a round left it, labelled as it would be exported."""

    round: int
    images: ImageSet
    sizes: dict[Origin, int]
    """How many of the images, in order, came from each round and client."""
    uploads: dict[Origin, ImageSet] = field(default_factory=dict)
    """The clients' sets of this round, where the server's own took their place."""
    teacher: Tensors = field(default_factory=dict)
    """The weights that gave the soft labels, if there are any. They label the controls too."""
    scores: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Each architecture's evaluations so far."""
    sources: dict[Origin, int] = field(default_factory=dict)
    """The sizes of the clients' sets, of any round, from which the server distilled its own."""
    fit: dict[str, Any] | None = None
    """How the server's own set scored on validation data as it was fitted, and the step that was kept."""

    @staticmethod
    def of(number: int, state: ServerState) -> "RoundSet | None":
        if (images := state.images) is None:
            return None
        pooled = {origin: len(state.pool[origin].labels) for origin in sorted(state.pool)}
        sizes = {origin: pooled[origin] for origin in state.origins}
        sources = {origin: size for origin, size in pooled.items() if origin not in sizes}
        uploads = {origin: state.pool[origin] for origin in sources if origin.round == number}
        return RoundSet(number, images, sizes, uploads, sources=sources, fit=state.extra.values.get("fit"))

    @property
    def parts(self) -> dict[Origin, ImageSet]:
        """What each client, and the server, made."""
        spans = starmap(slice, pairwise(accumulate(self.sizes.values(), initial=0)))
        return self.uploads | {
            origin: self._cut(span) for origin, span in zip(self.sizes, spans, strict=True)
        }

    def _cut(self, rows: slice) -> ImageSet:
        whole = self.images
        soft_labels = None if whole.soft_labels is None else whole.soft_labels[rows]
        return replace(whole, images=whole.images[rows], labels=whole.labels[rows], soft_labels=soft_labels)


class SetStore:
    """The tensors lie in the run's folder as GLaD writes them, and what describes them lies in sets/."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self.generator = run / "sets" / "generator.safetensors"
        """A generator that was built from the seed, and so exists nowhere else."""
        self._real = run / "sets" / "real.safetensors"

    def save_real(self, images: ImageSet) -> None:
        Record({"real": images.tensors()}).save(self._real)

    def real(self) -> ImageSet | None:
        """A few training images of each class, unless the run could not keep any."""
        return ImageSet.of(Record.load(self._real).parts["real"], 1) if self._real.is_file() else None

    def rounds(self) -> list[int]:
        """Those that ended with a set."""
        tags = (x.stem.removeprefix("round_") for x in self.generator.parent.glob("round_*.safetensors"))
        return sorted(int(tag) for tag in tags if tag.isdecimal())

    def origins(self, number: int) -> list[Origin]:
        sizes = self._described(number).values["sizes"]
        return [Origin(made, client) for made, client, _ in sizes]

    def making_rounds(self) -> list[int]:
        """Those that made images. The rounds between them hold the same ones again."""
        return [number for number in self.rounds() if max(self.origins(number)).round == number]

    def picture(self, tag: str) -> Path:
        return self.run / f"images_{tag}.png"

    def save_tensors(self, images: ImageSet, tag: str) -> None:
        for name, tensor in images.tensors().items():
            save_tensor(self.run / f"{name}_{tag}.pt", tensor)

    def save(self, kept: RoundSet) -> None:
        self.save_tensors(kept.images, round_tag(kept.round))
        self.save_description(kept)

    def save_description(self, kept: RoundSet) -> None:
        uploads = {f"upload/{origin.client}": images.tensors() for origin, images in kept.uploads.items()}
        values = {
            "tiles": kept.images.tiles,
            "sizes": [[*origin, size] for origin, size in kept.sizes.items()],
            "sources": [[*origin, size] for origin, size in kept.sources.items()],
            "scores": kept.scores,
            "soft_labels": kept.images.soft_labels is not None,
            "fit": kept.fit,
        }
        Record(uploads | {"teacher": kept.teacher}, values).save(self._description(kept.round))

    def scores(self, number: int) -> dict[str, list[dict[str, Any]]]:
        return self._described(number).values["scores"]

    def discard(self, number: int) -> None:
        self._description(number).unlink(missing_ok=True)

    def load(self, number: int) -> RoundSet:
        if not self._description(number).is_file():
            rounds = self.rounds()
            remedy = f"Choose a --round from {rounds[0]} to {rounds[-1]}" if rounds else "Repeat the run"
            raise InputError(f"{self.run} has no synthetic set from round {number}. {remedy}.")
        record = self._described(number)
        parts, values, teacher = record.parts, record.values, record.parts.get("teacher", {})
        names = ["images", "labels"] + ["soft_labels"] * bool(teacher or values.get("soft_labels"))
        tensors = {name: load_tensor(self.run / f"{name}_{round_tag(number)}.pt") for name in names}
        uploads = {
            Origin(number, int(name.removeprefix("upload/"))): ImageSet.of(part, values["tiles"])
            for name, part in parts.items()
            if name.startswith("upload/")
        }
        sizes, sources = (
            {Origin(made, client): size for made, client, size in rows if size}
            for rows in (values["sizes"], values.get("sources", []))
        )
        counts = {tensor.shape[:1] for tensor in tensors.values()}
        if tensors["images"].ndim != 4 or counts != {(sum(sizes.values()),)}:
            raise mismatch(self.run)
        images = ImageSet.of(tensors, values["tiles"])
        return RoundSet(number, images, sizes, uploads, teacher, values["scores"], sources, values.get("fit"))

    def behind(self, kept: RoundSet) -> dict[Origin, ImageSet]:
        """The clients' sets behind the server's own, as they were sent. Each is stored with its round."""
        parts = {number: self.load(number).parts for number in {origin.round for origin in kept.sources}}
        with fitting_together(self.run, KeyError):
            sent = {origin: replace(parts[origin.round][origin], soft_labels=None) for origin in kept.sources}
        return sent or kept.uploads

    def _described(self, number: int) -> Record:
        record = Record.load(self._description(number))
        if not record.values.keys() >= {"tiles", "sizes", "scores"}:
            raise mismatch(self.run)
        return record

    def _description(self, number: int) -> Path:
        return self.generator.with_name(f"round_{round_tag(number)}.safetensors")
