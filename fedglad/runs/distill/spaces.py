"""The space in which a run's images are fitted."""

from fedglad.config.distill import DistillSettings
from fedglad.config.names import SPACES
from fedglad.core.compute import Compute
from fedglad.core.seeds import Seed
from fedglad.data.dataset import Dataset
from fedglad.distillation.spaces.base import ImageFormat, Space
from fedglad.events import Listener
from fedglad.runs.distill import generators


def make_space(
    settings: DistillSettings,
    dataset: Dataset,
    image_format: ImageFormat,
    compute: Compute,
    listener: Listener,
    stand_in: bool = False,
) -> Space:
    if not (kind := SPACES.load(settings.prior.space)).uses_generator:
        return kind(image_format, compute)
    source, seed = str(settings.prior.generator), Seed(settings.compute.seed).at("generator")
    generator = generators.load_generator(source, dataset, seed, listener, stand_in)
    layer = generators.choose_cut(settings.prior.layer, source, generator.architecture)
    class_ids = generators.class_ids(generator, source, dataset)
    return kind(
        image_format,
        compute,
        generator.to(compute.device),
        layer,
        class_ids,
        settings.prior.avg_w,
        settings.prior.rand_f,
    )
