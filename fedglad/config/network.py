"""The architecture that a command trains."""

from typing import Any, Literal, Self

from pydantic import model_validator

from fedglad.config.base import Settings, option, plugin_options
from fedglad.models.names import MODELS, ModelSpec

Norm = Literal["instance", "batch", "layer", "group", "none"]


class NetworkSettings(Settings):
    model: str = option(
        "ConvNet",
        f"The global and matching model: {', '.join(MODELS.entries)} or torchvision's.",
        group="Model",
    )
    width: int | None = option(
        None, "Its width.  [default: 32 for ConvNet, else the published size]", group="Model"
    )
    depth: int | None = option(None, "Its depth.  [default: 3 for ConvNet at 32 px]", group="Model")
    norm: Norm = option("instance", "Normalisation in every network.", group="Model")
    model_options: dict[str, Any] = plugin_options(MODELS, group="Plug-ins")

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        self.spec(32)
        return self

    def spec(self, side: int) -> ModelSpec:
        """The global model for images of `side` pixels. ConvNet gains a block with each doubling."""
        named = ModelSpec.parse(self.model)
        width = named.width if self.width is None else self.width
        depth = named.depth if self.depth is None else self.depth
        if named.name == "ConvNet":
            width = 32 if width is None else width
            depth = side.bit_length() - 3 if depth is None else depth
        return ModelSpec(named.name, width, depth, self.norm, options=self.model_options)
