"""The server of a run whose sites have sent files. The files answer the one round that it has."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch

from fedglad.config.base import flag_name, named_code
from fedglad.config.distill import DistillSettings
from fedglad.config.names import METHODS
from fedglad.config.resolution import DEFAULT, GIVEN, Layer
from fedglad.core.errors import InputError
from fedglad.core.meter import Meter
from fedglad.core.records import Record, forms
from fedglad.data.classes import MAX_CLASSES, check_coverage, common_spellings
from fedglad.data.dataset import Dataset, Site, Split
from fedglad.data.loading import load_test_data
from fedglad.data.readers.python import PythonData
from fedglad.data.source import Source, in_order, some
from fedglad.data.stored_images import StoredImages
from fedglad.distillation.sums import sum_forms
from fedglad.events import Listener, Notice, ignore
from fedglad.federation.engines.base import Answer, Engine
from fedglad.federation.messages import Request
from fedglad.federation.methods.sums import sum_record
from fedglad.federation.validation import MB
from fedglad.models.backbone_files import WEIGHTS
from fedglad.models.backbones import Backbone, load_backbone
from fedglad.models.names import HUB_ID, SCATTERING
from fedglad.runs.distill.plan import Plan, check_settings, plan_for
from fedglad.runs.distill.run import Distillation
from fedglad.runs.result import Result
from fedglad.silos.contribution import CHANNELS, Contribution, damaged
from fedglad.silos.protocol import BackboneId, printable

PUBLISHERS = ("timm", "facebook")
"""A file's word is enough to fetch their models. Any other must be on this machine, or be named."""
_OF_A_DIVISION = ("client_dirs", "nworkers", "beta", "bias", "partition_seed", "held_out", "holdout")


@dataclass
class FileEngine(Engine):
    kind = "files"
    sites: Sequence[str]
    uploads: list[Record]

    def name(self, client: int) -> str:
        return f"site {self.sites[client]}"

    def exchange(self, request: Request, clients: list[int], meter: Meter) -> list[Answer]:
        meter.fill()
        return [self.uploads[client] for client in clients]

    def score(self, models: Record, listener: Listener) -> dict[str, dict[str, Any]]:
        return {site: {"held_out": False} for site in self.sites}


class OfflineDistillation(Distillation):
    def __init__(
        self, plan: Plan, files: list[Contribution], uploads: list[Record], listener: Listener
    ) -> None:
        super().__init__(plan, listener)
        self.sites, self.uploads = plan.context.site_names, uploads
        self.spent = [file.header.privacy.mechanisms for file in files if file.header.privacy]

    def engine(self) -> Engine:
        return FileEngine(self.sites, self.uploads)

    def fingerprints(self) -> dict[str, str]:
        contents = [(site, upload.digest()) for site, upload in zip(self.sites, self.uploads, strict=True)]
        return super().fingerprints() | {"contributions": Record(values={"sums": contents}).digest()}


def run_on_files(
    settings: DistillSettings, listener: Listener, data: PythonData | None, dry_run: bool
) -> Result:
    return OfflineDistillation(*_prepare(settings, listener, data), listener).run(dry_run)


def _prepare(
    settings: DistillSettings, listener: Listener, data: PythonData | None
) -> tuple[Plan, list[Contribution], list[Record]]:
    if not METHODS.load(settings.federation.method).sends_sums:
        raise InputError("--contributions hold sums, which only --method sums combines. Leave --method out.")
    for name in _OF_A_DIVISION:
        if settings.origin(name) == GIVEN or (name == "client_dirs" and data and data.clients):
            raise InputError(f"With --contributions, each file is a site. Leave {flag_name(name)} out.")
    check_settings(settings, ignore)
    files = _read(settings.transport.contributions, settings.transport.max_upload)
    check_settings(settings := _settings_from(settings, files), listener)
    backbones = [load_backbone(name) for name in settings.network.backbone or [SCATTERING]]
    _check_backbones(files, backbones)
    dataset, places = _dataset(settings, files, listener, data)
    uploads = [_aligned(file, own, dataset, backbones) for file, own in zip(files, places, strict=True)]
    if repeat := _duplicates(files, [Record(upload.parts).digest() for upload in uploads]):
        raise InputError(f"{repeat} hold the same sums, which would count twice. Give only one.")
    sizes = [max(round(float(file.sums["0/examples"])), 1) for file in files]
    return plan_for(settings, dataset, [], sizes, listener), files, uploads


