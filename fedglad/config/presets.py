"""Named starting points for `fedglad distill`. A config file and flags override them."""

from typing import Any

from fedglad.config.defaults import SameAs
from fedglad.config.federation import DSA

# The published methods use SGD on unscaled losses, a new network at each step and unbounded pixels.
_PUBLISHED: dict[str, Any] = {
    "dataset": "CIFAR10",
    "model": "ConvNet",
    "width": 128,
    "ipc": 10,
    "latent_optimizer": "sgd",
    "pix_init": "noise",
    "clamp": False,
    "prior_shift": 0.0,
    "server_momentum": 0.0,
    "final_rate": 1.0,
    "distil_every": 1,
    "targets": 0,
    "augment_matching": True,
    "batch_real": 256,
    "batch_train": 256,
    "sg_batch": 10,
    "eval_mode": "CIFAR",
    "eval_recipe": "reference",
}
_FEDDG_SETTING = _PUBLISHED | {
    "depth": 5,
    "rounds": 20,
    "iterations": 100,
    "local_epochs": 20,
    "server_epochs": 1000,
    "lr_net": 0.01,
    "lr_server": SameAs("lr_net"),
    "layer": 5,
    "lr_w": 1.0,
}
_FEDDG = _FEDDG_SETTING | {"method": "feddg", "momentum": 0.0, "reg": 0.0, "lr_img": 1000.0, "lr_lr": 1e-5}
_BASELINE = _FEDDG_SETTING | {"objective": "dm", "momentum": 0.9, "reg": 1e-5}

_CPU_CIFAR: dict[str, Any] = {
    "dataset": "CIFAR10",
    "flip": True,
    "holdout": 2000,
    "local_epochs": 1,
    "local_augmentation": "flip",
    "lr_net": 0.02,
    "final_rate": 0.1,
    "eval_mode": "S",
}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "rounds": 2,
        "local_epochs": 1,
        "server_epochs": 2,
        "width": 16,
        "budget": 100,
        "iterations": 4,
        "targets": 1,
        "eval_mode": "S",
        "epoch_eval_train": 30,
    },
    "cpu-cifar10": _CPU_CIFAR | {"width": 64, "rounds": 22, "server_momentum": 0.6, "budget": 400},
    "single-cifar10": _CPU_CIFAR
    | {
        "nworkers": 1,
        "width": 128,
        "rounds": 3,
        "server_momentum": 0.0,
        "server_epochs": 0,
        "iterations": 600,
    },
    "private": {
        "dataset": "FashionMNIST",
        "epsilon": 1.0,
        "dsa_strategy": DSA,
    },
    "feddg-cifar10": _FEDDG,
    "feddg-imagenet": _FEDDG
    | {
        "dataset": "Imagenette",
        "res": 128,
        "layer": 12,
        "batch_real": 32,
        "batch_train": 32,
        "eval_mode": "imagenet",
    },
    "fedavg-cifar10": _BASELINE | {"method": "fedavg"},
    "fedprox-cifar10": _BASELINE | {"method": "fedprox"},
    "fednova-cifar10": _BASELINE | {"method": "fednova"},
    "feddm-cifar10": _BASELINE | {"method": "feddm", "space": "p", "momentum": 0.0, "lr_img": 1.0},
    "glad-cifar10": _PUBLISHED
    | {
        "method": "feddm",
        "nworkers": 1,
        "rounds": 1,
        "server_epochs": 0,
        "features": "fresh",
        "iterations": 1000,
        "depth": 3,
        "layer": 2,
        "lr_img": 10.0,
        "lr_w": 0.01,
        "num_eval": 5,
    },
}
