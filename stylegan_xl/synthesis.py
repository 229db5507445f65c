"""The synthesis network, whole or cut in two at a feature map f."""

import torch
from torch import Tensor, nn

from stylegan_xl.description import Architecture
from stylegan_xl.errors import ConfigurationError
from stylegan_xl.fourier import FourierInput
from stylegan_xl.layer import SynthesisLayer


class SynthesisNetwork(nn.Module):
    """Row 0 of ws steers the Fourier input, and row i + 1 the layer at position i."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.input = FourierInput(architecture.fourier)
        for spec in architecture.layers:
            self.add_module(spec.name, SynthesisLayer(spec))

    def forward(self, ws: Tensor) -> Tensor:
        """N×num_ws×w_dim to N×C×H×W images, nominally in [-1, 1] and not clipped."""
        return self.from_f(ws, self.to_f(ws, 0), 0)

    def to_f(self, ws: Tensor, layer: int) -> Tensor:
        self.architecture.check_cut(layer)
        rows = self._rows(ws)
        return self._through(range(layer), self.input(rows[0]), rows)

    def from_f(self, ws: Tensor, f: Tensor, layer: int) -> Tensor:
        rows = self._rows(ws)
        expected = (len(ws), *self.architecture.f_shape(layer))
        if f.shape != expected:
            raise ConfigurationError(f"At layer {layer}, f must have shape {expected}, not {tuple(f.shape)}.")
        x = self._through(range(layer, len(self.architecture.layers)), f, rows)
        return x.to(torch.promote_types(x.dtype, torch.float32)).contiguous() * self.architecture.output_scale

    def _rows(self, ws: Tensor) -> tuple[Tensor, ...]:
        count, width = self.architecture.num_ws, self.architecture.w_dim
        if ws.shape[1:] != (count, width):
            raise ConfigurationError(f"ws must be N×{count}×{width}, not {tuple(ws.shape)}.")
        return ws.unbind(dim=1)

    def _through(self, positions: range, x: Tensor, rows: tuple[Tensor, ...]) -> Tensor:
        for position in positions:
            x = self.get_submodule(self.architecture.layers[position].name)(x, rows[position + 1])
        return x
