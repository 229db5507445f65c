"""A silo: it weighs each message against its own rules, and answers with its own code and data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fedglad.config.base import named_code
from fedglad.config.data import DataSettings
from fedglad.config.distill import DistillSettings
from fedglad.config.generators import generator_digest, is_untrained
from fedglad.config.silo import RUN_SETTINGS, SiloSettings
from fedglad.core.meter import UNWATCHED
from fedglad.core.records import Record
from fedglad.data.classes import common_spellings
from fedglad.data.dataset import Dataset, Split
from fedglad.data.loading import load_own_test_data
from fedglad.events import Listener, Notice, ignore
from fedglad.federation import private
from fedglad.federation.clients import ClientHalf, redacted
from fedglad.federation.messages import Request
from fedglad.federation.validation import LeftOut
from fedglad.models.backbones import load_backbone
from fedglad.privacy.accounting import epsilon_of
from fedglad.privacy.journal import Journal
from fedglad.privacy.ledger import Account, BudgetExhausted
from fedglad.privacy.mechanism import Mechanism
from fedglad.runs import hardware
from fedglad.runs.distill.plan import Plan, check_settings, plan_for
from fedglad.silos.protocol import SHARED_SETTINGS, VERSION, BackboneId, Reply, Terms, printable
from fedglad.silos.scoring import score_models
from fedglad.silos.state import SiteState, read_data

MOST_KEPT_EXCHANGES = 100
"""In a round. Each leaves a file on the silo's disk."""


