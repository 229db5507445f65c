"""The settings, and the partition command."""

import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from fedglad.cli.main import main
from fedglad.config.data import DataSettings
from fedglad.config.files import read_config, write_config
from fedglad.core.errors import InputError
from fedglad.data.partition import partition
from tests.fedglad.data.making import class_files, load, write


def test_a_fresh_process_writes_the_same_indices_with_a_table_and_a_picture(tmp_path):
    out = tmp_path / "new" / "split.json"
    command = [sys.executable, "-m", "fedglad", "partition", "--nworkers", "4", "--partition_seed", "0"]
    printed = subprocess.run([*command, "--out", out], capture_output=True, text=True, check=True).stdout
    dataset, _ = load()
    clients = partition(dataset, DataSettings(nworkers=4, partition_seed=0))
    saved = json.loads(out.read_text())
    assert (saved["format"], saved["clients"]) == (1, [indices.tolist() for indices in clients])
    first_row = [0, *np.bincount(dataset.train.labels[clients[0]], minlength=10), len(clients[0])]
    assert list(map(str, first_row)) in [line.split() for line in printed.splitlines()]
    with Image.open(out.with_suffix(".png")) as picture:
        assert picture.width > 400


@pytest.mark.filterwarnings("error::UserWarning")
def test_class_names_stay_text_in_the_picture(tmp_path):
    folder = write(tmp_path / "data", class_files(classes=("$x^{$", "猫")))
    arguments = ["--data-path", folder, "--nworkers", "2", "--bias", "1", "--out", tmp_path / "split.json"]
    result = CliRunner().invoke(main, ["partition", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0
    assert "0 $x^{$, 1 猫" in result.output


def test_sites_are_listed_by_name(tmp_path):
    folders = [write(tmp_path / name, class_files()) for name in ("north", "007")]
    arguments = ["--client-dirs", *folders, "--out", tmp_path / "split.json"]
    printed = CliRunner().invoke(main, ["partition", *map(str, arguments)], catch_exceptions=False).stdout
    assert [line.split()[0] for line in printed.splitlines()[2:6]] == ["client", "north", "007", "all"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--beta 0.5 --bias 0.5", "Give only one"),
        ("--beta 0", "--beta cannot be"),
        ("--res 100", "32, 64, 128"),
        ("--window 5 5", "larger one for white"),
        ("--dataset cifar11", "Did you mean CIFAR"),
        ("--dataset my/folder", "use --data-path"),
        ("--data-path absent", "no file or folder"),
        ("--client-dirs a --client-dirs a", "twice"),
        ("--client-dirs a --nworkers 2", "names 1 client"),
        ("--client-dirs a --dataset MNIST", "Give only one"),
        ("--nworkers 5000", "1200 or fewer"),
        ("--out split.png", "ends in .json"),
    ],
)
def test_a_wrong_option_gets_one_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["partition", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("values", [{}, {"bias": 0}, {"client_dirs": ["a", "b"], "window": (-1, 1)}])
def test_settings_survive_a_config_file_read_from_another_folder(tmp_path, monkeypatch, values):
    settings = DataSettings.resolve(values)
    write_config(tmp_path / "config.toml", settings)
    monkeypatch.chdir(tmp_path)
    assert DataSettings.resolve(read_config(tmp_path / "config.toml")) == settings
    assert settings.beta == (None if values else 0.5)


def test_a_later_bias_displaces_an_earlier_beta():
    assert DataSettings.resolve({"beta": 0.1}, {"bias": 0.3}).beta is None
    with pytest.raises(InputError, match="Give only one"):
        DataSettings.resolve({"beta": 0.1, "bias": 0.3})


def test_the_command_and_its_settings_import_no_torch():
    check = "import sys, fedglad.cli.partition; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
