"""The ledgers that a private training pays into: its own, and those of its blocks."""

import re
import secrets
from pathlib import Path
from typing import Any

import platformdirs

from fedglad.config.classify import ClassifySettings
from fedglad.core.errors import InputError
from fedglad.privacy.ledger import Ceiling, Ledger
from fedglad.privacy.mechanism import Mechanism
from fedglad.training.tasks.plan import TrainingPlan

WEIGHTS = "weights"

_BLOCK = re.compile(r"block-\d+-of-(\d+)-in-(\d+)\.json")


class Budget:
    def __init__(self, plan: TrainingPlan[ClassifySettings], mechanism: Mechanism) -> None:
        """Enter a new run in its blocks' ledgers, unless one could not pay. An old one keeps its noise."""
        if plan.earlier:
            ledger = _own_ledger(plan.earlier)
            own = ledger.account(next(reversed(ledger.history()), ""))
            self._run, self.mechanism = own.run, own.declared()[WEIGHTS]
        else:
            self._run, self.mechanism = secrets.token_hex(8), mechanism
        self._blocks = {
            block: one.account(self._run) if plan.earlier else one.declare(self._run, {WEIGHTS: mechanism})
            for block, one in _block_ledgers(plan).items()
        }

    def enter(self, folder: Path) -> None:
        """Open the run's own ledger. No step can be charged before this."""
        self._all = [
            *self._blocks.values(),
            _own_ledger(folder).declare(self._run, {WEIGHTS: self.mechanism}),
        ]

    def charge_step(self) -> None:
        for account in self._all:
            account.charge(WEIGHTS)

    def steps_paid(self, taken: int) -> int:
        """At least the steps that a checkpoint has `taken`: more, if some were lost after it."""
        counts = [account.spent()[WEIGHTS].count for account in self._all]
        if min(counts) < taken:
            raise InputError(
                f"The ledger {self._all[counts.index(min(counts))].ledger.path} has {min(counts)} steps, "
                f"and the run has taken {taken}. It is an older copy: restore the latest."
            )
        for account, count in zip(self._all, counts, strict=True):
            if behind := max(counts) - count:  # the run died between one ledger and the next
                account.charge(WEIGHTS, behind)
        return max(counts)

    def describe_blocks(self, delta: float) -> list[dict[str, Any]]:
        """What all jobs together have spent of each block."""
        return [
            {"block": block, "epsilon": account.ledger.epsilon(delta), "ledger": str(account.ledger.path)}
            for block, account in self._blocks.items()
        ]


def _own_ledger(folder: Path) -> Ledger:
    return Ledger(folder / "ledgers" / "run.json")


def _block_ledgers(plan: TrainingPlan[ClassifySettings]) -> dict[int, Ledger]:
    settings = plan.settings
    if not (settings.data.blocks or settings.ledgers or settings.ceiling):
        return {}
    # Not the cache, which people delete, nor the working folder, which differs from job to job.
    root = settings.ledgers or Path(platformdirs.user_data_dir("fedglad")) / "ledgers"
    folder = root / (re.sub(r"\W+", "-", plan.dataset.name.lower())[:60].strip("-") or "data")
    blocks, count = settings.data.blocks or 1, len(plan.training)
    for match in filter(None, (_BLOCK.fullmatch(path.name) for path in folder.glob("*.json"))):
        if tuple(map(int, match.groups())) != (blocks, count):
            raise InputError(
                f"The ledgers in {folder} count {int(match[2]):,} examples in {match[1]} blocks. This job "
                f"has {count:,} in {blocks}, which would overlap them. Give the same --blocks and --holdout "
                "or, if this is other data, another --ledgers."
            )
    ceiling = Ceiling.at(settings.ceiling, settings.privacy.delta) if settings.ceiling else None
    return {
        block: Ledger(folder / f"block-{block}-of-{blocks}-in-{count}.json", ceiling)
        for block in settings.data.chosen_blocks
    }
