"""From a layout to an architecture: every layer's frequencies, size, channels and filters."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from stylegan_xl import subpixel
from stylegan_xl.catalogue import LAYOUTS, Layout
from stylegan_xl.description import (
    ActivationSpec,
    Architecture,
    Band,
    FourierSpec,
    LayerSpec,
    MappingSpec,
    dense,
    first_fault,
    nonlinearity,
    require,
)
from stylegan_xl.errors import ConfigurationError
from stylegan_xl.filters import low_pass

FIRST_CUTOFF = 2.0
FIRST_STOPBAND = 2**2.1
LAST_STOPBAND_OVER_CUTOFF = 2**0.3
CRITICAL_LAYERS = 3  # the last ones, RGB included, whose cutoff is half the resolution
TAPS_PER_FACTOR = 6
CLAMP = 256.0
OUTPUT_SCALE = 0.25


class FeatureMap(NamedTuple):
    channels: int
    size: int
    band: Band


def architecture(name: str, **overrides: Any) -> Architecture:
    """Describe a named layout without allocating weights. `overrides` are fields of `catalogue.Layout`."""
    try:
        layout = _layout(name, overrides)
        return subpixel.architecture(layout, _mapping(layout)) if layout.subpixel else _build(layout)
    except ValidationError as error:
        raise ConfigurationError(f"Cannot build the generator {name}: {first_fault(error)}.") from None


def altered(base: Architecture, heads: Sequence[int], img_channels: int, classes: int) -> Architecture:
    """`base` with further heads of these depths, and for images of these channels and classes."""
    try:
        layers = base.layers
        for depth in heads:
            require(len(layers) > CRITICAL_LAYERS, "This generator has too few layers to take a head.")
            last_kept = layers[-CRITICAL_LAYERS - 1]
            margin = max(last_kept.out_size - round(last_kept.band.sampling_rate), 0) // 2
            layout = Layout(channels=last_kept.out_channels, margin=margin, w_dim=base.w_dim)
            layers = _with_head(layout, layers, depth)
        name = f"{layers[-1].name.rpartition('_')[0]}_{img_channels}"
        to_rgb = layers[-1].model_copy(update={"name": name, "out_channels": img_channels})
        return Architecture(
            mapping=_with_classes(base.mapping, classes),
            fourier=base.fourier,
            layers=(*layers[:-1], to_rgb),
            output_scale=base.output_scale,
        )
    except ValidationError as error:
        raise ConfigurationError(f"Cannot alter the generator: {first_fault(error)}.") from None


def _layout(name: str, overrides: dict[str, Any]) -> Layout:
    require(
        name.lower() in LAYOUTS, f"No generator layout is called {name}. Choose from {', '.join(LAYOUTS)}."
    )
    for key in overrides:
        known = Layout.model_fields
        require(key in known, f"A generator has no setting {key}. Choose from {', '.join(known)}.")
    named = Layout(**LAYOUTS[name.lower()])
    layout = Layout(**named.model_dump() | overrides)
    if layout.stem_resolution or "layers" in overrides:
        return layout
    # A layer for each doubling keeps the steps between sampling rates, and so the filters, small.
    doublings = round(math.log2(layout.resolution / named.resolution))
    return layout.model_copy(update={"layers": max(named.layers + doublings, CRITICAL_LAYERS)})


def _build(layout: Layout) -> Architecture:
    resolution = min(layout.stem_resolution or layout.resolution, layout.resolution)
    maps = _feature_maps(layout, resolution, layout.layers, FIRST_CUTOFF, FIRST_STOPBAND)
    fourier = FourierSpec(
        channels=maps[0].channels,
        size=maps[0].size,
        sampling_rate=maps[0].band.sampling_rate,
        bandwidth=FIRST_CUTOFF,
        affine=dense(layout.w_dim, 4),
    )
    layers = _layers(layout, maps, layout.kernel, first_number=0)
    doublings = round(math.log2(layout.resolution / resolution))
    require(
        doublings <= len(layout.heads), f"{layout.resolution} px needs {doublings} heads; list them in heads."
    )
    for depth in layout.heads[:doublings]:
        layers = _with_head(layout, layers, depth)
    return Architecture(mapping=_mapping(layout), fourier=fourier, layers=layers, output_scale=OUTPUT_SCALE)


def _with_head(layout: Layout, layers: tuple[LayerSpec, ...], depth: int) -> tuple[LayerSpec, ...]:
    """Replace the critically sampled layers with a head that doubles the resolution."""
    kept = layers[:-CRITICAL_LAYERS]
    band = kept[-1].band
    maps = _feature_maps(layout, 2 * layers[-1].out_size, depth, band.cutoff, band.cutoff + band.half_width)
    maps[0] = FeatureMap(kept[-1].out_channels, kept[-1].out_size, band)
    # Released models skip a number here, and their heads are 3×3 whatever the stem.
    return kept + _layers(layout, maps, kernel=3, first_number=len(kept) + 1)


def _feature_maps(
    layout: Layout, resolution: int, depth: int, first_cutoff: float, first_stopband: float
) -> list[FeatureMap]:
    """The outputs of layers 0 to `depth`, whose frequencies rise geometrically to half the resolution."""
    last_cutoff = resolution / 2
    maps = []
    for index in range(depth + 1):
        progress = min(index / (depth + 1 - CRITICAL_LAYERS), 1)
        cutoff = first_cutoff * (last_cutoff / first_cutoff) ** progress
        stopband = first_stopband * (LAST_STOPBAND_OVER_CUTOFF * last_cutoff / first_stopband) ** progress
        rate = 2 ** math.ceil(math.log2(min(2 * stopband, resolution)))
        channels = max(round(min(layout.channel_base / 2 / cutoff, layout.channels)), 1)
        maps.append(
            FeatureMap(
                channels=channels if index < depth else layout.img_channels,
                size=rate + 2 * layout.margin if index < depth - 1 else resolution,
                band=Band(cutoff=cutoff, half_width=max(stopband, rate / 2) - cutoff, sampling_rate=rate),
            )
        )
    return maps


def _layers(layout: Layout, maps: list[FeatureMap], kernel: int, first_number: int) -> tuple[LayerSpec, ...]:
    layers = []
    for index, target in enumerate(maps):
        source = maps[max(index - 1, 0)]
        is_torgb = index == len(maps) - 1
        radial = kernel == 1 and index < len(maps) - CRITICAL_LAYERS
        resampling = _NO_RESAMPLING if is_torgb else _resampling(source, target, kernel, radial)
        layers.append(
            LayerSpec(
                name=f"L{first_number + index}_{target.size}_{target.channels}",
                in_channels=source.channels,
                out_channels=target.channels,
                in_size=source.size,
                out_size=target.size,
                kernel=1 if is_torgb else kernel,
                is_torgb=is_torgb,
                band=target.band,
                affine=dense(layout.w_dim, source.channels),
                activation=ActivationSpec(**resampling, **nonlinearity(is_torgb), clamp=CLAMP),
            )
        )
    return tuple(layers)


_NO_RESAMPLING = {"up": 1, "down": 1, "up_filter": None, "down_filter": None, "padding": (0, 0, 0, 0)}


def _resampling(source: FeatureMap, target: FeatureMap, kernel: int, radial: bool) -> dict[str, Any]:
    rate = 2 * max(source.band.sampling_rate, target.band.sampling_rate)
    up, down = round(rate / source.band.sampling_rate), round(rate / target.band.sampling_rate)
    needed = (target.size - 1) * down + 1 + TAPS_PER_FACTOR * (up + down) - 2
    padding = needed - (source.size + kernel - 1) * up
    before = (padding + up) // 2
    return {
        "up": up,
        "down": down,
        "up_filter": low_pass(TAPS_PER_FACTOR * up, source.band, rate),
        "down_filter": low_pass(TAPS_PER_FACTOR * down, target.band, rate, radial=radial),
        "padding": (before, padding - before) * 2,
    }


def _mapping(layout: Layout) -> MappingSpec:
    widths = layout.z_dim * (2 if layout.classes else 1), layout.w_dim
    return MappingSpec(
        z_dim=layout.z_dim,
        classes=layout.classes,
        embed_proj=dense(layout.embedding_dim, layout.z_dim, lrelu=True) if layout.classes else None,
        layers=tuple(dense(width, layout.w_dim, lrelu=True, rate=layout.mapping_rate) for width in widths),
    )


def _with_classes(mapping: MappingSpec, classes: int) -> MappingSpec:
    if bool(classes) == bool(mapping.classes):
        return MappingSpec(**dict(mapping) | {"classes": classes})
    width = mapping.layers[0].outputs
    rate = mapping.layers[0].bias_gain
    fresh = _mapping(
        Layout(z_dim=mapping.z_dim, w_dim=width, embedding_dim=width, classes=classes, mapping_rate=rate)
    )
    return MappingSpec(**dict(fresh) | {"layers": (fresh.layers[0], *mapping.layers[1:])})
