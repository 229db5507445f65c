"""The names and sizes of the architectures. Importing this module needs no torch."""

import re
from dataclasses import dataclass

from fedglad.errors import InputError, suggestion
from fedglad.registry import Registry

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
    },
    aliases={f"{name}CIFAR": name for name in ("AlexNet", "VGG11", "ResNet18", "ViT")},
)
NORMS = ("instance", "batch", "layer", "group", "none")
PUBLISHED_WIDTHS = dict.fromkeys(MODELS.entries, 64) | {"ConvNet": 128, "AlexNet": 128, "ViT": 512}
CONVNET_DEPTH = 3
MAX_WIDTH = 2048
MAX_DEPTH = 48

_LABEL = re.compile(r"(?P<name>[^-]*)(-w(?P<width>\d{1,9}))?(-d(?P<depth>\d{1,9}))?", re.IGNORECASE)


@dataclass(frozen=True)
class ModelSpec:
    name: str
    """A name in `MODELS`, in any letter case. The registered spelling is kept."""
    width: int | None = None
    """The first stage's channels, or ViT's embedding width; the rest follows. None is the published size."""
    depth: int | None = None
    """The number of blocks in ConvNet or ViT. None is the published size."""
    norm: str = "instance"
    """One of `NORMS`. AlexNet never normalises, and ViT always normalises each token."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", MODELS.canonical(self.name))
        for size, value, limit in (("width", self.width, MAX_WIDTH), ("depth", self.depth, MAX_DEPTH)):
            if value is not None and not 1 <= value <= limit:
                raise InputError(f"The {size} of {self.name} must be from 1 to {limit}, not {value}.")
        if self.depth is not None and self.name not in ("ConvNet", "ViT"):
            raise InputError(f"{self.name} has a fixed depth. Give a depth only for ConvNet or ViT.")
        if self.norm not in NORMS:
            raise InputError(
                f"There is no norm called {self.norm!r}.{suggestion(self.norm, NORMS)} "
                f"Choose from: {', '.join(NORMS)}."
            )

    @classmethod
    def parse(cls, label: str) -> "ModelSpec":
        """The inverse of `label`, in any letter case."""
        parts = _LABEL.fullmatch(label.strip())
        if parts is None:
            raise InputError(
                f"Cannot read the model {label!r}. Write a name, then its width and depth if you want "
                "to change them: ConvNet, VGG11-w8 or ViT-w32-d2."
            )
        width, depth = (int(size) if size else None for size in parts.group("width", "depth"))
        return cls(parts["name"], width, depth)

    @property
    def label(self) -> str:
        """The name, followed by each size that is not the published one: "ConvNet", "ViT-w32-d2"."""
        label = self.name
        if self.channels != PUBLISHED_WIDTHS[self.name]:
            label += f"-w{self.width}"
        if self.depth is not None and (self.name, self.depth) != ("ConvNet", CONVNET_DEPTH):
            label += f"-d{self.depth}"
        return label

    @property
    def channels(self) -> int:
        """`width`, with the published one in place of None."""
        return self.width or PUBLISHED_WIDTHS[self.name]
