"""Draw images from a trained diffusion model."""

import math
from collections.abc import Sequence
from pathlib import Path

from fedglad.config.ddpm import DdpmSettings, SampleSettings, check_sampling_steps
from fedglad.config.train import task_of
from fedglad.core.compute import Compute
from fedglad.core.errors import InputError
from fedglad.core.files import check_destination
from fedglad.core.seeds import Seed
from fedglad.data.source import some
from fedglad.events import Listener, ignore
from fedglad.runs.folder import RunFolder
from fedglad.runs.grids import SAMPLES, SMALLEST_CELL, save_grid
from fedglad.runs.hardware import choose_device
from fedglad.runs.tensors import FILE_FORMATS, save_tensors
from fedglad.training.tasks.ddpm_model import FILE, DiffusionModel, spread_classes

MAX_GRID_PIXELS = 1 << 26
MAX_SET_BYTES = 2 << 30


def write_samples(run: Path, settings: SampleSettings, listener: Listener = ignore) -> None:
    """From a run's folder or its model's file, to `settings.out`."""
    file_format, count = settings.out.suffix.lower().lstrip("."), settings.count
    if file_format not in ("png", *FILE_FORMATS) or settings.out.is_dir():
        raise InputError(f"--out must name a file that ends in .png, .{', .'.join(FILE_FORMATS)}.")
    path = _model_file(run)
    check_destination(settings.out, SAMPLES if file_format == "png" else None)
    model = DiffusionModel.load(path, Compute(choose_device(settings.device), settings.precision))
    design = model.design
    check_sampling_steps(steps := settings.sampling_steps or design.sampling_steps, design.timesteps)
    in_a_grid = MAX_GRID_PIXELS // max(design.side, SMALLEST_CELL) ** 2
    most = in_a_grid if file_format == "png" else MAX_SET_BYTES // (4 * math.prod(design.shape))
    if count > most:
        raise InputError(f"A .{file_format} file holds {most:,} images of this size. Lower --count.")
    class_ids = spread_classes(_class_ids(settings.classes, design.classes), count)
    settings.out.parent.mkdir(parents=True, exist_ok=True)

    images = model.sample(count, class_ids, Seed(settings.seed), steps, settings.batch_size, listener)
    if file_format == "png":
        save_grid(images, settings.out, math.ceil(math.sqrt(count)), SAMPLES)
    else:
        labels = {} if class_ids is None else {"labels": class_ids}
        save_tensors(settings.out, file_format, {"images": images} | labels)


def _model_file(run: Path) -> Path:
    if not run.exists():
        raise InputError(f"{run} does not exist. Give a run of `fedglad train --task ddpm`.")
    if run.is_file() or (run / FILE).is_file():
        return run if run.is_file() else run / FILE
    summary = RunFolder(run).read_summary()
    if task_of(summary) == DdpmSettings.task_name:
        raise InputError(f"{run} has lost its {FILE}. Delete its summary.json, and finish it with --resume.")
    raise InputError(
        f"{run} is not a run of `fedglad train --task ddpm`. "
        "For a GAN's images, use `fedglad generator sample`."
    )


def _class_ids(wanted: Sequence[str], classes: Sequence[str]) -> list[int]:
    """A name, in any letter case, comes before a number."""
    if wanted and not classes:
        raise InputError("The model is unconditional, so it takes no --classes. Leave them out.")
    places = {str(place): place for place in range(len(classes))}
    places |= {name.casefold(): place for place, name in enumerate(classes)}
    places |= {name: place for place, name in enumerate(classes)}
    chosen = [places.get(name, places.get(name.strip().casefold(), -1)) for name in wanted]
    if -1 in chosen:
        raise InputError(
            f"The model has no class {wanted[chosen.index(-1)]!r}. Give numbers from 0 to "
            f"{len(classes) - 1}, or names, with spaces between them: {some(list(map(repr, classes)))}."
        )
    return chosen or list(range(len(classes)))
