"""One set for all clients, which the server fits by a federated objective.

Each client distils a few images once, from which the set starts. After that clients only measure.
"""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.core.meter import UNWATCHED, Meter
from fedglad.core.records import Forms, Record, Tensors
from fedglad.core.seeds import Seed
from fedglad.distillation import allocation
from fedglad.distillation.client_data import SMALLEST_CLUSTER, ClassCounts, Heads
from fedglad.distillation.distiller import Fit, random_latents, start_latents
from fedglad.distillation.objectives.ridge import HEADS_AT_ONCE
from fedglad.distillation.source import Source
from fedglad.distillation.spaces.base import Latents
from fedglad.federation.averaging import shares
from fedglad.federation.messages import Exchange, Request, Upload
from fedglad.federation.methods import costs
from fedglad.federation.methods.base import Round, Turn
from fedglad.federation.methods.distilling import DistillingMethod
from fedglad.federation.state import SERVER, Origin, ServerState
from fedglad.federation.workload import Probe, Workload
from fedglad.models.network import Network, without_norms
from fedglad.training.examples import ImageSet
from fedglad.training.trainer import Recipe, train

COUNT = Exchange("count", frozenset({"counts"}), kept=False)
MEASURE = Exchange("measure", frozenset({"statistics"}), kept=False)
VALIDATE = Exchange("validate", frozenset({"counts"}), kept=False)
EXCHANGES = (COUNT, MEASURE, VALIDATE)

POOL_PER_IMAGE = 4
"""Clients distil this many images, in all, for each image of the set."""
CHECKS = 3
"""A fit is judged at its start, and this many times more."""
PROBE_STEPS = 150
PROBE_NOISE = 0.02
"""A later version is kept if it is this near the best, and no worse than the start."""
CALIBRATION_STEPS, CALIBRATION_RATE = 32, 0.01


