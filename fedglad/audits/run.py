"""Audit whatever is at a path, and write the findings."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedglad.audits.canaries import audit_canaries
from fedglad.audits.gradients import GradientAudit, chosen_checkpoints
from fedglad.audits.leaks import audit_model, audit_set
from fedglad.audits.membership import FALSE_POSITIVES
from fedglad.audits.neighbours import nearest_distances, pictures_of
from fedglad.audits.targets import AuditTarget, History
from fedglad.config.audit import AuditSettings
from fedglad.config.base import flag_name
from fedglad.config.privacy import MIN_EPSILON
from fedglad.config.resolution import GIVEN
from fedglad.core.compute import Compute
from fedglad.core.errors import InputError
from fedglad.core.files import SCRATCH_PREFIX, is_kind, write_json
from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.events import Listener, Notice
from fedglad.models.network import Network
from fedglad.privacy.layers import mixing_layer
from fedglad.privacy.secret import Secret
from fedglad.runs.estimate import Estimate
from fedglad.runs.folder import LITTER, RunFolder
from fedglad.runs.hardware import peak_bytes
from fedglad.runs.identity import PLACES, ROUNDING, data_fingerprints
from fedglad.runs.reading import run_of
from fedglad.runs.result import Result
from fedglad.runs.runner import PartsRunner, Summary
from fedglad.runs.schemas import fitting_together
from fedglad.training.inference import predict
from fedglad.training.timing import Timer

FORMAT = 1
KIND = "fedglad audit"

_OWN_FILE = re.compile(
    r"audit\.json|(gradients|nearest|distances)(_\d+)?\.(csv|png|safetensors)"
    r"|(settings|evaluation)_[0-9a-f]{16}\w*\.(json|safetensors)"
)
_TIMED_EXAMPLES = 256
_SEARCHES = 4
"""A set's whole audit takes about as long as this many searches for its nearest images."""


class Audit(PartsRunner):
    unit = "part"

    def __init__(self, path: Path, target: AuditTarget, settings: AuditSettings, listener: Listener) -> None:
        self.path, self.target, self.settings, self.listener = path, target, settings, listener
        history, run, self.folder = target.history, run_of(path), settings.out or target.out
        if target.privacy and run and self.folder.resolve().is_relative_to(run.resolve()):
            raise InputError(f"An audit shows real data, and {run} is safe to share. Choose another --out.")
        if history is None and (settings.checkpoints or settings.points or settings.save_gradients):
            raise InputError(f"{path} is a set alone, with no weights. For gradients, give the run's folder.")
        if target.sends_sums and (settings.points or settings.save_gradients):
            raise InputError(f"{path} sent sums, and no gradients. Leave --points and --save-gradients out.")
        self.checkpoints = chosen_checkpoints(history, settings.checkpoints) if history else []
        for number in self.checkpoints:  # now, so that a stray checkpoint costs no earlier audit
            self._network(number)
        self.gradients = None
        if history and not target.sends_sums:
            self.gradients = _gradient_audit(history, self.checkpoints, settings, listener)
        _earlier_files(self.folder)

    def estimate(self, dry_run: bool = False) -> Estimate:
        """The canaries, which take the same time whatever the run, are not counted."""
        target, device = self.target, self.target.members.normalisation.mean.device
        few = target.members.subset(torch.arange(min(len(target.members), _TIMED_EXAMPLES)))
        timer, seconds = Timer(Compute(device), few, jobs=1), {}
        scale = sum(map(len, (target.members, *target.non_members))) / len(few)
        if self.gradients:
            seconds["gradients"] = len(self.checkpoints) * self.gradients.seconds(timer)
        if target.synthetic is not None:
            pictures = pictures_of(target.synthetic, few.normalisation)
            seconds["the set"] = _SEARCHES * scale * timer.alone(lambda: nearest_distances(pictures, [few]))
        if self.checkpoints:
            network = self._network(self.checkpoints[-1])
            seconds["the model"] = scale * timer.alone(lambda: predict(network, few, len(few), timer.compute))
        return Estimate(seconds, peak_bytes(device))

    def preview(self) -> Result:
        return Result({"checkpoints": self.checkpoints}, self.folder, list(self.target.dataset.classes))

    def execute(self) -> None:
        if not self.settings.out:
            RunFolder(run_of(self.path) or self.path.parent).make_outside()
        super().execute()

    def identity(self) -> dict[str, Any]:
        target, history = self.target, self.target.history
        audited = {f"weights {number}": history.weights(number) for number in self.checkpoints if history}
        audited["set"] = target.synthetic.tensors() if target.synthetic is not None else {}
        audited["rows"] = {"members": target.members.indices}
        return {
            "settings": self.settings.flat(self.settings.fields().keys() - ROUNDING - PLACES - {"out"}),
            "data": data_fingerprints(target.dataset),
            "audited": Record(audited, {"guarantee": _guarantee(target)}).digest(),
        }

    def start(self) -> None:
        """audit.json is there throughout, so that the files of a stopped audit are known for ours."""
        self.folder.chmod(0o700)  # it will show real images
        for file in set(_earlier_files(self.folder)) - {self.folder / "audit.json"}:
            file.unlink()
        write_json(self.folder / "audit.json", self._heading())
        super().start()

    def work(self) -> Summary:
        target, out = self.target, self.folder
        findings = self._heading() | {"guarantee": _guarantee(target)}
        findings |= dict.fromkeys(("canaries", "gradients", "synthetic_set", "model"))

        def find(name: str, measure: Callable[[], dict[str, Any]]) -> None:
            findings[name] = self.part(name, lambda: Record(values=measure())).values

        if target.sends_sums and target.privacy:
            epsilon, delta = max(target.privacy["epsilon"], MIN_EPSILON), target.privacy["delta"]
            find("canaries", partial(audit_canaries, epsilon, delta, Seed(self.settings.seed), Secret()))
        if self.gradients:
            findings["gradients"] = self.gradients.write(
                self.checkpoints, target.dataset.classes, out, self.listener, self.part
            )
        if target.synthetic is not None:
            find("synthetic_set", partial(audit_set, target, target.synthetic, out))
        if target.history and self.checkpoints:
            last = self.checkpoints[-1]
            membership = audit_model(target, self._network(last))
            findings["model"] = {"unit": target.history.unit, "at": last, "membership": membership}
        return findings

    def finish(self, summary: Summary) -> None:
        write_json(self.folder / "audit.json", summary)
        self.findings = summary
        self.forget_parts()

    def result(self) -> Result:
        findings, out = self.findings, self.folder
        rows = [
            {"of": name, "auc": attack["auc"]["value"], "flagged": attack["flagged"]}
            for name in ("synthetic_set", "model")
            if findings[name] and (attack := findings[name]["membership"])
        ]
        files = [out / "audit.json", *sorted(out.glob("*.png"))]
        return Result(findings, out, list(self.target.dataset.classes), {"membership": rows}, files)

    def _heading(self) -> dict[str, Any]:
        return {"format": FORMAT, "kind": KIND, "data": self.target.dataset.name}

    def _network(self, checkpoint: int) -> Network:
        history = self.target.history
        assert history is not None
        with fitting_together(self.path, LookupError, RuntimeError):
            history.network.load_state_dict(history.weights(checkpoint))
        return history.network


