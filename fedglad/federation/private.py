"""What a private run refuses, how it splits each client's budget, and what it has spent."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fedglad.config.distill import DistillSettings
from fedglad.config.names import METHODS, OBJECTIVES
from fedglad.core.errors import InputError
from fedglad.core.trust import names_code
from fedglad.distillation.client_data import ClientData
from fedglad.distillation.private_source import (
    CENTRES,
    COUNTS,
    IMAGES,
    LLOYD_STEPS,
    PRIORS,
    TARGETS,
    WEIGHTS,
    PrivateSource,
)
from fedglad.distillation.source import Source
from fedglad.federation.context import Context
from fedglad.federation.journal import Journal, TurnReleases
from fedglad.federation.messages import Request
from fedglad.privacy.accounting import Demand, calibrate
from fedglad.privacy.data import check_delta_for
from fedglad.privacy.layers import check_apart
from fedglad.privacy.ledger import Account
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.secret import Secret
from fedglad.training.examples import Examples

SHARES = {COUNTS: 0.03, CENTRES: 0.15, IMAGES: 0.2, TARGETS: 0.62}
"""Of the budget that is not spent on weights."""
PRIORS_PER_WEIGHTS = 0.05
"""The share of the class counts behind --prior-shift, over that of the weights."""


def check(settings: DistillSettings) -> None:
    """Refuse what cannot be made private. It needs no data."""
    if settings.privacy.epsilon is None:
        return
    outside = [name for name in (settings.federation.method, settings.fitting.objective) if names_code(name)]
    measures = not outside and METHODS.load(settings.federation.method).clients_distil
    uncounted = "" if outside else METHODS.load(settings.federation.method).why_not_private
    tested_on_clients = settings.data.client_dirs and (
        settings.data.holdout or settings.data.data_path is None
    )
    for refused, reason in (
        (outside, f"the queries of {' and '.join(outside)} cannot be counted in advance. Use a built-in one"),
        (uncounted, uncounted),
        (
            settings.network.norm == "batch",
            "batch normalisation mixes examples. Use --norm instance or group",
        ),
        (
            measures and settings.prior.pix_init == "real",
            "real images would be sent. Use --pix-init clusters",
        ),
        (
            measures and OBJECTIVES.load(settings.fitting.objective).federated,
            f"the gradients of --objective {settings.fitting.objective} have no share of it. "
            "Use --objective clusters",
        ),
        (
            tested_on_clients,
            "scores on images from --client-dirs would be published without noise. Give public test and "
            "validation data with --data-path, and no --holdout",
        ),
    ):
        if refused:
            raise InputError(f"--epsilon cannot give its guarantee: {reason}.")


def check_delta(settings: DistillSettings, examples: int) -> None:
    """A run that has begun keeps the δ that it has."""
    begun = (
        settings.output.resume
        and settings.output.out is not None
        and (settings.output.out / "config.toml").is_file()
    )
    if settings.privacy.epsilon is not None and not begun:
        check_delta_for(examples, settings.privacy.delta)


def check_model(context: Context) -> None:
    """torchvision's models and plug-ins ignore --norm, so the network itself is examined."""
    if context.settings.privacy.epsilon is not None:
        check_apart(context.fresh_network(context.seed), context.shape)


def client_mechanisms(context: Context, client: int) -> dict[str, Mechanism]:
    """Everything that a client may release in the run, should it be asked in every round."""
    settings, size = context.settings, context.client_sizes[client]
    assert settings.privacy.epsilon is not None
    method = METHODS.load(settings.federation.method)
    if (declared := method(context, **settings.federation.method_options).demands(client)) is not None:
        return calibrate(declared, settings.privacy.epsilon, settings.privacy.delta)
    sets = sum(map(settings.distils_in, range(1, settings.federation.rounds + 1))) * method.clients_distil
    trainings = settings.federation.rounds * method.trains_locally * bool(settings.training.local_epochs)
    measurements = min(settings.fitting.targets or settings.fitting.iterations, settings.fitting.iterations)
    objective = OBJECTIVES.load(settings.fitting.objective)
    measurements *= not objective.needs_trajectory  # which it matches in place of the data
    by_cluster = settings.prior.pix_init == "clusters" or (objective.by_cluster and measurements > 0)
    by_class = not objective.by_cluster and measurements > 0
    queries = {
        COUNTS: sets,
        CENTRES: sets * (by_cluster * (1 + LLOYD_STEPS) + by_class),
        IMAGES: sets * (by_cluster + by_class),
        TARGETS: sets * measurements,
    }
    rates = {TARGETS: min(1.0, settings.fitting.batch_real * context.classes / size)}
    demands = {
        name: Demand(rates.get(name, 1.0), count, SHARES[name] * (1 - settings.privacy.weight_share))
        for name, count in queries.items()
    }
    epochs = trainings * settings.training.local_epochs
    demands[WEIGHTS] = Demand.epochs(epochs, settings.privacy.lot_size, size, settings.privacy.weight_share)
    shifts = trainings * bool(settings.training.prior_shift)
    demands[PRIORS] = Demand(1.0, shifts, PRIORS_PER_WEIGHTS * settings.privacy.weight_share)
    return calibrate(demands, settings.privacy.epsilon, settings.privacy.delta)


@dataclass(frozen=True)
class PrivateData:
    """A private client's examples. They can be measured only in a turn, which its journal pays for."""

    context: Context
    examples: Examples
    client: int
    journal: Journal

    def in_turn(self, request: Request) -> ClientData:
        context, settings = self.context, self.context.settings
        return PrivateSource(
            self.examples,
            context.client_sizes[self.client],
            context.shape,
            context.classes,
            context.compute,
            settings.privacy,
            TurnReleases(self.journal, request.record().digest()),
            Secret(),
            makes_set=METHODS.load(settings.federation.method).clients_distil
            and settings.distils_in(request.round),
        )


Holding = ClientData | PrivateData
"""A client's data, as an engine holds it."""


def client_source(context: Context, examples: Examples, client: int, journal: Journal | None) -> Holding:
    if context.settings.privacy.epsilon is None:
        return Source(examples, context.classes, context.compute)
    assert journal is not None
    return PrivateData(context, examples, client, journal)


def privacy_summary(settings: DistillSettings, accounts: Sequence[Account]) -> dict[str, Any]:
    """Clients hold disjoint data, so the run's ε is the largest client's."""
    clients: list[dict[str, Any]] = [
        {
            "client": client,
            "epsilon": account.epsilon(settings.privacy.delta),
            "mechanisms": {name: asdict(spent) for name, spent in account.spent().items() if spent.count},
        }
        for client, account in enumerate(accounts)
    ]
    return {
        "epsilon": max(one["epsilon"] for one in clients),
        "delta": settings.privacy.delta,
        "clients": clients,
    }
