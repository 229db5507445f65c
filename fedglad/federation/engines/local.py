"""Every client in this process."""

from collections.abc import Sequence
from functools import partial

from fedglad.distillation.source import Source
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.messages import Request, Upload
from fedglad.federation.methods.base import Method, Turn
from fedglad.meter import Meter


class LocalEngine:
    """Idle clients keep their state on disk, so memory follows the jobs that run and not the clients."""

    def __init__(self, method: Method, sources: Sequence[Source], checkpoints: Checkpoints) -> None:
        self.method, self.sources, self.checkpoints = method, sources, checkpoints

    def exchange(self, request: Request, clients: list[int], meter: Meter) -> list[Upload]:
        sizes = [len(self.sources[client]) for client in clients]
        tasks = [partial(self._turn, request, *job) for job in zip(clients, meter.split(sizes), strict=True)]
        return self.method.context.compute.run(tasks, sizes)

    def _turn(self, request: Request, client: int, meter: Meter) -> Upload:
        data, seed = self.sources[client], self.method.context.seed.at("client", request.round, client)
        before = self.checkpoints.load_client(client)
        content, after = self.method.client(Turn(request, client, data, before, seed, meter))
        if after is not before and after.parts:
            self.checkpoints.save_client(client, request.round, after)
        return Upload(client, len(data), content)
