"""What a distillation says of itself before it starts."""

from fedglad.config.distill import DistillSettings
from fedglad.data.named.sample import SAMPLE_NAME
from fedglad.runs.distill.plan import Plan


def introduction(plan: Plan) -> str:
    settings, context, dataset = plan.settings, plan.context, plan.dataset
    size = f"{sum(context.client_sizes):,} training images, {context.classes} classes, {context.shape[1]} px"
    data = f"{dataset.name}: {size}"
    federation = f"clients: {len(context.client_sizes)}, rounds: {settings.federation.rounds}"
    if not plan.clients:
        sites = "sites that sent sums of" if settings.transport.contributions else "silos that state"
        data = f"{sites} {size}; test data: {dataset.name if len(dataset.test) else 'none'}"
    if dataset.name == SAMPLE_NAME and not settings.data.dataset:
        data += "\nFor other data, give --dataset NAME or --data-path PATH."
    lines = {
        "Privacy": _promise(settings),
        "Data": data,
        "Method": f"{settings.federation.method} with {context.model.label}; {federation}",
    }
    if context.renderer:
        lines["Generator"] = context.renderer.space.describe_decoder(settings.prior.learns_generator)
        lines["Tested on"] = ", ".join(spec.label for spec in plan.evaluator.pool) or "none"
        if settings.evaluation.eval_mode == "narrow":
            lines["Tested on"] += "\nThese are narrowed; --eval-mode M has the published sizes."
    device = context.compute.device
    lines["Device"] = f"{device}, {plan.backend()} back end, {context.compute.precision}"
    if settings.privacy.epsilon is not None and (outlook := plan.method.outlook()):
        lines["Outlook"] = outlook
    return "\n".join(f"{name:<11}" + text.replace("\n", "\n" + " " * 11) for name, text in lines.items())


def _promise(settings: DistillSettings) -> str:
    if settings.privacy.epsilon is None:
        return "nothing is protected, and no guarantee holds: images and weights can reveal training examples"
    privacy = settings.privacy
    return f"all that each client sends is private to ε = {privacy.epsilon:g} at δ = {privacy.delta:g}"
