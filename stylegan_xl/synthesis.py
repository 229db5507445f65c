"""The synthesis network, whole or cut in two at a feature map f."""

import torch
from torch import Tensor, nn

from stylegan_xl.description import Architecture
from stylegan_xl.errors import ConfigurationError
from stylegan_xl.fourier import FourierInput
from stylegan_xl.layer import SynthesisLayer, convolve, styled
from stylegan_xl.ops import Step, chained, filtered_lrelu
from stylegan_xl.window import Window, window


class SynthesisNetwork(nn.Module):
    """Row 0 of ws steers the Fourier input, and row i + 1 the layer at position i."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.input = FourierInput(architecture.fourier)
        for spec in architecture.layers:
            self.add_module(spec.name, SynthesisLayer(spec))
        self._windows: dict[int, list[Window]] = {}

    @property
    def layers(self) -> list[SynthesisLayer]:
        return [child for child in self.children() if isinstance(child, SynthesisLayer)]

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
        """Each layer applies the next one's styles as it writes, which saves passes over the map."""
        if not positions:
            return x
        layers, windows = self.layers, self._windows_before(positions.stop)
        styles, scales = zip(*(layers[i].modulation(rows[i + 1]) for i in positions), strict=True)
        source = windows[positions.start].source
        x = x[:, :, source, source]
        steps = [
            Step(windows[i].resampling, scale, layers[i].bias, next_styles, layers[i].weight)
            for i, scale, next_styles in zip(positions, scales, (*styles[1:], None), strict=True)
        ]
        if (y := chained(x, styles[0], steps)) is not None:
            return y
        x = styled(x, styles[0])
        for i, step in zip(positions, steps, strict=True):
            x = convolve(x, layers[i].weight, windows[i].padding)
            x = filtered_lrelu(x, step.resampling, step.bias, step.scale, step.out_scale)
        return x

    def _windows_before(self, cut: int) -> list[Window]:
        """What each earlier layer must compute for the whole map at `cut`."""
        if cut not in self._windows:
            windows: list[Window] = []
            wanted = slice(0, self.layers[cut - 1].spec.out_size)
            for layer in reversed(self.layers[:cut]):
                windows.insert(0, window(layer.spec, layer.resampling, wanted))
                wanted = windows[0].source
            self._windows[cut] = windows
        return self._windows[cut]
