"""The synthesis network's input: plane waves that w rotates and shifts."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stylegan_xl.dense import Dense
from stylegan_xl.description import FourierSpec


class FourierInput(nn.Module):
    def __init__(self, spec: FourierSpec) -> None:
        super().__init__()
        self.spec = spec
        self.affine = Dense(spec.affine)
        self.weight = nn.Parameter(torch.empty(spec.channels, spec.channels))
        self.freqs = nn.Buffer(torch.empty(spec.channels, 2))
        self.phases = nn.Buffer(torch.empty(spec.channels))
        self.transform = nn.Buffer(torch.eye(3))

    def forward(self, w: Tensor) -> Tensor:
        """N×w_dim to N×C×S×S, channels last."""
        with torch.autocast(w.device.type, enabled=False):  # phases need every bit
            waves = self._waves(self.freqs @ self._motion(w))
        return F.conv2d(waves, self.weight[:, :, None, None] / math.sqrt(self.spec.channels))

    def _motion(self, w: Tensor) -> Tensor:
        """The top two rows of rotation · translation · transform, N×2×3."""
        pose = self.affine(w)
        cos, sin, x, y = (pose / pose[:, :2].norm(dim=1, keepdim=True)).unbind(dim=1)
        rows = torch.stack([cos, -sin, sin * y - cos * x, sin, cos, -sin * x - cos * y], dim=1)
        return rows.unflatten(1, (2, 3)) @ self.transform

    def _waves(self, moved: Tensor) -> Tensor:
        """Sample waves given as N×C×(horizontal frequency, vertical frequency, phase shift)."""
        size, rate, bandwidth = self.spec.size, self.spec.sampling_rate, self.spec.bandwidth
        # A transform that scales can push a wave out of the band, where it would alias: fade it out.
        amplitudes = (1 - (moved[..., :2].norm(dim=2) - bandwidth) / (rate / 2 - bandwidth)).clamp(0, 1)
        positions = (
            torch.arange(size, dtype=moved.dtype, device=moved.device)[:, None] + (1 - size) / 2
        ) / rate
        horizontal, vertical, shift = moved[:, None].unbind(dim=3)
        by_column = math.tau * (horizontal * positions + shift + self.phases)
        by_row = math.tau * vertical * positions
        waves = (by_row[:, :, None] + by_column[:, None]).sin() * amplitudes[:, None, None]
        return waves.contiguous().permute(0, 3, 1, 2)
