"""What a synthetic set must beat: sets of the same size and class counts that cost nothing to make."""

import torch

from fedglad.distillation.latents import chunks
from fedglad.distillation.source import Source
from fedglad.distillation.split_backward import Renderer
from fedglad.errors import InputError
from fedglad.seeds import Seed
from fedglad.training.examples import ImageSet
from fedglad.training.tiles import pack_tiles


def random_real(like: ImageSet, training_data: Source, seed: Seed) -> ImageSet:
    """Real images, drawn without replacement while a class lasts. Each tile gets one of its own."""
    labels, counts = like.labels.unique(return_counts=True)
    held = torch.tensor(training_data.class_counts())[labels] > 0  # FedDG makes images of every class
    if not held.any():
        raise InputError("The training data has none of the set's classes. Name the data that it stands for.")
    labels, counts = labels[held], counts[held]
    pictures = training_data.reveal(
        dict(zip(labels.tolist(), (counts * like.tiles).tolist(), strict=True)), seed
    )
    return ImageSet(pack_tiles(pictures, like.tiles), labels.repeat_interleave(counts), like.tiles)


def unfitted(like: ImageSet, renderer: Renderer, seed: Seed) -> ImageSet:
    """Images from random latents, which show what the generator knew before it met any client's data."""
    seeds = [seed.at(row) for row in range(len(like.labels))]
    images = [
        renderer.render(renderer.space.start(like.labels[rows], seeds[rows]))
        for rows in chunks(slice(0, len(like.labels)), renderer.chunk_size)
    ]
    return ImageSet(torch.cat(images), like.labels, like.tiles)
