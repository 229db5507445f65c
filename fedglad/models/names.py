"""The names and sizes of the architectures. Importing this module needs no torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fedglad.core.errors import InputError, suggestion
from fedglad.core.files import as_path
from fedglad.core.registry import Registry

AUTO = "auto"
"""ConvNet, with a stride that the settings choose for large images."""
TORCHVISION = "torchvision."
_TORCHVISION_FAMILIES = {
    "alexnet": "",
    "convnext_": "tiny small base large",
    "densenet": "121 161 169 201",
    "efficientnet_": "b0 b1 b2 b3 b4 b5 b6 b7 v2_s v2_m v2_l",
    "googlenet": "",
    "inception_v3": "",
    "maxvit_t": "",
    "mnasnet": "0_5 0_75 1_0 1_3",
    "mobilenet_": "v2 v3_small v3_large",
    "regnet_x_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf",
    "regnet_y_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf 128gf",
    "resnet": "18 34 50 101 152",
    "resnext": "50_32x4d 101_32x8d 101_64x4d",
    "shufflenet_v2_x": "0_5 1_0 1_5 2_0",
    "squeezenet1_": "0 1",
    "swin_": "t s b v2_t v2_s v2_b",
    "vgg": "11 13 16 19 11_bn 13_bn 16_bn 19_bn",
    "vit_": "b_16 b_32 l_16 l_32 h_14",
    "wide_resnet": "50_2 101_2",
}
"""Written out, because asking torchvision would import torch."""
_TORCHVISION_NAMES = [
    stem + size for stem, sizes in _TORCHVISION_FAMILIES.items() for size in sizes.split(" ")
]

MODELS = Registry(
    "model",
    {
        "ConvNet": "fedglad.models.chains:convnet",
        "AlexNet": "fedglad.models.chains:alexnet",
        "VGG11": "fedglad.models.chains:vgg11",
        "ResNet18": "fedglad.models.resnet:resnet18",
        "ResNet34": "fedglad.models.resnet:resnet34",
        "ResNet18ImageNet": "fedglad.models.resnet:resnet18_imagenet",
        "ViT": "fedglad.models.vit:ViT",
        "ResNet20": "fedglad.models.resnet:resnet20",
        "CNN": "fedglad.models.small:TanhCNN",
        "FF": "fedglad.models.small:FeedForward",
    },
    # A bare name that is also ours, such as resnet18, means ours: entries come before aliases.
    aliases={f"{name}CIFAR": name for name in ("AlexNet", "VGG11", "ResNet18", "ViT")}
    | {"MLP": "FF", AUTO: "ConvNet"}
    | {name: TORCHVISION + name for name in _TORCHVISION_NAMES},
    families={
        f"{TORCHVISION}NAME": {
            TORCHVISION + name: "fedglad.models.zoo:Torchvision" for name in _TORCHVISION_NAMES
        }
    },
    plugin_type="torch.nn:Module",
)
NORMS = ("instance", "batch", "layer", "group", "none")
PUBLISHED_WIDTHS = dict.fromkeys(MODELS.entries, 64) | {"ConvNet": 128, "AlexNet": 128, "ViT": 512}
PUBLISHED_WIDTHS |= {"ResNet20": 16, "CNN": 16, "FF": 256}
UNKNOWN_WIDTH = 256
"""Plug-ins and torchvision's models are taken to be wide, which gives them a cautious learning rate."""
CONVNET_DEPTH = 3
MAX_WIDTH = 2048
MAX_DEPTH = 48
MAX_STRIDE = 32
STRIDING = ("ConvNet", "AlexNet", "VGG11", "ResNet18", "ResNet20", "ResNet34")

SCATTERING = "scattering"
"""The one backbone that has no weights."""
EXAMPLE_BACKBONE = "timm/resnet18.a1_in1k"
HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
FineTune = int | Literal["all"]

_LABEL = re.compile(
    r"(?P<name>[^-]*)(-w(?P<width>\d{1,9}))?(-d(?P<depth>\d{1,9}))?(-s(?P<stride>\d{1,9}))?", re.IGNORECASE
)


def backbone_name(given: str) -> str:
    """A Hugging Face id as it is, and a folder in full, so that a stored run finds it from anywhere."""
    name = given.strip()
    folder = as_path(name)
    if name.lower() == SCATTERING:
        return SCATTERING
    if HUB_ID.fullmatch(name) and not folder.is_dir():
        return name
    if not name or not ("/" in name or folder.is_dir()):
        raise InputError(
            f"The backbone {given!r} is neither a folder nor a Hugging Face id, such as {EXAMPLE_BACKBONE}. "
            "Give an id, or the folder that holds config.json and model.safetensors."
        )
    return folder.absolute().as_posix()


