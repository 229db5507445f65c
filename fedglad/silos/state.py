"""What a site keeps from run to run: its data, its ledger, the ceiling on it, and its stored replies."""

import secrets
from pathlib import Path

from fedglad.config.data import DataSettings
from fedglad.config.silo import SiteSettings
from fedglad.core.errors import InputError
from fedglad.core.files import read_json, write_json
from fedglad.data.dataset import Dataset
from fedglad.data.loading import load_training_data
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener, Notice
from fedglad.federation.checkpoints import Checkpoints
from fedglad.privacy.data import check_delta_for, check_whole, check_window
from fedglad.privacy.journal import Journal
from fedglad.privacy.ledger import Account, Ceiling, Ledger
from fedglad.silos.processes import OWNER_ONLY

FORMAT = 1
_OPENING = "opening"
"""An account with no mechanisms. It fixes the ceiling, and its absence shows that the ledger was lost."""
SIZE_FACTOR = 2


class SiteState:
    """It refuses settings that its folder rules out, and writes nothing until `open`."""

    def __init__(self, settings: SiteSettings, listener: Listener) -> None:
        self.folder, self._listener = settings.state_folder, listener
        ceiling = None if settings.epsilon is None else Ceiling.at(settings.epsilon, settings.delta)
        self.ledger, self._policy = Ledger(self.folder / "ledger.json", ceiling), self.folder / "policy.json"
        stored = read_json(self._policy, FORMAT) if self._policy.exists() else {}
        if stored:
            self.ledger.account(_OPENING)
        if (epsilon := stored.get("epsilon")) not in (None, settings.epsilon):
            raise InputError(
                f"{self.folder} has a ceiling, which cannot {'change' if ceiling else 'be lifted'}. "
                f"Give --epsilon {epsilon} again, or, for other data, another --state."
            )
        self.token = str(stored.get("token") or secrets.token_hex(16))
        """Tells this folder from every other, and says nothing of the data."""
        if ceiling and any(self.folder.glob("runs/*-plain")):
            listener(Notice("This site has sent data without privacy. The ceiling cannot cover that."))

    def open(self) -> None:
        self.folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        self.ledger.declare(_OPENING, {})
        epsilon = self.ledger.ceiling and self.ledger.ceiling.epsilon
        write_json(self._policy, {"format": FORMAT, "epsilon": epsilon, "token": self.token})

    def checkpoints(self, run: str, private: bool) -> Checkpoints:
        """A private run never starts from what a plain one kept, whatever the server calls it."""
        return Checkpoints(self.folder_of(run, private), False, self._listener)

    def journal(self, account: Account) -> Journal:
        return Journal(account, self.folder_of(account.run, private=True) / "releases")

    @property
    def work(self) -> Path:
        return self.folder / "work"

    def folder_of(self, run: str, private: bool) -> Path:
        return self.folder / "runs" / f"{run}-{'private' if private else 'plain'}"


def read_data(
    settings: SiteSettings,
    private: bool,
    listener: Listener,
    data: PythonData | None = None,
    stated_size: int | None = None,
) -> Dataset:
    if settings.data.data_path is None and data is None:
        raise InputError("A site needs its data. Give --data-path PATH.")
    reading = DataSettings.resolve(settings.data.flat())
    dataset = load_training_data(reading, listener, settings.classes, private, data)
    if private:
        check_whole(dataset)
        check_window(dataset, settings.data.window)
    size = len(dataset.train)
    if stated_size and not size / SIZE_FACTOR <= stated_size <= size * SIZE_FACTOR:
        raise InputError(
            f"--examples {stated_size:,} is far from this site's {size:,} images, and would give it "
            f"the wrong weight in every average. State a round number within a factor of {SIZE_FACTOR}."
        )
    if settings.epsilon is not None and not (settings.state_folder / "ledger.json").exists():
        check_delta_for(stated_size or size, settings.delta)  # a ceiling that is stored cannot change
    return dataset
