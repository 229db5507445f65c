"""FedDG (arXiv 2312.01537): clients send a small model's weights, and the server distils their steps.

Weights are never averaged. The server trains the small model, and larger ones too, on the images.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fedglad.config.distill import DistillSettings
from fedglad.config.names import OBJECTIVES
from fedglad.core.errors import InputError
from fedglad.core.meter import Meter
from fedglad.core.records import Record, Tensors
from fedglad.distillation.allocation import SMALLEST_CLASS
from fedglad.distillation.objectives.base import Trajectory
from fedglad.distillation.spaces.base import Latents
from fedglad.federation.averaging import average
from fedglad.federation.methods.base import Round, Turn
from fedglad.federation.methods.distilling import DistillingMethod
from fedglad.federation.methods.fedavg import TRAIN
from fedglad.federation.state import SERVER, Origin, ServerState
from fedglad.models.names import ModelSpec
from fedglad.training.examples import ImageSet
from fedglad.training.trainer import train


class FedDG(DistillingMethod):
    clients_distil = False
    ignores = frozenset({"server_momentum"})

    @classmethod
    def check(cls, settings: DistillSettings) -> None:
        super().check(settings)
        for wrong, remedy in (
            (not OBJECTIVES.load(settings.fitting.objective).needs_trajectory, "--objective mtt"),
            (settings.prior.pix_init != "noise", "--pix-init noise"),
            (settings.synthesis.distil_every != 1, "--distil-every 1"),
            (settings.synthesis.keep_latents, "fresh latents each round, without --keep-latents"),
            (settings.prior.learns_generator, "a frozen generator, without --learn-g"),
        ):
            if wrong:
                raise InputError(f"FedDG's server distils from weights alone, so it needs {remedy}.")

    @property
    def specs(self) -> list[ModelSpec]:
        small = self.context.model
        pool = self.settings.evaluation.pool_specs(small)
        return [small, *(spec for spec in pool if spec.label != small.label)]

    def images_in(self, number: int, class_counts: np.ndarray) -> float:
        if (ipc := self.settings.synthesis.server_ipc) is not None:
            return ipc * self.context.classes
        return super().images_in(number, np.full_like(class_counts, SMALLEST_CLASS))

    def start(self) -> ServerState:
        seed = self.context.seed.at("global model")
        return ServerState(
            {spec.label: self.context.fresh_network(seed, spec).state_dict() for spec in self.specs}
        )

    def client(self, turn: Turn) -> tuple[Record, Record]:
        return Record({"weights": self.train_locally(turn, turn.meter).state_dict()}), Record()

    def server(self, state: ServerState, this: Round) -> ServerState:
        clients, distilling, training = this.meter.split([1, 8, 2])
        uploads = this.ask(TRAIN, Record({"weights": state.weights}), clients)
        steps = {upload.client: upload.content.parts["weights"] for upload in uploads}
        if self.settings.synthesis.server_ipc is not None:
            steps = {SERVER: average(uploads, "weights")}
        meters = distilling.split([1] * len(steps))
        tasks = [
            partial(self._distil_step, state, this, *step, meter)
            for step, meter in zip(steps.items(), meters, strict=True)
        ]
        fitted = dict(zip(steps, self.context.compute.run(tasks, [1] * len(tasks)), strict=True))
        state = self.pooled(state, {client: images for client, (images, _) in fitted.items()}, this.number)
        state = replace(state, latents=state.latents | {Origin(this.number, k): fitted[k][1] for k in fitted})

        meters = training.split([1] * len(self.specs))
        trainings = [partial(self._train, state, this, *job) for job in zip(self.specs, meters, strict=True)]
        trained = self.context.compute.run(trainings, [1] * len(trainings))
        return replace(state, models=dict(zip(state.models, trained, strict=True)))

    def _distil_step(
        self, state: ServerState, this: Round, client: int, end: Tensors, meter: Meter
    ) -> tuple[ImageSet, Latents]:
        classes, synthesis = self.context.classes, self.settings.synthesis
        # The server cannot know which classes a client holds.
        ipc = synthesis.server_ipc if client == SERVER else synthesis.ipc or self.quota(client) // classes
        problem = self.problem(dict.fromkeys(range(classes), ipc or 1), None, this.seed.at("distil", client))
        problem = replace(problem, trajectory=Trajectory(*map(self.context.network, (state.weights, end))))
        latents = self.distil(problem, self.renderer(), meter, kept=None)
        return self.finished(problem, self.renderer(), latents), latents

    def _train(self, state: ServerState, this: Round, spec: ModelSpec, meter: Meter) -> Tensors:
        context, images = self.context, state.images
        assert images is not None
        recipe = context.server_recipe(this.number)
        if spec.label != context.model.label:
            recipe = replace(recipe, momentum=0.9, weight_decay=1e-5)
        network, seed = context.network(state.models[spec.label], spec), this.seed.at("refine", spec.label)
        train(network, images, recipe, seed, context.compute, rate_flag="--lr-server", meter=meter)
        return network.state_dict()
