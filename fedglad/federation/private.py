"""What a private run refuses, how it splits each client's budget, and what it has spent."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fedglad.config.distill import DistillSettings
from fedglad.config.names import METHODS, OBJECTIVES
from fedglad.core.errors import InputError
from fedglad.distillation.client_data import ClientData
from fedglad.distillation.private_source import PrivateSource
from fedglad.distillation.source import Source
from fedglad.federation.context import Context
from fedglad.federation.messages import Request
from fedglad.privacy.accounting import calibrate
from fedglad.privacy.data import check_delta_for
from fedglad.privacy.journal import Journal, TurnReleases
from fedglad.privacy.layers import check_apart
from fedglad.privacy.ledger import Account
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.secret import Secret
from fedglad.training.examples import Examples


def check(settings: DistillSettings) -> None:
    """Refuse what cannot be made private. It needs no data."""
    if settings.privacy.epsilon is None:
        return
    method, objective = METHODS.load(settings.federation.method), settings.fitting.objective
    measures, data = method.clients_distil, settings.data
    tested_on_clients = data.client_dirs and (data.holdout or data.data_path is None)
    for refused, reason in (
        (method.why_not_private, method.why_not_private),
        (
            settings.network.norm == "batch",
            "batch normalisation mixes examples. Use --norm instance or group",
        ),
        (
            measures and settings.prior.pix_init == "real",
            "real images would be sent. Use --pix-init clusters",
        ),
        (
            measures and OBJECTIVES.load(objective).queries is None,
            f"--objective {objective} declares no `queries`, so the ledger cannot count them. "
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
    out = settings.output.out
    begun = settings.output.resume and out is not None and (out / "config.toml").is_file()
    if settings.privacy.epsilon is not None and not begun:
        check_delta_for(examples, settings.privacy.delta)


def check_model(context: Context) -> None:
    """torchvision's models and plug-ins ignore --norm, so the network itself is examined."""
    if context.settings.privacy.epsilon is not None:
        check_apart(context.fresh_network(context.seed), context.shape)


def client_mechanisms(context: Context, client: int) -> dict[str, Mechanism]:
    """Everything that a client may release in the run, should it be asked in every round."""
    federation, privacy = context.settings.federation, context.settings.privacy
    assert privacy.epsilon is not None
    method = METHODS.load(federation.method)(context, **federation.method_options)
    return calibrate(method.demands(client), privacy.epsilon, privacy.delta)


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
            TurnReleases(self.journal, request.record().digest(), Secret()),
            makes_set=METHODS.load(settings.federation.method).clients_distil
            and settings.distils_in(request.round),
        )


LocalData = ClientData | PrivateData
"""A client's data, as an engine holds it."""


def client_source(context: Context, examples: Examples, client: int, journal: Journal | None) -> LocalData:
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
