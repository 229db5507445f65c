"""Miniature trainings on the toy data: 120 examples of three classes, four steps to an epoch."""

import json
import signal

import numpy as np
import safetensors.torch
import torch
from click.testing import CliRunner

from fedglad.cli.main import main
from fedglad.commands.train import run_training
from fedglad.config.train import TASKS, task_of
from fedglad.core.checkpoints import STEPS, CheckpointStore
from fedglad.events import Notice, Progress
from fedglad.runs.folder import RunFolder
from tests.fedglad import toy

SMALL = {"width": 8, "epochs": 2, "batch_size": 32, "device": "cpu"}


class Killed(BaseException):
    """Ends a run with no chance to write a checkpoint."""


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def write_data(path):
    arrays = {}
    for name, (images, labels) in zip(("train", "val", "test"), toy.arrays(), strict=True):
        arrays |= {f"x_{name}": images[:, 0], f"y_{name}": labels}
    np.savez(path, **arrays)
    return path


class Jobs:
    def __init__(self, folder):
        self.folder, self.data, self.notices = folder, write_data(folder / "toy.npz"), ""

    def settings(self, name="run", **options):
        places = {"data_path": self.data, "out": self.folder / name}
        return TASKS.load(task_of(options)).resolve(SMALL | places, options)

    def run(self, name="run", *, stop_at=None, kill_at=None, **options):
        """The summary. `notices` is then what the run said."""
        self.notices = ""

        def listener(event):
            if isinstance(event, Notice):
                self.notices += event.text + "\n"
            elif isinstance(event, Progress) and event.task == "Training":
                if event.done == kill_at:
                    raise Killed
                if event.done == stop_at:
                    signal.raise_signal(signal.SIGINT)

        return RunFolder(run_training(self.settings(name, **options), listener).folder).read_full_summary()

    def checkpoints(self, name="run"):
        return CheckpointStore(self.folder / name / "checkpoints", STEPS)

    def weights(self, name="run", file="model.safetensors"):
        stored = safetensors.torch.load_file(self.folder / name / file)
        return torch.cat([stored[key].flatten().float() for key in sorted(stored)])

    def epochs(self, name="run"):
        lines = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["event"] == "epoch"]
