"""Random problems for the filtered leaky ReLU, and their answers from the textbook formula."""

import os
import random
import shutil
from typing import NamedTuple

import pytest
import torch

from scripts.textbook import generator as textbook
from stylegan_xl.ops import Resampling, filtered_lrelu

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

needs_compiler = pytest.mark.skipif(
    not any(map(shutil.which, ["c++", "g++", "clang++"])), reason="needs a C++ compiler"
)

LAYOUTS = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.mT.contiguous().mT,
    lambda x: x.repeat_interleave(2, dim=3)[..., 1::2],
]


class Case(NamedTuple):
    resampling: Resampling
    inputs: list  # x, bias, scale, out_scale
    cotangent: torch.Tensor

    def solve(self, function=filtered_lrelu, **to):
        """The result and the gradient of every input."""
        x, *factors = inputs = [tensor.detach().to(**to).requires_grad_() for tensor in self.inputs]
        y = function(x, self.resampling, *factors)
        return [y.detach(), *torch.autograd.grad(y, inputs, self.cotangent.to(y))]

    def expected(self):
        def formula(x, resampling, bias, scale, out_scale):
            return (
                textbook.filtered_lrelu(x * scale[..., None, None], resampling, bias)
                * out_scale[..., None, None]
            )

        return self.solve(formula, dtype=torch.float64)


def random_case(seed, *, batch=None, channels=None, largest=23):
    """Odd sizes, any factors, ragged filters, cropping, and a clamp that only some channels reach."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    def taps(factor):
        count = choose.choice([6 * factor, choose.randint(1, 8 * factor)])
        return choose.choice([None, draw(count), draw(count), draw(choose.randint(2, 5), count)])

    while True:
        up, down = choose.choices([1, 2, 2, 3, 4], k=2)
        padding = tuple(choose.randint(-6, 20) for _ in range(4))
        activation = choose.uniform(0.5, 2), choose.choice([0, 0.2, 1]), choose.choice([None, 0.5, 30, 1e4])
        resampling = Resampling(taps(up), taps(down), up, down, padding, *activation)
        size = choose.randint(1, largest), choose.randint(1, largest)
        uncropped = min(size) * up + 2 * min(*padding, 0)
        if min(uncropped, *resampling.output_size(*size)) > 0:
            break
    planes = batch or choose.randint(1, 3), channels or choose.choice([1, 3, 8, 16, 17, 37])
    x = choose.choice(LAYOUTS)(draw(*planes, *size))
    cotangent = choose.choice(LAYOUTS)(draw(*planes, *resampling.output_size(*size)))
    return Case(resampling, [x, draw(planes[1]), draw(*planes), draw(*planes)], cotangent)


def assert_close(got, expected, tolerance):
    """Each tensor, relative to its largest expected magnitude."""
    for actual, wanted in zip(got, expected, strict=True):
        torch.testing.assert_close(
            actual.cpu().double(), wanted.double(), rtol=0, atol=tolerance * wanted.abs().max().item()
        )
