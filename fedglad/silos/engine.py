"""Clients that are silos."""

import time
from collections.abc import Sequence
from typing import Any

from fedglad.core.errors import InputError
from fedglad.core.meter import Meter
from fedglad.core.records import MAX_HEADER_BYTES, Record
from fedglad.events import Listener, Notice
from fedglad.federation.engines.base import Answer, Engine
from fedglad.federation.messages import Request
from fedglad.federation.patience import DISTANT_SECONDS, Patience
from fedglad.federation.validation import MB, LeftOut, check_size
from fedglad.privacy.ledger import Account
from fedglad.silos.hub import Hub
from fedglad.silos.protocol import Reply, Terms, printable

RECONNECT_SECONDS = 120
"""After the server starts, silos have this long to find it. Later, none that is offline is waited for."""
SCORING_SECONDS = 3600.0
LONGEST_TURN_SECONDS = 7 * 86400
"""Flower needs a time at which a message expires."""


class FlowerEngine(Engine):
    """A silo stores its reply, so a resumed run asks again at no cost."""

    kind = "flower"

    def __init__(
        self,
        hub: Hub,
        terms: Terms,
        silos: Sequence[str],
        accounts: Sequence[Account],
        patience: float = 0,
        held_out: str | None = None,
    ) -> None:
        self.hub, self.terms, self.silos, self.accounts = hub, terms, silos, accounts
        self.held_out = held_out
        self._patience = Patience(terms.settings["deadline"], DISTANT_SECONDS)
        self._patient_until = time.monotonic() + patience

    def name(self, client: int) -> str:
        return f"silo {self.silos[client]}"

    def exchange(self, request: Request, clients: list[int], meter: Meter) -> list[Answer]:
        settings, asked, tick = (
            self.terms.settings,
            request.record().under("request"),
            meter.ticker(len(clients)),
        )
        messages = {
            self.silos[client]: (self.terms.model_copy(update={"client": client}).record() | asked).encode()
            for client in clients
        }
        answers: dict[str, Answer] = {}
        waits = {
            self.silos[k]: self._patience.start(request, self.name(k), self.terms.sizes[k], meter.listener)
            for k in clients
        }
        seconds, offline = (
            settings["deadline"] or LONGEST_TURN_SECONDS,
            self._patient_until - time.monotonic(),
        )
        for silo, reply in self.hub.ask(messages, seconds, offline, lambda silo: waits[silo].check()):
            try:
                answers[silo] = self._upload(self.silos.index(silo), reply)
                waits[silo].answered()
            except LeftOut as absence:
                answers[silo] = absence
            tick()
        return [answers[silo] for silo in messages]

    def score(self, models: Record, listener: Listener) -> dict[str, dict[str, Any]]:
        """A held-out silo is sent the terms of an invitation. A private run has no account with it."""
        terms = {silo: self.terms.model_copy(update={"client": k}) for k, silo in enumerate(self.silos)}
        sites: dict[str, dict[str, Any]] = {silo: {"held_out": False} for silo in self.silos}
        if self.held_out is not None:
            sites[self.held_out] = {"held_out": True}
            terms |= {} if self.accounts else {self.held_out: self.terms.model_copy(update={"sizes": []})}
        messages = {silo: (own.record() | models.under("score")).encode() for silo, own in terms.items()}
        seconds, offline = (
            self.terms.settings["deadline"] or SCORING_SECONDS,
            self._patient_until - time.monotonic(),
        )
        for silo, message in self.hub.ask(messages, seconds, offline, lambda silo: None):
            try:
                reply, _ = read_reply(message, self.terms.settings["max_upload"])
                if reply.absence is not None:
                    raise LeftOut(printable(reply.absence))
                sites[silo] |= reply.model_dump()["scores"]
            except LeftOut as reason:
                listener(Notice(f"There are no scores from silo {silo}: {reason}."))
        return sites

    def _upload(self, client: int, message: bytes | LeftOut) -> Record:
        reply, upload = read_reply(message, self.terms.settings["max_upload"])
        if self.accounts:
            _mirror(self.accounts[client], reply.spent)
        if reply.absence is not None or upload is None:
            raise LeftOut(printable(reply.absence or "it sent no upload"))
        return upload


def read_reply(message: bytes | LeftOut, max_upload: float) -> tuple[Reply, Record | None]:
    if isinstance(message, LeftOut):
        raise message
    if len(message) > max_upload * MB + MAX_HEADER_BYTES:  # the round loop weighs the content exactly
        check_size(len(message), max_upload)
    try:
        record = Record.decode(message)
        upload = record.section("upload") if isinstance(record.values.get("upload"), dict) else None
        return Reply.model_validate(record.values["reply"]), upload
    except (InputError, LookupError, ValueError):
        raise LeftOut("its reply is damaged, or is not one of this fedglad's") from None


def _mirror(account: Account, reported: dict[str, int]) -> None:
    """Bring the server's copy of a silo's account up to date. It never falls, nor passes the run's budget."""
    declared = account.declared()
    for name, spent in account.spent().items():
        if (more := min(reported.get(name, 0), declared[name].count) - spent.count) > 0:
            account.charge(name, more)
