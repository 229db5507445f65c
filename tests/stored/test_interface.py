import json
from importlib.metadata import version

import pytest

import fedglad
from fedglad.cli.export import export
from fedglad.config.names import METHODS
from tests.stored import RELEASES, interface


def test_this_version_has_its_samples():
    assert version("fedglad") in [folder.name for folder in RELEASES], "Run: python -m tests.stored.make"


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_nothing_that_a_release_offered_has_gone_or_moved(release):
    then = json.loads((release / "interface.json").read_text(encoding="utf-8"))
    assert interface.breaks(then, interface.describe()) == []


def test_every_listed_member_exists():
    found = interface.describe()
    for owner, names in interface.MEMBERS.items():
        assert found[owner.__name__]["offers"] == sorted(names.split())


def test_additions_pass_and_removals_reorderings_and_new_demands_do_not(monkeypatch):
    def after(load_synthetic):
        monkeypatch.setattr(fedglad, "load_synthetic", load_synthetic, raising=False)
        return interface.breaks(then, interface.describe())

    then = interface.describe()
    assert after(lambda path=".", new=1, *, client=0, round=0, normalised=0: None) == []
    assert after(lambda round, path, *, client=0, normalised=0: None) == [
        "fedglad.load_synthetic no longer has: place 0: path",
        "fedglad.load_synthetic now requires: round",
    ]
    (normalised,) = [option for option in export.params if option.name == "normalised"]
    monkeypatch.setattr(normalised, "opts", ["--normalised"])
    monkeypatch.delitem(METHODS.entries, "fedprox")
    assert after(lambda path, *, client=0, round=0, normalised=0: None) == [
        "fedglad export no longer has: --normalized means --normalised",
        "methods no longer has: fedprox",
    ]
