"""Single steps for scripts/benchmark.py. It prints each contender's median seconds, as JSON.

    python -m scripts.benchmark_steps STEP DEVICE SECONDS

The contenders take turns in one process. An earlier commit's packages may stand in for the present ones, so a
step imports for itself whatever they might lack.
"""

import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F

import stylegan_xl
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.sparse import Backward
from scripts.textbook import generator as textbook

Contenders = dict[str, Callable[[], object]]

KEEP = 0.2
BACKBONE = "timm/resnet18.a1_in1k"


def generator(name: str, layer: int, batch: int, device: torch.device, baseline: str = "floor") -> Contenders:
    """Images from latents at a cut, and the gradient back. The textbook renders twice."""
    network = stylegan_xl.create(name).to(device)
    z = torch.randn(batch, network.z_dim).to(device)
    w = network.mapping(z, torch.zeros(batch, dtype=torch.long)).contiguous()
    f = network.to_f(w, layer).contiguous(memory_format=torch.channels_last)
    leaves = w.requires_grad_(), f.requires_grad_()

    def ours() -> object:
        images = network.from_f(*leaves, layer)
        return torch.autograd.grad(images, leaves, images.detach())

    def twice() -> object:
        with torch.no_grad():
            first = textbook.from_f(network, *leaves, layer)
        return torch.autograd.grad(textbook.from_f(network, *leaves, layer), leaves, first)

    floor = textbook.bare_convolutions(network, layer, batch)
    return {"ours": ours, "baseline": floor if baseline == "floor" else twice}


def classifier(label: str, batch: int, device: torch.device) -> Callable[..., torch.Tensor]:
    """A batch's loss, by a kind of backward pass."""
    network = build_model(ModelSpec.parse(label), (3, 32, 32), 10, torch.Generator()).to(device)
    images, labels = torch.randn(batch, 3, 32, 32).to(device), torch.arange(batch, device=device) % 10

    def loss(fused: bool = True, keep: float = 1.0) -> torch.Tensor:
        network.zero_grad()
        with Backward(keep).recording():
            return F.cross_entropy(network(images, fused=fused), labels)

    return loss


def fused(label: str, batch: int, device: torch.device) -> Contenders:
    loss = classifier(label, batch, device)
    return {"ours": lambda: loss().backward(), "baseline": lambda: loss(fused=False).backward()}


def sparse_backward(label: str, batch: int, device: torch.device) -> Contenders:
    loss = classifier(label, batch, device)
    sparse, dense = (partial(loss(keep=keep).backward, retain_graph=True) for keep in (KEEP, 1))
    return {"ours": sparse, "baseline": dense}


def sparse_step(label: str, batch: int, device: torch.device) -> Contenders:
    from fedglad.core.compute import Compute
    from fedglad.training.examples import ImageSet
    from fedglad.training.trainer import Recipe, Trainer

    network = build_model(ModelSpec.parse(label), (3, 32, 32), 10, torch.Generator()).to(device)
    data = ImageSet(torch.randn(batch, 3, 32, 32).to(device), (rows := torch.arange(batch)) % 10)
    trainer = Trainer(network, data, Recipe(epochs=1, batch_size=batch, lr=0.0), Compute(device))
    step = partial(trainer.step, rows, 0.0, torch.Generator())
    return {"ours": partial(step, KEEP), "baseline": step}


def backbone(gradient: bool, device: torch.device) -> Contenders:
    from fedglad.models.backbones import load_backbone

    ours = load_backbone(BACKBONE)
    eager = copy.deepcopy(ours.module).to(device).to(memory_format=torch.channels_last)
    images = torch.rand(8, 3, 128, 128).to(device).requires_grad_(gradient)

    def run(embed: Callable[[torch.Tensor], torch.Tensor]) -> object:
        return torch.autograd.grad(embed(images).sum(), images) if gradient else embed(images)

    return {"ours": partial(run, ours), "baseline": partial(run, lambda x: eager(ours.prepare(x)))}


STEPS: dict[str, Callable[[torch.device], Contenders]] = {
    "compact": partial(generator, "compact", 2, 32),
    "cifar10": partial(generator, "cifar10", 5, 2),
    "compact-textbook": partial(generator, "compact", 2, 32, baseline="textbook"),
    "cifar10-textbook": partial(generator, "cifar10", 5, 2, baseline="textbook"),
    "convnet": partial(fused, "ConvNet-w32", 50),
    "convnet-wide": partial(fused, "ConvNet", 256),
    "sparse-backward": partial(sparse_backward, "ResNet18", 32),
    **{
        f"sparse-{label}": partial(sparse_step, label, 32)
        for label in ("ConvNet-w32", "ConvNet-w128", "ResNet18-w32")
    },
    "backbone": partial(backbone, False),
    "backbone-gradient": partial(backbone, True),
}


def race(contenders: Contenders, device: torch.device, seconds: float) -> dict[str, float]:
    """After a turn that is not counted. One thread is timed by CPU time, which other work disturbs less."""
    clock = time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in contenders}
    while sum(sum(each[1:]) for each in times.values()) <= seconds:
        for name, work in contenders.items():
            began = clock()
            work()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times[name].append(clock() - began)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


if __name__ == "__main__":
    step, place, duration = sys.argv[1:]
    torch.manual_seed(0)
    with suppress(ImportError):
        from fedglad.runs.hardware import choose_device

        choose_device(place)  # which sets the process up as a run does
    print(json.dumps(race(STEPS[step](torch.device(place)), torch.device(place), float(duration))))
