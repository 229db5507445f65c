"""Compare each kernel and command on a GPU with plain PyTorch on the CPU, and print the benchmark's table.

    python -m scripts.check_gpu [--device cuda]

It is sized for a few minutes. `--device cpu --quick` rehearses it without a GPU, on the native kernels.
"""

import contextlib
import io
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import click
import safetensors.torch
import torch
from torch import Tensor

import stylegan_xl
from fedglad.cli.main import main as fedglad
from fedglad.core.compute import Compute
from fedglad.core.errors import InputError
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.sparse import Backward
from fedglad.runs.hardware import choose_device
from fedglad.training.augmentation import Augmentation
from fedglad.training.examples import ImageSet
from fedglad.training.stopwatch import Stopwatch
from fedglad.training.trainer import Recipe, Trainer
from scripts import benchmark

Check = Callable[[torch.device], list[Tensor]]
"""It computes the same tensors on any device."""

KERNEL_TOLERANCE, COMMAND_TOLERANCE = 5e-3, 5e-2
"""Of the error's norm, over the result's. Rounding can tip a ReLU, and steps of an optimiser magnify that."""
MODELS = "ConvNet-w32 ConvNet-w8-d2-s2 AlexNet-w16 VGG11-w8 ResNet18-w8 ResNet20 ViT-w32-d2 CNN FF"
FAMILIES = "color crop cutout flip scale rotate shift"
TINY = "distill --preset tiny --rounds 1 --iterations 2"
DISTILL = f"{TINY} --nworkers 40 --beta 100 --frac 0.05 --ipc 1 --space p"
"""Two small clients, in pixels. Fitting latents magnifies rounding to several percent of a set."""
TRAIN = "--steps 4 --batch-size 16 --test-size 32"
COMMANDS = (
    f"train {TRAIN} --width 8",
    f"{DISTILL} --coresets none --epoch-eval-train 2 --dsa-strategy shift",
    *(f"{DISTILL} --eval-mode none --objective {name}" for name in ("clusters", "dm", "dc")),
    f"{DISTILL} --eval-mode none --objective mtt --syn-steps 2",
    *(f"{DISTILL} --eval-mode none --method {name}" for name in ("feddm", "fedaf")),
    f"{DISTILL} --eval-mode none --method feddg --syn-steps 2",
    f"train {TRAIN} --width 128 --keep 0.2 --sparse-channels random",
    f"train {TRAIN} --task ddpm --width 8 --sampling-steps 2",
    f"generator train {TRAIN} --channels 8 --d-width 8",
)
UNCOMPARED = (
    f"train {TRAIN} --epsilon 10",
    *(f"{TINY} {flags}" for flags in ("--epsilon 10", "--precision bf16", "--generator compact --learn-g")),
)
"""Secret noise, half precision and latents have no twin on the CPU. These need only give finite results."""


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def with_gradients(output: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [output, *torch.autograd.grad(output, inputs, noise(*output.shape).to(output.device))]


def generator(name: str, layer: int, device: torch.device) -> list[Tensor]:
    network = stylegan_xl.create(name).to(device)
    w = noise(2, network.num_ws, network.w_dim).to(device).requires_grad_()
    f = noise(2, *network.f_shape(layer)).to(device).requires_grad_()
    return with_gradients(network.from_f(w, f, layer), f)


def classifier(label: str, keep: float, device: torch.device) -> list[Tensor]:
    network = build_model(ModelSpec.parse(label), (3, 32, 32), 10, torch.Generator().manual_seed(0)).to(
        device
    )
    images = noise(8, 3, 32, 32).to(device).requires_grad_()
    with Backward(keep, seed=0).recording():
        return with_gradients(network(images, fused=True), images, next(network.parameters()))


def augmentation(family: str, device: torch.device) -> list[Tensor]:
    images = noise(8, 3, 32, 32).to(device).requires_grad_()
    return with_gradients(Augmentation((family,))(images, torch.Generator().manual_seed(0)), images)


def steps_without_waiting(device: torch.device) -> list[Tensor]:
    """On CUDA, PyTorch itself raises an error if a step synchronises."""
    network = build_model(ModelSpec("ConvNet", 8), (3, 32, 32), 4, torch.Generator().manual_seed(0)).to(
        device
    )
    data, draws = (
        ImageSet(noise(8, 3, 32, 32).to(device), torch.arange(8) % 4),
        torch.Generator().manual_seed(0),
    )
    recipe = Recipe(epochs=1, batch_size=8, lr=0.01, augmentation="color_shift")
    trainer = Trainer(network, data, recipe, Compute(device), stopwatch=(stopwatch := Stopwatch(device)))
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        for _ in range(4):
            trainer.step(torch.arange(8), recipe.lr, draws)
    assert stopwatch.seconds["backward"] > 0
    return [network.classifier.weight]


def command(line: str, device: torch.device) -> list[Tensor]:
    """The set or the weights that it writes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run = Path(folder, "run")
        fedglad([*line.split(), "--device", str(device), "--out", str(run)], standalone_mode=False)
        if line.startswith("distill"):
            return [torch.load(run / "images_best.pt", weights_only=True).float()]
        files = [safetensors.torch.load(path.read_bytes()) for path in sorted(run.glob("*.safetensors"))]
        return [torch.cat([file[name].flatten().float() for file in files for name in sorted(file)])]


def checks(quick: bool) -> Iterator[tuple[str, Check, float | None]]:
    """Each with its tolerance, or None if there is nothing to compare it with."""
    few = slice(1 if quick else None)
    for name, layer in [("compact", 2), ("lean", 0), ("cifar10", 5), ("random_conditional", 8)][few]:
        yield f"generator {name}", partial(generator, name, layer), KERNEL_TOLERANCE
    for label in MODELS.split()[few]:
        yield label, partial(classifier, label, 1.0), KERNEL_TOLERANCE
    yield "sparse backpropagation", partial(classifier, "ConvNet-w128", 0.2), KERNEL_TOLERANCE
    for family in FAMILIES.split():
        yield f"augmentation {family}", partial(augmentation, family), KERNEL_TOLERANCE
    yield "steps that do not wait", steps_without_waiting, KERNEL_TOLERANCE
    for line in COMMANDS[few]:
        yield f"`{line}`", partial(command, line), COMMAND_TOLERANCE
    for line in () if quick else UNCOMPARED:
        yield f"`{line}`", partial(command, line), None


def verdict(check: Check, device: torch.device, tolerance: float | None) -> tuple[bool, str]:
    try:
        found = [tensor.detach().cpu() for tensor in check(device)]
        if tolerance is None:
            return all(tensor.isfinite().all() for tensor in found), "not compared"
        with mock.patch.dict(os.environ, STYLEGAN_XL_BACKEND="torch"):
            wanted = [tensor.detach() for tensor in check(torch.device("cpu"))]
        error = float(
            torch.stack([(x - y).norm() / y.norm() for x, y in zip(found, wanted, strict=True)]).max()
        )
    except (Exception, SystemExit) as failure:
        traceback.print_exc()
        return False, type(failure).__name__
    return error <= tolerance, f"{error:.1e}"


@click.command(help=__doc__)
@click.option("--device", "name", default="cuda", show_default=True)
@click.option("--quick", is_flag=True, help="One check of each kind, and one row of the benchmark.")
@click.option("--no-benchmark", is_flag=True, help="The checks alone.")
def main(name: str, quick: bool, no_benchmark: bool) -> None:
    try:
        device = choose_device(name)
    except InputError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"PyTorch {torch.__version__} on {device}\n\n| Check | Relative error | |\n|---|---|---|")
    passed = True
    for label, check, tolerance in checks(quick):
        agrees, error_text = verdict(check, device, tolerance)
        click.echo(f"| {label} | {error_text} | {'ok' if agrees else 'FAILED'} |")
        passed &= agrees
    click.echo()
    cases = ["compact"] if quick else ["compact", "cifar10", "networks", "sparse", "distill"]
    with tempfile.TemporaryDirectory() as scratch:
        version = benchmark.Version(benchmark.ROOT, Path(scratch), str(device))
        passed &= no_benchmark or benchmark.print_table(
            cases, benchmark.Bench(version, None, None, 0 if quick else 1)
        )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
