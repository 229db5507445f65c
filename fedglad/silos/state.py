"""What a site keeps from run to run: its ledger, the ceiling on it, and its stored replies."""

from pathlib import Path

from fedglad.config.silo import SiloSettings
from fedglad.core.errors import InputError
from fedglad.core.files import read_json, write_json
from fedglad.events import Listener, Notice
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.journal import Journal
from fedglad.privacy.ledger import Account, Ceiling, Ledger

FORMAT = 1
_OPENING = "opening"
"""An account with no mechanisms. It fixes the ceiling, and its absence shows that the ledger was lost."""


class SiteState:
    def __init__(self, settings: SiloSettings, listener: Listener) -> None:
        self.folder, self._listener = settings.state_folder, listener
        ceiling = None if settings.epsilon is None else Ceiling.at(settings.epsilon, settings.delta)
        self.ledger, policy = Ledger(self.folder / "ledger.json", ceiling), self.folder / "policy.json"
        if policy.exists():
            self.ledger.account(_OPENING)
            if ceiling is None and (epsilon := read_json(policy, FORMAT).get("epsilon")):
                raise InputError(
                    f"{self.folder} has a ceiling, which cannot be lifted. Give --epsilon {epsilon} again, "
                    "or, for other data, another --state."
                )
        self.ledger.declare(_OPENING, {})
        write_json(policy, {"format": FORMAT, "epsilon": settings.epsilon})
        if ceiling and any(self.folder.glob("runs/*-plain")):
            listener(Notice("This silo has served runs without privacy. The ceiling cannot cover those."))

    def checkpoints(self, run: str, private: bool) -> Checkpoints:
        """A private run never starts from what a plain one kept, whatever the server calls it."""
        return Checkpoints(self._run(run, private), False, self._listener)

    def journal(self, account: Account) -> Journal:
        return Journal(account, self._run(account.run, private=True) / "releases")

    @property
    def work(self) -> Path:
        return self.folder / "work"

    def _run(self, run: str, private: bool) -> Path:
        return self.folder / "runs" / f"{run}-{'private' if private else 'plain'}"
