"""A private client's releases, each paid for before it is measured and stored before it is used.

So an interrupted turn costs no budget. When it is taken again, stored releases are replayed. One that was cut
off before it was stored reached nobody, and is measured again on the payment that it had.
"""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from fedglad.core.errors import InputError, RunError
from fedglad.core.records import DamagedRecord, Record, Tensors
from fedglad.privacy.ledger import Account
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.secret import Secret

RELEASE = "release"


class Journal:
    """It holds one turn. Only records cross its methods, so a client in another process can call them."""

    def __init__(self, account: Account, folder: Path) -> None:
        self._account, self._folder = account, folder
        self._storing = threading.Lock()

    def open(self, turn: str) -> Record:
        """Forget other turns. Returns the mechanisms that the run has declared."""
        for path in self._folder.glob("*.safetensors"):
            if not path.name.startswith(turn):
                path.unlink(missing_ok=True)
        return Record(values={name: asdict(one) for name, one in self._account.declared().items()})

    def begin(self, turn: str, ticket: str, name: str, times: int) -> Record:
        """The stored release. Failing that, the mechanism paid for: fewer `times` if no more are left."""
        with suppress(FileNotFoundError, DamagedRecord):
            stored = Record.load(self._path(turn, ticket))
            self._account.use(name, ticket)
            return stored
        left = self._account.declared()[name].count - self._account.spent()[name].count
        return Record(values=asdict(self._account.charge(name, min(times, max(left, 1)), ticket)))

    def end(self, turn: str, ticket: str, name: str, result: Record) -> Record:
        """Store what `begin` paid for, and return it. A failure's empty result only uses the payment up."""
        with self._storing:
            if not self._account.holds(name, ticket):  # an attempt that was given up got here first
                return Record.load(self._path(turn, ticket))
            if result.parts:
                result.save(self._path(turn, ticket))
            self._account.use(name, ticket)
        return result

    def _path(self, turn: str, ticket: str) -> Path:
        return self._folder / f"{turn}-{ticket}.safetensors"


class TurnReleases:
    """Those of one attempt at the request that has this digest."""

    def __init__(self, journal: Journal, request: str, secret: Secret) -> None:
        self._journal, self._turn, self._so_far, self.secret = journal, request[:16], request, secret
        self.declared = {name: Mechanism(**one) for name, one in journal.open(self._turn).values.items()}
        self.made = Counter[str]()
        """How many of each this turn has asked for."""

    def noised(self, name: str, total: Callable[[], Tensor], bound: float) -> tuple[Tensor, float]:
        """A sum that one example moves by at most `bound`, with noise, and that noise's multiplier.

        `total` is over a lot at the mechanism's rate, and the result stands for all the examples.
        """

        def measure(paid: Mechanism) -> Tensors:
            return {"sum": self.secret.noised(total(), paid.noise_multiplier * bound) / paid.rate}

        (released,) = self.once(name, 1, measure).values()
        return released, self.declared[name].noise_multiplier

    def once(self, name: str, times: int, measure: Callable[[Mechanism], Tensors]) -> Tensors:
        """The result of `measure`, given what was paid for: now, or before an interruption."""
        if name not in self.declared:
            raise InputError(f"The method asks for {name}, which are not among its `demands`. Declare them.")
        # A query follows from the request and the releases before it, so together they name it.
        ticket = hashlib.sha256(f"{self._so_far} {name}".encode()).hexdigest()[:32]
        result = self._journal.begin(self._turn, ticket, name, times)
        if not result.parts:
            try:
                result = Record({RELEASE: measure(Mechanism(**result.values))})
            except RunError:  # divergence depends on the noise, so trying again would choose among noisings
                self._journal.end(self._turn, ticket, name, Record())
                raise
            result = self._journal.end(self._turn, ticket, name, result)
        self._so_far = ticket + result.digest()
        self.made[name] += times
        return result.parts[RELEASE]
