"""What `fedglad distill` prints before, during and after a run."""

import shlex
from collections import Counter
from typing import TYPE_CHECKING, Any

from fedglad.evaluation.tables import BALANCED, at_most, evaluation_lines

if TYPE_CHECKING:
    from fedglad.config.distill import DistillSettings
    from fedglad.runs.distill.estimate import Estimate
    from fedglad.runs.distill.plan import Plan
    from fedglad.runs.distill.run import Result


def introduction(plan: "Plan") -> str:
    from stylegan_xl.catalogue import fresh_layout
    from stylegan_xl.ops import backend_name

    settings, context, dataset = plan.settings, plan.context, plan.dataset
    size = f"{sum(context.client_sizes):,} training images, {context.classes} classes, {context.shape[1]} px"
    data = f"{dataset.name}: {size}"
    federation = f"clients: {len(context.client_sizes)}, rounds: {settings.federation.rounds}"
    if not plan.clients:
        data = f"silos that state {size}; test data: {dataset.name}"
    if plan.bundled:
        data += "\nFor other data, give --dataset NAME or --data-path PATH."
    lines = {
        "Privacy": _promise(settings),
        "Data": data,
        "Method": f"{settings.federation.method} with {context.model.label}; {federation}",
    }
    if plan.method.distils:
        origin = "random weights" if fresh_layout(settings.prior.generator) else "trained"
        cut = "w only" if settings.prior.layer == -1 else f"cut at layer {settings.layer}"
        origin += ", learned with the set" * settings.prior.learns_generator
        generates = context.renderer and context.renderer.space.uses_generator
        lines["Generator"] = f"{settings.prior.generator} ({origin}), {cut}" if generates else "none"
        lines["Judged on"] = (
            ", ".join(spec.label for spec in settings.evaluation.pool_specs(context.model)) or "none"
        )
        if settings.evaluation.eval_mode == "narrow":
            lines["Judged on"] += "\nThese are narrowed; --eval-mode M has the published sizes."
    lines["Device"] = (
        f"{settings.compute.device}, {backend_name(context.compute.device)} back end, "
        f"{settings.compute.precision}"
    )
    return "\n".join(f"{name:<11}" + text.replace("\n", "\n" + " " * 11) for name, text in lines.items())


def _promise(settings: "DistillSettings") -> str:
    if settings.privacy.epsilon is None:
        return "nothing is protected, and no guarantee holds: images and weights can reveal training examples"
    privacy = settings.privacy
    return f"all that each client sends is private to ε = {privacy.epsilon:g} at δ = {privacy.delta:g}"


def costs(estimate: "Estimate") -> str:
    parts = ", ".join(f"{work} {_duration(seconds)}" for work, seconds in estimate.seconds.items())
    return (
        "Estimates, from a few timed steps on this machine:\n"
        f"Time       {_duration(sum(estimate.seconds.values()))} ({parts})\n"
        f"Memory     {_size(estimate.memory_bytes)}\n"
        f"Upload     {_size(estimate.upload_bytes)} from all clients over all rounds"
    )


def slow_start(estimate: "Estimate") -> str:
    return (
        f"\nOn this CPU, expect this run to take about {_duration(sum(estimate.seconds.values()))}.\n"
        "The quick alternative is --generator compact, or for CIFAR-10 --preset cpu-cifar10.\n"
    )


def round_line(values: dict[str, Any]) -> str:
    label, score = next(iter(values["accuracy"].items()))
    split = "test" if score["validation"] is None else "validation"
    images = f", {values['synthetic_images']:,} synthetic images" if values["synthetic_images"] else ""
    spent = f", ε = {at_most(values['epsilon'])} so far" if "epsilon" in values else ""
    return f"Round {values['round']}: {label} {score[split]:.1%} on {split} data{images}{spent}"


def results(result: "Result") -> str:
    from fedglad.runs.folder import RunFolder

    summary = result.summary
    lines = [
        f"Server's {label}: {accuracy:.1%} on test data"
        for label, accuracy in summary["server_models"].items()
    ]
    if lines:  # a private run's scores may have stayed behind when its folder was shared
        score = f"{summary['global_accuracy']:.1%} on test data"
        if summary.get("figure") == BALANCED:
            balanced = summary["global_balanced_accuracy"]
            score = f"{balanced:.1%} balanced accuracy ({score}, which is imbalanced)"
        lines[0] = f"Global model ({summary['global_model']}): {score}"
    lines.append(f"Uploaded: {_size(summary['upload_bytes'])}")
    if stored := summary.get("stored_bytes"):
        lines.append(f"Set: {summary['synthetic_images']:,} images, from {stored / 1e6:.2f} MB of parameters")
    if fit := (summary["synthetic_set"] or {}).get("fit"):
        scores = (
            f"{score:.1%} at step {step}" for step, score in zip(fit["steps"], fit["validation"], strict=True)
        )
        lines.append(f"Its fit validated at {', '.join(scores)}. Step {fit['kept']} is kept.")
    if privacy := summary["privacy"]:
        lines.append(
            f"Spent: ε = {at_most(privacy['epsilon'])} at δ = {privacy['delta']:g}, the most of any client"
        )
    if absences := Counter(absence["name"] for absence in summary["left_out"]):
        counted = (
            f"{name} ({count} of {summary['rounds']} rounds)" for name, count in absences.most_common(10)
        )
        lines.append(f"Left out: {', '.join(counted)}{', ...' * (len(absences) > 10)}")
    if summary["evaluation"]:
        lines += ["", *evaluation_lines(summary["evaluation"], summary["synthetic_images"])]
    lines += ["", f"Run folder  {result.folder}", f"Summary     {result.folder / 'summary.json'}"]
    if (report := result.folder / "report.html").exists():
        lines += [f"Report      {report}"]
    if summary["privacy"]:
        lines += [f"Do not share {RunFolder(result.folder).outside}: ε does not cover it."]
    if summary["synthetic_images"]:
        lines += [f"Tensors     {result.folder / 'images_best.pt'}"]
        if (picture := result.folder / "images_best.png").exists():
            lines += [f"Picture     {picture}"]
        lines += [f"To export   fedglad export {shlex.quote(str(result.folder))} --out synthetic.npz"]
    return "\n".join(lines)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def _size(nbytes: float) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
