"""The generators that have names."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from stylegan_xl.description import MAX_LAYERS, Classes, Record, Width

Resolution = Literal[16, 32, 64, 128, 256, 512, 1024]
Depth = Annotated[int, Field(ge=3, lt=MAX_LAYERS)]

OFFICIAL_NAMES = (
    "cifar10",
    *(f"imagenet{resolution}" for resolution in get_args(Resolution)),
    *(f"{subject}{resolution}" for subject in ("ffhq", "pokemon") for resolution in (256, 512, 1024)),
)


class Layout(Record):
    """The few numbers from which an architecture follows. Each can be overridden."""

    resolution: Resolution = 32
    img_channels: Literal[1, 3] = 3
    classes: Classes = 10  # 0 is unconditional
    layers: Depth = 10  # in the stem, not counting the RGB layer
    kernel: Literal[1, 3] = 1  # of the stem; 1 brings radial filters
    channels: Width = 1024  # the most that a layer has
    channel_base: int = Field(default=65536, ge=1)  # a layer has channel_base / (2·cutoff) channels
    margin: int = Field(default=10, ge=0, le=64)
    z_dim: Width = 64
    w_dim: Width = 512
    embedding_dim: Width = 320
    mapping_rate: float = Field(default=0.01, gt=0)  # multiplies the learning rate of its dense layers
    heads: tuple[Depth, ...] = ()  # the layers of each head that doubles the resolution, in order
    stem_resolution: Resolution | None = None  # None: no heads
    subpixel: bool = False  # three layers that unfold a half-size f, in place of the alias-free stem


_IMAGENET: dict[str, Any] = {"classes": 1000, "stem_resolution": 16, "heads": (7, 7, 7, 7, 7, 5)}
_GLAD: dict[str, Any] = {"kernel": 3, "channels": 512, "channel_base": 32768}

# The layouts of released models are inferred from published parameter counts, not read from their files.
LAYOUTS: dict[str, dict[str, Any]] = {
    "lean": {"subpixel": True, "channels": 8, "z_dim": 4, "w_dim": 4, "embedding_dim": 4},
    "compact": {"layers": 4, "kernel": 1, "channels": 32, "margin": 2, "w_dim": 64, "embedding_dim": 64},
    "cifar10": {},
    **{f"imagenet{side}": {**_IMAGENET, "resolution": side} for side in get_args(Resolution)},
    "ffhq256": {"resolution": 256, "classes": 0, "stem_resolution": 32, "heads": (4, 4, 4, 4, 4)},
    "random_conditional": {**_GLAD, "classes": 100},
    "random_unconditional": {**_GLAD, "classes": 0, "resolution": 256, "layers": 17},
}


def fresh_layout(source: object) -> str | None:
    """The layout that "lean", "compact" or "random:LAYOUT" asks for. None for an official name or a path."""
    if not isinstance(source, str):
        return None
    name = source.lower()
    if name.startswith("random:"):
        layout = name.removeprefix("random:")
        return f"random_{layout}" if f"random_{layout}" in LAYOUTS else layout
    return name if name in LAYOUTS and name not in OFFICIAL_NAMES else None


def takes_classes(source: str) -> bool:
    """False for a fresh generator whose layout is unconditional, whatever the data."""
    return LAYOUTS.get(fresh_layout(source) or "", {}).get("classes") != 0
