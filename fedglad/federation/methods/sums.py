"""One shot: each site uploads sums of fixed features. The server solves for the head, and fits a set."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.config.distill import DistillSettings
from fedglad.config.names import DEFAULT_OBJECTIVE
from fedglad.core.errors import InputError
from fedglad.core.meter import UNWATCHED, Meter
from fedglad.core.records import Forms, Record, Tensors
from fedglad.core.seeds import Seed
from fedglad.data.source import some
from fedglad.distillation import inversion
from fedglad.distillation.client_data import SMALLEST_CLUSTER
from fedglad.distillation.distiller import encoded
from fedglad.distillation.gaussians import combined
from fedglad.distillation.moments import Statistics
from fedglad.distillation.spaces.base import Latents
from fedglad.distillation.sums import TEXTURE, pooled_means, sum_forms
from fedglad.federation.messages import Exchange, Request
from fedglad.federation.methods.base import Round, Turn
from fedglad.federation.methods.distilling import DistillingMethod
from fedglad.federation.private import client_mechanisms
from fedglad.federation.state import SERVER, Origin, ServerState
from fedglad.federation.workload import Probe, Workload
from fedglad.models.backbones import Backbone, load_backbone
from fedglad.privacy.accounting import Demand
from fedglad.privacy.outlook import outlook
from fedglad.privacy.sums import QUERIES
from fedglad.training.examples import ImageSet
from fedglad.training.tiles import pack_tiles

SUM = Exchange("sum", frozenset({"sums"}))
START_NOISE, START_NOISE_FALL = 0.1, 0.7
"""Each image starts apart from its class's others, by noise that falls so with every finer scale."""


