"""Rewrites a frozen network to compute the same function, and its gradient to the input, more quickly."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval


@torch.no_grad()
def folded(module: nn.Module, probe: Tensor) -> nn.Module:
    """A copy in which each BatchNorm that follows a convolution is part of it.

    The pairs are found by running `probe`. If that pairing changes the result, nothing is folded.
    """
    result = copy.deepcopy(module)
    names = {layer: name for name, layer in result.named_modules()}
    last: list[Any] = [None, None]
    pairs = {}

    def see(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if type(layer) is nn.Conv2d:
            last[:] = layer, output
        elif inputs[0] is last[1]:
            pairs[last[0]] = layer

    kinds = nn.Conv2d | nn.BatchNorm2d
    hooks = [layer.register_forward_hook(see) for layer in names if isinstance(layer, kinds)]
    expected = result(probe)
    for hook in hooks:
        hook.remove()
    for conv, norm in pairs.items():
        if isinstance(norm, nn.BatchNorm2d) and norm.track_running_stats:
            result.set_submodule(names[conv], fuse_conv_bn_eval(conv, norm))
            result.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))  # timm joins the two
    agrees = (result(probe) - expected).norm() <= 1e-3 * expected.norm()
    return result.requires_grad_(False) if agrees else copy.deepcopy(module)


def placed(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """The module itself, moved. Its weights are cast and laid out once, rather than at every call."""
    module.to(device).to(memory_format=torch.channels_last)
    packs = device.type == "cpu" and torch.backends.mkldnn.is_available()
    for name, layer in list(module.named_modules()):
        if type(layer) in (nn.Conv2d, nn.Linear):
            layer.to(dtype)
        if packs and type(layer) is nn.Conv2d and _is_plain(layer):
            module.set_submodule(name, _PackedConv(layer))
    return module


def _is_plain(conv: nn.Conv2d) -> bool:
    size, stride = conv.kernel_size[0], conv.stride[0]
    form = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    plain = (size, size), (stride, stride), (size // 2, size // 2), (1, 1), 1, "zeros"
    return form == plain and (size, stride) in ((1, 1), (3, 1), (1, 2), (3, 2), (7, 2))


class _Packed:
    """A convolution whose weights are kept in the layout that oneDNN wants for each side of input."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> None:
        self.weight, self.bias = weight.contiguous(memory_format=torch.channels_last), bias
        self.geometry = [padding] * 2, [stride] * 2, [1, 1], 1
        self.layouts: dict[int, Tensor] = {}

    def __call__(self, x: Tensor) -> Tensor:
        x, side = x.contiguous(memory_format=torch.channels_last), x.shape[-1]
        if side not in self.layouts:
            size = [16, *x.shape[1:]]
            self.layouts[side] = torch.ops.mkldnn._reorder_convolution_weight(
                self.weight, *self.geometry, size
            )
        weight = self.layouts[side]
        return torch.ops.mkldnn._convolution_pointwise(x, weight, self.bias, *self.geometry, "none", [], "")


class _PackedConv(nn.Module):
    """Its gradient is a forward convolution too, with the kernel turned round, so that it can be packed."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.stride, self.padding = conv.weight, conv.stride[0], conv.kernel_size[0] // 2
        self.ahead = _Packed(conv.weight.detach(), conv.bias, self.stride, self.padding)
        turned = conv.weight.detach().transpose(0, 1).flip(2, 3)
        if self.stride == 1 or self.padding == 0:
            self.back = _Packed(turned, None, 1, self.padding)
        else:
            # Each of the four phases of the input's grid meets every other tap, and gets its own channels.
            taps = F.pad(turned, (0, 1, 0, 1))
            phases = [taps[:, :, 1 - row :: 2, 1 - column :: 2] for row in (0, 1) for column in (0, 1)]
            self.back = _Packed(torch.cat(phases), None, 1, (self.padding + 1) // 2)

    def forward(self, x: Tensor) -> Tensor:
        return _Convolve.apply(x.to(self.weight.dtype), self)

    def gradient(self, outer: Tensor, shape: torch.Size) -> Tensor:
        inner = self.back(outer)
        if self.stride == 1:
            return inner
        count, _, height, width = outer.shape
        if self.padding == 0:
            spread = torch.empty(shape, dtype=inner.dtype, memory_format=torch.channels_last).zero_()
            spread[:, :, ::2, ::2] = inner
            return spread
        phases = inner[:, :, -height:, -width:].permute(0, 2, 3, 1).unflatten(3, (2, -1))
        woven = phases.transpose(2, 3).reshape(count, 2 * height, 2 * width, -1)
        return woven.permute(0, 3, 1, 2)[:, :, : shape[2], : shape[3]]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: _PackedConv) -> Tensor:
        ctx.conv, ctx.shape = conv, x.shape
        return conv.ahead(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        return ctx.conv.gradient(outer, ctx.shape), None
