"""What the methods that make images share: sizing a set, distilling it, sending it and pooling it."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch

from fedglad.config.distill import DistillSettings
from fedglad.config.names import OBJECTIVES
from fedglad.distillation import allocation
from fedglad.distillation.distiller import fit_latents, require_finite, start_latents
from fedglad.distillation.latents import gather, on_device
from fedglad.distillation.networks import MatchingNetworks
from fedglad.distillation.objectives.base import Problem, Trajectory
from fedglad.distillation.source import Source
from fedglad.distillation.spaces import GeneratorSpace, Latents
from fedglad.distillation.split_backward import Renderer, Target
from fedglad.errors import InputError
from fedglad.federation.averaging import average
from fedglad.federation.messages import Record, Tensors, Upload
from fedglad.federation.methods.base import Method, Round, Turn
from fedglad.federation.state import SERVER, Origin, ServerState
from fedglad.meter import Meter
from fedglad.models.network import Network
from fedglad.seeds import Seed
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import ImageSet

SET_PARTS = frozenset({"images", "latents", "generator"})
"""The parts of an upload that can carry a synthetic set."""


class DistillingMethod(Method):
    distils = clients_distil = True

    @classmethod
    def check(cls, settings: DistillSettings) -> None:
        super().check(settings)
        if OBJECTIVES.load(settings.objective).needs_trajectory and not (
            cls.trains_locally and settings.local_epochs
        ):
            raise InputError(
                f"--objective {settings.objective} matches a client's local training, and there is none. "
                "Use --method fedglad or feddg with --local-epochs of 1 or more, or choose another objective."
            )

    def request(self, state: ServerState) -> Record:
        return Record(
            {"weights": state.weights} | ({"generator": state.generator} if state.generator else {})
        )

    def phases(self, this: Round) -> list[Meter]:
        """The round's meter, split roughly among the clients, the server's own set, and its training."""
        own_set = bool(self.settings.condense or self.settings.server_ipc)
        return this.meter.split([10, 3 * own_set, 1])

    def distil_locally(
        self,
        turn: Turn,
        meter: Meter,
        trained: Network | None = None,
        amend: Callable[[Problem, Target], Target] = lambda problem, target: target,
    ) -> tuple[Record, Record]:
        """The upload that carries this client's set, and the state that holds its latents."""
        if not self.settings.distils_in(turn.request.round):
            return Record(), turn.state
        problem = self._local_problem(turn, trained)
        if not problem.images_per_class:
            return Record(), Record()
        renderer = self.renderer(turn.request.content.parts.get("generator"), self.settings.learns_generator)
        kept = turn.state.parts.get("latents") if self.settings.keep_latents else None
        latents = self.distil(problem, renderer, meter, kept, lambda target: amend(problem, target))
        labels = {"labels": problem.image_labels}
        return self._upload(problem, renderer, latents), Record({"latents": latents, "set": labels})

    def distil(
        self,
        problem: Problem,
        renderer: Renderer,
        meter: Meter,
        kept: Latents | None = None,
        amend: Callable[[Target], Target] = lambda target: target,
    ) -> Latents:
        starting = self.settings.start_steps * (kept is None and self.settings.pix_init == "groups")
        start, fit = meter.split([starting * (self.settings.space == "wp"), self.settings.iterations])
        if kept is None:
            latents = start_latents(problem, renderer, start)
        else:
            count, device = len(problem.image_labels), renderer.device
            latents = gather(count, renderer.chunk_size, lambda rows: on_device(kept, rows, device))
        fit_latents(problem, renderer, latents, fit, amend)
        return latents

    def problem(self, images_per_class: dict[int, int], reference: Network | None, seed: Seed) -> Problem:
        context, settings = self.context, self.settings
        strategy = settings.dsa_strategy if settings.augment_matching else "none"
        if reference is not None:
            reference.requires_grad_(False)
        networks = MatchingNetworks(context.fresh_network, reference, settings.networks, settings.blend)
        augmentation = Augmentation.parse(strategy, flip=context.flip)
        return Problem(settings, context.compute, seed, images_per_class, networks, augmentation)

    def renderer(self, generator: Tensors | None = None, trainable: bool = False) -> Renderer:
        """The run's renderer, or one over a copy of the generator that has the given weights or may learn."""
        renderer = self.context.renderer
        assert renderer is not None
        if not isinstance(renderer.space, GeneratorSpace) or not (generator or trainable):
            return renderer
        own = copy.deepcopy(renderer.space.generator).requires_grad_(trainable)
        if generator:
            own.load_state_dict(generator)
        return replace(renderer, space=replace(renderer.space, generator=own))

    def quota(self, number: int, client: int) -> int:
        """A client's part of --budget in a round. The parts add up to no more than the budget."""
        images, sizes = allocation.round_budget(self.settings, number), self.context.client_sizes
        before, after = (images * sum(sizes[:end]) // sum(sizes) for end in (client, client + 1))
        return after - before

    def pool_uploads(
        self, state: ServerState, uploads: list[Upload], this: Round, meter: Meter
    ) -> ServerState:
        """The state with the uploaded sets in its pool, and the learned generator averaged."""
        if learners := [upload for upload in uploads if "generator" in upload.content.parts]:
            state = replace(state, generator=average(learners, "generator"))
        renderer = self.renderer(state.generator)
        sets = {}
        for upload in uploads:
            parts = upload.content.parts
            if "labels" in upload.content.values:
                images = parts["images"]["images"] if "images" in parts else renderer.render(parts["latents"])
                labels = torch.tensor(upload.content.values["labels"])
                sets[upload.client] = ImageSet(images, labels, self.settings.tiles)
        return self._with_own_set(self.pooled(state, sets, this.number), this, meter) if sets else state

    def pooled(self, state: ServerState, sets: dict[int, ImageSet], number: int) -> ServerState:
        def stays(origin: Origin) -> bool:
            if self.settings.keep_latents:  # a client that sat this round out still stands by its set
                return origin.client not in (*sets, SERVER)
            return self.settings.pool == "all" and origin.client != SERVER

        older = {origin: images for origin, images in state.pool.items() if stays(origin)}
        latents = {origin: state.latents[origin] for origin in older if origin in state.latents}
        newer = {Origin(number, client): images for client, images in sets.items()}
        return replace(state, pool=older | newer, latents=latents)

    def finished(self, problem: Problem, renderer: Renderer, latents: Latents) -> ImageSet:
        images = renderer.render(latents)
        require_finite(images, problem)
        return ImageSet(images, problem.image_labels, self.settings.tiles)

    def sends_latents(self, latents: Latents, images: torch.Tensor) -> bool:
        """Whichever of images and latents is smaller travels, unless the choice of generator decides it."""
        smaller = sum(tensor.nbytes for tensor in latents.values()) < images.nbytes
        return self.settings.learn_g_after or (smaller and not self.settings.learn_g)

    def _local_problem(self, turn: Turn, trained: Network | None) -> Problem:
        settings, number = self.settings, turn.request.round
        received = self.context.network(turn.request.content.parts["weights"])
        judge = received if number > 1 else None  # the first round's model is untrained
        census = turn.data.census(judge, settings.focus)
        if settings.keep_latents and "set" in turn.state.parts:
            labels, images = turn.state.parts["set"]["labels"].unique(return_counts=True)
            sizes = dict(zip(labels.tolist(), images.tolist(), strict=True))
        elif settings.ipc is not None:
            sizes = allocation.per_class(census.counts, settings.ipc)
        else:
            sizes = allocation.by_share(census, self.quota(number, turn.client), settings.tiles)
        reference = trained if settings.reference == "local" and trained else judge
        trajectory = Trajectory(received, trained) if trained else None
        problem = self.problem(sizes, reference, turn.seed.at("distil"))
        return replace(problem, source=turn.data, census=census, trajectory=trajectory)

    def _upload(self, problem: Problem, renderer: Renderer, latents: Latents) -> Record:
        images = self.finished(problem, renderer, latents).images
        parts = (
            {"latents": latents} if self.sends_latents(latents, images) else {"images": {"images": images}}
        )
        if self.settings.learns_generator:
            assert isinstance(renderer.space, GeneratorSpace)
            parts["generator"] = renderer.space.generator.state_dict()
        return Record(parts, {"labels": problem.image_labels.tolist()})

    def _with_own_set(self, state: ServerState, this: Round, meter: Meter) -> ServerState:
        """Distil the pool as a client distils its data, if --condense or --server-ipc asks."""
        pool, context = state.uploaded, self.context
        assert pool is not None
        if not (sizes := allocation.of_pool(self.settings, Counter(pool.labels.tolist()))):
            return state
        source = Source(pool, context.classes, context.compute)
        start, end = context.network(state.weights), context.network(state.weights)
        if OBJECTIVES.load(self.settings.objective).needs_trajectory:
            source.train(end, context.local_recipe(this.number), this.seed.at("expert"))
        problem = self.problem(sizes, start, this.seed.at("condense"))
        problem = replace(problem, source=source, trajectory=Trajectory(start, end))
        renderer, origin = self.renderer(state.generator), Origin(this.number, SERVER)
        latents = self.distil(_condensing(problem) if self.settings.condense else problem, renderer, meter)
        own = self.finished(problem, renderer, latents)
        return replace(state, pool=state.pool | {origin: own}, latents={origin: latents})


def _condensing(problem: Problem) -> Problem:
    """A few images teach best if they are typical ones, and the clients have stretched theirs already."""
    settings, census = problem.settings, problem.data.census(None, 0)
    plainer = {
        "margin": settings.condense_margin,
        "pixel_weight": settings.condense_pixel_weight,
        "stretch": 0.0,
    }
    # A pooled image is nobody's example, so groups may be as small as the sizes need.
    room = min(census.counts[label] // count for label, count in problem.pictures_per_class.items())
    census = replace(census, smallest_group=min(room, census.smallest_group))
    return replace(problem, settings=settings.model_copy(update=plainer), census=census)
