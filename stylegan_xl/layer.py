"""The alias-free synthesis layer: a modulated convolution, then a filtered leaky ReLU."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stylegan_xl.dense import Dense
from stylegan_xl.description import ActivationSpec, LayerSpec
from stylegan_xl.ops import Resampling, filtered_lrelu


class SynthesisLayer(nn.Module):
    """Styles scale the input and output of one shared convolution, so no sample needs its own weights."""

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec = spec
        self.affine = Dense(spec.affine)
        self.weight = nn.Parameter(torch.empty(spec.out_channels, spec.in_channels, spec.kernel, spec.kernel))
        self.bias = nn.Parameter(torch.zeros(spec.out_channels))
        self.magnitude_ema = nn.Buffer(torch.ones(()))  # the mean square of the input, as seen in training

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        weight, styles, scale = self._modulation(self.affine(w))
        x = (x * styles[:, :, None, None]).contiguous(memory_format=torch.channels_last)
        x = F.conv2d(x, weight, padding=self.spec.kernel - 1)
        return filtered_lrelu(x, _resampling(self.spec.activation), self.bias, scale)

    def _modulation(self, styles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The shared weight, the N×I scale of its input and the N×O scale of its output."""
        gain = self.magnitude_ema.rsqrt()
        if self.spec.is_torgb:
            scale = gain / math.sqrt(self.spec.in_channels)
            return self.weight, styles, scale.expand(len(styles), self.spec.out_channels)
        weight = self.weight * self.weight.square().mean(dim=(1, 2, 3), keepdim=True).rsqrt()
        # The published code takes this mean over the whole batch. Demodulation cancels either to rounding,
        # and this way no sample depends on another.
        styles = styles * styles.square().mean(dim=1, keepdim=True).clamp_min(1e-20).rsqrt()
        energy = styles.square() @ weight.square().sum(dim=(2, 3)).T
        return weight, styles, gain * (energy + 1e-8).rsqrt()


@functools.lru_cache(maxsize=512)
def _resampling(spec: ActivationSpec) -> Resampling:
    """Kept outside the module, so that copies of a generator share plans and casts leave the taps alone."""
    up_filter, down_filter = (
        None if taps is None else torch.tensor(taps, dtype=torch.float32, device="cpu")
        for taps in (spec.up_filter, spec.down_filter)
    )
    return Resampling(
        up_filter, down_filter, spec.up, spec.down, spec.padding, spec.gain, spec.slope, spec.clamp
    )
