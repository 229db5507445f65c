"""The private side of a classifier's training: its noise, its lots, and what it has spent."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fedglad.config.classify import ClassifySettings
from fedglad.core.errors import InputError
from fedglad.core.records import Record
from fedglad.models.network import Network
from fedglad.privacy.accounting import Demand, calibrate, epsilon_of
from fedglad.privacy.data import check_delta_for, check_whole, check_window
from fedglad.privacy.layers import check_apart
from fedglad.privacy.sgd import DpSgd
from fedglad.training.tasks.budget import WEIGHTS, Budget
from fedglad.training.tasks.plan import TrainingPlan


class PrivateTraining:
    def __init__(self, plan: TrainingPlan[ClassifySettings], network: Network, epsilon: float) -> None:
        """Refuse what would void the guarantee, and only then enter the run in its blocks' ledgers."""
        self._plan, self._settings = plan, (settings := plan.settings)
        if plan.synthetic:
            raise InputError(
                "--epsilon would protect the synthetic images, and not the real ones behind them. "
                "Leave it out: a set from `fedglad distill --epsilon` passes its guarantee on."
            )
        check_whole(plan.dataset)
        check_window(plan.dataset, settings.data.window)
        if not (plan.earlier or settings.no_guarantee):
            check_delta_for(len(plan.batches.members), settings.privacy.delta)
        check_apart(network, plan.shape)

        demand = Demand(plan.batches.rate, plan.steps)
        mechanism = calibrate({WEIGHTS: demand}, epsilon, settings.privacy.delta)[WEIGHTS]
        self._budget = None
        if not (settings.no_guarantee or plan.dry_run):
            self._budget = Budget(plan, mechanism)
            mechanism = self._budget.mechanism
        norm, at_once = settings.privacy.max_grad_norm, settings.privacy.max_physical_batch_size
        self.sgd = DpSgd(mechanism, len(plan.batches.rows), norm, at_once, reduction=settings.reduction)
        self._steps = self._lost_steps = self._newly_lost = 0

    def enter(self, folder: Path) -> None:
        if self._budget:
            self._budget.enter(folder)

    def continue_from(self, step: int) -> int:
        """Steps that were paid for after the checkpoint are not taken again."""
        self._steps = self._budget.steps_paid(step) if self._budget else step
        self._newly_lost = self._steps - step
        self._lost_steps += self._newly_lost
        return self._steps

    def paid_lot(self, step: int) -> Tensor:
        """The rows of this step, once the ledgers have been charged for it."""
        if self._budget:
            self._budget.charge_step()
        self._steps, batches = step + 1, self._plan.batches
        if self._settings.seeded_batches:
            return batches.at(step)
        return batches.rows[self.sgd.secret.lot(len(batches.rows), self.sgd.mechanism.rate)]

    def epsilon(self) -> float | None:
        """What has been spent so far, if the run gives a guarantee."""
        if not self._budget:
            return None
        return epsilon_of([replace(self.sgd.mechanism, count=self._steps)], self._settings.privacy.delta)

    def state(self) -> Record:
        accountant = [asdict(replace(self.sgd.mechanism, count=self._steps))]
        return Record(values={"lost_steps": self._lost_steps, "accountant": accountant})

    def restore(self, record: Record) -> None:
        self._lost_steps = record.values["lost_steps"]

    def notices(self) -> Iterator[str]:
        settings, mechanism = self._settings, self.sgd.mechanism
        if lost := self._newly_lost:
            yield f"{lost:,} later steps were paid for and lost. The run skips them, to keep its ε."
        yield (
            f"Lots at q = {mechanism.rate:.4g}, clipped to {settings.privacy.max_grad_norm:g}, with noise "
            f"multiplier {mechanism.noise_multiplier:.4g}."
        )
        if settings.no_guarantee:
            yield f"This run gives NO guarantee, and no ledger counts it: {settings.no_guarantee}."

    def describe(self) -> dict[str, Any]:
        settings = self._settings
        return {
            "guarantee": self._budget is not None,
            "no_guarantee_because": settings.no_guarantee,
            "epsilon": self.epsilon(),
            "delta": settings.privacy.delta,
            "mechanism": asdict(self.sgd.mechanism),
            "max_grad_norm": settings.privacy.max_grad_norm,
            "reduction": settings.reduction,
            "lost_steps": self._lost_steps,
            "blocks": self._budget.describe_blocks(settings.privacy.delta) if self._budget else [],
        }
