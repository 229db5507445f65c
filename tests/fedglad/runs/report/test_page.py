import base64
import copy as copying
import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import fedglad
from fedglad.runs.report import progress
from fedglad.runs.report.records import RunRecord
from tests.fedglad import toy
from tests.fedglad.finished import CLASSES, MODEL, command, copy


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []

    def all(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]


def test_every_run_writes_a_page_with_its_own_figures(made):
    run = made("plain")
    page, row = Page(run.folder / "report.html"), run.summary["evaluation"][MODEL]
    for name in ("synthetic", "random_real"):
        assert f"{100 * row[name]['mean']:.1f} ± {100 * row[name]['std']:.1f}" in page.texts
    for client, counts in enumerate(json.loads((run.folder / "partition.json").read_text())["class_counts"]):
        assert f"Client {client} {' '.join(map(str, counts))} {sum(counts)}" in page.text
    by_round, by_bytes = progress.of_run(RunRecord.read(run.folder, "run"))
    accuracy = 100 * run.summary["global_accuracy"]
    assert by_round.curves[0].points[-1] == (2, accuracy)
    assert by_bytes.curves[0].points[-1] == pytest.approx((run.summary["upload_bytes"] / 1e6, accuracy))
    assert len(page.all("svg")) == 2
    assert {"Global model, test", "Round", "Accuracy, %"} <= set(page.texts)
    assert "--num-eval 2" in page.text
    assert "no privacy guarantee" in page.text


def test_the_pictures_are_each_clients_in_each_round(made):
    folder = made("plain").folder
    cells = Page(folder / "report.html").all("img")[2 * len(CLASSES) :]
    for cell, (client, number) in zip(cells, [(0, 1), (0, 2), (1, 1), (1, 2)], strict=True):
        strip = Image.open(io.BytesIO(base64.b64decode(cell["src"].split(",")[1])))
        first = fedglad.load_synthetic(folder, round=number, client=client).images[0, 0]
        assert np.abs(np.asarray(strip)[1:33, 1:33, 0] - 255 * first.numpy()).max() <= 0.501


def test_one_shot_has_no_chart_of_one_point_and_shows_its_set_once(tmp_path):
    result = fedglad.distill(
        dataset=tuple(toy.arrays()),
        method="sums",
        nworkers=2,
        ipc=1,
        iterations=2,
        eval_mode="none",
        out=tmp_path,
    )
    page = Page(result.folder / "report.html")
    assert not page.all("svg")
    assert len(page.all("img")) == 2 * len(result.classes)  # real and synthetic


def test_the_page_fetches_nothing_and_names_stay_text(made, tmp_path):
    runs = [copy(made(kind), tmp_path / f"<img src=x>{kind}") for kind in ("plain", "private", "fedavg")]
    page = Page(fedglad.report(*runs, out=tmp_path / "all.html"))
    assert {*CLASSES, *(run.name for run in runs)} <= set(page.texts)
    assert not page.all("script") + page.all("link")
    addresses = [value for _, found in page.tags for name, value in found.items() if name in ("src", "href")]
    assert addresses
    assert all(address.startswith("data:image/png;") for address in addresses)
    assert str(tmp_path.parent) not in (tmp_path / "all.html").read_text(encoding="utf-8")


def test_a_private_page_is_the_same_without_what_is_outside_the_guarantee(made, tmp_path):
    run = made("private")
    folder = copy(run, tmp_path / run.folder.name)
    assert fedglad.report(folder).read_bytes() == (run.folder / "report.html").read_bytes()
    page = Page(folder / "report.html")
    assert "Synthetic" in page.texts
    assert "Random real" not in page.texts
    assert "What each client holds is private" in page.text
    (shown,) = [text for text in page.texts if text.startswith("ε ") and text[2].isdigit()]
    assert 1 <= float(shown[2:]) / run.summary["privacy"]["epsilon"] < 1.01
    assert "ε spent" in page.texts


def test_the_page_says_when_random_real_images_win(made, tmp_path):
    evaluation = {MODEL: made("plain").summary["evaluation"][MODEL] | {"ior": -0.123}}
    page = Page(fedglad.report(copy(made("plain"), tmp_path / "run", evaluation=evaluation)))
    assert {f"The synthetic set loses to random real on {MODEL}.", "-12.3"} <= set(page.texts)


def test_runs_that_are_not_alike_are_flagged(made, tmp_path):
    run = made("plain")
    longer = copying.deepcopy(run.summary["evaluation"])
    longer[MODEL]["recipe"]["epochs"] = 2000
    copy(run, tmp_path / "a")
    copy(run, tmp_path / "b")
    assert "≠" not in Page(fedglad.report(tmp_path)).text
    copy(run, tmp_path / "c", evaluation=longer)
    copy(made("soft"), tmp_path / "d")
    text = Page(fedglad.report(tmp_path)).text
    assert "c : recipe (epochs 2000, not 20)" in text
    assert "labels (soft labels, not hard labels), storage (12 images of 4 tiles, not 12 images)" in text


def test_a_folder_of_runs_with_one_unfinished_and_two_of_one_name(made, tmp_path):
    for place in ("x/run", "y/run", "broken"):
        copy(made("fedavg"), tmp_path / place)
    (tmp_path / "broken/summary.json").unlink()
    assert "broken did not finish" in command("report", tmp_path)
    assert {"2 runs compared", "x/run", "y/run"} <= set(Page(tmp_path / "report.html").texts)


def test_a_large_partition_a_torn_log_and_lost_images_still_give_a_page(made, tmp_path):
    absent = [{"round": 2, "client": 1, "name": "site-b", "reason": "<timed out>"}]
    folder = copy(made("plain"), tmp_path / "run", left_out=absent)
    (folder / "partition.json").write_text(json.dumps({"format": 1, "class_counts": [[0, 5, 9]] * 200}))
    (folder / "metrics.jsonl").write_text((folder / "metrics.jsonl").read_text() + '{"event": "rou')
    (folder / "images_00001.pt").unlink()
    assert "leaves out the images" in command("report", folder)
    page = Page(folder / "report.html")
    assert "200 clients from top to bottom" in page.text
    assert "Round 2 site-b <timed out>" in page.text


def test_mistakes_get_one_message_and_overwrite_nothing(made, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "mine.html").write_text("mine")
    for arguments, message in (
        ([tmp_path / "absent"], "is not a folder"),
        ([tmp_path / "empty"], "no finished run"),
        ([made("plain").folder, "--out", tmp_path / "mine.html"], "is not an earlier output"),
        ([copy(made("plain"), tmp_path / "odd", data={})], "data.name is missing"),
        ([copy(made("plain"), tmp_path / "train", kind="fedglad train")], "not a run of `fedglad distill`"),
    ):
        assert message in command("report", *arguments, status=2)
    assert (tmp_path / "mine.html").read_text() == "mine"


def test_a_bug_is_not_blamed_on_the_files(made, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "of_run", lambda run: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        fedglad.report(made("fedavg"), out=tmp_path / "report.html")