def _read(paths: Sequence[Path], max_upload: float) -> list[Contribution]:
    """In the order of their sites, so that the order of the flags does not matter."""
    for path in paths:
        if path.is_file() and path.stat().st_size > max_upload * MB:
            raise InputError(f"{path} exceeds --max-upload {max_upload:g}. Is it the right file?")
    first, *others = files = list(map(Contribution.read, paths))
    for file in others:
        for (mine, said), (theirs, other) in zip(_terms(file), _terms(first), strict=True):
            if mine != theirs:
                raise InputError(
                    f"{file.path} was made with {said}, and {first.path} with {other}, so their sums do not "
                    "add up. Have the sites use the same, or leave one out."
                )
    names = [file.header.site.casefold() for file in files]
    origins = [file.header.origin or file.header.site for file in files]
    if repeat := _duplicates(files, names) or _duplicates(files, origins):
        raise InputError(
            f"{repeat} are from the same site, which would count twice. Give only the newer or, if they are "
            "two sites, have one write its file again with its own --name and --state."
        )
    return sorted(files, key=lambda file: file.header.site)


def _terms(file: Contribution) -> list[tuple[object, str]]:
    """What all files must share, each with its words."""
    header = file.header
    return [
        (header.privacy is None, "--epsilon" if header.privacy else "--no-privacy"),
        ([one.digest for one in header.backbones], " and ".join(map(_described, header.backbones))),
        (header.side, f"--res {header.side}"),
    ]


def _described(backbone: BackboneId) -> str:
    return printable(f"the backbone {backbone.label} (SHA-256 {backbone.digest[:12]}…)")


def _duplicates(files: list[Contribution], keys: list[str]) -> str:
    """The first two files that have one key."""
    seen: dict[str, Contribution] = {}
    for file, key in zip(files, keys, strict=True):
        if (first := seen.setdefault(key, file)) is not file:
            return f"{first.path} and {file.path}"
    return ""


def _settings_from(settings: DistillSettings, files: list[Contribution]) -> DistillSettings:
    """The settings again, with what the files decide, and the defaults that follow from that."""
    first, asked = files[0], settings.privacy
    if settings.data.res != first.header.side and not settings.origin("res").startswith(DEFAULT):
        raise InputError(f"{first.path} was made with --res {first.header.side}. Leave --res out.")
    if asked.epsilon is not None:
        _check_guarantees(files, asked.epsilon, asked.delta if settings.origin("delta") == GIVEN else 1)
    decided: dict[str, Any] = {"res": first.header.side, "nworkers": len(files)}
    if guarantees := [file.header.privacy for file in files if file.header.privacy]:
        decided |= {name: max(getattr(one, name) for one in guarantees) for name in ("epsilon", "delta")}
    if not settings.network.backbone and [one.label for one in first.header.backbones] != [SCATTERING]:
        decided["backbone"] = [_trusted_name(one, first.path) for one in first.header.backbones]
    layers: dict[str, Layer] = {}
    for name in settings.fields():
        if not (origin := settings.origin(name)).startswith(DEFAULT):
            layers.setdefault(origin, Layer(origin, {}))[name] = getattr(settings, name)
    allowed = named_code(settings.flat())
    return DistillSettings.resolve(*layers.values(), Layer("the contributions", decided), plugins=allowed)


def _check_guarantees(files: list[Contribution], epsilon: float, delta: float) -> None:
    for file in files:
        if not (has := file.header.privacy) or has.epsilon > epsilon or has.delta > delta:
            promise = f"ε = {has.epsilon:g} at δ = {has.delta:g}" if has else "no privacy"
            raise InputError(
                f"{file.path} has {promise}, which a server cannot improve. Leave it out, or --epsilon."
            )


def _trusted_name(wanted: BackboneId, path: Path) -> str:
    """A file can name no folder to read, and no stranger's model to fetch."""
    name = wanted.label
    if HUB_ID.fullmatch(name) and not Path(name).exists():
        try:
            cached = isinstance(huggingface_hub.try_to_load_from_cache(name, WEIGHTS), str)
        except ValueError:
            cached = False
        if cached or name.partition("/")[0] in PUBLISHERS:
            return name
    raise InputError(
        f"{path} was made with {_described(wanted)}, which is not loaded on a file's word. "
        "Name it, or your copy of it, with --backbone."
    )


