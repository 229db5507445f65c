"""Clients and evaluations spread over the ranks of torch.distributed.

Rank 0 keeps every file. A client's state travels with its job, and its journal is kept by message, so the
other ranks need no shared disk. The costliest job goes first, to whichever rank has room.
"""

import itertools
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch

from fedglad.core.compute import Compute, is_out_of_memory
from fedglad.core.errors import FedgladError, RunError
from fedglad.core.meter import UNWATCHED, Meter
from fedglad.core.records import Record
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.clients import ClientHalf, ErrorLog, overdue
from fedglad.federation.engines.link import POLL_SECONDS, Closed, Link
from fedglad.federation.engines.local import LocalEngine
from fedglad.federation.messages import Request
from fedglad.federation.methods.base import Method
from fedglad.federation.patience import DISTANT_SECONDS, Overdue, Patience
from fedglad.federation.private import LocalData
from fedglad.federation.validation import LeftOut
from fedglad.privacy.journal import Journal
from fedglad.privacy.ledger import BudgetExhausted

CONTROL, JOBS, _SILENT = 0, 1, 2
"""Channels. Each job is answered on a new one."""
GRACE_SECONDS = 30
"""A rank enforces --deadline itself. One that is silent for this much longer gets no more work."""


class TorchrunEngine(LocalEngine):
    """Rank 0's side."""

    kind = "torchrun"

    def __init__(
        self,
        method: Method,
        sources: Sequence[LocalData],
        checkpoints: Checkpoints,
        log_error: ErrorLog | None,
        journals: Sequence[Journal],
        links: Sequence[Link],
    ) -> None:
        super().__init__(method, sources, checkpoints, log_error)
        self.processes = 1 + len(links)
        self._journals, self._links = journals, {link.rank: link for link in links}
        self._patience = Patience(self.context.settings.transport.deadline, DISTANT_SECONDS)
        self._channels = itertools.count(_SILENT + 1)
        self._free: queue.PriorityQueue[tuple[int, int]] = queue.PriorityQueue()
        for place in itertools.product(range(self.context.compute.jobs), range(self.processes)):
            self._free.put(place)

    def take_turn(self, request: Request, client: int, meter: Meter, state: Record) -> tuple[Record, Record]:
        try:
            with self._place() as link:
                if link is None:
                    return super().take_turn(request, client, meter, state)
                job = request.record().under("request") | state.under("state")
                job |= Record(values={"client": client})
                size = self.context.client_sizes[client]
                wait = self._patience.start(request, self.name(client), size, meter.listener)
                answer = self._ask(link, job, partial(wait.check, grace=GRACE_SECONDS))
                wait.answered()
        except Overdue as error:
            raise overdue(error) from None
        return answer.section("upload").to(self.context.compute.device), answer.section("state")

    def evaluate(self, job: Record, here: Callable[[], Record]) -> Record:
        with self._place() as link:
            return here() if link is None else self._ask(link, job.under("trial")).section("scores")

    @contextmanager
    def _place(self) -> Iterator[Link | None]:
        """The link to a rank that has room for a job, or None for this one."""
        place = None
        while place is None:
            self.context.compute.stop_if_abandoned()
            with suppress(queue.Empty):
                place = self._free.get(timeout=POLL_SECONDS)
        try:
            yield self._links.get(place[1])
        except Overdue:
            place = None
            raise
        finally:
            if place is not None:
                self._free.put(place)

    def _ask(self, link: Link, job: Record, check: Callable[[], None] = lambda: None) -> Record:
        channel = next(self._channels)

        def while_waiting() -> None:
            self.context.compute.stop_if_abandoned()
            check()

        link.send(JOBS, job | Record(values={"channel": channel, "threads": torch.get_num_threads()}))
        while "call" in (values := (answer := link.receive(channel, while_waiting)).values):
            link.send(channel, _call_journal(self._journals[job.values["client"]], answer))
        link.forget(channel)
        if "left out" in values:
            raise LeftOut(*values["left out"])
        if "error" in values:
            raise (MemoryError if values["memory"] else RunError)(f"On rank {link.rank}: {values['error']}")
        return answer


class Worker:
    """Every other rank's side."""

    def __init__(
        self,
        method: Method,
        source: Callable[[int, Journal], LocalData],
        run_trial: Callable[[Record], Record],
        link: Link,
    ) -> None:
        self._half, self._compute = ClientHalf(method), method.context.compute
        self._source, self._run_trial, self._link = source, run_trial, link
        self._threads = torch.get_num_threads()

    def serve(self) -> None:
        """Until rank 0 closes the link. Waiting on a silent channel notices that even in mid-job."""
        watch = partial(self._link.receive, _SILENT, self._compute.stop_if_abandoned)
        tasks: list[Callable[[], Record]] = [watch, *[self._take_jobs] * self._compute.jobs]
        with suppress(Closed):
            self._compute.run(tasks, [1] * len(tasks), processes=2)

    def _take_jobs(self) -> Record:
        while True:
            job = self._link.receive(JOBS, self._compute.stop_if_abandoned)
            torch.set_num_threads(min(job.values["threads"], self._threads))  # as rank 0 would, to the bit
            try:
                answer = self._do(job)
            except LeftOut as absence:
                answer = Record(values={"left out": [str(absence), absence.shareable]})
            except Exception as error:
                if not (isinstance(error, FedgladError) or is_out_of_memory(error)):
                    raise
                answer = Record(values={"error": str(error), "memory": is_out_of_memory(error)})
            self._link.send(job.values["channel"], answer)
            self._link.forget(job.values["channel"])

    def _do(self, job: Record) -> Record:
        if "trial" in job.values:
            return self._run_trial(job.section("trial")).under("scores")
        client, request = job.values["client"], Request.of(job.section("request").to(self._compute.device))
        data = self._source(client, _DistantJournal(self._link, job.values["channel"], self._compute))
        upload, state = self._half.take_turn(request, client, data, UNWATCHED, job.section("state"))
        return upload.under("upload") | state.under("state")


class _DistantJournal(Journal):
    """Rank 0 has synced a charge or a release to its disk by the time that it answers."""

    def __init__(self, link: Link, channel: int, compute: Compute) -> None:
        self._link, self._channel, self._compute = link, channel, compute

    def open(self, turn: str) -> Record:
        return self._call(Record(), "open", turn)

    def begin(self, turn: str, ticket: str, name: str, times: int) -> Record:
        return self._call(Record(), "begin", turn, ticket, name, times)

    def end(self, turn: str, ticket: str, name: str, result: Record) -> Record:
        return self._call(result, "end", turn, ticket, name)

    def _call(self, result: Record, *call: object) -> Record:
        self._link.send(self._channel, result.under("result") | Record(values={"call": call}))
        answer = self._link.receive(self._channel, self._compute.stop_if_abandoned)
        if "refused" in answer.values:
            raise BudgetExhausted(answer.values["refused"])
        return answer.section("answer")


def _call_journal(journal: Journal, message: Record) -> Record:
    """Carry out a `_DistantJournal`'s call."""
    name, *arguments = message.values["call"]
    calls: dict[str, Callable[..., Record]] = {
        "open": journal.open,
        "begin": journal.begin,
        "end": partial(journal.end, result=message.section("result")),
    }
    try:
        return calls[name](*arguments).under("answer")
    except BudgetExhausted as error:
        return Record(values={"refused": str(error)})
