"""What the methods that make images share: sizing a set, distilling it, sending it and pooling it."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from operator import add
from typing import ClassVar

import numpy as np
import torch

from fedglad.config.base import flag_name
from fedglad.config.distill import DistillSettings
from fedglad.config.names import FEATURES, OBJECTIVES, SPACES
from fedglad.core.errors import InputError
from fedglad.core.meter import Meter
from fedglad.core.records import Record, Tensors
from fedglad.core.seeds import Seed
from fedglad.distillation import allocation
from fedglad.distillation.client_data import SMALLEST_CLUSTER
from fedglad.distillation.distiller import Amend, Fit, random_latents, require_finite, start_latents
from fedglad.distillation.latents import MAX_RESIDENT_BYTES, gather, on_device
from fedglad.distillation.objectives.base import Problem, Trajectory
from fedglad.distillation.private_source import CLASS_PER_NOISE, IMAGES, set_demands
from fedglad.distillation.source import Source
from fedglad.distillation.spaces.base import Latents
from fedglad.distillation.split_backward import Renderer
from fedglad.federation.averaging import average
from fedglad.federation.messages import Upload
from fedglad.federation.methods import costs
from fedglad.federation.methods.base import Method, Round, Turn
from fedglad.federation.private import client_mechanisms
from fedglad.federation.state import SERVER, Origin, ServerState
from fedglad.federation.workload import Probe, Workload
from fedglad.models.network import Network
from fedglad.privacy.accounting import Demand
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import ImageSet
from fedglad.training.tiles import unpack_tiles

SET_PARTS = frozenset({"images", "latents", "generator"})
"""The parts of an upload that can carry a synthetic set."""
CLIENTS_OWN = ("keep_latents", "pool", "augment_matching")


class DistillingMethod(Method):
    distils = clients_distil = True
    can_share_set: ClassVar[bool] = False
    """Whether it can fit one set for all clients, by a federated objective."""
    smallest_class: ClassVar[int] = allocation.SMALLEST_CLASS
    """A client uses only the classes of which it has this many examples."""

    @classmethod
    def check(cls, settings: DistillSettings) -> None:
        super().check(settings)
        prior, fitting = settings.prior, settings.fitting
        objective, name = OBJECTIVES.load(fitting.objective), f"--objective {fitting.objective}"
        if objective.needs_trajectory and not (cls.trains_locally and settings.training.local_epochs):
            raise InputError(
                f"{name} matches a client's local training, and there is none. "
                "Use --method fedglad or feddg with --local-epochs of 1 or more, or choose another objective."
            )
        if objective.federated and not cls.can_share_set:
            raise InputError(f"{name} fits one set for all clients. Use --method fedglad, or --objective dm.")
        if FEATURES.load(fitting.features).learns and not objective.federated:
            raise InputError(f"{name} needs networks that stay as they were measured. Use --features blend.")
        for flag in CLIENTS_OWN if objective.federated else ():
            if getattr(settings, flag) != DistillSettings.fields()[flag].default:
                raise InputError(
                    f"{flag_name(flag)} is for sets that clients fit, and with {name} the server fits one. "
                    "Leave it out, or use --objective clusters."
                )
        if settings.synthesis.learn_labels and not objective.federated:
            raise InputError(f"{name} cannot learn labels. Use --objective ridge, or --soft-labels.")
        if settings.synthesis.server_ipc and cls.clients_distil:
            raise InputError(
                "--server-ipc is FedDG's. For one set of that size, give --ipc to --method fedglad."
            )
        if prior.learn_g_after and objective.federated:
            raise InputError(f"With {name}, only the server trains the generator. Use --learn-g.")
        if prior.learns_generator and not SPACES.load(prior.space).uses_generator:
            raise InputError(
                f"--space {prior.space} has no generator to learn. Use --space wp, or drop --learn-g."
            )

    @cached_property
    def budget(self) -> int:
        """--budget, or the images that --storage holds."""
        if (storage := self.settings.synthesis.storage) is None:
            return self.settings.synthesis.budget or 0
        fixed, one = (self.stored_bytes(images) for images in (0, 1))
        if (images := int(storage * 1e6 - fixed) // (one - fixed)) < self.context.classes:
            least = self.stored_bytes(self.context.classes) / 1e6
            raise InputError(f"--storage holds less than an image a class. Give at least {least + 5e-4:.3f}.")
        return images

    @property
    def ipc(self) -> int:
        """Of a set that the server fits."""
        if not (ipc := self.settings.synthesis.ipc or self.budget // self.context.classes):
            raise InputError(
                f"--budget holds less than an image a class. Give at least {self.context.classes}."
            )
        return ipc

    @property
    def most_images(self) -> int:
        return self.budget or (self.settings.synthesis.ipc or 0) * self.context.classes

    @property
    def class_needs(self) -> str:
        """For a user whose set lacks some classes, or all."""
        if self.settings.privacy.epsilon is not None:
            return "A class must rise above the noise at one client. Raise --epsilon, or use --method sums"
        least = f"at least {allocation.SMALLEST_CLASS} different images"
        return f"A class needs {least} at a client that is asked, and a share of --budget"

    def demands(self, client: int) -> dict[str, Demand]:
        if not self.clients_distil:
            return super().demands(client)
        queries = OBJECTIVES.load(self.settings.fitting.objective).queries
        size = self.context.client_sizes[client]
        return set_demands(self.settings, queries, size, self.context.classes) | super().demands(client)

    def outlook(self) -> str:
        sizes = self.context.client_sizes
        images = client_mechanisms(self.context, sizes.index(max(sizes))).get(IMAGES)
        if images is None or not images.count:
            return ""
        least = max(CLASS_PER_NOISE * images.noise_multiplier, allocation.SMALLEST_CLASS)
        typical = max(sizes) / self.context.classes
        text = (
            f"a class needs about {least:,.0f} images at one client, and the largest averages {typical:,.0f}"
        )
        remedy = f"\nIt would take {least / typical:.1f} times the data. --method sums needs far less."
        return text + remedy * (typical < least)

    def stored_bytes(self, images: int) -> int:
        """Of a set's parameters and any soft labels, which are all float32."""
        settings = self.settings
        soft = settings.evaluation.soft_labels or settings.synthesis.learn_labels
        labels = 4 * settings.synthesis.tiles * self.context.classes * soft
        return self.renderer().space.stored_bytes(images, settings.prior.learns_generator) + images * labels

    def images_in(self, number: int, class_counts: np.ndarray) -> float:
        settings, synthesis = self.settings, self.settings.synthesis
        if not settings.distils_in(number):
            return 0
        if synthesis.ipc is not None:
            images = synthesis.ipc * float((class_counts >= allocation.SMALLEST_CLASS).sum())
        else:
            room = sum(self.context.client_sizes) / SMALLEST_CLUSTER / synthesis.tiles
            images = min(allocation.round_budget(settings, self.budget), room)
        return settings.federation.frac * images

    def workload(self, probe: Probe) -> Workload:
        return super().workload(probe) + self.fitting_workload(probe)

    def fitting_workload(self, probe: Probe) -> Workload:
        """Of making the images, and of the server's training on them. One class of one client is timed."""
        context, settings, renderer = self.context, self.settings, self.renderer()
        federation, synthesis, fitting = settings.federation, settings.synthesis, settings.fitting
        kind, label = OBJECTIVES.load(fitting.objective), int(probe.class_counts.sum(0).argmax())
        examples = probe.data.subset((probe.data.class_ids == label).nonzero()[: costs.PROBE_EXAMPLES, 0])
        count = max(min(renderer.chunk_size, len(examples) // SMALLEST_CLUSTER), 1)
        count = count if kind.by_cluster else synthesis.ipc or count
        start, end = (context.fresh_network(context.seed.at(side)) for side in (0, 1))
        problem = replace(
            self.problem({label: count}, start, context.seed),
            source=Source(examples, context.classes, context.compute),
            trajectory=Trajectory(start, end),
        )
        measure = partial(kind(problem, **fitting.objective_options).measure, context.seed, 0.5)
        latents = random_latents(renderer, problem.image_labels, context.seed)
        step = partial(renderer.backward, latents, measure(), costs.discard)

        each_round = [
            self.images_in(number, probe.class_counts) for number in range(1, federation.rounds + 1)
        ]
        images, turns = sum(each_round), federation.frac * sum(map(bool, each_round))
        starts = 1 + self.start_steps(renderer)
        measurements = min(fitting.targets or fitting.iterations, fitting.iterations)
        measured = turns * (measurements * costs.examples_measured(self, probe) + len(probe.data))
        pools = list(
            accumulate(each_round, add if federation.pool == "all" else lambda kept, new: new or kept)
        )
        taught = settings.training.server_epochs * sum(pools) * synthesis.tiles
        starting = images / count * starts * probe.shared(lambda: costs.start_step(renderer, latents))
        stepping = images / count * fitting.iterations * probe.shared(lambda: step)
        seconds = {
            "distillation": starting + stepping + measured / len(examples) * probe.shared(lambda: measure),
            "server training": taught * costs.server_training(self, probe),
        }

        pixels = renderer.render(latents).byte() if settings.prior.clamp else renderer.render(latents)
        latent_bytes = sum(tensor.nbytes for tensor in latents.values()) / count
        upload = images * (latent_bytes if self.sends_latents(latents, pixels) else pixels.nbytes / count)
        generator_bytes = renderer.space.stored_bytes(0, settings.prior.learns_generator)
        upload += turns * len(context.client_sizes) * generator_bytes
        largest = max(each_round) / federation.frac * max(context.client_sizes) / len(probe.data)
        memory = 3 * probe.jobs * min(largest * latent_bytes, MAX_RESIDENT_BYTES)
        return Workload(seconds, upload * self.clients_distil, memory, int(pools[-1]))

    def request(self, state: ServerState) -> Record:
        return Record(
            {"weights": state.weights} | ({"generator": state.generator} if state.generator else {})
        )

    def distil_locally(
        self, turn: Turn, meter: Meter, trained: Network | None = None, amend: Amend = None
    ) -> tuple[Record, Record]:
        """The upload that carries this client's set, and the state that holds its latents."""
        if not self.settings.distils_in(turn.request.round):
            return Record(), turn.state
        problem = self._local_problem(turn, trained)
        if not problem.images_per_class:
            return Record(), Record()
        generator = turn.request.content.parts.get("generator")
        renderer = self.renderer(generator, self.settings.prior.learns_generator)
        kept = turn.state.parts.get("latents") if self.settings.synthesis.keep_latents else None
        return self.upload(turn, problem, renderer, self.distil(problem, renderer, meter, kept, amend))

    def distil(
        self, problem: Problem, renderer: Renderer, meter: Meter, kept: Latents | None, amend: Amend = None
    ) -> Latents:
        starting = self.start_steps(renderer) * (kept is None)
        start, fit = meter.split([starting, self.settings.fitting.iterations])
        if kept is None:
            latents = start_latents(problem, renderer, start)
        else:
            count, device = len(problem.image_labels), renderer.device
            latents = gather(count, renderer.chunk_size, lambda rows: on_device(kept, rows, device))
        Fit(problem, renderer, latents, amend).run(fit)
        return latents

    def start_steps(self, renderer: Renderer) -> int:
        """Those that bring the latents' images to where a fit begins."""
        prior = self.settings.prior
        return prior.start_steps * (prior.pix_init == "clusters" and renderer.space.searches_start)

    def problem(self, images_per_class: dict[int, int], reference: Network | None, seed: Seed) -> Problem:
        context, settings = self.context, self.settings
        strategy = settings.training.augmentation if settings.fitting.augment_matching else "none"
        strategy = OBJECTIVES.load(settings.fitting.objective).augmentation or strategy
        if reference is not None:
            reference.requires_grad_(False)
        features = FEATURES.load(settings.fitting.features)
        networks = features(settings, context.compute, context.fresh_network, reference)
        augmentation = Augmentation.parse(strategy, flip=context.flip)
        return Problem(settings, context.compute, seed, images_per_class, networks, augmentation)

    def renderer(self, generator: Tensors | None = None, trainable: bool = False) -> Renderer:
        """The run's renderer, or one over a copy of the generator that has the given weights or may learn."""
        renderer = self.context.renderer
        assert renderer is not None
        return replace(renderer, space=renderer.space.with_decoder(generator, trainable))

    def share(self, images: int, client: int) -> int:
        """A client's part of so many images. The parts add up to no more."""
        sizes = self.context.client_sizes
        before, after = (images * sum(sizes[:end]) // sum(sizes) for end in (client, client + 1))
        return after - before

    def quota(self, client: int) -> int:
        """A client's part of the budget in a round."""
        return self.share(allocation.round_budget(self.settings, self.budget), client)

    def upload(
        self, turn: Turn, problem: Problem, renderer: Renderer, latents: Latents
    ) -> tuple[Record, Record]:
        """A client's set, less any image that copies one of its examples, and the state that keeps it."""
        images = self.finished(problem, renderer, latents).images
        labels, tiles = problem.image_labels, problem.settings.synthesis.tiles
        if problem.settings.prior.pix_init != "real":
            sent = ~turn.data.copies(unpack_tiles(images, tiles)).view(-1, tiles).any(1)
            if not sent.any():
                return Record(), Record()
            if not sent.all():
                images, labels = images[sent.to(images.device)], labels[sent]
                latents = {name: tensor[sent.to(tensor.device)] for name, tensor in latents.items()}
        image_format, decoder = renderer.space.image_format, renderer.space.decoder
        if image_format.clamp:
            images = (image_format.normalisation.undo(images) * 255).round().byte()
        parts = (
            {"latents": latents} if self.sends_latents(latents, images) else {"images": {"images": images}}
        )
        if decoder and any(weight.requires_grad for weight in decoder.parameters()):
            parts["generator"] = decoder.state_dict()
        kept = Record({"latents": latents, "set": {"labels": labels}})
        return Record(parts, {"labels": labels.tolist()}), kept

    def sets(self, uploads: list[Upload], renderer: Renderer) -> dict[int, ImageSet]:
        """The images of each client that sent some."""
        sets = {}
        for upload in uploads:
            parts = upload.content.parts
            if "labels" in upload.content.values:
                images = parts["images"]["images"] if "images" in parts else renderer.render(parts["latents"])
                if images.dtype == torch.uint8:
                    images = renderer.space.image_format.normalisation.apply(images / 255)
                labels = torch.tensor(upload.content.values["labels"])
                sets[upload.client] = ImageSet(images, labels, self.settings.synthesis.tiles)
        return sets

    def pool_uploads(self, state: ServerState, uploads: list[Upload], this: Round) -> ServerState:
        """The state with the uploaded sets in its pool, and the learned generator averaged."""
        if learners := [upload for upload in uploads if "generator" in upload.content.parts]:
            state = replace(state, generator=average(learners, "generator"))
        sets = self.sets(uploads, self.renderer(state.generator))
        return self.pooled(state, sets, this.number) if sets else state

    def pooled(self, state: ServerState, sets: dict[int, ImageSet], number: int) -> ServerState:
        def stays(origin: Origin) -> bool:
            if self.settings.synthesis.keep_latents:  # a client that sat this round out keeps its set
                return origin.client not in (*sets, SERVER)
            return self.settings.federation.pool == "all" and origin.client != SERVER

        older = {origin: images for origin, images in state.pool.items() if stays(origin)}
        latents = {origin: state.latents[origin] for origin in older if origin in state.latents}
        newer = {Origin(number, client): images for client, images in sets.items()}
        return replace(state, pool=older | newer, latents=latents)

    def finished(self, problem: Problem, renderer: Renderer, latents: Latents) -> ImageSet:
        images = renderer.render(latents)
        require_finite(images, problem)
        return ImageSet(images, problem.image_labels, self.settings.synthesis.tiles)

    def sends_latents(self, latents: Latents, images: torch.Tensor) -> bool:
        """Whichever of images and latents is smaller travels, unless the choice of generator decides it."""
        smaller = sum(tensor.nbytes for tensor in latents.values()) < images.nbytes
        return self.settings.prior.learn_g_after or (smaller and not self.settings.prior.learn_g)

    def _local_problem(self, turn: Turn, trained: Network | None) -> Problem:
        settings, number = self.settings, turn.request.round
        received = self.context.network(turn.request.content.parts["weights"])
        reference = received if number > 1 else None  # the first round's model is untrained
        class_totals = turn.data.class_totals()
        counts = turn.data.class_counts() if settings.prior.pix_init == "real" else class_totals.counts
        if settings.synthesis.keep_latents and "set" in turn.state.parts:
            labels, images = turn.state.parts["set"]["labels"].unique(return_counts=True)
            sizes = dict(zip(labels.tolist(), images.tolist(), strict=True))
        elif settings.synthesis.ipc is not None:
            sizes = allocation.per_class(counts, settings.synthesis.ipc)
        else:
            sizes = allocation.by_share(counts, self.quota(turn.client), settings.synthesis.tiles)
        trajectory = Trajectory(received, trained) if trained else None
        problem = self.problem(sizes, reference, turn.seed.at("distil"))
        return replace(problem, source=turn.data, class_totals=class_totals, trajectory=trajectory)
