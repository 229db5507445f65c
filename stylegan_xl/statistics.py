"""The buffers that describe a generator's own activity, and that training must keep up to date."""

from collections.abc import Iterator

import torch
from torch import Tensor

from stylegan_xl.generator import Generator
from stylegan_xl.layer import SynthesisLayer

AVERAGED_DRAWS = 1024


@torch.no_grad()
def input_magnitudes(generator: Generator, ws: Tensor) -> Iterator[tuple[SynthesisLayer, Tensor]]:
    """Each layer with the mean square of its input. A change to a layer reaches those that follow.

    The ordinary forward pass cannot give these: it never holds a map without the next layer's styles.
    """
    x = generator.to_f(ws, 0)
    for position, layer in enumerate(generator.synthesis.layers):
        yield layer, x.float().square().mean()
        x = layer(x, ws[:, position + 1])


@torch.no_grad()
def update_w_avg(generator: Generator, random: torch.Generator) -> None:
    """Measure each class's mean w afresh. A running mean would lag, and far behind for rare classes."""
    z = torch.randn(AVERAGED_DRAWS, generator.z_dim, generator=random)
    for class_id, row in enumerate(generator.mapping.w_avg):
        class_ids = torch.full((len(z),), class_id) if generator.c_dim else None
        row.copy_(generator.mapping(z, class_ids)[:, 0].mean(0))
