"""What a private run keeps for each client: its ledger, and the releases of its present turn."""

import shutil
import threading
from collections.abc import Sequence
from typing import Any

from fedglad.federation import private
from fedglad.federation.context import Context
from fedglad.privacy.journal import Journal
from fedglad.privacy.ledger import Ledger
from fedglad.privacy.mechanism import Mechanism
from fedglad.runs.folder import RunFolder

ACCOUNT = "run"


class ClientLedgers:
    """Empty for a run that is not private."""

    def __init__(
        self, context: Context, folder: RunFolder, new: bool, spent: Sequence[dict[str, Mechanism]] = ()
    ) -> None:
        """Clients that have `spent` their budget already, on a file, are charged at once."""
        self._context, self._folder, self._releases = context, folder, folder.checkpoints / "releases"
        is_private = context.settings.privacy.epsilon is not None
        names = [f"client_{client:05d}" for client in range(len(context.client_sizes) * is_private)]
        ledgers = [Ledger(folder.ledgers / f"{name}.json") for name in names]
        self.accounts = [
            ledger.declare(ACCOUNT, spent[client] if spent else private.client_mechanisms(context, client))
            if new
            else ledger.account(ACCOUNT)
            for client, ledger in enumerate(ledgers)
        ]
        for account in self.accounts if spent else ():
            for name, declared in account.declared().items():
                account.charge(name, declared.count - account.spent()[name].count)
        self.journals = [
            Journal(one, self._releases / name) for one, name in zip(self.accounts, names, strict=True)
        ]
        self.log_error = self._note_error if is_private else None
        """An error's text can tell of a client's data, so a private run keeps it apart."""
        self._noting = threading.Lock()

    def summary(self) -> dict[str, Any] | None:
        return private.privacy_summary(self._context.settings, self.accounts) if self.accounts else None

    def forget_releases(self) -> None:
        shutil.rmtree(self._releases, ignore_errors=True)

    def _note_error(self, text: str) -> str:
        with self._noting, (self._folder.outside / "errors.log").open("a", encoding="utf-8") as file:
            file.write(text + "\n")
        return f"the cause is in {self._folder.outside.name}/errors.log"
