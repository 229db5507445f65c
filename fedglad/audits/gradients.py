"""The audit of one batch's gradients, at several checkpoints."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedglad.audits import plots
from fedglad.audits.sensitivity import Figures, Sensitivities, Step
from fedglad.audits.targets import History
from fedglad.config.audit import AuditSettings
from fedglad.core.errors import InputError
from fedglad.core.files import write_csv
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.data.source import some
from fedglad.events import Listener, Progress
from fedglad.privacy.gradients import ExampleGradients
from fedglad.training.tasks.batches import check_points, some_of
from fedglad.training.timing import Timer

MAX_SAVED_BYTES = 2 << 30
UNNOISED_MULTIPLIER = 1.0
TIMED_EXAMPLES = 8


def chosen_checkpoints(history: History, wanted: tuple[int, ...]) -> list[int]:
    kept = history.kept
    if missing := sorted(set(wanted) - set(kept)):
        raise InputError(
            f"There is no checkpoint of {history.unit} {missing[0]}. The run kept: "
            f"{some(list(map(str, kept)), 30) or 'none'}. With --force-save, a run keeps them all."
        )
    return sorted(set(wanted or (kept and (kept[0], kept[len(kept) // 2], kept[-1]))))


class GradientAudit:
    """The same batches serve at every checkpoint, so that an example can be followed through the run."""

    def __init__(self, history: History, settings: AuditSettings) -> None:
        self.history, self.settings = history, settings
        rows, seed = history.rows, Seed(settings.seed).at("audit")
        points = check_points(settings.points, rows, "--points")
        size = max(min(settings.examples or history.batch_size, len(rows)), len(points))
        rest = rows[~torch.isin(rows, points)]
        self.batch = torch.cat([points, rest[some_of(len(rest), size - len(points), seed)]])
        self.alternatives = [rows[some_of(len(rows), size, seed.at(k))] for k in range(settings.order)]
        saved = 4 * size * sum(parameter.numel() for parameter in history.network.parameters())
        if settings.save_gradients and saved > MAX_SAVED_BYTES:
            raise InputError(
                f"--save-gradients would write {saved / 2**30:.1f} GiB for a checkpoint, and the limit is "
                f"{MAX_SAVED_BYTES >> 30}. Lower --examples."
            )
        lot = min(history.batch_size, history.nominal_size)
        self.step = Step(
            max_grad_norm=settings.max_grad_norm or history.max_grad_norm,
            noise_multiplier=settings.noise_multiplier or history.noise_multiplier or UNNOISED_MULTIPLIER,
            rate=lot / history.nominal_size,
            expected_size=lot,
            order=settings.order,
        )

    def seconds(self, timer: Timer) -> float:
        """Of one checkpoint, from a few examples."""
        few, sensitivities = self.batch[:TIMED_EXAMPLES], self._sensitivities()
        work = partial(sensitivities.measure, few, [few] * len(self.alternatives))
        return timer.alone(work) * len(self.batch) / len(few)

    def write(
        self,
        checkpoints: list[int],
        classes: tuple[str, ...],
        out: Path,
        listener: Listener,
        keep: Callable[[str, Callable[[], Record]], Record],
    ) -> dict[str, Any]:
        """`keep` gives a checkpoint's figures if it has them, and otherwise has them measured."""
        history, measured = self.history, {}
        for done, number in enumerate(checkpoints):
            listener(Progress("Gradients", done, len(checkpoints), "checkpoint"))
            kept = keep(f"gradients_{number}", partial(self._measure, number, out))
            measured[number] = kept.parts["figures"]
        listener(Progress("Gradients", len(checkpoints), len(checkpoints), "checkpoint"))

        worst = self.step.worst_cases(len(self.batch))
        write_csv(out / "gradients.csv", self._table(measured, classes))
        plots.save_sensitivities(out / "gradients.png", measured, worst, history.unit, self.step.order)
        return vars(self.step) | {
            "noise_is_the_runs": self.step.noise_multiplier == history.noise_multiplier,
            "unit": history.unit,
            "examples": len(self.batch),
            "worst_case": worst,
            "checkpoints": [
                {"at": number} | {name: _spread(values) for name, values in figures.items()}
                for number, figures in measured.items()
            ],
        }

    def _sensitivities(self) -> Sensitivities:
        history = self.history
        _, channels, height, width = history.examples.batch(self.batch[:1])[0].shape
        each = ExampleGradients(history.network.eval(), (channels, height, width))
        return Sensitivities(each, history.examples, self.step)

    def _measure(self, number: int, out: Path) -> Record:
        self.history.network.load_state_dict(self.history.weights(number))
        sensitivities = self._sensitivities()
        if self.settings.save_gradients:
            tensors = {"clipped": sensitivities.clipped_rows(self.batch), "rows": self.batch}
            Record({"gradients": tensors}).save(out / f"gradients_{number:08d}.safetensors")
        return Record({"figures": sensitivities.measure(self.batch, self.alternatives)})

    def _table(self, measured: dict[int, Figures], classes: tuple[str, ...]) -> list[list[object]]:
        names = [classes[label] for label in self.history.examples.class_ids[self.batch].tolist()]
        table: list[list[object]] = [[self.history.unit, "row", "class", *next(iter(measured.values()))]]
        for number, figures in measured.items():
            lines = torch.stack(list(figures.values()), 1).tolist()
            for row, name, line in zip(self.batch.tolist(), names, lines, strict=True):
                table.append([number, row, name, *(x if math.isfinite(x) else None for x in line)])
        return table


def _spread(values: Tensor) -> dict[str, float] | None:
    if not len(values := values[values.isfinite()]):
        return None
    figures = values.min(), values.quantile(0.5), values.mean(), values.max()
    return dict(zip(("min", "median", "mean", "max"), map(float, figures), strict=True))
