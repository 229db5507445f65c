"""One step of every network that a run will train, so that none fails after hours of rounds."""

import torch

from fedglad.config.distill import DistillSettings
from fedglad.core.compute import Compute, is_out_of_memory
from fedglad.core.errors import FedgladError, InputError
from fedglad.core.seeds import Seed
from fedglad.data.dataset import Dataset
from fedglad.distillation.spaces.base import ImageFormat
from fedglad.evaluation.metrics import check_figure
from fedglad.evaluation.recipes import evaluation_recipe
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.training.examples import ImageSet, Normalisation
from fedglad.training.trainer import Recipe, Trainer
from fedglad_kernels.selection import KernelError

EXAMPLES = 2
"""The fewest that batch norm takes."""


def checked_format(settings: DistillSettings, dataset: Dataset, normalisation: Normalisation) -> ImageFormat:
    """That of the data's images. A model that cannot learn from them on this device is refused."""
    _, channels, side, _ = dataset.test.images.shape
    image_format = ImageFormat((channels, side, side), normalisation, settings.prior.clamp)
    compute, classes = Compute(normalisation.mean.device, settings.compute.precision), len(dataset.classes)
    matching = settings.network.spec(side)
    for spec in {spec.label: spec for spec in (*settings.evaluation.pool_specs(matching), matching)}.values():
        recipe = evaluation_recipe(settings, spec, EXAMPLES, flip=False)
        try:
            _step(spec, image_format, classes, recipe, compute)
        except Exception as error:  # a plug-in can fail in any way
            if isinstance(error, FedgladError | KernelError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"The model {spec.label} cannot take a training step on {compute.device}: {error}. "
                "Correct it, or choose another --model or --eval-mode."
            ) from error
    check_figure(settings.evaluation.best_by, dataset.classes)
    return image_format


def _step(spec: ModelSpec, image_format: ImageFormat, classes: int, recipe: Recipe, compute: Compute) -> None:
    draws, rows, shape = Seed(0).generator(), torch.arange(EXAMPLES), image_format.shape
    network = build_model(spec, shape, classes, draws, image_format.normalisation).to(compute.device)
    images = ImageSet(torch.randn(EXAMPLES, *shape, generator=draws).to(compute.device), rows % classes)
    Trainer(network, images, recipe, compute).step(rows, recipe.lr, draws)
