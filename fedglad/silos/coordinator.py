"""The server of a run whose clients are silos. It holds test data, and no training data."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedglad.config.distill import DistillSettings
from fedglad.config.generators import generator_digest
from fedglad.core.errors import InputError, RunError
from fedglad.core.files import read_json, write_json
from fedglad.data.loading import load_test_data
from fedglad.data.readers.python import PythonData
from fedglad.data.sites import check_held_out
from fedglad.events import Listener, Notice
from fedglad.federation import private
from fedglad.federation.engines.base import Engine
from fedglad.federation.loop import quorum
from fedglad.federation.validation import LeftOut
from fedglad.models.backbones import load_backbone
from fedglad.models.names import ModelSpec
from fedglad.runs.distill.plan import Plan, check_settings, plan_for
from fedglad.runs.distill.run import Distillation
from fedglad.runs.folder import FORMAT
from fedglad.runs.result import Result
from fedglad.silos.engine import RECONNECT_SECONDS, FlowerEngine, read_reply
from fedglad.silos.hub import Hub, open_hub
from fedglad.silos.keys import ServerKeys
from fedglad.silos.processes import require_flower
from fedglad.silos.protocol import SHARED_SETTINGS, BackboneId, Size, Terms, printable
from fedglad.silos.proxy import find_nginx

INVITATION_SECONDS = 3600.0
ROSTER = "silos.json"


class Roster(BaseModel):
    """Who takes part. It is settled when the run begins."""

    run: str
    """The name that silos keep the run under."""
    sizes: dict[str, Size]
    absent: dict[str, str]


class SiloDistillation(Distillation):
    def __init__(
        self, plan: Plan, listener: Listener, roster: Roster, hub: Callable[[], Hub], patience: float
    ) -> None:
        """`hub` is opened only if work is left. Silos then have `patience` seconds to connect."""
        super().__init__(plan.with_sizes(list(roster.sizes.values())), listener)
        self.roster, self.hub, self.patience = roster, hub, patience

    def engine(self) -> Engine:
        write_json(self.folder.path / ROSTER, {"format": FORMAT} | self.roster.model_dump())
        terms, held_out = terms_of(self.plan, self.roster.run), self.settings.data.held_out
        silos, accounts = list(self.roster.sizes), self.ledgers.accounts
        return FlowerEngine(self.hub(), terms, silos, accounts, self.patience, held_out)


def run_with_silos(
    settings: DistillSettings, listener: Listener, datasets: PythonData | None, dry_run: bool
) -> Result:
    if dry_run:
        raise InputError("--dry-run needs the silos' sizes, which they state on joining. Leave it out.")
    if settings.data.client_dirs or datasets is not None:
        raise InputError("With --engine flower, silos hold the training data. Give only --data-path TEST.")
    require_flower()
    keys = ServerKeys.read(settings.transport.keys)
    check_settings(settings, listener)
    if (held_out := settings.data.held_out) is not None:
        check_held_out(held_out, list(keys.silos))
    find_nginx()
    dataset = load_test_data(settings.data, listener)
    if len(dataset.classes) < 2:
        raise InputError("The server's test data names the run's classes, and has only one. Add the others.")
    settings = settings.but(keys=keys.folder)
    plan = plan_for(settings, dataset, [], [], listener).with_real_generator(listener)

    with ExitStack() as stack:
        hub, patience = cache(lambda: stack.enter_context(open_hub(keys))), RECONNECT_SECONDS
        if (roster := _stored_roster(settings.output.out)) is None:
            listening, patience = hub(), 0
            listener(Notice(f"Listening on {keys.listen}. Waiting for {', '.join(keys.silos)}."))
            roster = invite(listening, plan, [silo for silo in keys.silos if silo != held_out], listener)
            private.check_delta(settings, sum(roster.sizes.values()))
        return SiloDistillation(plan, listener, roster, hub, patience).run()


def terms_of(plan: Plan, run: str) -> Terms:
    dataset, generates = plan.dataset, plan.context.renderer and plan.context.renderer.space.uses_generator
    return Terms(
        run=run,
        settings=plan.settings.flat(include=set(SHARED_SETTINGS)),
        generator=generator_digest(plan.settings.prior.generator) if generates else "compact",
        backbones=[
            BackboneId(label=ModelSpec(name).label, digest=load_backbone(name).digest)
            for name in plan.settings.network.backbone
        ],
        data=dataset.name,
        classes=list(dataset.classes),
        side=plan.context.shape[1],
        mean=list(dataset.mean),
        std=list(dataset.std),
        flip=dataset.flip,
        generator_classes=list(dataset.generator_classes) if dataset.generator_classes else None,
        sizes=plan.context.client_sizes,
    )


def invite(hub: Hub, plan: Plan, silos: list[str], listener: Listener) -> Roster:
    """Each silo weighs the terms and states its size. No privacy is spent."""
    settings, terms = plan.settings, terms_of(plan, secrets.token_hex(16))
    sizes, absent, seconds = {}, {}, settings.transport.deadline or INVITATION_SECONDS
    invitations = dict.fromkeys(silos, terms.record().encode())
    for silo, message in hub.ask(invitations, seconds, seconds, lambda silo: None):
        try:
            reply, _ = read_reply(message, settings.transport.max_upload)
            if reply.absence is not None or reply.examples is None:
                raise LeftOut(printable(reply.absence or "it stated no size"))
        except LeftOut as reason:
            absent[silo] = str(reason)
            listener(Notice(f"Left out silo {silo} for the whole run: {reason}."))
        else:
            sizes[silo] = reply.examples
            listener(Notice(f"Silo {silo} joins with {reply.examples:,} examples."))
    if len(sizes) < (needed := quorum(settings.transport.quorum, len(silos))):
        named = "".join(f"\n  silo {silo}: {reason}" for silo, reason in absent.items())
        raise RunError(
            f"The run did not start: {len(sizes)} silos joined, and --quorum needs {needed}.{named}"
        )
    return Roster(run=terms.run, sizes=dict(sorted(sizes.items())), absent=absent)


def _stored_roster(out: Path | None) -> Roster | None:
    if out is None or not (out / ROSTER).is_file():
        return None
    try:
        return Roster.model_validate(read_json(out / ROSTER, FORMAT))
    except ValidationError:
        raise InputError(f"{out / ROSTER} is damaged. Restore it, or start a new run.") from None
