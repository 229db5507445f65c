"""What has been spent of one dataset's privacy, on disk. Every charge is synced before it returns."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, NonNegativeInt, ValidationError

from fedglad.core.errors import InputError, RunError
from fedglad.core.files import MAX_JSON_BYTES, check_format, read_text, write_json
from fedglad.privacy.accounting import epsilon_of
from fedglad.privacy.mechanism import ORDERS, Mechanism, check_budget, conversion

FORMAT = 1
_LOCK_SECONDS = 60


class BudgetExhausted(RunError):
    """A release cannot be paid for. Nothing was charged, and nothing may be measured."""


@dataclass(frozen=True)
class Ceiling:
    """A limit on all runs together: a Rényi filter (Feldman and Zrnic, 2021).

    It holds even if each run is chosen after seeing the last. The price is a looser bound than a run's own,
    so a ceiling of ε admits a run of about 0.9 ε, and less if that run's noise multiplier is below 1.
    """

    epsilon: float
    delta: float
    order: int

    def __post_init__(self) -> None:
        check_budget(self.epsilon, self.delta)
        if not ORDERS[0] <= self.order <= ORDERS[-1]:
            raise InputError(f"A ceiling's Rényi order must be from 2 to {ORDERS[-1]}, not {self.order}.")

    @classmethod
    def at(cls, epsilon: float, delta: float) -> "Ceiling":
        """With the order that admits the most Gaussian releases. It follows from ε and δ alone."""
        check_budget(epsilon, delta)
        return cls(
            epsilon, delta, max(ORDERS, key=lambda order: (epsilon - conversion(order, delta)) / order)
        )

    def reached_by(self, mechanisms: list[Mechanism]) -> float:
        """The ε that the filter sees in these releases."""
        return sum(one.renyi_cost(self.order) for one in mechanisms) + conversion(self.order, self.delta)

    def room(self, spent: list[Mechanism]) -> float:
        """The largest ε of further releases without sampling that it admits, rounded down."""
        if (left := self.epsilon - self.reached_by(spent)) < 1e-12:
            return 0.0
        most = epsilon_of([Mechanism(1.0, math.sqrt(self.order / (2 * left)), 1)], self.delta)
        return math.floor(100 * most) / 100


class _Entry(BaseModel):
    declared: Mechanism
    charged: NonNegativeInt = 0
    unused: dict[str, NonNegativeInt] = {}
    """Charges, by their tickets, whose results have not been stored, and so were seen by nobody."""

    @property
    def spent(self) -> Mechanism:
        return replace(self.declared, count=self.charged)


class _State(BaseModel):
    ceiling: Ceiling | None = None
    runs: dict[str, dict[str, _Entry]] = {}

    def spent(self) -> list[Mechanism]:
        return [entry.spent for entries in self.runs.values() for entry in entries.values()]


@dataclass(frozen=True)
class Ledger:
    """It keeps nothing in memory, so any threads and processes can share its file."""

    path: Path
    ceiling: Ceiling | None = None
    """Stored by the first declaration. From then on it binds every run, and cannot change."""

    def declare(self, run: str, mechanisms: Mapping[str, Mechanism]) -> "Account":
        """Fix all that a run may release. Declaring the same again changes nothing."""
        with self._open() as state:
            if self.ceiling and state.ceiling and state.ceiling != self.ceiling:
                raise InputError(
                    f"{self.path} has a ceiling of ε = {state.ceiling.epsilon:g} at δ = "
                    f"{state.ceiling.delta:g}, which cannot change. Give the same one."
                )
            state.ceiling = state.ceiling or self.ceiling
            if run not in state.runs:
                self._check_ceiling(state, list(mechanisms.values()))
                state.runs[run] = {name: _Entry(declared=one) for name, one in mechanisms.items()}
            elif {name: entry.declared for name, entry in state.runs[run].items()} != dict(mechanisms):
                raise InputError(
                    f"{self.path} holds other mechanisms for this run, and a private run cannot change "
                    "them. Restore its settings, or start a new run."
                )
            self._write(state)
        return Account(self, run)

    def account(self, run: str) -> "Account":
        """The account of a run that has declared. A resumed run uses this, so that loss is noticed."""
        with self._open() as state:
            self._entries(state, run)
        return Account(self, run)

    def history(self) -> dict[str, dict[str, Mechanism]]:
        """What each run has spent, by the names that it declared."""
        with self._open() as state:
            return {
                run: {name: entry.spent for name, entry in entries.items()}
                for run, entries in state.runs.items()
            }

    def epsilon(self, delta: float) -> float:
        """The ε of all runs together, if none was chosen in the light of another. A ceiling needs no if."""
        return epsilon_of((one for spent in self.history().values() for one in spent.values()), delta)

    def _entries(self, state: _State, run: str) -> dict[str, _Entry]:
        if run not in state.runs:
            raise InputError(
                f"The privacy ledger {self.path} is missing, or has no record of this run. Restore it: "
                "without it, the budget spent is unknown."
            )
        return state.runs[run]

    def _check_ceiling(self, state: _State, more: list[Mechanism]) -> None:
        if (
            state.ceiling
            and (reached := state.ceiling.reached_by(state.spent() + more)) > state.ceiling.epsilon
        ):
            raise BudgetExhausted(
                f"This would take {self.path} to ε = {reached:.3g} by its Rényi filter, past its ceiling of "
                f"{state.ceiling.epsilon:g}. Ask for a smaller ε, or use other data."
            )

    @contextmanager
    def _open(self) -> Iterator[_State]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            path = self.path.resolve()  # every link to a ledger must take the same lock
            with FileLock(path.with_name(f"{path.name}.lock"), timeout=_LOCK_SECONDS):
                yield self._read() if path.exists() else _State()
        except Timeout:
            raise RunError(
                f"Another process has held {self.path} for a minute. Stop it, and retry."
            ) from None
        except OSError as error:
            raise RunError(f"Cannot keep the privacy ledger {self.path}: {error.strerror}.") from error

    def _read(self) -> _State:
        try:
            content = json.loads(read_text(self.path, MAX_JSON_BYTES))
            version, checksum = content.pop("format"), content.pop("checksum")
        except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
            raise self._damaged() from None
        check_format(self.path, version, FORMAT)
        if checksum != _checksum(content):
            raise self._damaged()
        try:
            return _State.model_validate(content)
        except ValidationError:
            raise self._damaged() from None

    def _damaged(self) -> InputError:
        return InputError(
            f"The privacy ledger {self.path} is damaged or was edited, so the budget spent is unknown. "
            "Restore its latest copy: a new ledger would forget what was released."
        )

    def _write(self, state: _State) -> None:
        content, path = state.model_dump(mode="json"), self.path.resolve()
        write_json(path, {"format": FORMAT, **content, "checksum": _checksum(content)})
        if os.name == "posix":  # the rename must outlast a power cut too
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


@dataclass(frozen=True)
class Account:
    """One run's part of a ledger."""

    ledger: Ledger
    run: str

    def charge(self, name: str, times: int = 1, ticket: str | None = None) -> Mechanism:
        """Pay for `times` releases before making them. The result says how to sample and noise them.

        A charge with a `ticket` is made once, however often it is asked for, until that is used.
        """
        with self.ledger._open() as state:
            entry = self.ledger._entries(state, self.run).get(name)
            if entry and ticket in entry.unused:
                return replace(entry.declared, count=entry.unused[ticket])
            left = entry.declared.count - entry.charged if entry else 0
            if entry is None or times > left:
                raise BudgetExhausted(
                    f"The privacy budget is spent: {times} releases of {name} are needed, and the run has "
                    f"{left} left. More would need a new run, whose ε adds to this one's."
                )
            self.ledger._check_ceiling(state, [replace(entry.declared, count=times)])
            entry.charged += times
            if ticket is not None:
                entry.unused[ticket] = times
            self.ledger._write(state)
        return replace(entry.declared, count=times)

    def holds(self, name: str, ticket: str) -> bool:
        return ticket in self._entries()[name].unused

    def use(self, name: str, ticket: str) -> None:
        """From now on, the same ticket is charged anew."""
        with self.ledger._open() as state:
            if self.ledger._entries(state, self.run)[name].unused.pop(ticket, None) is not None:
                self.ledger._write(state)

    def declared(self) -> dict[str, Mechanism]:
        return {name: entry.declared for name, entry in self._entries().items()}

    def spent(self) -> dict[str, Mechanism]:
        return {name: entry.spent for name, entry in self._entries().items()}

    def epsilon(self, delta: float) -> float:
        return epsilon_of(self.spent().values(), delta)

    def _entries(self) -> dict[str, _Entry]:
        with self.ledger._open() as state:
            return self.ledger._entries(state, self.run)


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
