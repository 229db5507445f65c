"""A classifier's training by DP-SGD: its noise, its lots, and what it has spent."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fedglad.config.classify import ClassifySettings
from fedglad.core.errors import InputError
from fedglad.core.records import Record
from fedglad.events import Listener
from fedglad.privacy.accounting import Demand, calibrate, epsilon_of
from fedglad.privacy.data import check_delta_for, check_whole, check_window
from fedglad.privacy.layers import check_apart
from fedglad.privacy.sgd import DpSgd
from fedglad.training.tasks.budget import WEIGHTS, Budget
from fedglad.training.tasks.classifier import Classification
from fedglad.training.tasks.plan import TrainingPlan


def classification(plan: TrainingPlan[ClassifySettings], listener: Listener) -> Classification:
    """The task, private or not as the settings ask."""
    return (PrivateClassification if plan.settings.privacy.epsilon else Classification)(plan, listener)


class PrivateClassification(Classification):
    _budget: Budget | None = None
    """None if the run gives no guarantee."""
    _steps = _lost_steps = _newly_lost = 0

    def enter(self, folder: Path) -> None:
        if self._budget:
            self._budget.enter(folder)

    def continue_from(self, step: int) -> int:
        """Steps that were paid for after the checkpoint are not taken again."""
        self._steps = self._budget.steps_paid(step) if self._budget else step
        self._newly_lost = self._steps - step
        self._lost_steps += self._newly_lost
        return self._steps

    def notices(self) -> Iterator[str]:
        settings, mechanism = self.settings, self._sgd.mechanism
        if lost := self._newly_lost:
            yield f"{lost:,} later steps were paid for and lost. The run skips them, to keep its ε."
        yield (
            f"Lots at q = {mechanism.rate:.4g}, clipped to {settings.privacy.max_grad_norm:g}, with noise "
            f"multiplier {mechanism.noise_multiplier:.4g}."
        )
        if settings.no_guarantee:
            yield f"This run gives NO guarantee, and no ledger counts it: {settings.no_guarantee}."

    def measure(self, steps_done: int) -> dict[str, Any]:
        return super().measure(steps_done) | {"epsilon": self._epsilon()}

    def state(self) -> Record:
        accountant = [asdict(replace(self._sgd.mechanism, count=self._steps))]
        return super().state() | Record(values={"lost_steps": self._lost_steps, "accountant": accountant})

    def restore(self, record: Record) -> None:
        super().restore(record)
        self._lost_steps = record.values["lost_steps"]

    def finish(self, folder: Path, figures: dict[str, Any]) -> dict[str, Any]:
        settings = self.settings
        privacy = {
            "guarantee": self._budget is not None,
            "no_guarantee_because": settings.no_guarantee,
            "epsilon": self._epsilon(),
            "delta": settings.privacy.delta,
            "mechanism": asdict(self._sgd.mechanism),
            "max_grad_norm": settings.privacy.max_grad_norm,
            "reduction": settings.reduction,
            "lost_steps": self._lost_steps,
            "blocks": self._budget.describe_blocks(settings.privacy.delta) if self._budget else [],
        }
        return super().finish(folder, figures) | {"privacy": privacy}

    def _dp_sgd(self) -> DpSgd:
        """Refuse what would void the guarantee, and only then enter the run in its blocks' ledgers."""
        plan, settings, privacy = self.plan, self.settings, self.settings.privacy
        if plan.synthetic:
            raise InputError(
                "--epsilon would protect the synthetic images, and not the real ones behind them. "
                "Leave it out: a set from `fedglad distill --epsilon` passes its guarantee on."
            )
        check_whole(plan.dataset)
        check_window(plan.dataset, settings.data.window)
        if not (plan.earlier or settings.no_guarantee):
            check_delta_for(len(plan.batches.members), privacy.delta)
        check_apart(self.network, plan.shape)

        assert privacy.epsilon is not None
        demands = {WEIGHTS: Demand(plan.batches.rate, plan.steps)}
        mechanism = calibrate(demands, privacy.epsilon, privacy.delta)[WEIGHTS]
        if not (settings.no_guarantee or plan.dry_run):
            self._budget = Budget(plan, mechanism)
            mechanism = self._budget.mechanism
        norm, at_once = privacy.max_grad_norm, privacy.max_physical_batch_size
        self._sgd = DpSgd(mechanism, len(plan.batches.rows), norm, at_once, reduction=settings.reduction)
        return self._sgd

    def _batch(self, step: int) -> Tensor:
        """A lot, once the ledgers have been charged for it."""
        if self._budget:
            self._budget.charge_step()
        self._steps, batches = step + 1, self.plan.batches
        if self.settings.seeded_batches:
            return batches.at(step)
        return batches.rows[self._sgd.secret.lot(len(batches.rows), self._sgd.mechanism.rate)]

    def _epsilon(self) -> float | None:
        spent = replace(self._sgd.mechanism, count=self._steps)
        return epsilon_of([spent], self.settings.privacy.delta) if self._budget else None
