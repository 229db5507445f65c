"""The architecture that a command trains."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, field_validator, model_validator

from fedglad.config.base import Section, option, plugin_options
from fedglad.config.conditions import absent
from fedglad.models.names import (
    AUTO,
    EXAMPLE_BACKBONE,
    MAX_DEPTH,
    MAX_STRIDE,
    MODELS,
    ModelSpec,
    backbone_name,
    check_labels,
)

Norm = Literal["instance", "batch", "layer", "group", "none"]

UNSTRIDED_SIDE = 64
_MODELS = ", ".join(MODELS.entries)


def backbone_names(given: Any) -> tuple[str, ...]:
    """Ids and whole paths, from one name or several."""
    names = [backbone_name(str(name)) for name in (given if isinstance(given, list | tuple) else [given])]
    check_labels(ModelSpec(name) for name in names)
    return tuple(dict.fromkeys(names))


class NetworkSettings(Section):
    heading = "Model"

    model: str = option(
        AUTO,
        f"The architecture to train: {_MODELS}, or one of torchvision's. auto is ConvNet, which first "
        f"pools larger images down to {UNSTRIDED_SIDE} px.",
    )
    width: int | None = option(
        None,
        "The channels of its first layer.  [default: 32 for ConvNet, else as published]",
        needs=(absent("backbone"),),
    )
    depth: int | None = option(
        None, "Its number of blocks.  [default: 3 for ConvNet at 32 px]", needs=(absent("backbone"),)
    )
    norm: Norm = option("instance", "The normalisation layers of every network.")
    backbone: tuple[str, ...] = option(
        (),
        f"Instead of --model, a head on a pretrained network: a Hugging Face id, such as {EXAMPLE_BACKBONE}, "
        "or a folder. Any after the first only help to fit the set.",
        metavar="NAME|FOLDER...",
    )
    fine_tune: NonNegativeInt | Literal["all"] = option(
        0, "Train this many of the backbone's last blocks too, or all of it."
    )
    model_options: dict[str, Any] = plugin_options(MODELS)

    rivals = (("model", "backbone"),)

    _name_backbones = field_validator("backbone", mode="before")(backbone_names)

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if "/" in self.model:
            raise ValueError(
                f"--model takes an architecture. For a pretrained one, use --backbone {self.model}."
            )
        if self.fine_tune and not self.backbone:
            raise ValueError("--fine-tune trains part of a pretrained network. Give --backbone too.")
        self.spec(32)
        return self

    def spec(self, side: int) -> ModelSpec:
        """The global model for images of `side` pixels. ConvNet gains a block with each doubling."""
        if self.backbone:
            return ModelSpec(self.backbone[0], norm=self.norm, fine_tune=self.fine_tune)
        named = ModelSpec.parse(self.model)
        width = named.width if self.width is None else self.width
        depth = named.depth if self.depth is None else self.depth
        stride = named.stride
        if self.model.strip().lower() == AUTO and side > UNSTRIDED_SIDE:
            # A given depth keeps its meaning: the stride makes up only for the blocks that it lacks.
            stride = min(max(side // max(4 * 2 ** min(depth or 0, MAX_DEPTH), UNSTRIDED_SIDE), 1), MAX_STRIDE)
        if named.name == "ConvNet":
            width = 32 if width is None else width
            depth = (side // stride).bit_length() - 3 if depth is None else depth
        return ModelSpec(named.name, width, depth, self.norm, options=self.model_options, stride=stride)
