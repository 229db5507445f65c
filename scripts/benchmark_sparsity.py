"""What sparse backpropagation saves: in a model's convolutions alone, and in a whole training step.

The variants take turns on random images, and each figure is the median CPU time. The convolutions are
PyTorch's, channels last, with the choice of channels included. A dense step uses the native kernel if it can.

    python scripts/benchmark_sparsity.py [--models ResNet18 ConvNet-w32] [--keep 0.2] [--private]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fedglad.config.sparsity import DENSE, Sparsity
from fedglad.core.compute import Compute
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network
from fedglad.privacy.layers import repair
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.sgd import DpSgd
from fedglad.training.examples import ImageSet
from fedglad.training.trainer import Recipe, Trainer

SHAPE = (1, 32, 32)
CLASSES = 10
MODELS = ["ResNet18", "ResNet18-w16", "ConvNet-w128", "ConvNet-w32", "mobilenet_v2"]


def convolution_calls(network: Network, images: Tensor) -> list[tuple[nn.Module, Tensor]]:
    """Each convolution with its input. The first one's needs no gradient."""
    calls: list[tuple[nn.Module, Tensor]] = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].detach().contiguous(memory_format=torch.channels_last)
        calls.append((layer, x.requires_grad_(inputs[0].requires_grad)))

    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    hooks = [layer.register_forward_pre_hook(note) for layer in convolutions]
    network(images)
    for hook in hooks:
        hook.remove()
    return calls


def convolution_backward(trainer: Trainer, calls: list[tuple[nn.Module, Tensor]]) -> Callable[[], object]:
    with trainer.backward(trainer.sparsity.keep, torch.Generator()).recording():
        outputs = [layer(x) for layer, x in calls]
    gradients = [torch.randn_like(output) for output in outputs]

    def backward() -> None:
        for (layer, x), output, gradient in zip(calls, outputs, gradients, strict=True):
            operands = [operand for operand in (x, *layer.parameters()) if operand.requires_grad]
            torch.autograd.grad(output, operands, gradient, retain_graph=True)

    return backward


def race(variants: dict[str, Callable[[], object]], repeats: int) -> list[str]:
    """The first variant's time, and how many times as fast each of the others is."""
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(repeats + 1):
        for name, work in variants.items():
            began = time.process_time()
            work()
            times[name].append(time.process_time() - began)
    dense, *others = (statistics.median(seconds[1:]) for seconds in times.values())
    return [f"{1000 * dense:,.0f} ms", *(f"{dense / seconds:.2f}×" for seconds in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--keep", type=float, default=0.2)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--private", action="store_true", help="time steps of DP-SGD")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep, rows = arguments.keep, torch.arange(arguments.batch)
    data = ImageSet(torch.randn(len(rows), *SHAPE), rows % CLASSES)
    variants = {
        "dense": DENSE,
        "top": Sparsity(keep=keep),
        "random": Sparsity(keep=keep, sparse_channels="random"),
        "weights only": Sparsity(keep=keep, sparse_weights_only=True),
    }
    privacy = None
    if arguments.private:
        variants = {name: variants[name] for name in ("dense", "random")}
        privacy = DpSgd(Mechanism(1.0, 1.0, 1), len(rows), 1.0, len(rows))

    print(f"| Model | | {' | '.join(variants)} |\n" + "|---" * (2 + len(variants)) + "|")
    for model in arguments.models:
        network = build_model(ModelSpec.parse(model), SHAPE, CLASSES, torch.Generator())
        if privacy:
            repair(network)
        trainers = {
            name: Trainer(
                network,
                data,
                Recipe(epochs=1, batch_size=len(rows), lr=0.0, momentum=0.9, sparsity=sparsity),
                Compute(torch.device("cpu")),
                privacy=privacy,
            )
            for name, sparsity in variants.items()
        }
        if not privacy:
            calls = convolution_calls(network, data.images)
            cells = race({k: convolution_backward(t, calls) for k, t in trainers.items()}, arguments.repeats)
            print(f"| {model} | convolutions' backward | {' | '.join(cells)} |", flush=True)
        cells = race(
            {k: partial(t.step, rows, 0.0, torch.Generator(), t.sparsity.keep) for k, t in trainers.items()},
            arguments.repeats,
        )
        print(f"| {model} | whole step | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
