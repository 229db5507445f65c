"""Everything about a generator except its weights, as frozen records that check themselves.

The limits lie well above the released models, and keep a damaged file from exhausting memory.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from stylegan_xl.errors import ConfigurationError

MAX_LAYERS = 128
MAX_PARAMETERS = 1_000_000_000

Width = Annotated[int, Field(ge=1, le=8192)]
Size = Annotated[int, Field(ge=1, le=4096)]
Classes = Annotated[int, Field(ge=0, le=100_000)]
Factor = Annotated[int, Field(ge=1, le=128)]
Padding = Annotated[int, Field(ge=-16384, le=16384)]
Number = Annotated[float, Field(ge=-1e12, le=1e12)]  # products of these must fit a float32
Positive = Annotated[float, Field(ge=1e-12, le=1e12)]
Row = Annotated[tuple[Number, ...], Field(min_length=1, max_length=1024)]
Taps = Row | Annotated[tuple[Row, ...], Field(min_length=1, max_length=128)] | None


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def first_fault(error: ValidationError) -> str:
    """One short phrase for a failed validation. It never quotes the value, which may be huge."""
    fault = error.errors()[0]
    place = ".".join(str(part)[:40] for part in fault["loc"])
    reason = fault["msg"].removeprefix("Value error, ")
    return f"{place}: {reason}" if place else reason


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise ConfigurationError(fault)


class DenseSpec(Record):
    """Weight and bias are multiplied by their gains on use, which equalises learning rates."""

    inputs: Width
    outputs: Width
    weight_gain: Number
    bias_gain: Number
    activation: Literal["linear", "lrelu"]


def dense(inputs: int, outputs: int, *, lrelu: bool = False, rate: float = 1.0) -> DenseSpec:
    """A fresh layer, whose learning rate is multiplied by `rate`."""
    gains = {"weight_gain": rate / math.sqrt(inputs), "bias_gain": rate}
    return DenseSpec(inputs=inputs, outputs=outputs, activation="lrelu" if lrelu else "linear", **gains)


class MappingSpec(Record):
    z_dim: Width
    classes: Classes
    embed_proj: DenseSpec | None
    layers: tuple[DenseSpec, ...] = Field(min_length=1, max_length=MAX_LAYERS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(bool(self.classes) == bool(self.embed_proj), "classes and their embedding go together")
        width = self.z_dim + (self.embed_proj.outputs if self.embed_proj else 0)
        for layer in self.layers:
            require(layer.inputs == width, "the mapping's layers do not fit one another")
            width = layer.outputs
        return self


class FourierSpec(Record):
    channels: Width
    size: Size
    sampling_rate: Positive
    bandwidth: Positive
    affine: DenseSpec

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.affine.outputs == 4, "the input's affine layer must give a rotation and a shift")
        require(self.bandwidth < self.sampling_rate / 2, "the bandwidth must be below half the sampling rate")
        return self


class ActivationSpec(Record):
    """A filtered leaky ReLU. One row of taps acts along both axes, a table acts once, None not at all."""

    up: Factor
    down: Factor
    up_filter: Taps = Field(repr=False)
    down_filter: Taps = Field(repr=False)
    padding: tuple[Padding, Padding, Padding, Padding]  # left, right, top, bottom
    gain: Number
    slope: Number
    clamp: Positive | None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for taps in filter(None, (self.up_filter, self.down_filter)):
            require(
                all(len(row) == len(taps) for row in taps if isinstance(row, tuple)), "filters are square"
            )
        return self

    def output_shape(self, size: int) -> tuple[int, int]:
        left, right, top, bottom = self.padding
        lost = sum(len(taps) - 1 for taps in (self.up_filter, self.down_filter) if taps)
        span = size * self.up - lost + self.down - 1
        return (span + top + bottom) // self.down, (span + left + right) // self.down


def nonlinearity(linear: bool) -> dict[str, Any]:
    """The gain and slope of a leaky ReLU, which checkpoints do not store. The RGB layer's is linear."""
    return {"gain": 1.0, "slope": 1.0} if linear else {"gain": math.sqrt(2), "slope": 0.2}


class Band(Record):
    """The frequencies that a feature map carries, in cycles and samples per image width."""

    cutoff: Positive
    half_width: Positive
    sampling_rate: Positive


class LayerSpec(Record):
    name: str = Field(pattern=r"^L[0-9_]{1,24}$")
    in_channels: Width
    out_channels: Width
    in_size: Size
    out_size: Size
    kernel: int = Field(ge=1, le=7)
    is_torgb: bool
    band: Band  # of the output; a super-resolution head continues from it
    affine: DenseSpec
    activation: ActivationSpec

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.affine.outputs == self.in_channels, f"{self.name} needs one style per input channel")
        shape = self.activation.output_shape(self.in_size + self.kernel - 1)
        require(shape == (self.out_size,) * 2, f"the filters and padding of {self.name} do not give its size")
        return self


class Architecture(Record):
    """A whole generator. Cut k lies just before `layers[k]`."""

    mapping: MappingSpec
    fourier: FourierSpec
    layers: tuple[LayerSpec, ...] = Field(min_length=1, max_length=MAX_LAYERS)
    output_scale: Number

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(len(set(self.layer_names)) == len(self.layers), "two layers have the same name")
        require(self.fourier.affine.inputs == self.w_dim, "the input does not fit the mapping")
        shape = self.fourier.channels, self.fourier.size
        for layer in self.layers:
            require(
                (layer.in_channels, layer.in_size) == shape, f"{layer.name} does not fit what precedes it"
            )
            require(layer.affine.inputs == self.w_dim, f"{layer.name} does not fit the mapping")
            shape = layer.out_channels, layer.out_size
        require(self.img_channels in (1, 3), "images must have 1 or 3 channels")
        require(self.parameter_count <= MAX_PARAMETERS, f"the limit is {MAX_PARAMETERS:,} parameters")
        return self

    @property
    def z_dim(self) -> int:
        return self.mapping.z_dim

    @property
    def c_dim(self) -> int:
        return self.mapping.classes

    @property
    def w_dim(self) -> int:
        return self.mapping.layers[-1].outputs

    @property
    def num_ws(self) -> int:
        return len(self.layers) + 1

    @property
    def img_resolution(self) -> int:
        return self.layers[-1].out_size

    @property
    def img_channels(self) -> int:
        return self.layers[-1].out_channels

    @property
    def layer_names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    @property
    def parameter_count(self) -> int:
        mapping, embedding = self.mapping, self.mapping.embed_proj
        linear = [embedding, *mapping.layers, self.fourier.affine, *(layer.affine for layer in self.layers)]
        count = self.fourier.channels**2 + (mapping.classes * embedding.inputs if embedding else 0)
        count += sum(layer.out_channels * (layer.in_channels * layer.kernel**2 + 1) for layer in self.layers)
        return count + sum(layer.outputs * (layer.inputs + 1) for layer in linear if layer)

    def check_cut(self, layer: int) -> None:
        last = len(self.layers) - 1
        if layer not in range(last + 1):
            raise ConfigurationError(f"This generator has no cut at layer {layer}. Choose from 0 to {last}.")

    def f_shape(self, layer: int) -> tuple[int, int, int]:
        """Channels, height and width of the feature map at a cut, margin included."""
        self.check_cut(layer)
        following = self.layers[layer]
        return following.in_channels, following.in_size, following.in_size
