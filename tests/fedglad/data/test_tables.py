"""Labels, splits, groups and clients in tables."""

import json

import numpy as np
import pytest

from fedglad.core.errors import InputError
from tests.fedglad.data.making import class_files, everything, flat, levels, load, pictures, splits, write

NUMBERS = range(12)
TRUTH = {n: "abc"[n % 3] for n in NUMBERS}
IMAGES = pictures("images", 12)


def table(heading, row, numbers=NUMBERS, gap=",", end="\n", above=()):
    lines = [
        *above,
        *filter(None, [heading]),
        *(row.format(n=n, id=f"p{n:03}", c=TRUTH[n % 12]) for n in numbers),
    ]
    return "".join(line.replace(",", gap) + end for line in lines).encode()


def one_hot(one, zero, extra=""):
    rows = (f"p{n:03}," + ",".join(one if n % 3 == k else zero for k in range(3)) + extra for n in NUMBERS)
    return "\n".join(["image,a,b,c" + ",note" * bool(extra), *rows]).encode()


PLAIN = table("id,label", "{id},{c}")
RECORDS = [{"file_name": f"images/p{n:03}.png", "label": TRUTH[n], "size": [1, 2]} for n in NUMBERS]


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": PLAIN},
        {
            "Labels.CSV": b"\xef\xbb\xbf"
            + table("Label,Age,Image ID", "{c},4{n},{id}.PNG", gap=";", end="\r\n")
        },
        {"labels.tsv": table("file,class", "images\\{id}.png,{c}", gap="\t", end="\r")},
        {"x.csv": table(",id,verdict", "{n},{id},{c}", reversed(NUMBERS))},
        {"x.csv": table("id,label", "{id},{c}", end="\n,\n\n", above=["Export of 3 May", ""])},
        {"x.csv": table("id,label", "{id},{c}", gap=";", above=["Exported,today", ","]) + b"Total;12\n"},
        {"x.csv": table("path,label", '"/kaggle/input/x/images/{id}.jpg", "{c}"')},
        {
            "x.csv": table("id,label,label_name,notes", '{id},{c}1,{c},"big; dark, odd"')
            .replace(b"a1", b"0")
            .replace(b"b1", b"1")
            .replace(b"c1", b"2")
        },
        {"list.txt": table("", "images/{id}.png {c}")},
        {"truth.csv": one_hot("1.0", "0.0")},
        {"truth.csv": one_hot("1.000e+00", "0.000e+00")},
        {"truth.csv": one_hot("1E+00", "0E-01")},
        {"truth.csv": one_hot("TRUE", "FALSE", ",seen")},
        {"truth.csv": one_hot("1.0", "0.0").replace(b",", b";").replace(b".", b",")},
        {"metadata.jsonl": "\n".join(map(json.dumps, RECORDS)).encode()},
        {"labels.json": json.dumps(RECORDS).encode()},
        {"dataset.json": json.dumps({"labels": [[x["file_name"], x["label"]] for x in RECORDS]}).encode()},
        {"train.csv": PLAIN, "sample_submission.csv": table("id,label", "{id},a"), "README.txt": b"\xe9"},
    ],
)
def test_a_table_gives_the_same_labels_however_it_is_saved(tmp_path, files):
    assert everything(load(write(tmp_path, IMAGES | files))[0]) == TRUTH


def test_numbers_as_ids_beside_an_index_and_without_their_zeros(tmp_path):
    files = {f"{n:04}.png": flat(n) for n in NUMBERS}
    rows = "".join(f"{row},{n}.0,{TRUTH[n]}\n" for row, n in enumerate(reversed(NUMBERS)))
    assert everything(load(write(tmp_path, files | {"a.csv": f",id,label\n{rows}".encode()}))[0]) == TRUTH


