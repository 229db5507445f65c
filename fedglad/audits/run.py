"""Audit whatever is at a path, and write the findings."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedglad.audits.canaries import audit_canaries
from fedglad.audits.gradients import GradientAudit, chosen_checkpoints
from fedglad.audits.leaks import audit_model, audit_set
from fedglad.audits.membership import FALSE_POSITIVES
from fedglad.audits.targets import AuditTarget, History, open_target
from fedglad.config.audit import AuditSettings
from fedglad.config.base import flag_name
from fedglad.config.privacy import MIN_EPSILON
from fedglad.config.resolution import GIVEN
from fedglad.core.errors import InputError
from fedglad.core.files import claimed, is_kind, write_json
from fedglad.core.seeds import Seed
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener, Notice, ignore
from fedglad.privacy.layers import mixing_layer
from fedglad.privacy.secret import Secret
from fedglad.runs.folder import LITTER, RunFolder
from fedglad.runs.reading import run_of
from fedglad.runs.result import Result
from fedglad.runs.runner import resumable
from fedglad.runs.schemas import fitting_together

FORMAT = 1
KIND = "fedglad audit"

_OWN_FILE = re.compile(
    r"audit\.json|(gradients|nearest|distances)(_\d+)?\.(csv|png|safetensors)|\.partial-.*"
)


def run_audit(
    path: Path | None,
    settings: AuditSettings,
    plugins: Iterable[str] = (),
    listener: Listener = ignore,
    data: PythonData | None = None,
    dry_run: bool = False,
) -> Result:
    if (path is None) == (settings.epsilon is None):
        raise InputError("Give either a PATH to audit, or --epsilon E to test private sums with canaries.")
    if path is None:
        return _canaries_alone(settings, dry_run)
    target = open_target(path, settings, plugins, listener, data)
    history, out = target.history, settings.out or target.out
    run = run_of(path)
    if target.privacy and run and out.resolve().is_relative_to(run.resolve()):
        raise InputError(f"An audit shows real data, and {run} is safe to share. Choose another --out.")
    if history is None and (settings.checkpoints or settings.points or settings.save_gradients):
        raise InputError(f"{path} is a set alone, with no weights. For gradients, give the run's folder.")
    checkpoints = chosen_checkpoints(history, settings.checkpoints) if history else []
    for number in checkpoints:  # now, so that a stray checkpoint costs no earlier audit
        assert history is not None
        with fitting_together(path, LookupError, RuntimeError):
            history.network.load_state_dict(history.weights(number))
    if target.sends_sums and (settings.points or settings.save_gradients):
        raise InputError(f"{path} sent sums, and no gradients. Leave --points and --save-gradients out.")
    gradients = None
    if history and not target.sends_sums:
        gradients = _gradient_audit(history, checkpoints, settings, listener)
    earlier = _earlier_files(out)
    if dry_run:
        return Result({"checkpoints": checkpoints}, out, list(target.dataset.classes))
    if not settings.out:
        RunFolder(run or path.parent).make_outside()
    with (
        claimed(out, "Wait for that audit, or choose another --out."),
        resumable(out, "audit it again", listener),
    ):
        out.chmod(0o700)  # it will show real images
        for file in earlier:
            file.unlink(missing_ok=True)
        findings: dict[str, Any] = {"format": FORMAT, "kind": KIND, "data": target.dataset.name}
        write_json(out / "audit.json", findings)  # so that the files of a stopped audit are known for ours
        findings["guarantee"] = _guarantee(target)
        findings["canaries"] = None
        if target.sends_sums and target.privacy:
            epsilon, delta = max(target.privacy["epsilon"], MIN_EPSILON), target.privacy["delta"]
            findings["canaries"] = audit_canaries(epsilon, delta, Seed(settings.seed), Secret())
        findings["gradients"] = gradients and gradients.write(
            checkpoints, target.dataset.classes, out, listener
        )
        findings["synthetic_set"] = (
            None if target.synthetic is None else audit_set(target, target.synthetic, out)
        )
        findings["model"] = None
        if history and checkpoints:
            history.network.load_state_dict(history.weights(checkpoints[-1]))
            membership = audit_model(target, history.network)
            findings["model"] = {"unit": history.unit, "at": checkpoints[-1], "membership": membership}
        write_json(out / "audit.json", findings)
    attacks = {name: findings[name]["membership"] for name in ("synthetic_set", "model") if findings[name]}
    rows = [
        {"of": name, "auc": x["auc"]["value"], "flagged": x["flagged"]} for name, x in attacks.items() if x
    ]
    files = [out / "audit.json", *sorted(out.glob("*.png"))]
    return Result(findings, out, list(target.dataset.classes), {"membership": rows}, files)


def _canaries_alone(settings: AuditSettings, dry_run: bool) -> Result:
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
        return GradientAudit.prepare(history, settings)
    return None


def _earlier_files(out: Path) -> list[Path]:
    """Those of an earlier audit, which would be taken for this one's. Any other is refused."""
    entries = [entry for entry in out.glob("*") if entry.name not in {*LITTER, ".lock"}]
    ours = is_kind(out / "audit.json", KIND)
    if foreign := [entry.name for entry in entries if not (ours and _OWN_FILE.fullmatch(entry.name))]:
        raise InputError(f"{out} holds {foreign[0]}, which is not an audit's. Choose another --out.")
    return entries


def _guarantee(target: AuditTarget) -> dict[str, float] | None:
    """The run's budget, and the most true positives that it allows any attack."""
    if not target.privacy or (epsilon := target.privacy["epsilon"]) is None:
        return None
    delta = target.privacy["delta"]
    most = min(math.exp(min(epsilon, 100)) * FALSE_POSITIVES + delta, 1.0)
    return {"epsilon": epsilon, "delta": delta, "most_true_positives": most}