@dataclass(frozen=True)
class ModelSpec:
    name: str
    """A name in `MODELS`, in any letter case. The registered spelling is kept.

    One with a slash is a pretrained backbone's Hugging Face id or folder.
    """
    width: int | None = None
    """The first stage's channels, or ViT's embedding width; the rest follows. None is the published size."""
    depth: int | None = None
    """The number of blocks in ConvNet or ViT, or of hidden layers in FF. None is the published size."""
    norm: str = "auto"
    """One of `NORMS`, for ConvNet, VGG11 and the ResNets. "auto" becomes group in ResNet20, else instance."""
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    """The keyword arguments of a model that is a plug-in."""
    stride: int = 1
    """Of an average pooling that `STRIDING` models start with. A strided convolution puts grids in a set."""
    fine_tune: FineTune = 0
    """How many of a backbone's last blocks are trained along with its head."""

    def __post_init__(self) -> None:
        name = backbone_name(self.name) if self.pretrained else MODELS.canonical(self.name)
        object.__setattr__(self, "name", name)
        if self.norm == "auto":
            object.__setattr__(self, "norm", "group" if self.name == "ResNet20" else "instance")
        if self.width is not None and self.name not in PUBLISHED_WIDTHS:
            raise InputError(
                f"{self.name} has a fixed width. Leave --width out, or undo a preset's with --width none."
            )
        if self.stride != 1 and self.name not in STRIDING:
            raise InputError(f"{self.name} takes no stride. Give one only for {', '.join(STRIDING)}.")
        for size, limit in (("width", MAX_WIDTH), ("depth", MAX_DEPTH), ("stride", MAX_STRIDE)):
            value = getattr(self, size)
            if value is not None and not 1 <= value <= limit:
                raise InputError(f"The {size} of {self.name} must be from 1 to {limit}, not {value}.")
        if self.depth is not None and self.name not in ("ConvNet", "ViT", "FF"):
            raise InputError(f"{self.name} has a fixed depth. Give a depth only for ConvNet, ViT or FF.")
        if self.norm not in NORMS:
            raise InputError(
                f"There is no norm called {self.norm!r}.{suggestion(self.norm, NORMS)} "
                f"Choose from: {', '.join(NORMS)}."
            )

    @classmethod
    def parse(cls, label: str) -> "ModelSpec":
        """The inverse of `label`, in any letter case."""
        if "/" in label or label.strip().lower() == SCATTERING:
            return cls(label)
        parts = _LABEL.fullmatch(label.strip())
        if parts is None:
            raise InputError(
                f"Cannot read the model {label!r}. Write a name, then any width, depth and first stride that "
                "you want to change: ConvNet, ViT-w32-d2 or VGG11-w8-s2."
            )
        width, depth = (int(size) if size else None for size in parts.group("width", "depth"))
        return cls(parts["name"], width, depth, stride=int(parts["stride"] or 1))

    @property
    def label(self) -> str:
        """The name, followed by each size that is not the published one: "ConvNet", "ViT-w32-d2".

        A backbone's folder goes by its last part, since labels are shared and paths are not.
        """
        label = f"./{Path(self.name).name}" if Path(self.name).is_absolute() else self.name
        if self.width not in (None, PUBLISHED_WIDTHS.get(self.name)):
            label += f"-w{self.width}"
        if self.depth is not None and (self.name, self.depth) != ("ConvNet", CONVNET_DEPTH):
            label += f"-d{self.depth}"
        return label if self.stride == 1 else f"{label}-s{self.stride}"

    @property
    def pretrained(self) -> bool:
        return "/" in self.name or self.name.strip().lower() == SCATTERING

    @property
    def channels(self) -> int:
        """`width`, with the published one in place of None."""
        return self.width or PUBLISHED_WIDTHS.get(self.name, UNKNOWN_WIDTH)


def check_labels(specs: Iterable[ModelSpec]) -> None:
    names: dict[str, str] = {}
    for spec in specs:
        if names.setdefault(spec.label, spec.name) != spec.name:
            raise InputError(
                f"The backbones {names[spec.label]} and {spec.name} would both be called {spec.label}. "
                "Rename one folder."
            )
