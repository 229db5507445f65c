import math
import re

import pytest

from fedglad.core.errors import InputError
from fedglad.sweeps.cells import Cell
from fedglad.sweeps.plots import draw, save_plots
from fedglad.sweeps.rows import gather
from fedglad.sweeps.tables import all_figures, column_axis, paper_tables, reading_tables


def summary(accuracy, images=100, epochs=300, soft=False):
    row = {"synthetic": {"mean": accuracy - 0.1}, "random_real": {"mean": 0.2}, "recipe": {"epochs": epochs}}
    return {
        "global_accuracy": accuracy,
        "rounds": 5,
        "upload_bytes": 2_500_000,
        "seconds": {"rounds": 100 * accuracy, "evaluation": 1000},
        "privacy": None,
        "data": {"name": "toy", "classes": ["a", "b"], "preprocessing": {}},
        "synthetic_images": images,
        "synthetic_set": {"soft_labels": soft, "tiles": 1},
        "evaluation": {"ConvNet": row},
    }


def rows(axis, summaries):
    """`summaries` holds each seed's, for each value on the axis."""
    return gather(
        [
            (Cell(None, {"seed": seed, axis: value}, {}, ""), run)
            for value, runs in summaries.items()
            for seed, run in enumerate(runs)
        ]
    )


BY_BETA = rows(
    "beta",
    {1.0: [summary(0.5), summary(0.6), summary(0.7)], 0.1: [summary(0.4), None], 0.01: [None, None]},
)


def test_seeds_become_a_mean_a_sample_deviation_and_a_count():
    overview, pool = reading_tables(BY_BETA)
    assert overview.headings == [
        "beta",
        "Global model",
        "Images",
        "Rounds",
        "Upload (MB)",
        "Time (s)",
        "Runs",
    ]
    assert overview.rows == [
        ["1", "60.0 ± 10.0", "100", "5", "2.5", "60", "3"],
        ["0.1", "40.0", "100", "5", "2.5", "40", "1 of 2"],
        ["0.01", "–", "–", "–", "–", "–", "0 of 2"],
    ]
    assert pool.rows[:2] == [["1", "Synthetic", "50.0 ± 10.0", "3"], ["1", "Random real", "20.0 ± 0.0", "3"]]
    assert overview.notes == []


def test_the_csv_holds_the_unrounded_figures():
    names, *lines = all_figures(BY_BETA)
    columns = [names.index(f"global_accuracy_{statistic}") for statistic in ("mean", "std", "count")]
    found = [[line[column] for column in columns] for line in lines]
    assert found == [pytest.approx([0.6, 0.1, 3]), [0.4, None, 1], [None, None, 0]]


@pytest.mark.parametrize(
    ("other", "phrase"),
    [
        ({"epochs": 2000}, "epochs 2000.* 300"),
        ({"images": 500}, "500 images.* 100 images"),
        ({"soft": True}, "soft labels.* hard labels"),
    ],
)
def test_a_row_with_another_recipe_or_budget_is_flagged(other, phrase):
    found = rows("method", {"ours": [summary(0.5)], "theirs": [summary(0.9, **other)]})
    for table in reading_tables(found):
        assert {(row[0], row[-1]) for row in table.rows} == {("ours", ""), ("theirs", "(1)")}
        assert re.search(phrase, table.notes[0])
    assert re.search(phrase, all_figures(found)[2][-1])


def test_a_plot_shows_the_tables_figures():
    global_model, _ = draw([row for row in BY_BETA if row.figures], "beta").axes
    [(line, _, [bars])] = global_model.containers
    assert line.get_xydata().tolist() == [[0.1, 40], [1, 60]]
    ends = [bar[:, 1].tolist() for bar in bars.get_segments() if len(bar) and not math.isnan(bar.sum())]
    assert ends == [pytest.approx([50, 70])]


def test_plots_take_any_text_and_replace_those_of_an_earlier_grid(tmp_path):
    save_plots(rows("ipc", {1: [summary(0.5)], 2: [summary(0.6)]}), tmp_path)
    (tmp_path / "accuracy-by-hand.png").write_bytes(b"mine")
    save_plots(rows("model_options.kind", {"$\\oops{$": [summary(0.5)], "猫": [summary(0.6)]}), tmp_path)
    assert {path.name: path.read_bytes()[:4] for path in tmp_path.iterdir()} == {
        "accuracy-by-hand.png": b"mine",
        "accuracy-by-model.kind.png": b"\x89PNG",
        "accuracy-by-model.kind.pdf": b"%PDF",
    }


def test_no_privacy_is_plotted_after_the_largest_epsilon():
    found = rows("epsilon", {"none": [summary(0.75)], 10.0: [summary(0.5)], 1.0: [summary(0.25)]})
    axes = draw(found, "epsilon").axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "10", "none"]
    assert axes.containers[0][0].get_xydata().tolist() == [[0, 25], [1, 50], [2, 75]]


def test_a_row_gives_the_largest_epsilon_of_its_runs_rounded_up():
    runs = [summary(0.5) | {"privacy": {"epsilon": spent, "delta": 1e-5}} for spent in (0.5, 0.9001)]
    overview, _ = reading_tables(rows("epsilon", {1.0: runs}))
    assert overview.rows[0][overview.headings.index("ε spent")] == "0.901"
    assert "Together they spent at most 1.41" in overview.notes[0]
    overview, _ = reading_tables(rows("epsilon", {1.0: runs, "none": [summary(0.5)]}))
    assert "no guarantee" in overview.notes[-1]


def by_method_and_ipc():
    runs = {
        ("ours", 1): [summary(0.5, 10), summary(0.7, 10)],
        ("ours", 10): [summary(0.7), None],
        ("theirs", 1): [summary(0.4, 10), summary(0.4, 10)],
        ("theirs", 10): [summary(0.9, 500), summary(0.9, 500)],
    }
    places = ({"ipc": ipc, "method": method, "soft_labels": False} for method, ipc in runs)
    cells = (Cell(None, place, {}, "") for place in places)
    return gather([(cell, run) for cell, seeds in zip(cells, runs.values(), strict=True) for run in seeds])


def test_the_papers_table_has_methods_as_rows_and_the_best_in_bold():
    model, synthetic = paper_tables(by_method_and_ipc(), "ipc")
    assert model.headings == ["Method", "images per class = 1", "images per class = 10"]
    assert model.rows == [
        ["ours, no soft labels", "60.0 ± 14.1", "70.0 (1)"],
        ["theirs, no soft labels", "40.0 ± 0.0", "90.0 ± 0.0 (2)"],
    ]
    assert model.notes[0] == "(1) From 1 of 2 runs."
    assert "500 images, not 100 images" in model.notes[1]
    assert re.findall(r"\*\*(\S+)", model.markdown().replace("** ", " ")) == ["60.0", "90.0"]
    assert re.findall(r"\\textbf\{(\S+)", synthetic.latex()) == ["50.0", "80.0"]


def test_the_columns_are_chosen_or_the_first_axis_beside_the_methods():
    assert column_axis(["seed", "method", "beta", "ipc"], None) == "beta"
    assert column_axis(["beta", "ipc"], None) is None
    assert column_axis(["beta", "local_epochs"], "local-epochs") == "local_epochs"
    with pytest.raises(InputError, match=r"Choose from: beta\."):
        column_axis(["seed", "beta"], "seed")


def test_legends_and_axes_are_in_words():
    figure = draw(by_method_and_ipc(), "ipc")
    assert figure.axes[0].get_xlabel() == "images per class"
    assert figure.legends[0].get_texts()[0].get_text() == "ours, no soft labels"
