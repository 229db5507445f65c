"""A run whose set is the server's own still answers for what its clients sent."""

import json

import pytest
import torch

import fedglad
from fedglad.runs.reading import read_run
from tests.fedglad import toy
from tests.fedglad.finished import command

# Two clients send six images each in rounds 1 and 3, and the server keeps them all.
OPTIONS = {"space": "p", "rounds": 3, "distil_every": 2, "pool": "all", "soft_labels": True}


@pytest.fixture(scope="module")
def runs(made_from, tmp_path_factory):
    """With 3 a class, both pools are condensed; with 4, only the second."""
    return {
        ipc: fedglad.distill(
            data_path=made_from, out=tmp_path_factory.mktemp("run"), **toy.options(condense=ipc, **OPTIONS)
        )
        for ipc in (0, 3, 4)
    }


@pytest.mark.parametrize("ipc", [3, 4])
@pytest.mark.parametrize(("number", "count"), [(1, 6), (2, 6), (3, 12)])
def test_a_clients_images_are_those_of_a_run_that_does_not_condense(runs, ipc, number, count):
    found, plain = (read_run(runs[k].folder, number, client=1) for k in (ipc, 0))
    assert len(found.images.labels) == count
    assert torch.equal(found.images.images, plain.images.images)
    assert found.origins == plain.origins


def test_the_summary_and_report_say_what_was_condensed(runs):
    assert [run.summary["synthetic_set"]["condensed_from"] for run in runs.values()] == [None, 24, 24]
    assert len(runs[3].images) == runs[3].summary["synthetic_images"] == 9
    assert "condensed from 24" in (runs[3].folder / "report.html").read_text()
    assert "Set: 9 images, condensed from the clients' 24" in command(
        "distill", "--resume", "--out", runs[3].folder
    )


def test_an_audit_covers_what_the_clients_sent(runs, tmp_path):
    assert "the 24 that clients sent" in command("audit", runs[3].folder, "--out", tmp_path)
    assert json.loads((tmp_path / "audit.json").read_text())["synthetic_set"]["pictures"] == 9 + 24
