"""A set's parameters and their optimiser, worked on a chunk at a time.

An f-latent can be a thousand times the size of its image, so large sets live in a memory-mapped file, and
only the chunk in use is on the device.
"""

import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedglad.core.files import cache_folder
from fedglad.distillation.spaces.base import Latents

MAX_RESIDENT_BYTES = 1 << 30
"""A larger tensor is memory-mapped, unless it takes under a tenth of a GPU's memory."""
MOMENTUM = 0.5
ADAM_BETA2 = 0.9
NOVOGRAD_BETAS = 0.9, 0.99

Method = Literal["sgd", "adam", "novograd"]


def chunks(rows: slice, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, rows.stop)) for start in range(rows.start, rows.stop, size))


def gather(count: int, chunk_size: int, make: Callable[[slice], Latents]) -> Latents:
    """Parameters for `count` images, made a chunk at a time."""
    whole: Latents = {}
    for rows in chunks(slice(0, count), chunk_size):
        for name, chunk in make(rows).items():
            if name not in whole:
                whole[name] = _zeros((count, *chunk.shape[1:]), chunk)
            whole[name][rows] = chunk
    return whole


def on_device(latents: Latents, rows: slice, device: torch.device) -> Latents:
    return {name: tensor[rows].to(device) for name, tensor in latents.items()}


class LatentOptimizer:
    """Steps any rows of the latents. Each row must be updated once per step.

    `novograd` is Adam with one second moment for each image. Adam gives a pixel that hardly matters as long
    a step as one that does, which fills backgrounds with speckle.
    """

    def __init__(self, latents: Latents, rates: Mapping[str, float], method: Method) -> None:
        self.latents, self.rates, self.method = latents, rates, method
        self._moments = {name: [_zeros(x.shape, x)] for name, x in latents.items()}
        for name, x in latents.items() if method != "sgd" else ():
            shape = x.shape if method == "adam" else (len(x), *[1] * (x.ndim - 1))
            self._moments[name].append(_zeros(shape, x))
        self._steps_done, self._rate_scale = -1, 1.0

    def begin_step(self, rate_scale: float) -> None:
        self._steps_done += 1
        self._rate_scale = rate_scale

    def update(self, rows: slice, gradients: Latents) -> None:
        for name, gradient in gradients.items():
            stored = [tensor[rows] for tensor in (self.latents[name], *self._moments[name])]
            working = [tensor.to(gradient.device) for tensor in stored]
            self._apply(working, gradient.contiguous(), self.rates[name] * self._rate_scale)
            for home, updated in zip(stored, working, strict=True):
                if home is not updated:
                    home.copy_(updated)

    def _apply(self, tensors: list[Tensor], gradient: Tensor, rate: float) -> None:
        values, *moments = tensors
        if self.method == "sgd":
            sgd([values], [gradient], [moments[0]], fused=True, lr=rate, momentum=MOMENTUM,
                weight_decay=0, dampening=0, nesterov=False, maximize=False)  # fmt: skip
            return
        if self.method == "novograd":
            (mean, square), (first, second), count = moments, NOVOGRAD_BETAS, self._steps_done + 1
            mean.lerp_(gradient, 1 - first)
            square.lerp_(gradient.square().flatten(1).mean(1).view_as(square), 1 - second)
            scale = (square / (1 - second**count)).sqrt() + 1e-12
            values.addcdiv_(mean, scale, value=-rate / (1 - first**count))
            return
        steps = gradient.new_full((), self._steps_done, dtype=torch.float32)
        adam([values], [gradient], [moments[0]], [moments[1]], [], [steps], fused=True, lr=rate,
             beta1=MOMENTUM, beta2=ADAM_BETA2, eps=1e-12, weight_decay=0, amsgrad=False,
             maximize=False)  # fmt: skip


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    limit = MAX_RESIDENT_BYTES
    if like.is_cuda:
        limit = torch.cuda.get_device_properties(like.device).total_memory // 10
    nbytes = math.prod(shape) * like.element_size()
    if nbytes <= limit:
        return like.new_zeros(shape)
    folder = cache_folder("scratch")  # the system's temporary folder is often held in memory
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a crash on a later write
            os.posix_fallocate(file.fileno(), 0, nbytes)
        mapped = np.memmap(file, dtype=np.uint8, mode="r+", shape=nbytes)
    return torch.from_numpy(mapped).view(like.dtype).view(shape)
