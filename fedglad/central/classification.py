"""The task of classifying: what one step is, what is measured, and what a checkpoint holds."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fedglad.central.plan import TrainingPlan
from fedglad.events import Listener
from fedglad.federation.messages import Record
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.sgd import DpSgd
from fedglad.seeds import Seed
from fedglad.training.inference import predict
from fedglad.training.stopwatch import Stopwatch
from fedglad.training.trainer import Recipe, Trainer

MILESTONE_DECAY = 0.1
MODEL = "model"


class Classification:
    def __init__(
        self, plan: TrainingPlan, mechanism: Mechanism | None, stopwatch: Stopwatch, listener: Listener
    ) -> None:
        self._plan, settings = plan, plan.settings
        self._recipe = Recipe(
            epochs=settings.epochs,
            batch_size=settings.batch_size,
            optimizer=settings.optimizer,
            lr=settings.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            cosine=settings.anneal,
            augmentation=settings.dsa_strategy,
            flip=plan.dataset.flip,
        )
        self._privacy = None
        if mechanism:
            self._privacy = DpSgd(
                mechanism,
                len(plan.batches.rows),
                settings.max_grad_norm,
                settings.max_physical_batch_size,
                reduction=settings.reduction,
            )
        self.network = plan.network(listener)
        self._trainer = Trainer(
            self.network,
            plan.training,
            self._recipe,
            plan.compute,
            privacy=self._privacy,
            stopwatch=stopwatch,
        )
        self._loss_sum: Tensor | float = 0.0
        self._loss_count = 0

    def rate(self, step: int) -> float:
        epoch = step // self._plan.batches.per_epoch
        passed = sum(milestone <= epoch for milestone in self._plan.settings.milestones)
        return self._recipe.rate(step, self._plan.steps) * MILESTONE_DECAY**passed

    def step(self, step: int) -> None:
        batches, settings = self._plan.batches, self._plan.settings
        if self._privacy and not settings.seeded_batches:
            rows = batches.rows[self._privacy.secret.lot(len(batches.rows), self._privacy.mechanism.rate)]
        else:
            rows = batches.at(step)
        loss = self._trainer.step(rows, self.rate(step), Seed(settings.seed).at("draws", step).generator())
        if loss is not None:
            self._loss_sum, self._loss_count = self._loss_sum + loss, self._loss_count + 1

    def measure(self) -> dict[str, Any]:
        """The mean training loss since the last call, unless it is private, and the held-out figures."""
        self._trainer.check_finite("--lr")
        figures: dict[str, Any] = {
            "loss": float(self._loss_sum / self._loss_count) if self._loss_count else None
        }
        self._loss_sum, self._loss_count = 0.0, 0
        for name, examples in self._plan.held_out.items():
            logits, labels = predict(
                self.network, examples, self._plan.settings.batch_test, self._plan.compute
            )
            loss = F.cross_entropy(logits, labels)
            figures[name] = {
                "accuracy": int((logits.argmax(1) == labels).sum()) / len(labels),
                "loss": float(loss) if loss.isfinite() else None,
            }
        self.network.train()
        return figures

    def state(self) -> Record:
        self._trainer.check_finite("--lr")
        moments = {
            f"optimizer/{index}": {name: x for name, x in tensors.items() if isinstance(x, Tensor)}
            for index, tensors in self._trainer.optimizer.state_dict()["state"].items()
        }
        values = {"loss": [float(self._loss_sum), self._loss_count]}
        return Record({MODEL: self.network.state_dict()} | moments, values)

    def restore(self, record: Record) -> None:
        self.network.load_state_dict(record.parts[MODEL])
        moments = {
            int(part.removeprefix("optimizer/")): {name: x.clone() for name, x in tensors.items()}
            for part, tensors in record.parts.items()
            if part != MODEL
        }
        optimizer = self._trainer.optimizer
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        self._loss_sum, self._loss_count = record.values["loss"]
