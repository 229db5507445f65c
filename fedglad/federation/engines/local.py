"""Every client in this process."""

from collections.abc import Sequence
from functools import partial

from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.clients import ClientHalf, Confide, discreetly
from fedglad.federation.engines.base import Answer, Engine
from fedglad.federation.messages import Record, Request
from fedglad.federation.methods.base import Method
from fedglad.federation.private import Holding
from fedglad.federation.validation import LeftOut
from fedglad.meter import Meter


class LocalEngine(Engine):
    """Idle clients keep their state on disk, so memory follows the jobs that run and not the clients."""

    kind = "local"

    def __init__(
        self,
        method: Method,
        sources: Sequence[Holding],
        checkpoints: Checkpoints,
        confide: Confide | None = None,
    ) -> None:
        self.half, self.context, self.sources = ClientHalf(method), method.context, sources
        self.checkpoints, self.confide = checkpoints, confide

    def exchange(self, request: Request, clients: list[int], meter: Meter) -> list[Answer]:
        key = request.record().digest() if request.exchange.kept else ""
        sizes = [self.context.client_sizes[client] for client in clients]
        tasks = [
            partial(self._answer, request, key, client, part)
            for client, part in zip(clients, meter.split(sizes), strict=True)
        ]
        return self.context.compute.run(tasks, sizes, self.processes)

    def take_turn(self, request: Request, client: int, meter: Meter, state: Record) -> tuple[Record, Record]:
        return self.half.take_turn(request, client, self.sources[client], meter, state)

    def _answer(self, request: Request, key: str, client: int, meter: Meter) -> Answer:
        try:
            answer: Answer = self.checkpoints.answer(
                request, key, client, partial(self.take_turn, request, client, meter)
            )
        except LeftOut as absence:
            answer = discreetly(absence, f"Round {request.round}, {self.name(client)}", self.confide)
        meter.fill()
        return answer
