"""Writes generators in the official format with the real pickle module, so that tests need no golden file."""

import collections
import pickle
import sys
import types
from unittest import mock

import numpy as np
import torch

import stylegan_xl


def tiny(name="compact", **overrides):
    small = {"resolution": 16, "channels": 6, "w_dim": 8, "z_dim": 4, "classes": 3}
    shape = {"kernel": 3, "margin": 4} if name == "compact" else {}
    return stylegan_xl.create(name, **small | shape | overrides)


def _reconstruct_persistent_obj(meta):
    raise AssertionError("a checkpoint was unpickled")


_reconstruct_persistent_obj.__module__ = "torch_utils.persistence"


class Persistent:
    def __init__(self, class_name, tensors=(), children=(), **attributes):
        self.class_name = class_name
        tables = {"_parameters": {}, "_buffers": dict(tensors), "_modules": collections.OrderedDict(children)}
        self.state = attributes | tables

    def __getitem__(self, child):
        return self.state["_modules"][child]

    def __reduce__(self):
        meta = {"class_name": self.class_name, "state": self.state, "module_src": "raise SystemExit"}
        return _reconstruct_persistent_obj, (meta,)


def dumps(snapshot, protocol=4, pickler=pickle):
    persistence = types.SimpleNamespace(_reconstruct_persistent_obj=_reconstruct_persistent_obj)
    package = types.SimpleNamespace(persistence=persistence)
    with mock.patch.dict(sys.modules, {"torch_utils": package, "torch_utils.persistence": persistence}):
        return pickler.dumps(snapshot, protocol)


def official(generator):
    """The tree of records that the authors' code would pickle for a conditional generator."""
    mapping, waves = generator.mapping, generator.synthesis.input
    children = {name: _dense(getattr(mapping, name)) for name in ("embed_proj", "fc0", "fc1")}
    sizes = {"z_dim": generator.z_dim, "c_dim": generator.c_dim, "num_layers": 2}
    layers = {name: _layer(getattr(generator.synthesis, name)) for name in generator.layer_names}
    layers["input"] = Persistent(
        "SynthesisInput",
        _own_tensors(waves),
        {"affine": _dense(waves.affine)},
        **waves.spec.model_dump(exclude={"affine", "size"}),
        size=np.full(2, waves.spec.size),
    )
    networks = {
        "mapping": Persistent(
            "MappingNetwork", _own_tensors(mapping), children | {"embed": mapping.embed}, **sizes
        ),
        "synthesis": Persistent(
            "SynthesisNetwork", (), layers, layer_names=generator.layer_names, output_scale=0.25
        ),
    }
    return Persistent("Generator", (), networks)


def _own_tensors(module):
    return {name: tensor for name, tensor in module.state_dict(keep_vars=True).items() if "." not in name}


def _dense(layer):
    return Persistent(
        "FullyConnectedLayer",
        _own_tensors(layer),
        in_features=layer.spec.inputs,
        out_features=layer.spec.outputs,
        activation=layer.spec.activation,
        weight_gain=np.float64(layer.spec.weight_gain),
        bias_gain=layer.spec.bias_gain,
    )


def _layer(layer):
    spec, activation = layer.spec, layer.spec.activation
    filters = {name: taps and torch.tensor(taps) for name, taps in activation if name.endswith("_filter")}
    return Persistent(
        "SynthesisLayer",
        _own_tensors(layer) | filters,
        {"affine": _dense(layer.affine)},
        **{f"out_{name}": np.float64(value) for name, value in spec.band},
        in_channels=spec.in_channels,
        out_channels=np.int64(spec.out_channels),
        in_size=np.full(2, spec.in_size),
        out_size=np.full(2, spec.out_size),
        conv_kernel=spec.kernel,
        conv_clamp=activation.clamp,
        is_torgb=spec.is_torgb,
        up_factor=activation.up,
        down_factor=activation.down,
        padding=list(activation.padding),
    )


def assert_same(got, expected):
    assert got.architecture == expected.architecture
    torch.testing.assert_close(got.state_dict(), expected.state_dict(), rtol=0, atol=0)