def canaries_alone(settings: AuditSettings, dry_run: bool) -> Result:
    assert settings.epsilon is not None
    if idle := [
        x for x in settings.fields() if settings.origin(x) == GIVEN and x not in ("epsilon", "delta", "seed")
    ]:
        raise InputError(f"{flag_name(idle[0])} is for the audit of a run. Leave it out, or give a PATH.")
    found = (
        None if dry_run else audit_canaries(settings.epsilon, settings.delta, Seed(settings.seed), Secret())
    )
    return Result({"canaries": found}, Path())


def _gradient_audit(
    history: History, checkpoints: list[int], settings: AuditSettings, listener: Listener
) -> GradientAudit | None:
    if not checkpoints:
        listener(Notice("The run's checkpoints are gone, so gradients and weights are not audited."))
    elif mixing_layer(history.network):
        listener(Notice("Gradients are not audited: under batch norm, an example has none of its own."))
    else:
        return GradientAudit(history, settings)
    return None


def _earlier_files(out: Path) -> list[Path]:
    """Those of an earlier audit, which would be taken for this one's. Any other is refused."""
    entries = [entry for entry in out.glob("*") if entry.name not in {*LITTER, ".lock"}]
    ours = is_kind(out / "audit.json", KIND)
    for name in (entry.name for entry in entries):
        if not (name.startswith(SCRATCH_PREFIX) or (ours and _OWN_FILE.fullmatch(name))):
            raise InputError(f"{out} holds {name}, which is not an audit's. Choose another --out.")
    return entries


def _guarantee(target: AuditTarget) -> dict[str, float] | None:
    """The run's budget, and the most true positives that it allows any attack."""
    if not target.privacy or (epsilon := target.privacy["epsilon"]) is None:
        return None
    delta = target.privacy["delta"]
    most = min(math.exp(min(epsilon, 100)) * FALSE_POSITIVES + delta, 1.0)
    return {"epsilon": epsilon, "delta": delta, "most_true_positives": most}