@pytest.mark.parametrize(
    "files",
    [
        pictures("train", 9) | pictures("test", 3, 9) | {"all.csv": PLAIN},
        pictures("train", 9)
        | pictures("test", 3, 9)
        | {f"{x}/metadata.csv": PLAIN for x in ("train", "test")},
        IMAGES
        | {
            "trainLabels.csv": table("id,y", "{id},{c}", range(9)),
            "test.csv": table("id,y", "{id},{c}", range(9, 12)),
        },
        IMAGES
        | {
            "a.csv": table("id,dx,set", "{id},{c},train", range(9)) + table("", "{id},{c},Test", range(9, 12))
        },
        IMAGES
        | {"a.csv": table("id,dx,is_test", "{id},{c},0", range(9)) + table("", "{id},{c},1", range(9, 12))},
        {f"images/{TRUTH[n]}/p{n:03}.png": flat(n) for n in NUMBERS}
        | {
            "meta/train.txt": table("", "{c}/{id}", range(9)),
            "meta/test.txt": table("", "{c}/{id}", range(9, 12)),
        },
        {
            f"{x}/{n % 9}.png": flat(n)
            for x, numbers in (("train", range(9)), ("test", range(9, 12)))
            for n in numbers
        }
        | {
            "train.csv": table("id,label", "{n},{c}", range(9)),
            "test.csv": table("id,label", "{n},{c}", range(3)),
        },
    ],
)
def test_splits_come_from_folders_from_tables_names_or_from_a_column(tmp_path, files):
    dataset, _ = load(write(tmp_path, files))
    assert (everything(dataset), splits(dataset)) == (TRUTH, [list(range(9)), [], [9, 10, 11]])


def test_images_that_no_table_labels_are_named_and_left_out(tmp_path):
    files = pictures("train_images", 14) | pictures("test_images", 2, 50)
    files |= {"train.csv": PLAIN + b"p012,\np099,a\n", "test.csv": b"id\np050\np051\n"}
    dataset, notices = load(write(tmp_path, files))
    assert everything(dataset) == TRUTH
    assert all(name in notices for name in ("p012.png", "p013.png", "p099", "p050.png"))


def test_a_spreadsheets_error_is_no_class_and_signs_tell_classes_apart(tmp_path):
    names = {"a": "A+", "b": "A-", "c": "A"}
    rows = "".join(f"p{n:03},{names[TRUTH[n]] if n else '#DIV/0!'}\n" for n in NUMBERS)
    dataset, notices = load(write(tmp_path, IMAGES | {"a.csv": f"id,label\n{rows}".encode()}))
    assert everything(dataset) == {n: names[TRUTH[n]] for n in NUMBERS[1:]}
    assert "p000.png" in notices


def test_a_table_of_another_role_does_not_join_the_training_data(tmp_path):
    files = {
        "train.csv": table("id,label", "{id},{c}", range(9)),
        "extra.csv": table("id,label", "{id},{c}", range(9, 12)),
    }
    dataset, notices = load(write(tmp_path, IMAGES | files))
    assert sorted(everything(dataset)) == list(range(9))
    assert "p011.png" in notices


def test_tiny_imagenet(tmp_path):
    files = {f"train/{TRUTH[n]}/images/p{n:03}.png": flat(n) for n in range(9)} | pictures("val/images", 3, 9)
    files |= {
        f"train/{TRUTH[n]}/boxes.txt": table("", "{id}.png,0,0,9,9", range(n, 9, 3), "\t") for n in range(3)
    }
    files["val/val_annotations.txt"] = table("", "{id}.png,{c},0,0,9,9", range(9, 12), "\t")
    dataset, _ = load(write(tmp_path, files | pictures("test/images", 2, 50)))
    assert (everything(dataset), levels(dataset.validation)) == (TRUTH, [9, 10, 11])


def test_a_table_and_class_folders_must_agree_or_be_chosen_between(tmp_path):
    write(tmp_path, pictures("north", 6) | pictures("south", 6, 6) | {"a.csv": PLAIN})
    with pytest.raises(
        InputError, match=r"--layout class takes north, south.*--layout any takes those in a\.csv"
    ):
        load(tmp_path)
    assert load(tmp_path, layout="class")[0].classes == ("north", "south")
    for choice in ({"layout": "any"}, {"label_column": "Label"}, {"label_file": tmp_path / "a.csv"}):
        assert everything(load(tmp_path, **choice)[0]) == TRUTH
    assert len(load(tmp_path, layout="site")[0].client_indices) == 2
    write(tmp_path, {"a.csv": table("id,label", "{id},0", range(6)) + table("", "{id},1", range(6, 12))})
    assert load(tmp_path)[0].classes == ("north", "south")


