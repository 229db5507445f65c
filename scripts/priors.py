"""The figures of a trained generator in docs/generators.md. Run it as `python -m scripts.priors`."""

from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor

import fedglad
import stylegan_xl
from fedglad.config.data import DataSettings
from fedglad.core.compute import Compute
from fedglad.core.files import atomic_path
from fedglad.core.seeds import Seed
from fedglad.data.dataset import Split
from fedglad.data.loading import load_dataset
from fedglad.data.readers.idx import read_idx
from fedglad.data.tree import open_tree
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network
from fedglad.runs.grids import contact_sheet
from fedglad.training.examples import ImageSet
from fedglad.training.trainer import Recipe, train
from scripts.make_sample import DEBIAN_FOLDER, SAMPLED_TEST, SAMPLED_TRAIN, take
from scripts.results import show

NEIGHBOURS = 5
JUDGE_RECIPE = Recipe(epochs=3, batch_size=64, optimizer="adam", lr=0.003, momentum=0.9, cosine=True)
VARIANTS: dict[str, dict[str, Any]] = {"default-cut": {}, "w-only": {"layer": -1}}


@click.group(help=__doc__)
def main() -> None:
    torch.set_num_threads(1)


@main.command()
@click.argument("out", type=Path)
@click.option("--fashion", type=Path, default=DEBIAN_FOLDER, help="Fashion-MNIST's four IDX files.")
def data(out: Path, fashion: Path) -> None:
    """Write the images of Fashion-MNIST that are not in the bundled sample, as .npz."""
    training, test = read_idx(open_tree(fashion))
    rest: dict[str, Any] = take(training, slice(SAMPLED_TRAIN, None), "train")
    rest |= take(test, slice(SAMPLED_TEST, None), "test")
    with atomic_path(out) as scratch, scratch.open("wb") as file:
        np.savez(file, **rest)


@main.command()
@click.argument("generator", type=Path)
@click.option("--grid", type=Path, help="A PNG to write: a column for each class, the last row real.")
def judge(generator: Path, grid: Path | None) -> None:
    """Compare samples with real images, through a classifier that is trained on the bundled sample."""
    sample, seed, network = load_dataset(DataSettings()), Seed(0), stylegan_xl.load(generator)
    assert sample.validation
    training, real, test = map(as_generated, (sample.train, sample.validation, sample.test))
    classifier = build_model(ModelSpec("ConvNet", width=32), (1, 32, 32), 10, seed.at("weights").generator())
    train(classifier, training, JUDGE_RECIPE, seed, Compute(torch.device("cpu")), rate_flag="the rate")

    labels = torch.arange(len(real)) % 10
    ws = network.mapping(torch.randn(len(real), network.z_dim, generator=seed.at("z").generator()), labels)
    images = torch.cat([network.synthesis(part) for part in ws.split(20)]).clamp(-1, 1)
    sets = {"Generated": ImageSet(images, labels), "Real": real}
    rows = [[name, *(f"{x:.1%}" for x in figures(one, test, classifier))] for name, one in sets.items()]
    show(f"{len(real):,} images", ["Images", "Intended class", "Variety", "Coverage"], rows)
    if grid:
        one_of_each = [real.images[real.labels == label][:1] for label in range(10)]
        contact_sheet((torch.cat([images[:60], *one_of_each]) + 1) / 2, 10).save(grid)


def as_generated(split: Split) -> ImageSet:
    return ImageSet(split.images / 127.5 - 1, split.labels)


@torch.no_grad()
def figures(judged: ImageSet, test: ImageSet, classifier: Network) -> tuple[float, float, float]:
    """Accuracy, distances within classes over the test images', and coverage (Naeem et al., 2020)."""

    def embed(images: Tensor) -> Tensor:
        return torch.cat([classifier.embed(part, fused=True) for part in images.split(100)])

    def spread(one: ImageSet) -> Tensor:
        return torch.stack([torch.pdist(one.images[one.labels == k].flatten(1)).mean() for k in range(10)])

    features, reference = embed(judged.images), embed(test.images)
    radii = torch.cdist(reference, reference).kthvalue(NEIGHBOURS + 1).values
    return (
        float((classifier.classifier(features).argmax(1) == judged.labels).float().mean()),
        float((spread(judged) / spread(test)).mean()),
        float((torch.cdist(reference, features).min(1).values < radii).float().mean()),
    )


@main.command()
@click.argument("generators", nargs=-1, required=True)
@click.option(
    "--variant", "variants", type=click.Choice(list(VARIANTS)), multiple=True, default=list(VARIANTS)
)
@click.option("--rounds", default=3, help="Of each run. Clients distil in the last.")
@click.option("--budget", default=100, help="The images of each set.")
@click.option("--seed", default=0, help="Of each run.")
@click.option("--out", type=Path, default=Path("runs/priors"), help="Where the runs are kept.")
def distil(
    generators: tuple[str, ...], variants: tuple[str, ...], rounds: int, budget: int, seed: int, out: Path
) -> None:
    """Distil the bundled sample with each generator, at its default cut and with w alone."""
    rows = []
    for generator in generators:
        name = Path(generator).parent.name or generator
        for variant in variants:
            summary = fedglad.distill(
                generator=generator,
                objective="clusters",
                coresets="none",
                rounds=rounds,
                distil_every=0,
                budget=budget,
                seed=seed,
                eval_mode="S",
                initial_control=True,
                jobs=1,
                out=out / f"{name}_{variant}_{rounds}_{budget}_{seed}",
                resume=True,
                **VARIANTS[variant],
            ).summary
            (scores,) = summary["evaluation"].values()
            means = [scores[kind]["mean"] for kind in ("synthetic", "initial", "random_real")]
            percents = [f"{100 * x:.1f}" for x in (*means, summary["global_accuracy"])]
            rows.append([name, variant, *percents, f"{summary['upload_bytes']:,}"])
    header = ["Generator", "Latents", "Set", "Initial images", "Random real", "Global model", "Upload, bytes"]
    show(f"{rounds} rounds, {budget} images", header, rows)


if __name__ == "__main__":
    main()
