import contextlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedglad.config.distill import DistillSettings
from fedglad.config.presets import PRESETS
from fedglad.config.silo import ContributeSettings
from fedglad.core.errors import InputError


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "c.toml"

    def save(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def resolved(path, preset=None):
    return DistillSettings.load({}, preset, path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_config_as_editors_save_it(encoding, line_end, saved):
    text = line_end.join(["# café", "Iteration = 7", "sg-batch = 'AUTO'", "beta = 1", ""])
    found = resolved(saved(text.encode(encoding)))
    assert (found.iterations, found.sg_batch, found.beta) == (7, "auto", 1.0)


@pytest.mark.parametrize("typed", ["[1, 20]", '"1, 20"', '["1,", " 20", "20"]'])
def test_a_list_of_classes_as_people_type_it(typed, saved):
    assert ContributeSettings.load({}, config=saved(f"classes = {typed}")).classes == ("1", "20")


def test_a_name_that_is_a_number_needs_no_quotes(saved):
    assert resolved(saved("label_column = 2")).label_column == "2"


def test_a_windows_path_in_single_quotes_is_kept(saved):
    assert resolved(saved(r"logdir = 'C:\temp\new'")).logdir == Path(r"C:\temp\new")


def test_a_file_can_name_its_preset_and_the_caller_overrides_it(saved):
    path = saved('Preset = "tiny"\nrounds = 7')
    assert (resolved(path).width, resolved(path).rounds) == (PRESETS["tiny"]["width"], 7)
    assert resolved(path, "fedavg-cifar10").width == 128


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("nworker = 3", "Did you mean nworkers"),
        ("rounds = 1\nmethod = fedavg\n", "not valid TOML.*line 2.*'method = fedavg'"),
        ("method = “fedavg”", "straight quotes"),
        ("method = 3", "no method called '3'"),
        ("clamp = True", "lower case"),
        ("rounds\u00a0= 1", r"rounds\\xa0= 1"),
        ("beta = [0.1, 0.5]", "--beta cannot be"),
        ("blend = [0.1,\n", r"end of document.*blend = \["),
        (r'logdir = "C:\temp\new"', "single ones"),
        (r'client_dirs = ["D:\b", "D:\f"]', "single ones"),
        (r'logdir = "C:\Users"', "single ones"),
        ("[distill]\nrounds = 1", r"table, \[distill\]"),
        ("\ufeff\r\n", "is empty"),
        ("format = 2", "Upgrade fedglad"),
        (b"# caf\xe9", "Save it as UTF-8"),
        (" " * (2 << 20), "limit of 1 MiB"),
        ("a = " + "[" * 100_000, "nests too deeply"),
        ("a = " + "{a = " * 100_000, "nests too deeply"),
        ("a." * 400_000 + "a = 1", "over 256 dots"),
        ('"a,".' * 200_000 + "a = 1", "over 256 dots"),
        ("rounds = " + "9" * 5000, "not valid TOML"),
        ("a = " + '"\\' * 400_000, "not valid TOML"),
        ("a = " + '"""\\' * 200_000, "not valid TOML"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_wrong_config_is_explained(content, message, saved):
    with pytest.raises(InputError, match=message):
        resolved(saved(content))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([*"\"'\\[]{}.,#= \n\r1", "beta", "model_options", "preset", "nan"])))
def test_any_file_gives_settings_or_an_explanation(saved, pieces):
    with contextlib.suppress(InputError):
        assert isinstance(resolved(saved("".join(pieces))), DistillSettings)