@pytest.mark.parametrize("inside", [True, False])
def test_one_table_says_which_patient_and_which_hospital(tmp_path, inside):
    rows = "".join(f"H{n // 30},p{n:03},{'ab'[n // 3 % 2]},P{n // 3},{n}\n" for n in range(60))
    write(tmp_path, {"data/a.csv" if inside else "a.csv": f"hospital,image,verdict,who,age\n{rows}".encode()})
    columns = {"group_column": "who", "client_column": "hospital"}
    if inside:
        files, columns = pictures("", 60), columns | {"label_column": "verdict"}
    else:
        files = {f"{'ab'[n // 3 % 2]}/p{n:03}.png": flat(n) for n in range(60)}
        columns["groups"] = tmp_path / "a.csv"
    dataset, _ = load(write(tmp_path / "data", files), **columns)
    assert [len({level // 3 for level in split}) for split in splits(dataset)] == [14, 2, 4]
    assert [set(np.array(levels(dataset.train))[own] // 30) for own in dataset.client_indices] == [{0}, {1}]


def test_an_obvious_column_of_patients_keeps_them_together(tmp_path):
    rows = "".join(f"p{n:03},{'ab'[n // 3 % 2]},P{n // 3}\n" for n in range(60))
    write(tmp_path, pictures("", 60) | {"a.csv": f"id,label,Patient ID\n{rows}".encode()})
    for options, whole in (({}, True), ({"group_column": "none"}, False)):
        patients = sum(len({level // 3 for level in split}) for split in splits(load(tmp_path, **options)[0]))
        assert (patients == 20) == whole


def test_columns_of_flags_are_attributes_unless_they_are_one_hot(tmp_path):
    rows = "".join(f"p{n:03},{n % 2},{n // 2 % 2}\n" for n in NUMBERS)
    write(tmp_path, IMAGES | {"a.csv": f"id,hat,tie\n{rows}".encode()})
    assert everything(load(tmp_path, attribute="hat")[0]) == {n: ("not hat", "hat")[n % 2] for n in NUMBERS}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.csv": table("id,age,verdict", "{id},{n},{c}")}, {}, "--label-column one of: age, verdict"),
        ({"a.csv": table("id,class,target", "{id},{n},{c}")}, {}, "--label-column one of: class, target"),
        ({"a.csv": PLAIN}, {"label_column": "lable"}, "Did you mean label"),
        ({"a.csv": PLAIN}, {"client_column": "site"}, "column called 'site'"),
        ({"a.csv": PLAIN}, {"group_column": "who"}, "column who gives no group"),
        ({"a.csv": PLAIN.decode().encode("utf-16")}, {}, "Save it as CSV UTF-8"),
        ({"a.xlsx": b"PK"}, {}, "a.xlsx is a workbook"),
        ({"a.csv": table("id,label", "q{n},{c}")}, {}, "No column of .*a.csv names the images"),
        ({"a.csv": PLAIN + b"p001,big, dark\n"}, {}, "line 14, has 3 values for 2 columns"),
        ({"a.csv": PLAIN + b"p001,c\n"}, {}, "p001.png two labels"),
        ({"a.csv": PLAIN, "b.csv": table("id,label", "{id},z")}, {}, "Choose one with --label-file"),
        (
            {
                "first.csv": table("id,y", "{id},{c}", range(9)),
                "final.csv": table("id,y", "{id},{c}", range(9, 12)),
            },
            {},
            "If they are splits",
        ),
        ({"train.csv": PLAIN, "test.csv": PLAIN}, {}, "different splits"),
        ({"a.csv": table("id,label,split", "{id},{c},{n}")}, {}, "Write train, val and test there"),
        ({"a.jsonl": b"{}\r\n{"}, {}, "a.jsonl as a table: line 2"),
        ({"a.csv": table("id,y,split", "{id},{c},fit").replace(b"fit", b"test", 3)}, {}, "fit, test"),
        ({"a.jsonl": b""}, {}, "No column of .*a.jsonl"),
        ({"a.csv": table("id,label", "{id},")}, {}, "column label of .* is empty"),
        ({"a.csv": table("id,x,y", "{id},{n},{n}")}, {}, "--label-column one of: x, y"),
        ({"a.csv": one_hot("1", "0").replace(b",0", b",#N/A", 1)}, {}, "but holds '#N/A'"),
        ({"a.json": b"[" * 100_000}, {}, "Cannot read .*a.json"),
        ({"a.csv": PLAIN}, {"layout": "site/site"}, "Only any may be repeated"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(tmp_path, files, options, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, IMAGES | files), **options)


@pytest.mark.parametrize("column", ["label", "patient", "client"])
@pytest.mark.parametrize("slip", ["Cat", "cat.", "cat\0", "\uff43at", "cat\u200b"])
def test_a_slip_of_spelling_makes_no_new_class_group_or_client(tmp_path, column, slip):
    rows = table(f"id,{column},verdict", "{id},cat,{c}").replace(b"cat", slip.encode(), 1)
    with pytest.raises(InputError, match=rf"column {column} has .* and 'cat'\. Spell each one way"):
        load(write(tmp_path, IMAGES | {"a.csv": rows}))


def test_an_accent_that_is_stored_apart_is_no_slip(tmp_path):
    rows = table("id,label", "{id},{c}\xe9").replace("\xe9".encode(), "e\u0301".encode(), 1)
    assert load(write(tmp_path, IMAGES | {"a.csv": rows}))[0].classes == ("a\xe9", "b\xe9", "c\xe9")


def test_tables_that_give_no_labels_leave_class_folders_alone(tmp_path):
    rows = [f"{n:03}.png,who{n // 2}" for n in range(20)]
    files = {"groups.csv": "\n".join(["file,group", *rows]).encode(), "notes.csv": b"a,b\n1,2\n"}
    files["captions.csv"] = "\n".join(["file,text", *(f"{n:03}.png,pet {n}" for n in range(20))]).encode()
    assert load(write(tmp_path, class_files() | files))[0].classes == ("cat", "dog")


def test_rows_of_an_unknown_split_are_left_out(tmp_path):
    rows = table("id,y,set", "{id},{c},train", range(9)) + table("", "{id},{c},external", range(9, 12))
    dataset, notices = load(write(tmp_path, IMAGES | {"a.csv": rows}))
    assert sorted(everything(dataset)) == list(range(9))
    assert "p011.png" in notices


def test_a_heading_with_a_digit_is_still_a_heading(tmp_path):
    rows = "".join(f"p{n:03},{n % 3},P{n // 2}\n" for n in NUMBERS)
    dataset, _ = load(write(tmp_path, IMAGES | {"x.csv": f"md5,label,patient\n{rows}".encode()}))
    assert everything(dataset) == {n: str(n % 3) for n in NUMBERS}


@pytest.mark.parametrize("split", ["test", "val"])
def test_a_split_whose_attributes_happen_to_be_one_hot(tmp_path, split):
    files = {
        "train.csv": table("id,big,red", "{id},1,1", range(10)),
        f"{split}.csv": b"id,big,red\np010,0,1\np011,1,0\n",
    }
    dataset, _ = load(write(tmp_path, IMAGES | files), needs="labels")
    assert dataset.classes == ("big", "red")
    assert (dataset.test if split == "test" else dataset.validation).labels.tolist() == [[0, 1], [1, 0]]


def test_a_row_that_is_flagged_for_no_split_joins_none(tmp_path):
    rows = "".join(f"p{n:03},{TRUTH[n]},{int(n < 6)},{int(6 <= n < 9)}\n" for n in NUMBERS)
    dataset, notices = load(
        write(tmp_path, IMAGES | {"x.csv": f"id,label,is_train,is_test\n{rows}".encode()})
    )
    assert splits(dataset) == [[0, 1, 2, 3, 4, 5], [], [6, 7, 8]]
    assert "p009" in notices


def test_a_column_cannot_move_a_test_files_rows_into_training(tmp_path):
    arrays = {"images": np.stack([flat(n) for n in NUMBERS]), "labels": np.arange(12) % 3}
    np.savez(tmp_path / "train.npz", **arrays)
    np.savez(tmp_path / "test.npz", **arrays, source=["train", "test"] * 6)
    with pytest.raises(InputError, match=r"test\.npz is named as the test split.* source"):
        load(tmp_path)


def test_a_repeated_row_without_a_label_is_no_contradiction(tmp_path):
    files = {"x.csv": table("id,label", "{id},{c}", range(11)) + b"p011,\np011,\n"}
    assert 11 not in everything(load(write(tmp_path, IMAGES | files))[0])
