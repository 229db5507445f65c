import csv
import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from fedglad.audits.leaks import audit_set
from fedglad.audits.targets import AuditTarget
from fedglad.cli.main import main
from fedglad.core.records import Record
from fedglad.runs.train.plan import real_examples
from fedglad.training.examples import ImageSet
from fedglad.training.tiles import pack_tiles
from tests.fedglad import toy
from tests.fedglad.data.making import load
from tests.fedglad.training.tasks.jobs import Jobs


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def audited(path, *flags, folder=None):
    result = command("audit", path, *flags)
    assert result.exit_code == 0, result.output
    folder = folder or path.parent / f"{path.name}.outside-guarantee" / "audit"
    assert folder.stat().st_mode & 0o077 == folder.parent.stat().st_mode & 0o077 == 0
    return json.loads((folder / "audit.json").read_text()), folder, result.output


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("trained"))
    return jobs, jobs.folder / "run", jobs.run(epsilon=3, max_grad_norm=0.5)


@pytest.mark.parametrize(("source", "tiles"), [("members", 1), ("members", 4), ("strangers", 1)])
def test_copied_images_are_flagged_and_other_real_ones_are_not(tmp_path, source, tiles):
    dataset, _ = load()
    real = real_examples(dataset, dataset.train, torch.device("cpu"))
    members, others, strangers = (real.subset(torch.arange(n, 12000, 6)) for n in range(3))
    images, labels = (members if source == "members" else strangers).batch(torch.arange(200))
    images = images + 0.03 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    target = AuditTarget(tmp_path, dataset, members, [others], None)
    found = audit_set(target, ImageSet(pack_tiles(images, tiles), labels[::tiles], tiles), tmp_path)
    attack, table = found["membership"], rows_of(tmp_path / "nearest.csv")
    if source == "members":
        assert (found["copies"], attack["flagged"]) == (200, True)
        assert attack["true_positives"]["low"] < 0.1 + 0.9 * 0.01 < attack["true_positives"]["high"]
        assert all(
            int(row["nearest_row"]) == 6 * (tiles * int(row["image"]) + int(row["tile"])) for row in table
        )
    else:
        assert (found["copies"], attack["flagged"]) == (0, False)
        assert attack["auc"]["value"] == pytest.approx(0.5, abs=0.025)


def test_a_bare_set_of_copies_is_shown_beside_its_originals(trained, tmp_path):
    (images, labels), *_ = toy.arrays()
    np.savez(path := tmp_path / "set.npz", images=images[::3], labels=labels[::3])
    out = tmp_path / "outside-guarantee" / "audit-set.npz"
    _, _, output = audited(path, "--data-path", trained[0].data, folder=out)
    assert "40 of 40 pictures copy" in output
    assert "FLAGGED" in output
    sheet = np.array(Image.open(out / "nearest_001.png"))
    assert np.array_equal(sheet[2:66, 2:66], sheet[2:66, 68:132])
    assert not np.array_equal(sheet[2:66, 2:66], sheet[2:66, 134:198])


def test_a_training_is_measured_with_its_own_noise_and_left_as_it_was(trained):
    _, run, summary = trained
    before = contents(run)
    findings, folder, _ = audited(run, "--checkpoints", 0, 8, "--points", 7, 99, "--save-gradients")
    gradients, table = findings["gradients"], rows_of(folder / "gradients.csv")
    assert gradients["noise_multiplier"] == summary["privacy"]["mechanism"]["noise_multiplier"]
    assert (gradients["rate"], gradients["worst_case"]["sum_sensitivity"]) == (32 / 120, 0.5 / 32)
    assert [(row["step"], row["row"]) for row in table[:2] + table[32:34]] == [
        (step, row) for step in "08" for row in ("7", "99")
    ]
    assert table[0]["norm"] != table[32]["norm"]
    saved = Record.load(folder / "gradients_00000008.safetensors").parts["gradients"]["clipped"]
    assert saved.norm(dim=1).tolist() == pytest.approx(
        [float(row["clipped_norm"]) for row in table[32:]], rel=1e-4
    )
    again, _, _ = audited(run, "--examples", 1, "--non-members", "validation")
    assert [one["model"]["membership"]["non_members"] for one in (findings, again)] == [120, 60]
    assert {path.name for path in folder.glob("[!.]*")} == {"audit.json", "gradients.csv", "gradients.png"}
    assert contents(run) == before


def test_a_model_that_memorised_random_labels_is_flagged(tmp_path):
    jobs = Jobs(tmp_path)
    arrays, random = dict(np.load(jobs.data)), np.random.default_rng(0)
    np.savez(jobs.data, **{name: random.permutation(x) for name, x in arrays.items()})
    jobs.run(norm="batch", width=16, epochs=40, optimizer="adam", lr=0.003)
    findings, _, output = audited(tmp_path / "run")
    assert findings["model"]["membership"]["auc"]["low"] > 0.6
    assert (findings["gradients"], "under batch norm" in output) == (None, True)


@pytest.mark.parametrize("epsilon", [None, 8])
def test_a_distillation_has_its_set_and_a_clients_gradients_audited(tmp_path, epsilon):
    run = tmp_path / "run"
    assert command("distill", *toy.flags(tmp_path, epsilon=epsilon), "--out", run).exit_code == 0
    summary, before = json.loads((run / "summary.json").read_text()), contents(run)
    findings, folder, _ = audited(run, "--client", 1, "--examples", 6, "--order", 2)
    clients = json.loads(next(tmp_path.rglob("partition.json")).read_text())["clients"]
    assert {int(row["row"]) for row in rows_of(folder / "gradients.csv")} <= set(clients[1])
    assert findings["gradients"]["noise_is_the_runs"] == bool(findings["guarantee"]) == bool(epsilon)
    assert (findings["synthetic_set"] is None) == (summary["synthetic_images"] == 0)
    assert contents(run) == before
    if not epsilon:
        of_tensor, _, _ = audited(run / "images_best.pt", "--examples", 2, "--order", 2, folder=folder)
        assert of_tensor["synthetic_set"] == findings["synthetic_set"]
    assert "no client 2" in command("audit", run, "--client", 2).output
    assert "not the data" in command("audit", run, "--holdout", 9).output
    assert "no validation data" in command("audit", run, "--non-members", "validation").output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--checkpoints 5", "The run kept: 0, 4, 8"),
        ("--points 120", "row 120"),
        ("--order 1", "--order"),
        ("--round 1", "is a training"),
        ("--holdout 9", "not the data"),
        ("--out {run}/audit", "safe to share"),
    ],
)
def test_a_bad_request_is_refused(trained, flags, message):
    result = command("audit", trained[1], *(word.format(run=trained[1]) for word in flags.split()))
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_a_path_with_nothing_to_audit_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        assert command("audit", path).exit_code == 2
