"""The round loop, which every method and engine share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from fedglad.errors import RunError
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.engines.base import Engine
from fedglad.federation.messages import Exchange, Record, Request, Upload
from fedglad.federation.methods.base import Method, Round
from fedglad.federation.state import ServerState
from fedglad.meter import Meter
from fedglad.seeds import Seed


@dataclass(frozen=True)
class Outcome:
    """A finished round."""

    number: int
    state: ServerState
    clients: list[int]
    upload_bytes: int


def run_rounds(
    method: Method, engine: Engine, checkpoints: Checkpoints, meters: Sequence[Meter]
) -> Iterator[Outcome]:
    """Run a round for each meter, and yield it once its checkpoint is on disk."""
    context, state = method.context, method.start()
    for number, meter in enumerate(meters, start=1):
        clients = sample_clients(
            len(context.client_sizes), context.settings.frac, context.seed.at("sample", number)
        )
        line = _Line(engine, number, clients)
        state = method.server(state, Round(number, line.ask, context.seed.at("server", number), meter))
        checkpoints.commit(number, state.record() | Record(values={"round": number}))
        yield Outcome(number, state, clients, line.upload_bytes)


def sample_clients(count: int, fraction: float, seed: Seed) -> list[int]:
    asked = max(round(fraction * count), 1)
    return sorted(torch.randperm(count, generator=seed.generator())[:asked].tolist())


@dataclass
class _Line:
    """The server's line to one round's clients. It holds them to what each exchange declares."""

    engine: Engine
    round: int
    clients: list[int]
    upload_bytes: int = field(default=0, init=False)

    def ask(self, exchange: Exchange, content: Record, meter: Meter) -> list[Upload]:
        uploads = self.engine.exchange(Request(self.round, exchange, content), self.clients, meter)
        for upload in uploads:
            if undeclared := upload.content.parts.keys() - exchange.uploads:
                raise RunError(
                    f"Client {upload.client} sent {', '.join(sorted(undeclared))}, which the exchange "
                    f"{exchange.name!r} does not declare. Declare it in the method, or stop sending it."
                )
            self.upload_bytes += upload.content.nbytes
        return uploads
