"""A site with no connection: it measures its sums, against a silo's ledger, and writes them to a file."""

import hashlib
from contextlib import suppress
from pathlib import Path

from fedglad.config.silo import PLAIN_STEM, ContributeSettings
from fedglad.core.compute import Compute
from fedglad.core.errors import InputError
from fedglad.core.files import check_destination, claimed
from fedglad.core.records import Record
from fedglad.data.dataset import Dataset, Split
from fedglad.data.readers.python import PythonData
from fedglad.data.source import in_order
from fedglad.distillation.client_data import SMALLEST_CLUSTER, ClientData
from fedglad.distillation.source import Source
from fedglad.distillation.sums import noised_sums
from fedglad.events import Listener, Notice
from fedglad.federation.methods.sums import sum_demands, sum_record, withheld_text
from fedglad.models.backbones import load_backbone
from fedglad.models.names import SCATTERING, ModelSpec
from fedglad.privacy.accounting import calibrate
from fedglad.privacy.journal import TurnReleases
from fedglad.privacy.ledger import Ceiling
from fedglad.privacy.outlook import outlook
from fedglad.privacy.secret import Secret
from fedglad.runs import hardware
from fedglad.runs.identity import split_digest
from fedglad.runs.result import Result
from fedglad.silos.contribution import CHANNELS, LONGEST_NAME, Contribution, Guarantee, Header, is_site_name
from fedglad.silos.protocol import BackboneId
from fedglad.silos.state import SiteState, read_data
from fedglad.training.examples import Normalisation, RealExamples


def write_contribution(
    settings: ContributeSettings, listener: Listener, data: PythonData | None, dry_run: bool
) -> Result:
    settings.check_choice()
    out, compute = _destination(settings.out), Compute(hardware.choose_device(settings.device))
    site, names = _site_name(settings, out), settings.backbone or (SCATTERING,)
    guarantee, backbones = _guarantee(settings, len(names)), list(map(load_backbone, names))
    settings = settings.but(classes=tuple(in_order(set(settings.classes))))  # so that any order is one file
    dataset = read_data(settings, guarantee is not None, listener, data)
    train = Split(dataset.train.images.expand(-1, CHANNELS, -1, -1), dataset.train.labels)
    examples = RealExamples.of(train, Normalisation([0.0] * CHANNELS, [1.0] * CHANNELS, compute.device))
    classes, state = len(dataset.classes), SiteState(settings, listener)
    source = Source(examples, classes, compute)
    header = Header(
        site=site,
        origin=_origin(settings, state, site),
        classes=list(dataset.classes),
        withheld=[] if guarantee else _withheld(source, dataset, listener),
        side=train.images.shape[2],
        backbones=[BackboneId(label=ModelSpec(one.name).label, digest=one.digest) for one in backbones],
        privacy=guarantee,
    )
    summary = header.model_dump(mode="json")
    # The same data, asked the same, is one run, whose stored releases are replayed at no further cost.
    run = _digest(split_digest(train), header.classes, [one.digest for one in backbones], summary["privacy"])
    if guarantee:
        _check_budget(state, run, guarantee.epsilon)
        summary["outlook"] = outlook(
            guarantee.mechanisms, guarantee.delta, backbones[0].width, classes, [len(train)]
        )
        listener(Notice(f"From this site alone, {summary['outlook']}\nFour such sites halve the noise."))
    if dry_run:
        return Result(summary, out, header.classes)

    state.open()
    with claimed(
        state.folder_of(run, guarantee is not None), "It writes the same contribution: wait for it."
    ):
        if guarantee:
            journal = state.journal(state.ledger.declare(run, guarantee.mechanisms))
            releases = TurnReleases(journal, run, Secret())
            sums = [noised_sums(one, examples, classes, compute, releases.noised) for one in backbones]
        else:
            sums = [source.sums(one) for one in backbones]
    Contribution(out, header, sum_record(sums, header.withheld).parts["sums"]).write()
    return Result(summary, out, header.classes, files=[out])


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(list(values)).encode()).hexdigest()[:32]


def _origin(settings: ContributeSettings, state: SiteState, site: str) -> str:
    """A ledger guards one dataset. Without privacy, one state folder may serve the data of several paths."""
    path = settings.data.data_path
    return _digest(state.token, None if settings.privacy else str(path.resolve()) if path else site)


def _destination(out: Path | None) -> Path:
    if out is None:
        raise InputError("Name the file to write, with --out NAME.safetensors.")
    with suppress(InputError):
        return Contribution.read(out).path
    check_destination(out, "a contribution")
    return out


def _site_name(settings: ContributeSettings, out: Path) -> str:
    name, data = settings.name or out.stem, settings.data.data_path
    if not settings.name and name.lower() == PLAIN_STEM and data:  # as every other site's file may be called
        name = data.resolve().name if data.is_dir() else data.stem
    if not is_site_name(name):
        raise InputError(f"A site cannot be called {name!r}. Give a --name of up to {LONGEST_NAME} letters.")
    return name


def _guarantee(settings: ContributeSettings, backbones: int) -> Guarantee | None:
    if settings.epsilon is None:
        return None
    most = Ceiling.at(settings.epsilon, settings.delta).room([])
    if not 0 < (epsilon := settings.spend or most) <= most:
        raise InputError(
            f"A ceiling of --epsilon {settings.epsilon:g} admits one file of ε = {most:g} at most. "
            "Raise it, or give a smaller --spend."
        )
    mechanisms = calibrate(sum_demands(backbones), epsilon, settings.delta)
    return Guarantee(epsilon=epsilon, delta=settings.delta, mechanisms=mechanisms)


def _withheld(source: ClientData, dataset: Dataset, listener: Listener) -> list[int]:
    if max(source.class_totals().counts) < SMALLEST_CLUSTER:
        raise InputError(
            f"No class of {dataset.name} has {SMALLEST_CLUSTER} different images, and sums over fewer would "
            "reveal them. Add data."
        )
    if text := withheld_text(Record(values={"withheld": source.withheld()}), dataset.classes):
        listener(Notice(f"This site {text}."))
    return source.withheld()


def _check_budget(state: SiteState, run: str, epsilon: float) -> None:
    ledger = state.ledger
    history = ledger.history() if ledger.path.exists() else {}
    if run in history:
        if any(one.count for one in history[run].values()) and not state.folder_of(run, True).exists():
            raise InputError(
                f"This contribution was paid for, and its stored copy is gone from {state.folder}. Send the "
                "file that was written then or, to pay for a new one, give another --spend."
            )
        return
    assert ledger.ceiling
    if epsilon > (left := ledger.ceiling.room([one for spent in history.values() for one in spent.values()])):
        raise InputError(
            f"By the ledger in {state.folder}, earlier runs or files leave ε = {left:g} of the ceiling, and "
            f"this one needs {epsilon:g}. Only the same data and settings can be written again for free. "
            "Give a --spend that is left or, for another dataset, its own --state."
        )
