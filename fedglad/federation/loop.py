"""The round loop, which every method and engine share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

import torch

from fedglad.core.errors import RunError
from fedglad.core.meter import Meter
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.events import Listener, Notice, ignore
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.clients import CANNOT_PAY
from fedglad.federation.context import Context
from fedglad.federation.engines.base import Engine
from fedglad.federation.messages import Exchange, Request, Upload
from fedglad.federation.methods.base import Method, Round
from fedglad.federation.outliers import outliers
from fedglad.federation.state import ServerState
from fedglad.federation.validation import LeftOut, UploadValidator
from fedglad.training.examples import Examples

MOST_NAMED = 20


@dataclass(frozen=True)
class Absence:
    round: int
    client: int
    name: str
    reason: str


@dataclass(frozen=True)
class Outcome:
    """A finished round, from which a run can continue."""

    number: int
    state: ServerState
    clients: list[int]
    """Those that answered."""
    upload_bytes: int
    total_upload_bytes: int = 0
    absences: list[Absence] = field(default_factory=list)
    """Of this round and all before it."""

    def record(self) -> Record:
        values = {
            "round": self.number,
            "clients": self.clients,
            "upload_bytes": [self.upload_bytes, self.total_upload_bytes],
            "absences": [asdict(absence) for absence in self.absences],
        }
        return self.state.record() | Record(values=values)

    @staticmethod
    def of(record: Record, context: Context) -> "Outcome":
        values, tiles = record.values, context.settings.synthesis.tiles
        state = ServerState.of(record, tiles, context.compute.device)
        sent, total = values["upload_bytes"]
        absences = [Absence(**absence) for absence in values["absences"]]
        return Outcome(values["round"], state, values["clients"], sent, total, absences)


def run_rounds(
    method: Method,
    engine: Engine,
    checkpoints: Checkpoints,
    meters: Sequence[Meter],
    after: Outcome | None = None,
    listener: Listener = ignore,
    validation: Examples | None = None,
) -> Iterator[Outcome]:
    """Run a round for each meter, and yield it once its checkpoint is on disk."""
    context, validator = method.context, UploadValidator(method)
    last = after or Outcome(0, method.start(), [], 0)
    for number, meter in enumerate(meters, start=last.number + 1):
        asked = sample_clients(
            len(context.client_sizes), method.fraction(number), context.seed.at("sample", number)
        )
        needed = quorum(context.settings.transport.quorum, len(asked))
        cohort = _Cohort(engine, validator, listener, number, asked, needed)
        this = Round(number, cohort.ask, context.seed.at("server", number), meter, validation, cohort.tell)
        try:
            state = method.server(last.state, this)
        except _NobodyCanPay:
            state = last.state
        total, absences = last.total_upload_bytes + cohort.upload_bytes, last.absences + cohort.absences
        record = Outcome(number, state, cohort.clients, cohort.upload_bytes, total, absences).record().dense()
        checkpoints.commit(number, record)
        last = Outcome.of(record, context)  # as a resumed run would have it
        yield last


def sample_clients(count: int, fraction: float, seed: Seed) -> list[int]:
    asked = max(round(fraction * count), 1)
    return sorted(torch.randperm(count, generator=seed.generator())[:asked].tolist())


def quorum(fraction: float, asked: int) -> int:
    return max(math.ceil(fraction * asked - 1e-9), 1)


class _NobodyCanPay(Exception):
    """The round is passed over. Stopping would not help: budget never comes back."""


@dataclass
class _Cohort:
    """One round's clients, as the server reaches them. One that fails is not asked again in that round."""

    engine: Engine
    validator: UploadValidator
    listener: Listener
    round: int
    clients: list[int]
    quorum: int
    turn: int = field(default=0, init=False)
    upload_bytes: int = field(default=0, init=False)
    absences: list[Absence] = field(default_factory=list, init=False)

    def ask(self, exchange: Exchange, content: Record, meter: Meter) -> list[Upload]:
        self.turn += 1
        context, request = self.validator.context, Request(self.round, exchange, content, self.turn)
        uploads, answers = [], self.engine.exchange(request, self.clients, meter)
        for client, answer in zip(self.clients, answers, strict=True):
            try:
                if isinstance(answer, LeftOut):
                    raise answer
                self.validator.check(request, answer)
            except LeftOut as reason:
                self._leave_out(client, str(reason))
            else:
                content = answer.to(context.compute.device)
                uploads.append(Upload(client, context.client_sizes[client], content))
        for client, why in (far_out := outliers(request, uploads)).items():
            self._leave_out(client, why)
        uploads = [upload for upload in uploads if upload.client not in far_out]
        self.upload_bytes += sum(upload.content.nbytes for upload in uploads)
        self.clients = [upload.client for upload in uploads]
        spent = sum(one.reason == CANNOT_PAY for one in self.absences)
        if not uploads and spent == len(self.absences):
            raise _NobodyCanPay
        if len(uploads) < max(self.quorum - spent, 1):
            named = "".join(f"\n  {one.name}: {one.reason}" for one in self.absences[:MOST_NAMED])
            raise RunError(
                f"Round {self.round} is below its quorum: {len(uploads)} answered, and --quorum needs "
                f"{self.quorum}. Mend the cause or lower --quorum, then continue with --resume.{named}"
            )
        return uploads

    def tell(self, client: int, text: str) -> None:
        self.listener(Notice(f"Round {self.round}: {self.engine.name(client)} {text}."))

    def _leave_out(self, client: int, reason: str) -> None:
        self.absences.append(absence := Absence(self.round, client, self.engine.name(client), reason))
        self.listener(Notice(f"Round {self.round}: left out {absence.name}: {reason}."))
