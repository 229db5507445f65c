"""The official checkpoint format: a pickled dictionary of networks.

Every layer is described from its own stored attributes and filters. The constructor arguments and schedules
stored beside them are stale in a generator that has been given a super-resolution head.
"""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stylegan_xl.description import MAX_LAYERS, Architecture, nonlinearity
from stylegan_xl.generator import Generator
from stylegan_xl.pickle_trace import Malformed, trace
from stylegan_xl.pickled import PickledModule

MAX_FILTER_TAPS = 128**2


def read_official(path: Path) -> tuple[Generator, dict[str, Tensor]]:
    """A generator of the file's architecture, and the file's tensors for it."""
    # A mapped file caps every read at what is there, whatever length a damaged one claims.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        root = _generator_in(trace(stream))
    generator = Generator(Architecture.model_validate(_architecture(root)))
    arrays = {name: array for name in generator.state_dict() if (array := root.tensor(name)) is not None}
    _keep_a_row_for_each_class(arrays, generator.c_dim)
    return generator, {
        name: torch.from_numpy(array.astype(np.float32, order="C")) for name, array in arrays.items()
    }


def _generator_in(snapshot: Any) -> PickledModule:
    match snapshot:
        case {"G_ema": network} if network is not None:
            return PickledModule(network, "G_ema", "Generator", "SuperresGenerator")
        case {"G": network}:
            return PickledModule(network, "G", "Generator", "SuperresGenerator")
    raise Malformed("it is a pickle, but not a dictionary with G_ema or G")


def _keep_a_row_for_each_class(arrays: dict[str, np.ndarray], classes: int) -> None:
    """Files hold 1000 embeddings whatever their classes, and some hold one average w for all classes."""
    table, average = arrays.get("mapping.embed.weight"), arrays.get("mapping.w_avg")
    if table is not None and table.ndim == 2:
        arrays["mapping.embed.weight"] = table[:classes]
    if average is not None and average.ndim == 1:
        arrays["mapping.w_avg"] = np.broadcast_to(average, (max(classes, 1), len(average)))


def _architecture(root: PickledModule) -> dict[str, Any]:
    synthesis = root.child("synthesis")
    if "layer_names" not in synthesis.state:
        raise Malformed("its generator has no alias-free layers, so it is of another kind, such as StyleGAN2")
    names = synthesis["layer_names"]
    if not isinstance(names, list) or not all(isinstance(name, str) and len(name) < 64 for name in names):
        raise Malformed("its layer_names are not a list of names")
    return {
        "mapping": _mapping(root.child("mapping", "MappingNetwork")),
        "fourier": _fourier(synthesis.child("input", "SynthesisInput")),
        "layers": [_layer(name, synthesis.child(name, "SynthesisLayer")) for name in names],
        "output_scale": synthesis["output_scale"],
    }


def _mapping(mapping: PickledModule) -> dict[str, Any]:
    if mapping["num_layers"] not in range(MAX_LAYERS + 1):
        raise Malformed(f"its mapping does not have 1 to {MAX_LAYERS} layers")
    return {
        "z_dim": mapping["z_dim"],
        "classes": mapping["c_dim"],
        "embed_proj": _dense(mapping, "embed_proj") if mapping["c_dim"] else None,
        "layers": [_dense(mapping, f"fc{index}") for index in range(int(mapping["num_layers"]))],
    }


def _fourier(waves: PickledModule) -> dict[str, Any]:
    stored = {name: waves[name] for name in ("channels", "sampling_rate", "bandwidth")}
    return {**stored, "size": _side(waves, "size"), "affine": _dense(waves, "affine")}


def _layer(name: str, layer: PickledModule) -> dict[str, Any]:
    return {
        "name": name,
        "in_channels": layer["in_channels"],
        "out_channels": layer["out_channels"],
        "in_size": _side(layer, "in_size"),
        "out_size": _side(layer, "out_size"),
        "kernel": layer["conv_kernel"],
        "is_torgb": layer["is_torgb"],
        "band": {key: layer[f"out_{key}"] for key in ("cutoff", "half_width", "sampling_rate")},
        "affine": _dense(layer, "affine"),
        "activation": {
            "up": layer["up_factor"],
            "down": layer["down_factor"],
            "up_filter": _taps(layer, "up_filter"),
            "down_filter": _taps(layer, "down_filter"),
            "padding": layer["padding"],
            "clamp": layer["conv_clamp"],
            **nonlinearity(layer["is_torgb"]),
        },
    }


def _dense(parent: PickledModule, name: str) -> dict[str, Any]:
    layer = parent.child(name, "FullyConnectedLayer")
    stored = {key: layer[key] for key in ("weight_gain", "bias_gain", "activation")}
    return {**stored, "inputs": layer["in_features"], "outputs": layer["out_features"]}


def _side(module: PickledModule, name: str) -> Any:
    match module[name]:
        case [width, height] if width == height:
            return width
    raise Malformed(f"{module.path}.{name} is not that of a square")


def _taps(layer: PickledModule, name: str) -> list[Any] | None:
    taps = layer.tensor(name)
    if taps is not None and taps.size > MAX_FILTER_TAPS:
        raise Malformed(f"{layer.path}.{name} has more than the limit of {MAX_FILTER_TAPS} taps")
    return None if taps is None else taps.tolist()
