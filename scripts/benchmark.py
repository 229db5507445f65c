"""Time fedglad beside the textbook formulation and the bare convolutions, and print a Markdown table.

Usage: python -m scripts.benchmark [--device cuda] [WORD ...], where words choose the cases by name.
Each figure comes from a process of its own, so that its peak memory is its own.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import click
import torch
import torch.nn.functional as F

import fedglad
import stylegan_xl
from fedglad.config.distill import DistillSettings
from fedglad.core.compute import Compute
from fedglad.core.seeds import Seed
from fedglad.distillation.distiller import Fit, random_latents
from fedglad.distillation.source import Source
from fedglad.distillation.spaces.generator import GeneratorSpace
from fedglad.events import ignore
from fedglad.federation.methods.distilling import DistillingMethod
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.runs.distill.plan import make_plan
from fedglad.runs.hardware import has_bfloat16, peak_bytes
from scripts.textbook import client as textbook_client
from scripts.textbook import generator as textbook

SECONDS_PER_FIGURE = 4.0
Work = Callable[[], object]


def generator_step(name: str, layer: int, batch: int, contender: str, device: torch.device) -> Work:
    """Images from latents at a cut, and the gradient back. The textbook renders twice."""
    generator = stylegan_xl.create(name).to(device)
    if contender == "floor":
        return textbook.bare_convolutions(generator, layer, batch)
    z = torch.randn(batch, generator.z_dim, generator=Seed(0).generator()).to(device)
    w = generator.mapping(z, torch.zeros(batch, dtype=torch.long, device=device)).contiguous()
    f = generator.to_f(w, layer).contiguous(
        memory_format=torch.contiguous_format if contender == "textbook" else torch.channels_last
    )
    w.requires_grad_(), f.requires_grad_()

    def ours() -> object:
        with Compute(device, "bf16" if contender == "bf16" else "fp32").autocast():
            images = generator.from_f(w, f, layer)
        return torch.autograd.grad(images, (w, f), images.detach())

    def twice() -> object:
        with torch.no_grad():
            first = textbook.from_f(generator, w, f, layer)
        return torch.autograd.grad(textbook.from_f(generator, w, f, layer), (w, f), first)

    return twice if contender == "textbook" else ours


def convnet_step(training: bool, contender: str, device: torch.device) -> Work:
    random = Seed(0).generator()
    network = build_model(ModelSpec("ConvNet"), (3, 32, 32), 10, random).to(device)
    images = torch.randn(256, 3, 32, 32, generator=random).to(device)
    labels, optimizer = torch.arange(256, device=device) % 10, torch.optim.SGD(network.parameters(), 1e-3)
    fused = contender != "textbook"

    def train() -> None:
        F.cross_entropy(network(images, fused=fused), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return train if training else torch.no_grad()(lambda: network.embed(images, fused=fused))


def client_step(
    classes: int, ipc: int, options: dict[str, Any], contender: str, device: torch.device
) -> Work:
    """One step of `dm`: a new network, 256 real images of each class measured anew, and the update."""
    published = {"objective": "dm", "features": "fresh", "augment_matching": True, "latent_optimizer": "sgd"}
    brief = {
        "ipc": ipc,
        "iterations": 1,
        "clamp": False,
        "lr_img": 1e-3,
        "lr_w": 1e-6,
        "jobs": 1,
    }
    plan = make_plan(DistillSettings.resolve(published, brief, options, {"device": str(device)}), ignore)
    assert isinstance(plan.method, DistillingMethod)
    data, renderer = plan.training_data, plan.method.renderer()
    problem = plan.method.problem(dict.fromkeys(range(classes), ipc), None, Seed(0))
    source = Source(data, plan.context.classes, plan.context.compute)
    problem = replace(problem, source=source)
    latents = random_latents(renderer, problem.image_labels, Seed(0))
    if contender != "textbook":
        return lambda: Fit(problem, renderer, latents).run()

    space = renderer.space
    assert isinstance(space, GeneratorSpace)
    w, f = latents["w"].requires_grad_(), latents["f"].permute(0, 3, 1, 2).contiguous().requires_grad_()
    groups: list[dict[str, Any]] = [{"params": [w], "lr": 1e-6}, {"params": [f]}]
    optimizer = torch.optim.SGD(groups, 1e-3, 0.5)
    real = [data.batch(rows[:256])[0] for rows in source.classes(range(classes)).members]

    def step() -> None:
        seed = problem.seed.at("target", 0)  # the same augmentation family as ours draws
        draw = problem.augmentation.draw(classes, seed.at("augmentation").generator())
        textbook_client.matching_step(space, w, f, real, problem.networks.draw(seed, 0), draw, chunk=10)
        optimizer.step()
        optimizer.zero_grad()

    return step


def one_round(options: dict[str, Any], contender: str, device: torch.device) -> Work:
    def run(**more: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            fedglad.distill(rounds=1, eval_mode="none", device=str(device), out=folder, **options | more)

    run(budget=10, iterations=1, local_epochs=0, nworkers=2)  # builds the kernels
    return partial(run, budget=500, iterations=20)


@dataclass(frozen=True)
class Case:
    prepare: Callable[[str, torch.device], Work]
    contenders: tuple[str, ...] = ("ours", "textbook")
    images: int = 1
    """Times are given for each of this many."""


ALL = ("ours", "textbook", "floor", "no compiler", "bf16")
CASES = {
    "`compact` from cut 2, an image of 32": Case(partial(generator_step, "compact", 2, 32), ALL[:4], 32),
    "`cifar10` from cut 5, an image of 2": Case(partial(generator_step, "cifar10", 5, 2), ALL, 2),
    "`imagenet128` from cut 12, one image": Case(partial(generator_step, "imagenet128", 12, 1), ALL[:3]),
    "ConvNet embedding, batch 256": Case(partial(convnet_step, False)),
    "ConvNet training, batch 256": Case(partial(convnet_step, True)),
    "Client step, `compact`, ConvNet-w32, 10 classes × 10 images": Case(partial(client_step, 10, 10, {})),
    "Client step, `cifar10`, ConvNet, 1 class × 3 images": Case(
        partial(client_step, 1, 3, {"generator": "random:cifar10", "layer": 5, "width": 128})
    ),
    "Round of 500 images, 10 clients": Case(partial(one_round, {}), ALL[:1]),
    "Round of 500 images, 10 clients, `--jobs 1`": Case(partial(one_round, {"jobs": 1}), ALL[:1]),
    "Round of 500 images, 100 clients": Case(partial(one_round, {"nworkers": 100}), ALL[:1]),
}


def measure(name: str, contender: str, device: torch.device) -> tuple[float, float]:
    """The median seconds of a call, and the peak bytes. A slow call is timed once, with no warm-up."""
    if contender == "no compiler":
        os.environ["STYLEGAN_XL_BACKEND"] = "torch"
    work, times = CASES[name].prepare(contender, device), list[float]()
    while sum(times[1:]) < SECONDS_PER_FIGURE and sum(times[:1]) < 4 * SECONDS_PER_FIGURE:
        began = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:] or times) / CASES[name].images, peak_bytes(device)


def row(name: str, figures: dict[str, tuple[float, float]]) -> str:
    def cell(contender: str, over: str, under: str) -> str:
        if contender not in figures:
            return ""
        return f"{_time(figures[contender][0])} ({figures[over][0] / figures[under][0]:.2f}×)"

    peaks = " / ".join(f"{figures[side][1] / 1e9:.1f}" for side in ("ours", "textbook") if side in figures)
    cells = [
        name,
        _time(figures["ours"][0]),
        cell("textbook", "textbook", "ours"),
        cell("floor", "ours", "floor"),
    ]
    cells += [cell("no compiler", "textbook", "no compiler"), cell("bf16", "ours", "bf16"), peaks]
    return f"| {' | '.join(cells)} |"


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


@click.command(help=__doc__)
@click.option("--device", default="cpu")
@click.argument("words", nargs=-1)
def main(device: str, words: tuple[str, ...]) -> None:
    target, spawn = torch.device(device), multiprocessing.get_context("spawn")
    print(f"PyTorch {torch.__version__}, {device}, {torch.get_num_threads()} threads\n")
    print(
        "| Case | Ours | Textbook (over ours) | Bare convolutions (ours over them) "
        "| No compiler (textbook over it) | bf16 (ours over it) | Peak GB, ours / textbook |"
    )
    print("|---" * 7 + "|")
    for name, case in CASES.items():
        if words and not any(word.lower() in name.lower() for word in words):
            continue
        figures = {}
        for contender in case.contenders:
            if contender != "bf16" or has_bfloat16(target):
                with ProcessPoolExecutor(1, spawn) as process:
                    figures[contender] = process.submit(measure, name, contender, target).result()
        print(row(name, figures), flush=True)


if __name__ == "__main__":
    main()
