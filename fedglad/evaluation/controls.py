"""What a synthetic set must beat: sets of the same size and class counts that cost little to make."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedglad.core.errors import InputError
from fedglad.core.seeds import Seed
from fedglad.distillation.clustering import cluster, cluster_means
from fedglad.distillation.latents import chunks
from fedglad.distillation.source import Source
from fedglad.distillation.split_backward import Renderer
from fedglad.evaluation.tables import CENTROIDS, HERDING, K_CENTRE
from fedglad.training.examples import Examples, ImageSet
from fedglad.training.tiles import pack_tiles

MAX_CANDIDATES = 2000
"""A coreset chooses among this many images of a class at most."""

Embedding = Callable[[Tensor], Tensor]
"""From rows of the training data to their features, on the CPU."""


def random_real(like: ImageSet, training_data: Source, seed: Seed) -> ImageSet:
    """Real images, drawn without replacement while a class lasts. Each tile gets one of its own."""
    return _shaped(like, training_data, lambda label, count: training_data.reveal({label: count}, seed))


def coreset(
    kind: str, like: ImageSet, examples: Examples, source: Source, embed: Embedding | None, seed: Seed
) -> ImageSet:
    """Herding, k-centre, or the mean images of k-means' clusters. Without `embed`, in pixel space."""

    def of_class(label: int, count: int) -> Tensor:
        (rows,) = source.classes([label]).members
        rows = rows[torch.randperm(len(rows), generator=seed.at(label).generator())[:MAX_CANDIDATES]]
        distinct = min(count, len(rows))
        points = embed(rows) if embed else examples.batch(rows)[0].flatten(1).cpu()
        if kind == CENTROIDS:
            images, clusters = examples.batch(rows)[0], cluster(points, distinct, 1, seed.at(label))
            means = cluster_means(images.flatten(1).cpu(), clusters, distinct)
            pictures = means.to(images.device).view(-1, *images.shape[1:])
        else:
            choose = {HERDING: herding, K_CENTRE: k_centre}[kind]
            pictures = examples.batch(rows[choose(points, distinct, seed.at(label))])[0]
        return pictures.repeat(-(-count // distinct), 1, 1, 1)[:count]

    return _shaped(like, source, of_class)


def herding(points: Tensor, count: int, seed: Seed) -> Tensor:
    """Each next point brings the mean of those chosen nearest the mean of all (Welling, 2009)."""
    centred, total, chosen = points - points.mean(0), torch.zeros(points.shape[1]), []
    taken = torch.zeros(len(points), dtype=torch.bool)
    for _ in range(count):
        chosen.append(best := (total + centred).norm(dim=1).masked_fill(taken, torch.inf).argmin())
        total, taken[best] = total + centred[best], True
    return torch.stack(chosen)


def k_centre(points: Tensor, count: int, seed: Seed) -> Tensor:
    """The member nearest each of k-means' centres, as in DC-BENCH (Cui et al., 2022)."""
    groups = cluster(points, count, 1, seed)
    distances = torch.cdist(cluster_means(points, groups, count), points)
    return distances.masked_fill(groups != torch.arange(count)[:, None], torch.inf).argmin(1)


def unfitted(like: ImageSet, renderer: Renderer, seed: Seed) -> ImageSet:
    """Images from random latents, which show what the generator knew before it met any client's data."""
    seeds = [seed.at(row) for row in range(len(like.labels))]
    images = [
        renderer.render(renderer.space.start(like.labels[rows], seeds[rows]))
        for rows in chunks(slice(0, len(like.labels)), renderer.chunk_size)
    ]
    return ImageSet(torch.cat(images), like.labels, like.tiles)


def _shaped(like: ImageSet, training_data: Source, of_class: Callable[[int, int], Tensor]) -> ImageSet:
    labels, counts = like.labels.unique(return_counts=True)
    held = torch.tensor(training_data.class_counts())[labels] > 0  # FedDG makes images of every class
    if not held.any():
        raise InputError("The training data has none of the set's classes. Name the data that it stands for.")
    labels, counts = labels[held], counts[held]
    pictures = torch.cat(list(map(of_class, labels.tolist(), (counts * like.tiles).tolist())))
    return ImageSet(pack_tiles(pictures, like.tiles), labels.repeat_interleave(counts), like.tiles)
