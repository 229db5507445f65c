"""A frozen pretrained network, as a function from images to features."""

import functools
import hashlib
import threading
from contextvars import ContextVar
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from fedglad.core.devices import has_bfloat16
from fedglad.core.errors import InputError
from fedglad.models.backbone_files import CONFIG, PREPROCESSOR, WEIGHTS, find, read_config
from fedglad.models.backbone_folding import folded, placed
from fedglad.models.backbone_trunks import Trunk, read_trunk
from fedglad.models.names import SCATTERING, backbone_name
from fedglad.models.scattering import SIDE, scatter
from fedglad.models.streams import DrawFrom

SMALLEST_SIDE = 128
"""Smaller images are enlarged to this, since the networks were trained on photographs."""

MOST_TEXTURES = 7

_loading = threading.RLock()
_textures: ContextVar[list[Tensor] | None] = ContextVar("textures", default=None)


class Backbone:
    """It is no `nn.Module`, so a network that holds one neither stores, sends nor copies its weights."""

    pretrained = True

    def __init__(self, name: str, trunk: Trunk, digest: str, config: object) -> None:
        self.name = name
        self.digest = digest
        """The SHA-256 of its weights' file, as `sha256sum` and Hugging Face show it."""
        self.identity = repr((digest, config, trunk.mean, trunk.std))
        """All that decides its features."""
        self.module = trunk.module.eval().requires_grad_(False)
        self._trunk = trunk
        self._placed: dict[tuple[torch.device, bool], nn.Module] = {}
        self._any_side = True
        try:
            _, self.width = self.module(self._sample()).shape
        except (AssertionError, RuntimeError, ValueError):
            self._any_side = False
            _, self.width = self.module(self._sample()).shape
        # Features are cached, summed and clipped as each image's own.
        if self.module(torch.cat([self._sample(), torch.nan * self._sample()]))[0].isnan().any():
            raise InputError(f"The backbone {name} mixes a batch's images, or gives NaN. Choose another.")

    def __call__(self, images: Tensor) -> Tensor:
        """N×`width` float32 features of N×C×S×S images from 0 to 1, on their device. C is 1 or 3.

        It computes in bfloat16 where that is native. It can be differentiated once, to the images.
        """
        half = has_bfloat16(images.device)
        with torch.autocast(images.device.type, enabled=False):
            module, prepared = self._on(images.device, half), self.prepare(images)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=half):
            return module(prepared).float()

    def textured(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Also the mean and mean square of each channel that enters several blocks: N×2×channels each."""
        textures: list[Tensor] = []
        token = _textures.set(textures)
        try:
            return self(images), textures
        finally:
            _textures.reset(token)

    def side(self, side: int) -> int:
        """The side at which it sees images of this side."""
        if not self._any_side:
            return self._trunk.trained_side
        return round(max(side, SMALLEST_SIDE) / self._trunk.patch) * self._trunk.patch

    def prepare(self, images: Tensor) -> Tensor:
        """Images from 0 to 1, as `module` takes them."""
        images, side = images.float(), images.shape[-1]
        if self.side(side) != side:
            weights = _bicubic(side, self.side(side), images.device)
            images = weights @ images @ weights.T
        mean, std = _levels(tuple(self._trunk.mean), tuple(self._trunk.std), images.device)
        return ((images - mean) / std).expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)

    def check_digest(self, recorded: str) -> None:
        if recorded != self.digest:
            raise InputError(
                f"The backbone {self.name} has other weights than the run used: their SHA-256 is "
                f"{self.digest}, and was {recorded}. Restore those, or name a folder that holds them."
            )

    def __deepcopy__(self, memo: object) -> "Backbone":
        return self

    def _sample(self) -> Tensor:
        shape = 1, 3, SMALLEST_SIDE, SMALLEST_SIDE
        return self.prepare(torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu"))

    def _on(self, device: torch.device, half: bool) -> nn.Module:
        with _loading, torch.inference_mode(False):
            if (device, half) not in self._placed:
                module = folded(self.module, self._sample())
                early = blocks(module)[:-1]
                for block in early[:: max(-(-len(early) // MOST_TEXTURES), 1)]:
                    block.register_forward_pre_hook(_note_texture)
                self._placed[device, half] = placed(module, device, torch.bfloat16 if half else torch.float32)
            return self._placed[device, half]


class Scattering(Backbone):
    """The features of a private run that names no backbone."""

    pretrained = False

    def __init__(self) -> None:
        self.name = self.identity = SCATTERING
        self.digest = hashlib.sha256(b"scattering 1").hexdigest()
        self.width = scatter(torch.zeros(1, 3, 32, 32, device="cpu")).shape[1]

    def __call__(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return scatter(images.float())

    def side(self, side: int) -> int:
        return SIDE


def blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated units, such as residual blocks: the innermost list members that have several layers."""
    found = []
    for child in module.children():
        inner = blocks(child)
        several = sum(isinstance(layer, nn.Conv2d | nn.Linear) for layer in child.modules()) > 1
        found += inner or ([child] if several and isinstance(module, nn.Sequential | nn.ModuleList) else [])
    return found


def _note_texture(block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if inputs and (textures := _textures.get()) is not None:
        x = inputs[0].permute(0, 2, 3, 1).flatten(1, 2) if inputs[0].ndim == 4 else inputs[0]
        textures.append(torch.stack([y.mean(1, dtype=torch.float32) for y in (x, x * x)], 1))


def load_backbone(name: str) -> Backbone:
    """From a Hugging Face id or a folder. A process reads each once, unless its folder changes."""
    with _loading:
        name = backbone_name(name)
        files = [Path(name, file) for file in (CONFIG, PREPROCESSOR, WEIGHTS)]
        return _load(name, *(file.stat().st_ctime_ns for file in files if file.is_file()))


@functools.cache
def _load(name: str, *changed_ns: int) -> Backbone:
    if name == SCATTERING:
        return Scattering()
    try:
        with torch.device("cpu"), torch.inference_mode(False), DrawFrom(torch.Generator()):
            trunk = read_trunk(name)
            with find(name, WEIGHTS).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            return Backbone(name, trunk, digest, read_config(name, CONFIG))
    except InputError:
        raise
    except SafetensorError as error:
        raise InputError(f"The {WEIGHTS} of {name} is damaged ({error}). Fetch the model again.") from error
    except Exception as error:  # a configuration can fail in any way in its library's hands
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"Cannot make an image encoder of {name} ({type(error).__name__}: {cause}). "
            "Check that its files belong to one model, which takes RGB images."
        ) from error


@functools.cache
def _levels(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.tensor(mean, device=device).view(-1, 1, 1), torch.tensor(std, device=device).view(-1, 1, 1)


@functools.cache
def _bicubic(side: int, new_side: int, device: torch.device) -> Tensor:
    """Resizing along one axis, as a matrix: its gradient is quicker than `interpolate`'s, and repeatable."""
    identity = torch.eye(side, device="cpu")[None, None]
    resized = F.interpolate(identity, (new_side, side), mode="bicubic", antialias=new_side < side)
    return resized[0, 0].to(device)