def _check_backbones(files: list[Contribution], backbones: list[Backbone]) -> None:
    digests, wanted = _terms(files[0])[1]
    if digests != [one.digest for one in backbones]:
        own = " and ".join(_described(BackboneId(label=one.name, digest=one.digest)) for one in backbones)
        raise InputError(f"{files[0].path} was made with {wanted}, not {own}. Name the same with --backbone.")
    for file in files:
        header = file.header
        shape, noised = (CHANNELS, header.side, header.side), header.privacy is not None
        expected = {
            f"{k}/{name}": form
            for k, backbone in enumerate(backbones)
            for name, form in sum_forms(backbone, shape, len(header.classes), noised).items()
        }
        if forms(file.sums) != expected or not all(x.isfinite().all() for x in file.sums.values()):
            raise damaged(file.path)


def _dataset(
    settings: DistillSettings, files: list[Contribution], listener: Listener, data: PythonData | None
) -> tuple[Dataset, list[list[int]]]:
    """Any test data, under the classes of all files and its own; and the places of each file's classes."""
    # A noised mean image cannot tell whether the images were grey.
    images = [file.sums["0/images"] for file in files if not file.header.privacy]
    colour = any(x.diff(dim=1).abs().max() > 1e-4 for x in images)
    if tested := bool(data or settings.data.data_path or settings.data.dataset):
        dataset = load_test_data(settings.data, listener, (), data)
        dataset = dataset.in_colour() if colour else dataset
    else:
        listener(Notice("There is no test data, so nothing is scored. --data-path TEST gives some."))
        dataset = _no_data(settings, CHANNELS if colour or not images else 1, files[0].header.side)

    lists = [dataset.classes, *(file.header.classes for file in files)]
    spelling = common_spellings(lists, listener)
    named = [[spelling[name] for name in names] for names in lists]
    union = set(spelling.values())
    classes = next((names for names in named if len(names) == len(union)), None) or in_order(union)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"The files hold {len(classes):,} classes in all, and a run needs from 2 to {MAX_CLASSES:,}. "
            "Check that every site's file is given."
        )
    holders = Counter(name for names in named for name in set(names))
    for file, names in zip(files, named[1:], strict=True):
        if len(files) > 1 and (alone := [repr(name) for name in names if holders[name] == 1]):
            listener(Notice(f"Only site {file.header.site} has {some(alone)}. Classes match by name."))
    index = {name: place for place, name in enumerate(classes)}
    own, *places = ([index[name] for name in names] for names in named)

    def relabelled(split: Split) -> Split:
        return replace(split, labels=torch.tensor(own, dtype=torch.int64)[split.labels])

    test, nothing = relabelled(dataset.test), np.zeros(0, np.int64)
    if tested:
        check_coverage(classes, np.concatenate(places), test.labels.numpy(), listener)
    return replace(
        dataset,
        classes=tuple(classes),
        validation=dataset.validation and relabelled(dataset.validation),
        test=test,
        generator_classes=dataset.generator_classes if tuple(classes) == dataset.classes else None,
        sites=tuple(Site(file.header.site, nothing, nothing) for file in files),
    ), places


def _no_data(settings: DistillSettings, channels: int, side: int) -> Dataset:
    empty = Split(torch.zeros(0, channels, side, side, dtype=torch.uint8), torch.zeros(0, dtype=torch.int64))
    levels = Source.mean * channels, Source.std * channels
    prepared = f"Images of {side}×{side}, as each site prepared them."
    return Dataset(
        "contributions", (), empty, None, empty, *levels, bool(settings.data.flip), prepared, StoredImages()
    )


def _aligned(file: Contribution, places: list[int], dataset: Dataset, backbones: list[Backbone]) -> Record:
    """The upload of a client that has the run's classes and channels. Those that it lacks are zero."""
    header, by_backbone = file.header, []
    shape, noised = (CHANNELS, header.side, header.side), header.privacy is not None
    for k, backbone in enumerate(backbones):
        one, two = (sum_forms(backbone, shape, classes, noised) for classes in (1, 2))
        sums = {name: file.sums[f"{k}/{name}"] for name in one}
        for name in (name for name in one if one[name] != two[name]):
            rows = sums[name].new_zeros(len(dataset.classes), *sums[name].shape[1:])
            sums[name] = rows.index_add(0, torch.tensor(places), sums[name])
        if len(dataset.mean) == 1:
            sums["images"] = sums["images"].mean(1, keepdim=True)
        by_backbone.append(sums)
    return sum_record(by_backbone, [places[label] for label in header.withheld])