class Sums(DistillingMethod):
    clients_distil = trains_locally = False
    can_share_set = sends_sums = True
    smallest_class = SMALLEST_CLUSTER
    ignores = (
        frozenset({"frac", "schedule_rounds", "distil_every", "eval_it", "best_by", "wait_eval"})
        | {"learn_labels", "learn_g", "lr_g", "pix_init", "features", "blend", "batch_real"}
        | {"server_epochs", "lr_server", "momentum", "reg", "final_rate", "prior_shift"}
        | {"max_grad_norm", "max_physical_batch_size"}
    )

    @classmethod
    def check(cls, settings: DistillSettings) -> None:
        super().check(settings)
        network, objective = settings.network, settings.fitting.objective
        for refused, reason in (
            (settings.federation.rounds > 1, "has one round. Leave --rounds out"),
            (not network.spec(32).pretrained, "needs fixed features. Give --backbone in place of --model"),
            (network.fine_tune, "leaves the backbone frozen. Leave --fine-tune out"),
            (objective != DEFAULT_OBJECTIVE, f"fits by {DEFAULT_OBJECTIVE}. Leave --objective out"),
        ):
            if refused:
                raise InputError(f"--method sums {reason}, or use --method fedglad.")

    @cached_property
    def backbones(self) -> list[Backbone]:
        return [load_backbone(name) for name in self.settings.network.backbone or [self.context.model.name]]

    @property
    def most_images(self) -> int:
        return self.ipc * self.context.classes

    @property
    def class_needs(self) -> str:
        if self.settings.privacy.epsilon is not None:
            return (
                "A class must rise above the noise, for the global model too, and a set takes two that do. "
                "It needs more images, a larger --epsilon or fewer clients"
            )
        return f"A class needs {SMALLEST_CLUSTER} different images at one site, and a set takes two classes"

    def outlook(self) -> str:
        context, delta = self.context, self.settings.privacy.delta
        width, mechanisms = self.backbones[0].width, client_mechanisms(context, 0)
        return outlook(mechanisms, delta, width, context.classes, context.client_sizes)

    def demands(self, client: int) -> dict[str, Demand]:
        return sum_demands(len(self.backbones))

    def client(self, turn: Turn) -> tuple[Record, Record]:
        sums = [turn.data.sums(backbone) for backbone in self.backbones]
        return sum_record(sums, turn.data.withheld()), Record()

    def upload_forms(self, request: Request) -> dict[str, Forms]:
        return {"sums": self._forms}

    def server(self, state: ServerState, this: Round) -> ServerState:
        asking, fitting = this.meter.split([1, 3])
        uploads = this.ask(SUM, Record(), asking)
        for upload in uploads:
            if text := withheld_text(upload.content, self.context.class_names):
                this.tell(upload.client, text)
        return self.solve(state, [upload.content for upload in uploads], this.seed, fitting)

    def solve(self, state: ServerState, uploads: list[Record], seed: Seed, meter: Meter) -> ServerState:
        """All that follows the upload. It depends on nothing else about the sites."""
        sites = [
            [_section(upload.parts["sums"], k) for upload in uploads] for k in range(len(self.backbones))
        ]
        known = [_statistics(*pair) for pair in zip(self.backbones, sites, strict=True)]
        if known[0] is None:
            return state
        gaussians, device = known[0].gaussians, self.context.compute.device
        weight, bias = gaussians.head(self.context.classes)
        head = {"classifier.weight": weight.to(device), "classifier.bias": bias.to(device)}
        agreeing = [one for one in known if one and one.gaussians.labels.equal(gaussians.labels)]
        mean_images = pooled_means(sites[0], "images", gaussians.labels)
        latents = self._start(mean_images, gaussians.labels, seed.at("start"))
        renderer, own = self.renderer(), Origin(1, SERVER)
        inversion.fit(renderer, latents, agreeing, self.settings, seed.at("fit"), meter)
        if not (images := renderer.render(latents)).isfinite().all():
            raise InputError("The fit diverged. Lower --lr-img.")
        made = ImageSet(images, gaussians.labels.repeat_interleave(self.ipc), self.settings.synthesis.tiles)
        return replace(self.with_weights(state, head), pool={own: made}, latents={own: latents})

    def images_in(self, number: int, class_counts: np.ndarray) -> float:
        return self.most_images

    def fitting_workload(self, probe: Probe) -> Workload:
        context, steps = self.context, self.settings.fitting.iterations
        pixels = torch.rand(8, *context.shape, generator=context.seed.generator()).to(context.compute.device)

        def step() -> None:
            seen = pixels.clone().requires_grad_()
            torch.stack([backbone(seen).sum() for backbone in self.backbones]).sum().backward()

        each = probe.alone(step) / len(pixels)
        pictures = self.most_images * self.settings.synthesis.tiles
        seconds = {
            "features": 0.4 * each * sum(context.client_sizes),
            "distillation": 1.3 * each * pictures * steps,
        }
        upload = sum(4 * torch.Size(shape).numel() for _, shape in self._forms.values())
        return Workload(seconds, upload * len(context.client_sizes), 0, self.most_images)

    @cached_property
    def _forms(self) -> Forms:
        context, noised = self.context, self.settings.privacy.epsilon is not None
        return {
            f"{k}/{name}": form
            for k, backbone in enumerate(self.backbones)
            for name, form in sum_forms(backbone, context.shape, context.classes, noised).items()
        }

    def _start(self, means: Tensor, labels: Tensor, seed: Seed) -> Latents:
        channels, side, _ = self.context.shape
        tiles, draws = self.settings.synthesis.tiles, seed.generator()
        pictures = F.interpolate(means.cpu(), side, mode="bilinear").repeat_interleave(self.ipc * tiles, 0)
        for level in range(4):
            noise = torch.randn(len(pictures), channels, 2 << level, 2 << level, generator=draws)
            noise = (noise + 3 * noise.mean(1, keepdim=True)) / 4 * channels**0.5 * (self.ipc * tiles > 1)
            pictures += START_NOISE * START_NOISE_FALL**level * F.interpolate(noise, side, mode="bilinear")
        images = self.context.normalisation.apply(pictures.clamp(0, 1).to(self.context.compute.device))
        labels = labels.repeat_interleave(self.ipc)
        return encoded(pack_tiles(images, tiles), labels, self.renderer(), self.settings, seed, UNWATCHED)


def sum_demands(backbones: int) -> dict[str, Demand]:
    return {name: Demand(1.0, count * backbones, share) for name, (count, share) in QUERIES.items()}


def sum_record(by_backbone: list[Tensors], withheld: list[int]) -> Record:
    sums = {f"{k}/{name}": x for k, tensors in enumerate(by_backbone) for name, x in tensors.items()}
    return Record({"sums": sums}, {"withheld": withheld})


def withheld_text(upload: Record, classes: Sequence[str]) -> str:
    labels = upload.values.get("withheld")
    names = [repr(name) for k, name in enumerate(classes) if isinstance(labels, list) and k in labels]
    reason = f"sums over fewer than {SMALLEST_CLUSTER} different images would reveal them"
    return f"withholds {some(names)}: {reason}" if names else ""


def _section(sums: Tensors, backbone: int) -> Tensors:
    return {
        name.removeprefix(f"{backbone}/"): x.cpu()
        for name, x in sums.items()
        if name.startswith(f"{backbone}/")
    }


def _statistics(backbone: Backbone, sites: list[Tensors]) -> Statistics | None:
    if (gaussians := combined(sites, unit=not backbone.pretrained)) is None:
        return None
    textures = [pooled_means(sites, name, gaussians.labels) for name in sites[0] if name.startswith(TEXTURE)]
    return Statistics(backbone, gaussians, textures)
