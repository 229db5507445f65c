"""A miniature federation on a few real images, for tests of everything above the data."""

import contextlib
import functools

import numpy as np
import torch
from torch.utils.data import TensorDataset

import fedglad
from fedglad.config.data import DataSettings
from fedglad.config.distill import DistillSettings
from fedglad.core.meter import Meter
from fedglad.data.loading import load_dataset
from fedglad.data.readers.python import PythonData
from fedglad.events import ignore
from fedglad.federation.checkpoints import Checkpoints
from fedglad.federation.engines.local import LocalEngine
from fedglad.federation.loop import run_rounds
from fedglad.runs.distill.plan import make_plan

CLASSES = (1, 2, 7)  # trousers, pullovers, trainers
SMALL = {
    "nworkers": 2,
    "beta": 5.0,
    "rounds": 1,
    "width": 8,
    "local_epochs": 1,
    "server_epochs": 1,
    "batch_train": 16,
    "ipc": 2,
    "distil_every": 1,
    "server_momentum": 0.0,
    "prior_shift": 0.0,
    "iterations": 2,
    "start_steps": 2,
    "syn_steps": 2,
    "eval_mode": "none",
    "epoch_eval_train": 2,
    "coresets": "none",
    "dsa_strategy": "color_crop_cutout_flip_scale_rotate",
    "device": "cpu",
    "jobs": 1,
}
DECIDING = "method objective space epsilon backbone fine_tune rounds client_dirs engine learn_g learn_g_after"


@functools.cache
def arrays(per_class=40):
    """(images, labels) for training, validation and test."""
    sample = load_dataset(DataSettings())
    splits = []
    for split, count in ((sample.train, per_class), (sample.validation, 20), (sample.test, 20)):
        rows = torch.cat([(split.labels == label).nonzero()[:count, 0] for label in CLASSES])
        splits.append((split.images[rows], torch.arange(len(CLASSES)).repeat_interleave(count)))
    return splits


def datasets():
    return tuple(TensorDataset(*split) for split in arrays())


def options(**overrides):
    """Each client fits its own set, unless the objective is named: such a round is a single exchange."""
    own_sets = {"objective": "clusters"} if overrides.get("method", "fedglad") == "fedglad" else {}
    small = SMALL | own_sets | ({"ipc": None} if {"budget", "storage"} & set(overrides) else {})
    return applying(small | overrides) | overrides


def applying(given):
    """Without the settings that the chosen method has no use for, which a user may not give."""
    deciding = {name: given[name] for name in DECIDING.split() if name in given}
    alike = {"method": "fedglad" if "objective" in given else "fedavg", "objective": "dm", "space": "wp"}
    deciding |= {name: alike[name] for name in alike if ":" in str(given.get(name))}  # plug-ins stay unloaded
    with contextlib.suppress(fedglad.InputError):  # left for the test to meet
        unused = DistillSettings.resolve(deciding).unused()
        return {name: value for name, value in given.items() if name not in unused}
    return given


def plan(**overrides):
    return make_plan(DistillSettings.resolve(options(**overrides)), ignore, PythonData(datasets()))


def rounds(plan, folder):
    """Every round's outcome."""
    checkpoints = Checkpoints(folder, keep_all=False)
    engine = LocalEngine(plan.method, [plan.source(k) for k in range(len(plan.clients))], checkpoints)
    meters = Meter.start().split([1] * plan.settings.rounds)
    return list(run_rounds(plan.method, engine, checkpoints, meters, validation=plan.evaluator.validation))


def distill(out, **overrides):
    return fedglad.distill(dataset=datasets(), out=out, **applying(options(**overrides)))


def flags(folder, **overrides):
    """The command line of a miniature run, on data that is written to `folder`."""
    (x_train, y_train), _, (x_test, y_test) = arrays()
    path = folder / "toy.npz"
    np.savez(path, x_train=x_train[:, 0], y_train=y_train, x_test=x_test[:, 0], y_test=y_test)
    given = applying(options(data_path=path, **overrides))
    return [f"--{name}={value}" for name, value in given.items() if value is not None]
