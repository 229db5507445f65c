"""`fedglad generator`: look at StyleGAN-XL generators, convert them and train them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from tabulate import tabulate

import stylegan_xl
from fedglad.cli.console import Console
from fedglad.cli.train import task_command
from fedglad.core.download import DownloadBar
from fedglad.core.errors import InputError, as_input_error
from fedglad.core.files import check_destination
from fedglad.events import Progress
from stylegan_xl.errors import StyleGanError

if TYPE_CHECKING:
    from torch import Tensor

    from stylegan_xl import Generator

MAX_SAMPLES = 4096
MAX_GRID_PIXELS = 2**27
DEFAULT_CLASSES = 10

OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.group()
def generator() -> None:
    """Describe, convert, sample or train a StyleGAN-XL generator.

    SOURCE is a .pkl or .safetensors file, an official name such as cifar10 (downloaded on first use), or
    `compact` or `random:LAYOUT` for untrained weights.
    """


generator.add_command(task_command("gan", "fedglad generator train"))


def _parse_overrides(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, int]:
    overrides = {}
    for text in texts:
        if not (match := re.fullmatch(r"([a-z_-]+)=(\d{1,9})", text)):
            raise click.BadParameter(f"{text!r} is not NAME=NUMBER, such as channels=64.")
        overrides[match[1].replace("-", "_")] = int(match[2])
    return overrides


def _parse_numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise click.BadParameter(
                f"{text!r} is not a list of numbers and rising ranges, such as 0,3,8-11."
            )
        if len(numbers) + len(span) > MAX_SAMPLES:
            raise click.BadParameter(f"give at most {MAX_SAMPLES} numbers.")
        numbers.extend(span)
    return numbers


def _with_source(command: Callable[..., None]) -> Callable[..., None]:
    overrides = click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="NAME=NUMBER",
        callback=_parse_overrides,
        help="Shape an untrained generator: seed, resolution, img_channels, classes, channels, layers, ...",
    )
    return click.argument("source")(overrides(as_input_error(StyleGanError)(command)))


def _open(source: str, overrides: dict[str, Any], console: Console) -> "Generator":
    from stylegan_xl.catalogue import Layout, fresh_layout

    if overrides and fresh_layout(source) is None:
        raise InputError(f"--set shapes untrained generators only. Leave it out to use {source} as it is.")
    known = ["seed", *Layout.model_fields]
    if unknown := overrides.keys() - known:
        raise InputError(f"--set knows no {min(unknown)}. Choose from {', '.join(known)}.")
    return stylegan_xl.resolve(source, progress=DownloadBar(source, console), **overrides)


def _require_suffix(out: Path, suffix: str) -> None:
    if out.suffix.lower() != suffix:
        raise InputError(f"--out must end in {suffix}, as in {out.stem}{suffix}.")


@generator.command(short_help="Print a generator's sizes, training and cuts.")
@_with_source
def info(source: str, overrides: dict[str, int]) -> None:
    """Print a generator's sizes, what it was trained on, and the feature map f at each cut."""
    with Console() as console:
        network = _open(source, overrides, console)
    architecture, side = network.architecture, network.img_resolution
    click.echo(f"Images      {architecture.img_channels}x{side}x{side}")
    click.echo(f"Classes     {architecture.c_dim or 'none (unconditional)'}")
    click.echo(f"Latents     z {architecture.z_dim}, w {architecture.num_ws}x{architecture.w_dim}")
    click.echo(f"Parameters  {architecture.parameter_count:,}")
    click.echo(f"Trained on  {'; '.join(network.provenance.describe()) or 'nothing'}\n")
    rows = [
        (cut, "x".join(map(str, architecture.f_shape(cut))), layer.name, f"{layer.kernel}x{layer.kernel}")
        for cut, layer in enumerate(architecture.layers)
    ]
    click.echo(tabulate(rows, ["--layer", "f", "enters", "kernel"], "plain"))


@generator.command()
@_with_source
@click.option("--out", type=OUTPUT, required=True, help="The .safetensors file to write.")
def convert(source: str, overrides: dict[str, int], out: Path) -> None:
    """Save a generator alone, as safetensors."""
    _require_suffix(out, ".safetensors")
    check_destination(out)
    with Console() as console:
        stylegan_xl.save(_open(source, overrides, console), out)
    click.echo(f"Wrote {out}")


@generator.command()
@_with_source
@click.option("--out", type=OUTPUT, default="samples.png", show_default=True, help="The PNG file to write.")
@click.option("--seeds", default="0-7", show_default=True, callback=_parse_numbers, help="One column each.")
@click.option(
    "--classes", callback=_parse_numbers, help="One row each, such as 0,3,8-11.  [default: the first ten]"
)
@click.option(
    "--truncation", default=1.0, show_default=True, help="Below 1, images are closer to the average."
)
def sample(
    source: str,
    overrides: dict[str, int],
    out: Path,
    seeds: list[int],
    classes: list[int] | None,
    truncation: float,
) -> None:
    """Draw a grid of images."""
    from fedglad.runs.grids import SAMPLES, save_grid

    _require_suffix(out, ".png")
    check_destination(out, SAMPLES)
    if not abs(truncation) <= 10:
        raise InputError("--truncation must be from -10 to 10. Usual values are 0.5 to 1.")
    with Console() as console:
        network = _open(source, overrides, console)
        if classes is None and network.c_dim:
            classes = list(range(min(network.c_dim, DEFAULT_CLASSES)))
        images = _draw(network, seeds, classes, truncation, console)
    save_grid(images, out, len(seeds) if classes else min(len(seeds), 8), SAMPLES)
    click.echo(f"Wrote {out}")


def _draw(
    network: "Generator", seeds: list[int], classes: list[int] | None, truncation: float, console: Console
) -> "Tensor":
    import torch

    from fedglad.core.seeds import Seed

    rows = len(classes) if classes else 1
    count, limit = rows * len(seeds), min(MAX_SAMPLES, MAX_GRID_PIXELS // network.img_resolution**2)
    if count > limit:
        raise InputError(
            f"A grid holds {limit} images of this size, not {count}. Give fewer --seeds or --classes."
        )
    z = torch.stack([torch.randn(network.z_dim, generator=Seed(seed).at("z").generator()) for seed in seeds])
    class_ids = torch.tensor(classes).repeat_interleave(len(seeds)) if classes else None
    styles, images = network.mapping(z.repeat(rows, 1), class_ids, truncation), []
    for ws in styles.split(max(128 // network.img_resolution, 1)):
        images.extend(network.synthesis(ws))
        console(Progress("Sampling", len(images), count, unit="image"))
    return (torch.stack(images) + 1) / 2
