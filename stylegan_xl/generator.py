"""The generator as its users see it."""

import zlib

import torch
from torch import Tensor, nn

from stylegan_xl.description import Architecture
from stylegan_xl.mapping import ClassIds, MappingNetwork
from stylegan_xl.provenance import Provenance
from stylegan_xl.synthesis import SynthesisNetwork


class Generator(nn.Module):
    """A StyleGAN-XL generator. Get one from `load` or `create`: the constructor leaves weights unset.

    It starts frozen and in evaluation mode; `requires_grad_(True)` makes its weights trainable.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.z_dim = architecture.z_dim
        self.c_dim = architecture.c_dim
        self.w_dim = architecture.w_dim
        self.num_ws = architecture.num_ws
        self.img_resolution = architecture.img_resolution
        self.img_channels = architecture.img_channels
        self.layer_names = architecture.layer_names
        self.mapping = MappingNetwork(architecture)
        self.synthesis = SynthesisNetwork(architecture)
        self.requires_grad_(False).eval()
        self._provenance = Provenance(unknown=True)
        self._recorded_checksum: int | None = None

    @property
    def provenance(self) -> Provenance:
        """What the weights were trained on. If they have changed since it was set, it says `unknown`."""
        if self._provenance.unknown or self._checksum() == self._recorded_checksum:
            return self._provenance
        return self._provenance.model_copy(update={"unknown": True})

    @provenance.setter
    def provenance(self, record: Provenance) -> None:
        self._provenance, self._recorded_checksum = record, self._checksum()

    def forward(self, z: Tensor, class_ids: ClassIds = None, truncation_psi: float = 1.0) -> Tensor:
        return self.synthesis(self.mapping(z, class_ids, truncation_psi))

    def to_f(self, ws: Tensor, layer: int) -> Tensor:
        """The feature map that enters `layer_names[layer]`. It depends on rows 0 to `layer` of ws."""
        return self.synthesis.to_f(ws, layer)

    def from_f(self, ws: Tensor, f: Tensor, layer: int) -> Tensor:
        """Finish the images from the feature map at a cut, using the rows of ws after row `layer`."""
        return self.synthesis.from_f(ws, f, layer)

    def f_shape(self, layer: int) -> tuple[int, int, int]:
        """Channels, height and width of one sample's feature map at a cut."""
        return self.architecture.f_shape(layer)

    def _checksum(self) -> int:
        checksum = 0
        for tensor in self.state_dict().values():
            checksum = zlib.crc32(tensor.to("cpu", torch.float32).contiguous().numpy().data, checksum)
        return checksum
