"""The task of classifying: what one step is, what is measured, and what a checkpoint holds."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fedglad.config.classify import ClassifySettings
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.events import Listener, Notice
from fedglad.models.backbone_network import Pretrained
from fedglad.models.build import build_model
from fedglad.models.network import Network
from fedglad.privacy.gradients import Criterion
from fedglad.privacy.layers import repair
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import Examples, Normalisation
from fedglad.training.inference import predict
from fedglad.training.multilabel import attribute_accuracies, majority_accuracies, sigmoid_loss
from fedglad.training.tasks.base import Task
from fedglad.training.tasks.plan import TrainingPlan
from fedglad.training.tasks.private import PrivateTraining
from fedglad.training.tasks.state import RunningMeans, optimizer_state, restore_optimizer, save_weights
from fedglad.training.trainer import Recipe, Trainer

MILESTONE_DECAY = 0.1
MODEL = "model"
BACKBONE = "backbone"


def starting_network(plan: TrainingPlan[ClassifySettings], listener: Listener) -> Network:
    settings, draws = plan.settings, Seed(plan.settings.compute.seed).at("weights").generator()
    spec, levels = settings.network.spec(plan.shape[1]), Normalisation(plan.dataset.mean, plan.dataset.std)
    network = build_model(spec, plan.shape, len(plan.dataset.classes), draws, levels)
    if settings.privacy.epsilon is not None and (replaced := repair(network)):
        listener(Notice(f"Replaced {replaced} batch norms with group norms: DP cannot mix examples."))
    return network.to(plan.compute.device)


class Classification(Task[ClassifySettings]):
    file = "model.safetensors"

    def __init__(self, plan: TrainingPlan[ClassifySettings], listener: Listener) -> None:
        super().__init__(plan, listener)
        settings = plan.settings
        Augmentation.parse(settings.dsa_strategy, flip=True)  # refused before any ledger is touched
        plan.check_sparsity(settings.sparse)
        self.label = settings.network.spec(plan.shape[1]).label
        self.network = starting_network(plan, listener)
        self.warn_if_dense(settings.sparse, self.network, self.label, listener)
        self._recipe = Recipe(
            epochs=plan.epochs,
            batch_size=settings.batch_size,
            optimizer=settings.optimizer,
            lr=settings.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            cosine=settings.anneal,
            augmentation=settings.dsa_strategy,
            flip=plan.dataset.flip,
            sparsity=settings.sparse,
        )
        epsilon = settings.privacy.epsilon
        self._private = PrivateTraining(plan, self.network, epsilon) if epsilon else None
        self._criterion: Criterion = sigmoid_loss if plan.dataset.multi_label else F.cross_entropy
        self._trainer = Trainer(
            self.network,
            plan.training,
            self._recipe,
            plan.compute,
            criterion=self._criterion,
            privacy=self._private.sgd if self._private else None,
            stopwatch=self.stopwatch,
        )
        self._means = RunningMeans()

    def enter(self, folder: Path) -> None:
        if self._private:
            self._private.enter(folder)

    def continue_from(self, step: int) -> int:
        return self._private.continue_from(step) if self._private else step

    def notices(self) -> Iterable[str]:
        return self._private.notices() if self._private else ()

    def step(self, step: int) -> None:
        rows = self._private.paid_lot(step) if self._private else self.plan.batches.at(step)
        keep = self.plan.kept(self._recipe.sparsity, step)
        loss = self._trainer.step(rows, self._rate(step), self.seed.at("draws", step).generator(), keep)
        self._means.add(keep=keep)
        if loss is not None:
            self._means.add(loss=loss)

    def measure(self, steps_done: int) -> dict[str, Any]:
        """Means over the steps since the last call, but no private loss, and the held-out figures."""
        self._trainer.check_finite("--lr")
        figures: dict[str, Any] = {"lr": self._rate(steps_done - 1), "loss": None, "keep": None}
        figures |= self._means.take()
        for name, examples in self.plan.held_out.items():
            figures[name] = self._score(*self._predict(examples))
        self.network.train()
        return figures | {"epsilon": self._private.epsilon() if self._private else None}

    def state(self) -> Record:
        self._trainer.check_finite("--lr")
        record = Record({MODEL: self.network.state_dict()}) | optimizer_state(self._trainer.optimizer)
        if isinstance(self.network, Pretrained):
            record |= Record(values={BACKBONE: self.network.backbone.digest})
        return record | self._means.state() | (self._private.state() if self._private else Record())

    def restore(self, record: Record) -> None:
        if isinstance(self.network, Pretrained):
            self.network.backbone.check_digest(record.values[BACKBONE])
        self.network.load_state_dict(record.parts[MODEL])
        restore_optimizer(self._trainer.optimizer, record)
        self._means.restore(record)
        if self._private:
            self._private.restore(record)

    def finish(self, folder: Path, figures: dict[str, Any]) -> dict[str, Any]:
        description: dict[str, Any] = {"model": self.label}
        backbones = {}
        if isinstance(self.network, Pretrained):
            description = self.network.description(self.plan.dataset.classes)
            backbones = {self.label: self.network.backbone.digest}
        save_weights(self.network, folder / self.file, description)
        summary = {
            "backbones": backbones,
            "accuracy": figures["test"]["accuracy"],
            "validation_accuracy": figures.get("validation", {}).get("accuracy"),
            "privacy": self._private.describe() if self._private else None,
        }
        return summary | (self._by_attribute() if self.plan.dataset.multi_label else {})

    def _predict(self, examples: Examples) -> tuple[Tensor, Tensor]:
        return predict(self.network, examples, self.settings.batch_test, self.plan.compute)

    def _score(self, logits: Tensor, labels: Tensor) -> dict[str, float | None]:
        loss = float(self._criterion(logits, labels, reduction="mean"))
        if self.plan.dataset.multi_label:
            accuracy = float(attribute_accuracies(logits, labels).mean())
            scores = {"accuracy": accuracy, "majority_accuracy": float(majority_accuracies(labels).mean())}
        else:
            scores = {"accuracy": int((logits.argmax(1) == labels).sum()) / len(labels)}
        return {**scores, "loss": loss if math.isfinite(loss) else None}

    def _by_attribute(self) -> dict[str, Any]:
        """The majority is the test data's own: that of the training data would lie outside any guarantee."""
        logits, labels = self._predict(self.plan.held_out["test"])
        accuracies, majorities = attribute_accuracies(logits, labels), majority_accuracies(labels)
        rows = zip(self.plan.dataset.classes, accuracies.tolist(), majorities.tolist(), strict=True)
        return {
            "majority_accuracy": float(majorities.mean()),
            "attributes": {name: {"accuracy": own, "majority_accuracy": base} for name, own, base in rows},
        }

    def _rate(self, step: int) -> float:
        epoch = step // self.plan.batches.per_epoch
        passed = sum(milestone <= epoch for milestone in self.settings.milestones)
        return self._recipe.rate(step, self.plan.steps) * MILESTONE_DECAY**passed
