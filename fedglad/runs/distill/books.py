"""What a run keeps so that it can continue: settings, fingerprints, checkpoints and privacy ledgers."""

import contextlib
import math
import shutil
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from fedglad.config import migration
from fedglad.config.files import read_config, write_config
from fedglad.core.errors import InputError
from fedglad.core.files import read_json, write_json
from fedglad.core.records import Record
from fedglad.data.partition import save_partition
from fedglad.events import Listener, Notice
from fedglad.federation import private
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.clients import ErrorLog
from fedglad.federation.journal import Journal
from fedglad.federation.loop import Outcome
from fedglad.federation.state import Origin
from fedglad.privacy.data import is_scored_on_own_data
from fedglad.privacy.ledger import Account, Ledger
from fedglad.runs.distill.plan import Plan
from fedglad.runs.distill.restoring import restored_outcome
from fedglad.runs.folder import FORMAT, RunFolder
from fedglad.runs.identity import check_continuation, differences, fingerprints
from fedglad.runs.schemas import Summary, checked

ACCOUNT = "run"


class Books:
    def __init__(self, plan: Plan, folder: RunFolder, listener: Listener) -> None:
        self.plan, self.settings, self.folder, self.listener = plan, plan.settings, folder, listener
        self.private = self.settings.privacy.epsilon is not None
        self.checkpoints = Checkpoints(folder.checkpoints, self.settings.output.force_save, listener)
        self.restored: Outcome | None = None
        self.withholds_scores = self.private and is_scored_on_own_data(plan.dataset)
        if self.private:
            folder.make_outside()
        self._controls = Checkpoints(folder.place("checkpoints", self.private), True, listener)
        self._fingerprints = folder.place("fingerprints.json", self.private)
        self._releases = folder.checkpoints / "releases"
        self._finished_rounds: set[int] = set()
        """Those behind a finished result, which stands until a newer one replaces it."""
        self.accounts: list[Account] = []
        """Each client's, in a private run."""
        self._logging_error = threading.Lock()

    def open(self, tell: Listener) -> bool:
        """Start or restore the run. False if it is finished. A refused or finished run is left as it is."""
        if not self.folder.config.is_file():
            self._begin()
            return True
        planned = check_continuation(self.folder.config, self.settings, tell)
        if self.folder.summary.is_file():
            summary = checked(self.folder.read_summary(), Summary, self.folder.summary)
            self._finished_rounds = {
                summary["rounds"],
                *(summary["synthetic_set"] or {}).get("rounds", ()),
            }
        finished = self.settings.federation.rounds == max(self._finished_rounds, default=0)
        if self._fingerprints.is_file() or not finished:
            self._check_data(tell)
        if finished:
            if self.settings.federation.rounds != planned:  # an extension is called off
                write_config(self.folder.config, self.settings)
            tell(Notice(f"{self.folder.path} is finished already. These are its stored results."))
            return False
        self.accounts = [ledger.account(ACCOUNT) for ledger in self._ledgers()]
        if self.plan.method.distils and migration.is_old(read_config(self.folder.config)):
            method = f"today's --objective {self.settings.fitting.objective}"
            self.listener(
                Notice(f"This run began under release 0.1.0's method. Any further rounds use {method}.")
            )
        self._continue()
        return True

    def privacy(self) -> dict[str, Any] | None:
        return private.privacy_summary(self.settings, self.accounts) if self.private else None

    @cached_property
    def journals(self) -> list[Journal]:
        return [Journal(one, self._releases / f"client_{k:05d}") for k, one in enumerate(self.accounts)]

    @property
    def log_error(self) -> ErrorLog | None:
        """An error's text can tell of a client's data, so a private run keeps it apart."""
        return self._note_error if self.private else None

    def pin(self, latest: Outcome, best: list[Origin]) -> None:
        """Keep the checkpoints that hold the latents of the best set and the latest, if they are few."""
        origins = best + latest.state.origins if self.settings.federation.pool == "last" else best[-1:]
        self.checkpoints.pinned = {origin.round for origin in origins} | self._finished_rounds

    def evaluation(self, job: Record, work: Callable[[], Record]) -> Record:
        real = job.values["real"] or self.withholds_scores
        return (self._controls if real else self.checkpoints).evaluation(job.digest(), work)

    def close(self, last: Outcome, best: list[Origin]) -> None:
        """Delete what a finished run no longer needs."""
        self._finished_rounds = set()
        self.pin(last, best)
        self.checkpoints.prune(last.number)
        shutil.rmtree(self._releases, ignore_errors=True)
        self.checkpoints.forget_evaluations()
        self._controls.forget_evaluations()
        with contextlib.suppress(OSError):
            self._controls.folder.rmdir()

    def _begin(self) -> None:
        """config.toml comes last: until it is there, nothing has run, and the folder can be started again."""
        plan = self.plan
        self.folder.remove_scratch()
        for client, ledger in enumerate(self._ledgers()):
            self.accounts.append(ledger.declare(ACCOUNT, private.client_mechanisms(plan.context, client)))
        found = {"data": fingerprints(plan.dataset, self.settings), "threads": torch.get_num_threads()}
        write_json(self._fingerprints, {"format": FORMAT} | found)
        if plan.clients:
            table = self.folder.place("partition.json", self.private)
            save_partition(table, plan.dataset, plan.clients, self.settings.data)
        write_config(self.folder.config, self.settings)

    def _continue(self) -> None:
        self.folder.remove_scratch()
        self.folder.rewind_log(math.inf)  # so that no notice is joined to a torn line
        if (record := self.checkpoints.restore()) is not None:
            self.restored = restored_outcome(record, self.plan.method, self.folder.path)
        done = self.restored.number if self.restored else 0
        if self.settings.federation.rounds < (least := max([done, *self._finished_rounds])):
            back = (
                f", or {max(self._finished_rounds)} for the finished result" if self._finished_rounds else ""
            )
            raise InputError(
                f"{self.folder.path} has done {least} rounds, so --rounds cannot be "
                f"{self.settings.federation.rounds}. "
                f"Give {least} or more{back}."
            )
        write_config(self.folder.config, self.settings)
        self.folder.rewind_log(done)
        self.listener(
            Notice(
                f"Resuming {self.folder.path}: {done} of {self.settings.federation.rounds} rounds are done."
            )
        )

    def _check_data(self, tell: Listener) -> None:
        if self.private and not self._fingerprints.is_file():
            raise InputError(
                f"Cannot resume {self.folder.path} without {self._fingerprints}, which tells whether the "
                "data is the same. A private run's two folders move together: put that one back."
            )
        then = read_json(self._fingerprints, FORMAT)
        if changed := differences(then.get("data", {}), fingerprints(self.plan.dataset, self.settings)):
            raise InputError(
                f"Cannot resume {self.folder.path}: its {' and '.join(changed)} changed since it began. "
                "Restore the files that it read, or start a new run."
            )
        if then.get("threads") != torch.get_num_threads() and self.plan.context.compute.device.type == "cpu":
            tell(
                Notice(
                    f"The run began on {then.get('threads')} threads, so its result may differ by rounding."
                )
            )

    def _ledgers(self) -> list[Ledger]:
        clients = range(len(self.plan.context.client_sizes) if self.private else 0)
        return [Ledger(self.folder.ledgers / f"client_{client:05d}.json") for client in clients]

    def _note_error(self, text: str) -> str:
        with self._logging_error, (self.folder.outside / "errors.log").open("a", encoding="utf-8") as file:
            file.write(text + "\n")
        return f"the cause is in {self.folder.outside.name}/errors.log"