class SharedSet:
    def __init__(self, method: DistillingMethod) -> None:
        self.method, self.context, self.settings = method, method.context, method.settings
        self._last_heads: tuple[Request, Heads] | None = None

    @property
    def pool_size(self) -> int:
        return POOL_PER_IMAGE * self.method.ipc * self.context.classes

    def fits_in(self, number: int) -> bool:
        """Rounds that --resume adds fit once more, in the last of them."""
        settings = self.settings
        planned = settings.distils_in(number) and number <= settings.federation.planned_rounds
        return planned or number == settings.federation.rounds

    def workload(self, probe: Probe) -> Workload:
        context, settings, method = self.context, self.settings, self.method
        renderer = method.renderer(trainable=settings.prior.learns_generator)
        problem = method.problem(dict.fromkeys(range(context.classes), self.method.ipc), None, context.seed)
        latents, size = (
            random_latents(renderer, problem.image_labels, context.seed),
            len(problem.image_labels),
        )
        start = probe.alone(costs.start_step(renderer, latents)) / size
        source = Source(probe.data, context.classes, context.compute)
        fit = Fit(
            replace(problem, settings=settings.but(iterations=10**6), clients=source), renderer, latents
        )
        steps, iterations = fit.steps(), settings.fitting.iterations
        step = probe.alone(lambda: list(islice(steps, HEADS_AT_ONCE))) / HEADS_AT_ONCE

        rounds, tiles = settings.federation.rounds, settings.synthesis.tiles
        fits = sum(map(self.fits_in, range(1, rounds + 1)))
        pool = min(self.pool_size, len(probe.data) // SMALLEST_CLUSTER // tiles)
        example = costs.server_training(method, probe)
        checks = (CHECKS + 1) * min(PROBE_STEPS, 10 * iterations) * min(size * tiles, 50) * example
        seconds = {
            "distillation": pool * settings.prior.start_steps * start + fits * (iterations * step + checks),
            "server training": rounds * settings.training.server_epochs * pool * tiles * example,
        }
        heads = fits * (iterations + min(CALIBRATION_STEPS, iterations)) * len(context.client_sizes)
        head = (context.fresh_network(context.seed).classifier.in_features + 8) * (context.classes + 2)
        return Workload(
            seconds, pool * math.prod(context.shape) + heads * head, 3 * method.stored_bytes(size), size
        )

    # A client's half

    def offer(self, turn: Turn, meter: Meter) -> Record:
        """This client's part of the pool, unless the server has it."""
        if turn.client in turn.request.content.values["pooled"]:
            return Record()
        method, real = self.method, self.settings.prior.pix_init == "real"
        data = turn.data if real else self._fitted(turn)
        counts = data.class_counts() if real else data.class_totals().counts
        quota = method.share(self.pool_size, turn.client)
        sizes = allocation.per_class(counts, 1) | allocation.by_share(
            counts, quota, self.settings.synthesis.tiles
        )
        if not sizes:
            return Record()
        settings = self.settings if real else self.settings.but(pix_init="clusters")
        problem = replace(method.problem(sizes, None, turn.seed.at("distil")), settings=settings, source=data)
        renderer = method.renderer()
        return method.upload(turn, problem, renderer, start_latents(problem, renderer, meter))[0]

    def answer(self, turn: Turn) -> Record:
        exchange, content = turn.request.exchange, turn.request.content
        if exchange == COUNT:
            return Record(
                {"counts": {"classes": torch.tensor(self._fitted(turn).class_totals().counts).float()}}
            )
        if exchange == VALIDATE:
            assert isinstance(turn.data, Source)
            hits = turn.data.split[1].hits(self.context.network(content.parts["weights"]))
            return Record({"counts": {"classes": hits}})
        limit = round(content.values["limit"] * len(turn.data) / sum(self.context.client_sizes))
        heads, seed = self._heads(turn.request), turn.seed.at(turn.request.turn)
        return Record({"statistics": _packed(self._fitted(turn).head_statistics(heads, limit, seed))})

    def upload_forms(self, request: Request) -> dict[str, Forms]:
        classes = self.context.classes
        if request.exchange == MEASURE:
            count, rows, columns = request.content.parts["heads"]["weights"].shape
            levels, exact = (count, rows - 1, columns + 2), (count, 2, columns + 2)
            return {"statistics": {"levels": (torch.int8, levels), "exact": (torch.float32, exact)}}
        return {
            "counts": {"classes": (torch.float32, (classes,) if request.exchange == COUNT else (2, classes))}
        }

    def _heads(self, request: Request) -> Heads:
        """The clients in one process share them: a network takes longer to build than to measure with."""
        if (last := self._last_heads) is None or last[0] is not request:
            parts, classes = request.content.parts, torch.tensor(request.content.values["classes"])
            weights = parts["heads"]["weights"]
            networks = [self._network(parts[f"network {k}"]) for k in range(len(weights))]
            last = self._last_heads = request, Heads(networks, weights, classes)
        return last[1]

    def _network(self, weights: Tensors) -> Network:
        """The global model's architecture, with or without its norms as the weights are."""
        network = self.context.fresh_network(self.context.seed)
        if len(weights) < len(network.state_dict()):
            without_norms(network)
        network.load_state_dict(weights)
        return network.eval()

    def _fitted(self, turn: Turn) -> Source:
        assert isinstance(turn.data, Source)
        return turn.data.split[0] if turn.request.content.values["hold_out"] else turn.data

    # The server's half

    def request(self, state: ServerState, this: Round) -> Record:
        return Record(
            values={"pooled": state.extra.values.get("pooled", []), "hold_out": this.validation is None}
        )

    def pool(self, state: ServerState, uploads: list[Upload], this: Round, meter: Meter) -> ServerState:
        """Pool new clients' images, and start the set from them unless a fitted one has their classes."""
        pooled, sets = state.extra.values.get("pooled", []), self.method.sets(uploads, self.method.renderer())
        state = _noting(state, pooled=sorted({*pooled, *(upload.client for upload in uploads)}))
        if not sets:
            return state
        kept = {origin: images for origin, images in state.pool.items() if origin.client in (*pooled, SERVER)}
        state = replace(state, pool=kept | {Origin(this.number, k): images for k, images in sets.items()})
        pool, own, renderer = state.uploaded, state.images, self.method.renderer()
        assert pool is not None and own is not None
        if state.extra.values.get("fit") and torch.isin(pool.labels, own.labels).all():
            return state
        state = _noting(state, fit=None)
        source = Source(pool, self.context.classes, self.context.compute)
        sizes = dict.fromkeys(pool.labels.unique().tolist(), self.method.ipc)
        # A pooled image is nobody's example, so one can stand for its cluster, and is sharper than the mean.
        problem = self.method.problem(sizes, None, this.seed.at("start"))
        problem = replace(problem, source=source, class_totals=ClassCounts(source.class_counts(), 1))
        latents = start_latents(problem, renderer, meter, members=1)
        return _with_set(state, this, _Version(self.method.finished(problem, renderer, latents), latents, {}))

    def fit(self, state: ServerState, this: Round, meter: Meter) -> ServerState:
        """Take the objective's steps, and keep the version of the set that does best on validation data."""
        if not (state.images and self.fits_in(this.number)):
            return state
        method, clients, steps = self.method, _Clients(this), self.settings.fitting.iterations
        labels, counts = (column.tolist() for column in state.images.labels.unique(return_counts=True))
        sizes = dict(zip(labels, counts, strict=True))
        problem = method.problem(sizes, self.context.network(state.weights), this.seed.at("fit"))
        renderer = method.renderer(state.generator, self.settings.prior.learns_generator)
        (start,) = state.latents.values()
        latents = {name: tensor.to(renderer.device, copy=True) for name, tensor in start.items()}
        fit, decoder = Fit(replace(problem, clients=clients), renderer, latents), renderer.space.decoder

        best, best_step = _Version(state.images, start, state.generator), 0
        scores = {0: self._score(best.images, clients, this)}
        if math.isnan(scores[0]):  # nothing could tell a good fit from a ruinous one
            return state
        for step in fit.steps(meter):
            if step * CHECKS % steps < CHECKS:
                images = method.finished(problem, renderer, latents)
                if (soft_labels := fit.objective.soft_labels) is not None:
                    images = replace(images, soft_labels=soft_labels.unflatten(0, (-1, images.tiles)))
                scores[step] = self._score(images, clients, this)
                if scores[step] >= max(scores[0], max(scores.values()) - PROBE_NOISE):
                    learned = decoder.state_dict() if decoder and self.settings.prior.learns_generator else {}
                    best, best_step = _Version(images, *deepcopy((latents, learned))), step
        record = {"steps": list(scores), "validation": list(scores.values()), "kept": best_step}
        return _with_set(_noting(state, fit=record), this, best)

    def calibrate(self, state: ServerState, this: Round) -> ServerState:
        """Fit the global model's last layer likewise. Skewed clients bias it most (Luo et al., 2021)."""
        steps = min(CALIBRATION_STEPS, self.settings.fitting.iterations) * self.fits_in(this.number)
        if not steps:
            return state
        network, clients = self.context.network(state.weights).requires_grad_(False), _Clients(this)
        if (layer := network.classifier).bias is None:
            return state
        counts = torch.tensor(clients.class_counts())
        classes, head = torch.arange(len(counts)), torch.cat([layer.weight.T, layer.bias[None]])
        prior = F.pad(
            self.settings.training.prior_shift * counts.log1p()[None], (0, 0, layer.in_features, 0)
        ).to(head)
        optimizer = torch.optim.Adam([head])
        for step in range(steps):
            heads = Heads([network], (head + prior)[None], classes)
            (statistics,) = clients.head_statistics(heads, 2 * self.settings.fitting.batch_real, this.seed)
            head.grad = statistics[:, :-2]
            optimizer.param_groups[0]["lr"] = CALIBRATION_RATE * min((step + 1) / 8, 1 - step / steps)
            optimizer.step()
        layer.weight.copy_(head[:-1].T)
        layer.bias.copy_(head[-1])
        return self.method.with_weights(state, network.state_dict())

    def _score(self, images: ImageSet, clients: "_Clients", this: Round) -> float:
        """The balanced accuracy of a briefly trained network. It starts alike for every version."""
        context, seed = self.context, this.seed.at("probe")
        recipe = Recipe(
            epochs=1, batch_size=50, optimizer="adam", lr=0.005, momentum=0.9, weight_decay=0.05, warmup=0.1,
            cosine=True, augmentation="flip_shift", flip=context.flip,
        )  # fmt: skip
        steps = min(PROBE_STEPS, 10 * self.settings.fitting.iterations)
        recipe = replace(recipe, epochs=max(steps // recipe.steps(len(images)), 1))
        train(
            network := context.fresh_network(seed),
            images,
            recipe,
            seed,
            context.compute,
            rate_flag="--lr-img",
        )
        if this.validation is None:
            hits, counts = clients.hits(network)
        else:
            hits, counts = Source(this.validation, context.classes, context.compute).hits(network)
        return fmean((hits / counts)[counts > 0].tolist() or [math.nan])


@dataclass(frozen=True)
class _Version:
    images: ImageSet
    latents: Latents
    generator: Tensors


@dataclass(frozen=True)
class _Clients:
    """A round's clients, measured as one. Each has its own seeds, and draws its share of the examples."""

    this: Round

    def class_counts(self) -> list[int]:
        return self._counts(COUNT, Record()).long().tolist()

    def hits(self, network: Network) -> Tensor:
        return self._counts(VALIDATE, Record({"weights": network.state_dict()}))

    def head_statistics(self, heads: Heads, limit: int, seed: Seed) -> Tensor:
        parts = {f"network {k}": network.state_dict() for k, network in enumerate(heads.networks)}
        parts["heads"] = {"weights": heads.weights}
        uploads = self._ask(MEASURE, Record(parts, {"classes": heads.classes.tolist(), "limit": limit}))
        sent = (_unpacked(upload.content.parts["statistics"]) for upload in uploads)
        weighted = (share * one for share, one in zip(shares(uploads), sent, strict=True))
        return sum(weighted, start=next(weighted))

    def _counts(self, exchange: Exchange, content: Record) -> Tensor:
        return torch.stack(
            [one.content.parts["counts"]["classes"] for one in self._ask(exchange, content)]
        ).sum(0)

    def _ask(self, exchange: Exchange, content: Record) -> list[Upload]:
        hold_out = Record(values={"hold_out": self.this.validation is None})
        return self.this.ask(exchange, content | hold_out, UNWATCHED)


def _packed(statistics: Tensor) -> Tensors:
    """A byte for each value, but for the heads' last rows. Drawing the examples errs far more than that."""
    values, last = statistics[:, :-1].clone(), statistics[:, -1:]
    # A deviation survives rounding, where a difference of rounded squares would not.
    values[..., -1] = (values[..., -1] - values[..., -2].square()).clamp(min=0).sqrt()
    units = values.abs().amax(1, keepdim=True) / 127
    levels = (values / units.clamp(min=1e-30)).round().to(torch.int8)
    return {"levels": levels, "exact": torch.cat([units, last], 1)}


def _unpacked(packed: Tensors) -> Tensor:
    units, last = packed["exact"].chunk(2, 1)
    values = packed["levels"] * units
    values[..., -1] = values[..., -2:].square().sum(-1)
    return torch.cat([values, last], 1)


def _noting(state: ServerState, **values: object) -> ServerState:
    return replace(state, extra=state.extra | Record(values=values))


def _with_set(state: ServerState, this: Round, version: _Version) -> ServerState:
    own, pool = Origin(this.number, SERVER), {k: x for k, x in state.pool.items() if k.client != SERVER}
    return replace(
        state, pool=pool | {own: version.images}, latents={own: version.latents}, generator=version.generator
    )
