"""A client's turn, wherever it runs, and which of its failures are its own."""

import errno
import json
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path

from fedglad.core.compute import is_out_of_memory
from fedglad.core.errors import InputError, RunError
from fedglad.core.meter import Meter
from fedglad.core.records import Record
from fedglad.distillation.private_source import PrivateSource
from fedglad.federation.messages import Request
from fedglad.federation.methods.base import Method, Turn
from fedglad.federation.patience import NEARBY_SECONDS, Overdue, Patience, PutOff
from fedglad.federation.private import LocalData, PrivateData
from fedglad.federation.validation import LeftOut, UploadValidator
from fedglad.privacy.ledger import BudgetExhausted

ErrorLog = Callable[[str], str]
"""Keeps a text that must not travel, and says where it is."""

CANNOT_PAY = "it cannot pay: its privacy budget is spent"


class ClientHalf:
    """Runs a method's client half. A bad upload is stopped here too, before it is stored or sent."""

    def __init__(self, method: Method, may_put_off: bool = False) -> None:
        self.method, self.context, self._validator = method, method.context, UploadValidator(method)
        self._patience = Patience(self.context.settings.transport.deadline, NEARBY_SECONDS, may_put_off)

    def take_turn(
        self, request: Request, client: int, data: LocalData, meter: Meter, state: Record
    ) -> tuple[Record, Record]:
        """The upload and the new state, or LeftOut."""
        if self.context.settings.privacy.epsilon is not None and not request.exchange.kept:
            raise InputError(f"The exchange {request.exchange.name!r} is not kept, so it cannot be private.")
        own = data.in_turn(request) if isinstance(data, PrivateData) else data
        turn = Turn(request, client, own, state, self.context.client_seed(request.round, client), meter)
        wait = self._patience.start(request, self.context.client_name(client), len(own), meter.listener)
        try:
            upload, state = self.context.compute.watching(partial(self.method.client, turn), wait.check)
            self._validator.check(request, upload)
            if isinstance(own, PrivateSource):
                own.forfeit_rest()
            wait.answered()
        except Overdue as error:
            raise overdue(error) from None
        except BudgetExhausted as error:
            raise LeftOut(CANNOT_PAY, shareable=True) from error
        except Exception as error:
            if isinstance(error, LeftOut | PutOff) or _stops_the_run(error):
                raise
            raise LeftOut(_describe(error)) from error
        # The server gets the same values whether or not they have been on a disk or a wire.
        return Record(upload.parts, json.loads(json.dumps(upload.values))).dense(), state


def overdue(error: Overdue) -> LeftOut:
    return LeftOut(str(error), shareable=True)


def redacted(absence: LeftOut, who: str, log_error: ErrorLog | None) -> LeftOut:
    """The absence as the server may hear it. It has no traceback, which would hold the client's tensors."""
    if log_error is None or absence.shareable:
        return LeftOut(str(absence))
    return LeftOut(f"it failed; {log_error(f'{who}: {absence}')}")


def is_full_disk(error: BaseException | None) -> bool:
    """Libraries wrap the system's error in their own, so the whole chain is searched."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return True
        error = error.__cause__ or error.__context__
    return False


def _stops_the_run(error: Exception) -> bool:
    """Wrong settings, and a lack of memory or disk, are the fault of no one client."""
    return isinstance(error, InputError | CancelledError) or is_full_disk(error) or is_out_of_memory(error)


def _describe(error: Exception) -> str:
    text = str(error).partition("\n")[0][:300]
    if isinstance(error, RunError):
        return f"it failed: {text.removesuffix('.')}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"it crashed with {type(error).__name__}: {text} ({Path(place.filename).name}, line {place.lineno})"
    )
