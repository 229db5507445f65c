"""The vision transformer (Dosovitskiy et al., 2021), at the sizes that GLaD evaluates."""

import math

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from fedglad.core.errors import InputError
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network, Shape
from fedglad.models.streams import on_device

_HEAD_WIDTH = 64
_DROPPED = 26  # of 256 values, which is a dropout of 0.1


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.merge = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, width)
        self.mlp_out = nn.Linear(width, width)

    def forward(self, x: Tensor, kept: int, fused: bool, generator: Generator | None) -> Tensor:
        """The new values of the first `kept` tokens, which attend to all of them."""
        normed = self.attention_norm(x)
        query, key, value = (
            tokens.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for tokens in (self.query(normed[:, :kept]), self.key(normed), self.value(normed))
        )
        attend = F.scaled_dot_product_attention if fused else _attend
        x = x[:, :kept] + _dropout(
            self.merge(attend(query, key, value).transpose(1, 2).flatten(2)), generator
        )
        hidden = _dropout(F.gelu(self.mlp_in(self.mlp_norm(x))), generator)
        return x + _dropout(self.mlp_out(hidden), generator)


class ViT(Network):
    def __init__(self, spec: ModelSpec, shape: Shape, classes: int) -> None:
        super().__init__()
        channels, rows, columns = shape
        patch, depth = (4, 6) if max(rows, columns) <= 32 else (16, 10)
        width = spec.channels
        heads = max(1, width // _HEAD_WIDTH)
        if width % heads:
            raise InputError(
                f"{spec.label} cannot split its width among {heads} attention heads. "
                f"Choose a multiple of {_HEAD_WIDTH}."
            )
        self.patch = patch
        self.patches = nn.Linear(channels * patch**2, width)
        # Row 0 is the class token. A bare Parameter would have no per-example gradient.
        self.positions = nn.Embedding(1 + math.ceil(rows / patch) * math.ceil(columns / patch), width)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads) for _ in range(spec.depth or depth))
        self.norm = nn.LayerNorm(width)
        self.classifier = nn.Linear(width, classes)

    def embed(self, x: Tensor, *, fused: bool = False, generator: Generator | None = None) -> Tensor:
        generator = on_device(generator, x.device) if self.training and generator is not None else None
        x = F.pad(self.patches(_cut_patches(x, self.patch)), (0, 0, 1, 0))
        batch, tokens, _ = x.shape
        if fused:
            x = x + self.positions.weight
        else:
            x = x + self.positions(torch.arange(tokens, device=x.device).expand(batch, tokens))
        x = _dropout(x, generator)
        for block in self.blocks:
            # Only the class token is read after the last block.
            x = block(x, 1 if block is self.blocks[-1] else tokens, fused, generator)
        return self.norm(x[:, 0])


def _cut_patches(x: Tensor, side: int) -> Tensor:
    """N×patches×values. Zeros complete the patches at the right and bottom edges."""
    x = F.pad(x, (0, -x.shape[3] % side, 0, -x.shape[2] % side))
    x = x.unflatten(3, (-1, side)).unflatten(2, (-1, side))
    return x.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention written out, because PyTorch's own kernels have no second derivative."""
    return (query / math.sqrt(query.shape[-1]) @ key.mT).softmax(-1) @ value


def _dropout(x: Tensor, generator: Generator | None) -> Tensor:
    if generator is None:
        return x
    if x.is_cpu:  # where drawing takes the time, so each draw gives eight bytes
        draws = torch.empty(-(-x.numel() // 8), dtype=torch.int64).random_(
            -(2**63), None, generator=generator
        )
        levels = draws.view(torch.uint8)[: x.numel()].view(x.shape)
    else:
        levels = torch.randint(256, x.shape, generator=generator, device=x.device)
    # Clamping is quicker on a CPU than comparing, which goes through Booleans.
    return x * (levels.to(x.dtype) - (_DROPPED - 1)).clamp_(0, 1).mul_(256 / (256 - _DROPPED))
