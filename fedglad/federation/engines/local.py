"""Every client in this process."""

from collections.abc import Sequence
from functools import partial

from fedglad.core.meter import Meter
from fedglad.core.records import Record
from fedglad.distillation.source import Source
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.clients import ClientHalf, ErrorLog, redacted
from fedglad.federation.engines.base import Answer, Engine
from fedglad.federation.messages import Request
from fedglad.federation.methods.base import Method
from fedglad.federation.patience import PutOff
from fedglad.federation.private import LocalData
from fedglad.federation.validation import LeftOut


class LocalEngine(Engine):
    """Idle clients keep their state on disk, so memory follows the jobs that run and not the clients."""

    kind = "local"

    def __init__(
        self,
        method: Method,
        sources: Sequence[LocalData],
        checkpoints: Checkpoints,
        log_error: ErrorLog | None = None,
    ) -> None:
        self.half, self.context, self.sources = ClientHalf(method, may_put_off=True), method.context, sources
        self.checkpoints, self.log_error = checkpoints, log_error

    def name(self, client: int) -> str:
        return self.context.client_name(client)

    def exchange(self, request: Request, clients: list[int], meter: Meter) -> list[Answer]:
        key = request.record().digest() if request.exchange.kept else ""
        sizes = [self.context.client_sizes[client] for client in clients]
        meters, answers = dict(zip(clients, meter.split(sizes), strict=True)), dict[int, Answer]()
        deadline = self.context.settings.transport.deadline  # it would count a whole stack against its first
        if self.context.compute.stacks and self.processes == 1 and not deadline:
            plain = {k: source for k in clients if isinstance(source := self.sources[k], Source)}
            self.half.method.expect(request, plain)
        while waiting := [client for client in clients if client not in answers]:
            tasks = [partial(self._answer, request, key, client, meters[client]) for client in waiting]
            costs = [self.context.client_sizes[client] for client in waiting]
            given = zip(waiting, self.context.compute.run(tasks, costs, self.processes), strict=True)
            answers |= {client: answer for client, answer in given if answer is not None}
        return [answers[client] for client in clients]

    def take_turn(self, request: Request, client: int, meter: Meter, state: Record) -> tuple[Record, Record]:
        return self.half.take_turn(request, client, self.sources[client], meter, state)

    def _answer(self, request: Request, key: str, client: int, meter: Meter) -> Answer | None:
        """None if the client is put off until the others have answered."""
        try:
            answer: Answer = self.checkpoints.answer(
                request, key, client, partial(self.take_turn, request, client, meter)
            )
        except PutOff:
            return None
        except LeftOut as absence:
            answer = redacted(absence, f"Round {request.round}, {self.name(client)}", self.log_error)
        meter.fill()
        return answer
