"""The alias-free synthesis layer: a modulated convolution, then a filtered leaky ReLU."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stylegan_xl.dense import Dense
from stylegan_xl.description import ActivationSpec, LayerSpec
from stylegan_xl.ops import Resampling, filtered_lrelu

DEMODULATION_EPSILON = 1e-8


class SynthesisLayer(nn.Module):
    """Styles scale the input and output of one shared convolution, so no sample needs its own weights."""

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec = spec
        self.resampling = _resampling(spec.activation)
        self.affine = Dense(spec.affine)
        self.weight = nn.Parameter(torch.empty(spec.out_channels, spec.in_channels, spec.kernel, spec.kernel))
        self.bias = nn.Parameter(torch.zeros(spec.out_channels))
        self.magnitude_ema = nn.Buffer(torch.ones(()))  # the mean square of the input, as seen in training

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        styles, scale = self.modulation(w)
        x = convolve(styled(x, styles), self.weight, self.spec.kernel - 1)
        return filtered_lrelu(x, self.resampling, self.bias, scale)

    def modulation(self, w: Tensor) -> tuple[Tensor, Tensor | None]:
        """The N×I styles of the convolution's input, and any N×O scale of its output.

        Demodulation cancels the weights' norm, so they are used as stored: no cache can go stale.
        """
        spec, styles = self.spec, self.affine(w)
        if spec.is_torgb:
            return styles / (spec.in_channels * self.magnitude_ema).sqrt(), None
        with torch.autocast(w.device.type, enabled=False):
            # The published code normalises over the whole batch. Demodulation cancels either to rounding, so
            # the length needs no gradient, and this way no sample depends on another. Unit length keeps the
            # convolution within float16's range.
            styles = styles / styles.detach().norm(dim=1, keepdim=True).clamp_min(1e-12)
            # Published: epsilon is added where weights and styles each have a mean square of 1.
            epsilon = DEMODULATION_EPSILON / (spec.in_channels * spec.kernel) ** 2
            norms = self.weight.flatten(1) if spec.kernel == 1 else self.weight.norm(dim=(2, 3))
            return styles, (F.linear(styles.square() + epsilon, norms.square()) * self.magnitude_ema).rsqrt()


def convolve(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    # Dilation does not change a 1×1 kernel. It keeps PyTorch from sending a small batch on one thread to
    # the BLAS library, which is several times slower than oneDNN on some CPUs.
    dilation = 2 if x.is_cpu and weight.shape[-1] == 1 else 1
    return F.conv2d(x, weight, padding=padding, dilation=dilation)


def styled(x: Tensor, styles: Tensor) -> Tensor:
    """x scaled by N×C styles, channels last."""
    return x.contiguous(memory_format=torch.channels_last) * styles[:, :, None, None]


def _resampling(spec: ActivationSpec) -> Resampling:
    settings = dict(spec)
    for name in ("up_filter", "down_filter"):
        settings[name] = settings[name] and torch.tensor(settings[name], dtype=torch.float32, device="cpu")
    return Resampling(**settings)