class Refusal(LeftOut):
    """Its text depends only on the message and on what the silo declares, so the server may hear it."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"it refuses {reason}", shareable=True)


@dataclass(frozen=True)
class _Session:
    terms: Terms
    plan: Plan
    account: Account | None
    journal: Journal | None
    half: ClientHalf


class Silo:
    def __init__(self, settings: SiloSettings, listener: Listener, plugins: Sequence[str] = ()) -> None:
        self.settings, self.listener, self.plugins = settings, listener, plugins
        hardware.choose_device(settings.compute.device)
        self._backbones = {load_backbone(name).digest: name for name in settings.compute.backbone}
        self.dataset = read_data(settings, not settings.undeclared, listener, stated_size=settings.examples)
        reading = DataSettings.resolve(settings.data.flat(), {"res": self.dataset.train.images.shape[2]})
        self.test_data = load_own_test_data(reading, settings.classes)
        self.size = settings.examples or len(self.dataset.train)
        self.state = SiteState(settings, listener)
        self.state.open()
        self._session: _Session | None = None

    def answer(self, message: bytes) -> bytes:
        """No error's text leaves the site."""
        session, upload = None, Record()
        try:
            record = Record.decode(message)
            if record.values.get("protocol") != VERSION:
                raise Refusal("another release's messages: install the same fedglad everywhere")
            session = self._join(Terms.model_validate(record.values["terms"]))
            if "request" in record.values:
                upload = self._take_turn(session, record.section("request")).under("upload")
            scores = self._score(session, record.section("score")) if "score" in record.values else {}
            return (
                Reply(examples=self.size, spent=_spent(session), scores=scores).record() | upload
            ).encode()
        except LeftOut as error:
            absence = error
        except Exception as error:
            absence = LeftOut(f"{type(error).__name__}: {error}")
        if absence.shareable:
            self.listener(Notice(f"Told the server that {printable(str(absence))}."))
        told = str(redacted(absence, "Could not answer", self._log_error))
        return Reply(absence=told, spent=_spent(session)).record().encode()

    def _log_error(self, text: str) -> str:
        self.listener(Notice(printable(text)))
        return "its operator can see why"

    def _join(self, terms: Terms) -> _Session:
        if self._session is None or self._session.terms != terms:
            self._session = None
            settings, sizes = self._run_settings(terms), terms.sizes or [self.size]
            if sizes[terms.client] != self.size:
                raise Refusal("to go on with another size than it began with")
            plan = plan_for(settings, self._as_run_sees_it(terms), [], sizes, self.listener)
            plan = plan.with_real_generator(self.listener)
            account = self._declare(terms, plan)
            journal = self.state.journal(account) if account else None
            self._session = _Session(terms, plan, account, journal, ClientHalf(plan.method))
            method, epsilon = settings.federation.method, settings.privacy.epsilon
            privacy = "no privacy" if epsilon is None else f"ε = {epsilon:g}"
            if not terms.sizes:
                self.listener(Notice(f"Joined run {terms.run[:8]}: {method}, with {privacy}."))
        return self._session

    def _run_settings(self, terms: Terms) -> DistillSettings:
        own, given = self.settings, terms.settings
        if not given.keys() <= SHARED_SETTINGS:
            raise Refusal("settings that it does not know: install the same fedglad everywhere")
        if not set(named_code(given)) <= set(self.plugins):
            raise Refusal("plug-ins that its operator has not allowed with --plugin")
        local = own.flat(RUN_SETTINGS) | {"generator": self._generator(terms.generator)}
        local["backbone"] = [self._backbone(wanted) for wanted in terms.backbones]
        # A silo evaluates no set, but the settings that need an evaluation must still hold.
        local |= {"jobs": 1, "eval_mode": "S"}
        settings = DistillSettings.resolve(given, local, plugins=self.plugins)
        if settings.prior.pix_init == "real":
            raise Refusal("to start from real images")
        if settings.privacy.epsilon is None and own.privacy:
            raise Refusal("runs without --epsilon")
        if settings.privacy.epsilon is not None and own.undeclared:
            raise Refusal(f"private runs until its operator declares {own.undeclared}")
        if settings.privacy.epsilon is not None and settings.privacy.delta * self.size >= 1:
            raise Refusal(f"a --delta of 1 / {self.size:,} or more, which would let whole examples leak")
        check_settings(settings, self.listener)
        return settings

    def _generator(self, wanted: str) -> str:
        """The server can name a layout to build, but no file to read or to fetch."""
        if is_untrained(wanted):
            return wanted
        if (own := self.settings.compute.generator) is None or generator_digest(own) != wanted:
            raise Refusal("a trained generator that its operator has not given with --generator")
        return own

    def _backbone(self, wanted: BackboneId) -> str:
        if wanted.digest not in self._backbones:
            own = "its own have other weights" if self._backbones else "its operator has given no --backbone"
            raise Refusal(f"the backbone {printable(wanted.label)} with SHA-256 {wanted.digest[:12]}…: {own}")
        return self._backbones[wanted.digest]

    def _as_run_sees_it(self, terms: Terms) -> Dataset:
        return replace(
            self.dataset,
            name=terms.data,
            classes=tuple(terms.classes),
            train=self._converted(self.dataset.train, self.dataset.classes, terms),
            mean=tuple(terms.mean),
            std=tuple(terms.std),
            flip=terms.flip,
            generator_classes=tuple(terms.generator_classes) if terms.generator_classes else None,
        )

    def _converted(self, split: Split, classes: Sequence[str], terms: Terms) -> Split:
        """With the run's channels and labels."""
        images = split.images
        if images.shape[2] != terms.side:
            raise Refusal(f"images of {terms.side} px: its own --res is {images.shape[2]}")
        labels = torch.tensor(self._places_in(classes, terms.classes))[split.labels]
        if images.shape[1] > len(terms.mean):
            images = torch.cat(
                [part.float().mean(1, keepdim=True).round().byte() for part in images.split(256)]
            )
        return Split(images.expand(-1, len(terms.mean), -1, -1), labels)

    def _places_in(self, own: Sequence[str], classes: list[str]) -> list[int]:
        spelling = common_spellings([classes, own], ignore)
        places = {spelling[name]: place for place, name in enumerate(classes)}
        if unknown := [name for name in own if spelling[name] not in places]:
            self.listener(Notice(f"The server's test data lacks the class {unknown[0]!r}."))
            raise Refusal("a list of classes that lacks some of its own")
        return [places[spelling[name]] for name in own]

    def _declare(self, terms: Terms, plan: Plan) -> Account | None:
        """The silo sets the noise itself."""
        if (epsilon := plan.settings.privacy.epsilon) is None:
            return None
        ledger, privacy = self.state.ledger, plan.settings.privacy
        mechanisms, begun = private.client_mechanisms(plan.context, terms.client), ledger.history()
        if terms.run in begun:  # perhaps under a release that calibrated the same queries a little otherwise
            then = ledger.account(terms.run).declared()
            if _queries(then) == _queries(mechanisms) and epsilon_of(then.values(), privacy.delta) <= epsilon:
                mechanisms = then
        try:
            return ledger.declare(terms.run, mechanisms)
        except BudgetExhausted as error:
            self.listener(Notice(str(error)))
            raise Refusal("a run that would pass its privacy ceiling") from None

    def _score(self, session: _Session, models: Record) -> dict[Any, Any]:
        """In a private run the answer is the same whatever happens, even a failure."""
        if (data := self.test_data) is None:
            return {}
        try:
            test = self._converted(data.test, data.classes, session.terms)
            return score_models(session.plan, test, models, self.listener)
        except Exception as error:
            if session.account is None:
                raise
            self._log_error(f"Could not score the run's models: {error}")
            return {}

    def _take_turn(self, session: _Session, asked: Record) -> Record:
        plan, client = session.plan, session.terms.client
        request = Request.of(asked.to(plan.context.compute.device))
        too_many = request.exchange.kept and not 1 <= request.turn <= MOST_KEPT_EXCHANGES
        if too_many or not 1 <= request.round <= plan.settings.federation.rounds:
            raise Refusal("a round that the run does not have")
        data = private.client_source(plan.context, plan.training_data, client, session.journal)
        work = partial(session.half.take_turn, request, client, data, UNWATCHED)
        checkpoints = self.state.checkpoints(session.terms.run, private=session.account is not None)
        upload = checkpoints.answer(request, asked.digest(), client, work)
        checkpoints.prune(request.round)
        if request.exchange.kept:
            self.listener(Notice(f"Round {request.round}: answered with {upload.nbytes / 1e3:,.0f} kB."))
        return upload


def _queries(mechanisms: dict[str, Mechanism]) -> dict[str, tuple[float, int]]:
    return {name: (one.rate, one.count) for name, one in mechanisms.items() if one.count}


def _spent(session: _Session | None) -> dict[str, int]:
    if session is None or session.account is None:
        return {}
    return {name: mechanism.count for name, mechanism in session.account.spent().items()}
