"""A client's step of distribution matching, as the papers describe it: eager, and one class at a time."""

import torch
from torch import Tensor

from fedglad.distillation.spaces.generator import GeneratorSpace
from fedglad.models.network import Network
from fedglad.training.augmentation import Draw
from scripts.textbook.generator import from_f


def matching_step(
    space: GeneratorSpace, w: Tensor, f: Tensor, real: list[Tensor], network: Network, draw: Draw, chunk: int
) -> Tensor:
    """`real` holds a batch for each class, and the latents equally many images of each. Returns the loss."""
    images = _render(space, w, f, chunk).requires_grad_()
    loss = torch.zeros((), device=images.device)
    for label, (batch, synthetic) in enumerate(zip(real, images.chunk(len(real)), strict=True)):
        with torch.no_grad():
            target = network.embed(draw.apply(batch, torch.full((len(batch),), label))).mean(0)
        mean = network.embed(draw.apply(synthetic, torch.full((len(synthetic),), label))).mean(0)
        loss = loss + (mean - target).square().sum()
    _push_back(space, w, f, torch.autograd.grad(loss, images)[0], chunk)
    return loss.detach()


def _push_back(space: GeneratorSpace, w: Tensor, f: Tensor, to_images: Tensor, chunk: int) -> None:
    """The second rendering, which pushes the images' gradient into `w.grad` and `f.grad`."""
    for w_part, f_part, gradient in zip(w.split(chunk), f.split(chunk), to_images.split(chunk), strict=True):
        _images(space, w_part, f_part).backward(gradient)


@torch.no_grad()
def _render(space: GeneratorSpace, w: Tensor, f: Tensor, chunk: int) -> Tensor:
    return torch.cat([_images(space, *part) for part in zip(w.split(chunk), f.split(chunk), strict=True)])


def _images(space: GeneratorSpace, w: Tensor, f: Tensor) -> Tensor:
    return space.image_format.normalisation.apply((from_f(space.generator, w, f, space.layer) + 1) / 2)
