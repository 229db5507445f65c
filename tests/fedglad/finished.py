"""Finished miniature runs on data in a file, made once for all the tests that only read them."""

import json
import shutil

import numpy as np
from click.testing import CliRunner

import fedglad
from fedglad.cli.main import main
from fedglad.config.data import DataSettings
from fedglad.data.loading import load_dataset
from tests.fedglad import toy

CLASSES = ["<b>trouser</b>", "../pull{{ 7*7 }}over", "=運動靴"]
MODEL = "ConvNet-w8"
JUDGED = {"rounds": 2, "eval_mode": "S", "epoch_eval_train": 20}
KINDS = {
    "plain": JUDGED | {"start_steps": 8, "num_eval": 2},
    "soft": JUDGED | {"space": "p", "rounds": 1, "tiles": 4, "soft_labels": True, "epoch_eval_train": 2},
    "private": JUDGED | {"space": "p", "epsilon": 200, "lot_size": 30, "full_control": True},
    "fedavg": {"method": "fedavg", "rounds": 2},
}


def data(folder):
    """The toy's classes, with 600 test images, so that half a point can be seen."""
    test, path = load_dataset(DataSettings()).test, folder / "toy.npz"
    (x_train, y_train), (x_val, y_val), _ = toy.arrays()
    rows = np.isin(test.labels, toy.CLASSES)
    x_test, y_test = test.images[rows], np.searchsorted(toy.CLASSES, test.labels[rows].numpy())
    splits = {"train": (x_train, y_train), "val": (x_val, y_val), "test": (x_test, y_test)}
    arrays = {f"{axis}_{name}": pair[axis == "y"] for name, pair in splits.items() for axis in "xy"}
    np.savez(path, classes=CLASSES, **arrays)
    return path


def run(kind, data_path, out):
    return fedglad.distill(data_path=data_path, out=out, **toy.options(**KINDS[kind]))


def copy(result, folder, **summary):
    """A run that may be changed, with these entries of its summary replaced."""
    shutil.copytree(result.folder, folder)
    (folder / "summary.json").write_text(json.dumps(result.summary | summary))
    return folder


def command(*arguments, status=0):
    """What the command printed."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def evaluate_set(path, given, **options):
    return fedglad.evaluate(path, **given, **options).summary
