"""The task of classifying: what one step is, what is measured, and what a checkpoint holds."""

import math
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
from fedglad.privacy.sgd import DpSgd
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import Examples, Normalisation
from fedglad.training.inference import predict
from fedglad.training.multilabel import attribute_accuracies, majority_accuracies, sigmoid_loss
from fedglad.training.tasks.base import MODEL, OPTIMIZER, Task
from fedglad.training.tasks.plan import TrainingPlan
from fedglad.training.tasks.state import save_weights
from fedglad.training.trainer import Recipe

MILESTONE_DECAY = 0.1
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
        self.networks[MODEL] = self.network = starting_network(plan, listener)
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
        self._criterion: Criterion = sigmoid_loss if plan.dataset.multi_label else F.cross_entropy
        self._trainer = self.add_trainer(
            OPTIMIZER,
            self.network,
            self._recipe,
            self.label,
            criterion=self._criterion,
            privacy=self._dp_sgd(),
        )

    def step(self, step: int) -> None:
        rows, keep = self._batch(step), self.plan.kept(self._recipe.sparsity, step)
        loss = self._trainer.step(rows, self._rate(step), self.seed.at("draws", step).generator(), keep)
        self.means.add(keep=keep)
        if loss is not None:
            self.means.add(loss=loss)

    def measure(self, steps_done: int) -> dict[str, Any]:
        """Means over the steps since the last call, but no private loss, and the held-out figures."""
        self.check_finite()
        figures: dict[str, Any] = {"lr": self._rate(steps_done - 1), "loss": None, "keep": None}
        figures |= self.means.take()
        for name, examples in self.plan.held_out.items():
            figures[name] = self._score(*self._predict(examples))
        self.network.train()
        return figures | {"epsilon": None}

    def state(self) -> Record:
        backbone = {BACKBONE: self.network.backbone.digest} if isinstance(self.network, Pretrained) else {}
        return super().state() | Record(values=backbone)

    def restore(self, record: Record) -> None:
        if isinstance(self.network, Pretrained):
            self.network.backbone.check_digest(record.values[BACKBONE])
        super().restore(record)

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
            "privacy": None,
        }
        return summary | (self._by_attribute() if self.plan.dataset.multi_label else {})

    def _dp_sgd(self) -> DpSgd | None:
        return None

    def _batch(self, step: int) -> Tensor:
        return self.plan.batches.at(step)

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
