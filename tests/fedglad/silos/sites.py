"""The toy data as two sites and a server would hold it."""

import json

import numpy as np
import torch

from fedglad.core.records import Record
from tests.fedglad import toy

OPTIONS = toy.options(nworkers=None, beta=None)


def write_data(folder):
    """South is the smaller, and lacks the first class. Returns a local run's options for this split."""
    (images, labels), _, test = toy.arrays()
    south = (torch.arange(len(labels)) % 2 == 1) & (labels > 0)
    parts = {"north": (images[~south], labels[~south]), "south": (images[south], labels[south]), "test": test}
    for name, (x, y) in parts.items():
        np.savez(folder / f"{name}.npz", images=x[:, 0], labels=y)
    return {"client_dirs": [folder / "north.npz", folder / "south.npz"], "data_path": folder / "test.npz"}


def models_and_images(run):
    rounds = json.loads((run / "summary.json").read_text())["rounds"]
    return Record.load(run / f"checkpoints/server_round_{rounds:05d}.safetensors").parts
