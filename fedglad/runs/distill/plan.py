"""Everything that is read, chosen and checked before a run writes anything."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedglad.config.distill import DistillSettings
from fedglad.config.names import METHODS, OBJECTIVES, SPACES
from fedglad.config.sparsity import TOO_NARROW
from fedglad.core.compute import Compute
from fedglad.core.devices import has_bfloat16
from fedglad.core.errors import InputError
from fedglad.data.dataset import Dataset
from fedglad.data.loading import load_dataset
from fedglad.data.partition import class_counts, partition
from fedglad.data.readers.python import PythonData
from fedglad.distillation.split_backward import Renderer
from fedglad.evaluation.evaluator import Evaluator
from fedglad.events import Listener, Notice
from fedglad.federation import private
from fedglad.federation.context import Context
from fedglad.federation.methods.base import Method
from fedglad.models.kernel.binding import backend_name
from fedglad.models.sparse import pays
from fedglad.privacy.data import check_whole, check_window
from fedglad.privacy.journal import Journal
from fedglad.runs import hardware
from fedglad.runs.folder import RunFolder
from fedglad.runs.identity import with_first_schedule
from fedglad.runs.model_check import checked_format
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import Normalisation, RealExamples


@dataclass(frozen=True)
class Plan:
    method: Method
    dataset: Dataset
    clients: list[np.ndarray]
    training_data: RealExamples
    """This and `clients` are empty on a server whose clients are silos."""
    evaluator: Evaluator

    @property
    def context(self) -> Context:
        return self.method.context

    @property
    def settings(self) -> DistillSettings:
        """With every automatic choice made."""
        return self.context.settings

    @property
    def class_counts(self) -> np.ndarray:
        if not self.clients:
            return np.zeros((0, self.context.classes), int)
        return class_counts(self.dataset.train.labels, self.clients, self.dataset.classes)

    def backend(self) -> str:
        """The kind of kernels that compute the run. The first call may compile them."""
        renderer = self.context.renderer
        return renderer.space.backend() if renderer else backend_name(self.context.compute.device)

    def source(self, client: int, journal: Journal | None = None) -> private.LocalData:
        own = self.training_data.subset(torch.from_numpy(self.clients[client]))
        return private.client_source(self.context, own, client, journal)

    def sources(self, journals: Sequence[Journal] = ()) -> list[private.LocalData]:
        return [self.source(k, journals[k] if journals else None) for k in range(len(self.clients))]

    def with_real_generator(self, listener: Listener) -> "Plan":
        context, renderer = self.context, self.context.renderer
        if renderer is None or not (space := renderer.space).stands_in:
            return self
        space = space.build(self.settings, self.dataset, space.image_format, context.compute, listener)
        return self.with_context(replace(context, renderer=replace(renderer, space=space)))

    def with_sizes(self, sizes: list[int]) -> "Plan":
        """For clients whose sizes were not known when the plan was made."""
        settings = self.settings.but(nworkers=len(sizes))
        return self.with_context(replace(self.context, settings=settings, client_sizes=sizes))

    def with_context(self, context: Context) -> "Plan":
        method = type(self.method)(context, **self.settings.federation.method_options)
        return replace(self, method=method, evaluator=replace(self.evaluator, settings=context.settings))


def make_plan(settings: DistillSettings, listener: Listener, data: PythonData | None = None) -> Plan:
    check_settings(settings, listener)
    is_private = settings.privacy.epsilon is not None
    dataset = load_dataset(settings.data, listener, data, private=is_private)
    if is_private:
        check_whole(dataset)
        check_window(dataset, settings.data.window)
        private.check_delta(settings, len(dataset.train))
    clients = partition(dataset, settings.data, listener)
    settings = settings.but(nworkers=len(clients))  # the data may have come divided
    method = METHODS.load(settings.federation.method)
    if method.distils and not is_private:  # class counts are private
        _check_classes(dataset, clients, method.smallest_class)
    return plan_for(settings, dataset, clients, [len(indices) for indices in clients], listener)


def check_settings(settings: DistillSettings, listener: Listener) -> None:
    """All that can be refused before any data is read."""
    (method_class := METHODS.load(settings.federation.method)).check(settings)
    private.check(settings)
    if settings.output.out is not None:
        RunFolder(settings.output.out).check(settings.output.resume)
    for strategy in (settings.training.augmentation, settings.training.local_augmentation):
        Augmentation.parse(strategy, flip=True)
    shared = method_class.distils and OBJECTIVES.load(settings.fitting.objective).federated
    if method_class.distils and not (shared or settings.distilling_rounds):
        cause = f"--distil-every counts back from round {settings.federation.planned_rounds}"
        listener(Notice(f"No round will make images: {cause}. Raise --rounds, or lower --schedule-rounds."))
    device = hardware.choose_device(settings.compute.device)
    if settings.compute.precision == "bf16" and not has_bfloat16(device):
        listener(Notice(f"--precision bf16 may be slow: this {device.type} is not known to compute in it."))


def plan_for(
    settings: DistillSettings,
    dataset: Dataset,
    clients: list[np.ndarray],
    sizes: list[int],
    listener: Listener,
) -> Plan:
    """`sizes` has an entry for every client, even if its data is elsewhere."""
    settings = with_first_schedule(settings)
    method_class: type[Method] = METHODS.load(settings.federation.method)
    device = hardware.choose_device(settings.compute.device)
    normalisation = Normalisation(dataset.mean, dataset.std, device)
    image_format = checked_format(settings, dataset, normalisation)

    compute, space = Compute(device, settings.compute.precision), None
    if method_class.distils:
        kind = SPACES.load(settings.prior.space)
        space = kind.build(settings, dataset, image_format, compute, listener, fetch=False)
        settings = settings.but(**space.choices())
        space.check_overlap(dataset, settings, listener)

    image_bytes = space.working_bytes() if space else image_format.working_bytes
    jobs = hardware.choose_jobs(settings, device, image_bytes)
    chunk = hardware.choose_chunk(settings, device, image_bytes, jobs)
    settings = settings.but(device=str(device), jobs=jobs, sg_batch=chunk)
    compute = replace(compute, jobs=jobs)
    renderer = Renderer(space, device, chunk, settings.synthesis.tiles) if space else None
    context = Context(
        settings,
        compute,
        image_format.shape,
        len(dataset.classes),
        dataset.flip,
        sizes,
        renderer,
        normalisation,
        dataset.classes,
        [site.name for site in dataset.clients],
    )
    private.check_model(context)
    _warn_if_too_narrow(context, listener)
    evaluator = Evaluator.of(settings, compute, dataset, normalisation)
    method = method_class(context, **settings.federation.method_options)
    _ = method.most_images  # --storage may hold none
    training = evaluator.training or RealExamples.of(dataset.train, normalisation)
    return Plan(method, dataset, clients, training, evaluator)


def _warn_if_too_narrow(context: Context, listener: Listener) -> None:
    if {"clients", "server"} & set((sparse := context.settings.sparse).sparse_stages):
        weights = context.fresh_network(context.seed).parameters()
        if not any(pays(sparse.lowest, weight) for weight in weights):
            listener(Notice(TOO_NARROW.format(context.model.label)))


def _check_classes(dataset: Dataset, clients: list[np.ndarray], smallest: int) -> None:
    if class_counts(dataset.train.labels, clients, dataset.classes).max() < smallest:
        raise InputError(
            f"No client has {smallest} images of any one class, so there is nothing to distil. "
            "Lower --nworkers or --beta, or add data."
        )
