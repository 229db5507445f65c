import io
import re
import zipfile

import numpy as np
import pytest

from fedglad.core.errors import InputError
from fedglad.data.readers import celeba
from tests.fedglad.data.making import encode, flat, levels, load, noise, write

NUMBERS = range(1, 13)
NAMES = ("5_o_Clock_Shadow", "Smiling", "Young")
IMAGES = {f"{n:06}.jpg": encode(flat(20 * n), "JPEG") for n in NUMBERS}


def row(number):
    return [number >> bit & 1 for bit in range(3)]


ROWS = [[f"{n:06}.jpg", *(f"{2 * flag - 1:2}" for flag in row(n))] for n in NUMBERS]
SPLITS = [[f"{n:06}.jpg", str((n > 8) + (n > 10))] for n in NUMBERS]


def text(rows, gap=" ", end="\n", encoding="utf-8"):
    return "".join(gap.join(cells) + end for cells in rows).encode(encoding)


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


ATTRIBUTES = {"list_attr_celeba.txt": text([["12"], [*NAMES, ""], *ROWS], end="\r\n")}
PARTITION = {"list_eval_partition.txt": text(SPLITS)}
FOLDER = under("img_align_celeba", IMAGES)
ZIP = {"img_align_celeba.zip": zipped(FOLDER)}
PLAIN = FOLDER | ATTRIBUTES | PARTITION
AUTHORS = under("Img", ZIP) | under("Anno", ATTRIBUTES) | under("Eval", PARTITION)
AUTHORS |= under("Img/img_celeba", dict.fromkeys(IMAGES, flat(0)))
KAGGLE = under("img_align_celeba", FOLDER) | {
    "list_attr_celeba.csv": text([["image_id", *NAMES], *ROWS], ","),
    "list_eval_partition.csv": text([["image_id", "partition"], *SPLITS], ","),
}
CSVS = ("list_attr_celeba.csv", "list_eval_partition.csv")
RESAVED = under("IMG_ALIGN_CELEBA_PNG", {f"{n:06}.PNG": flat(20 * n) for n in NUMBERS}) | {
    "List_Attr_CelebA.CSV": text(
        [["", '"image_id"', *NAMES], *([str(n), *cells] for n, cells in enumerate(ROWS[::-1])), [""] * 5],
        ";",
        encoding="utf-8-sig",
    ),
    "list_eval_partition.txt": text([*SPLITS, []], "\t", "\r"),
    "._list_attr_celeba.txt": b"litter",
}


@pytest.mark.parametrize(
    ("files", "path"),
    [
        *((PLAIN, path) for path in ("", "img_align_celeba", "list_attr_celeba.txt")),
        *((AUTHORS, path) for path in ("", "Img/img_align_celeba.zip")),
        (under("celeba", dict([*FOLDER.items()][:5]) | ZIP | ATTRIBUTES | PARTITION), ""),
        *((KAGGLE, path) for path in ("", "img_align_celeba/img_align_celeba")),
        ({"archive.zip": zipped(KAGGLE)}, "archive.zip"),
        (RESAVED, ""),
        (PLAIN | {"list_attr_celeba.txt": text([["File_Name", *NAMES], *ROWS])}, ""),
        (KAGGLE | {"list_attr_celeba.csv": text([["who is it", *NAMES], *ROWS], ",")}, ""),
        (KAGGLE | {name: re.sub(rb"(?<=[, -]\d)(?=[,\n])", b".0", KAGGLE[name]) for name in CSVS}, ""),
        (
            {f"part{n % 2}/{name}": x for n, (name, x) in enumerate(IMAGES.items())} | ATTRIBUTES | PARTITION,
            "",
        ),
    ],
)
@pytest.mark.parametrize("name", [None, "celeba"])
def test_every_layout_of_celeba_reads_alike(tmp_path, files, path, name):
    dataset, notices = load(write(tmp_path, files) / path, needs="labels", dataset=name)
    assert (dataset.name, dataset.classes, dataset.train.images.shape[2], notices) == (
        "CelebA",
        NAMES,
        64,
        "",
    )
    splits = dataset.train, dataset.validation, dataset.test
    for split, numbers in zip(splits, (range(1, 9), (9, 10), (11, 12)), strict=True):
        assert levels(split) == [20 * n for n in numbers]
        assert split.labels.tolist() == list(map(row, numbers))


def test_missing_and_unlisted_images_are_named_and_the_rest_keep_their_labels(tmp_path):
    files = PLAIN | {"img_align_celeba/extra.jpg": IMAGES["000001.jpg"], "img_align_celeba/000003.jpg": b""}
    del files["img_align_celeba/000002.jpg"]
    dataset, notices = load(write(tmp_path, files), needs="labels")
    assert dataset.train.labels.tolist() == [row(level // 20) for level in levels(dataset.train)]
    assert len(dataset.train) == 6
    assert all(name in notices for name in ("1 of the 12 images", "000002", "000003.jpg", "extra.jpg"))


def test_without_the_partition_splits_are_made_or_follow_the_published_numbers(tmp_path, monkeypatch):
    dataset, notices = load(write(tmp_path, FOLDER | ATTRIBUTES), needs="labels")
    assert "not the published ones" in notices
    assert levels(load(tmp_path, attribute="young")[0].test) == levels(dataset.test)
    monkeypatch.setattr(celeba, "SPLIT_ENDS", (8, 10, 12))
    dataset, _ = load(tmp_path, needs="labels")
    assert (levels(dataset.validation), levels(dataset.test)) == ([180, 200], [220, 240])


def attributes(*rows):
    return PLAIN | {"list_attr_celeba.txt": text(rows)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FOLDER, "has no list_attr_celeba.txt"),
        (ATTRIBUTES, "none of the images"),
        (ATTRIBUTES | {"img_align_celeba_png.7z.001": b""}, "Unpack the archive"),
        (ATTRIBUTES | {"img_align_celeba.zip": b"<html>Quota exceeded"}, "damaged or incomplete"),
        (attributes(), "none of the images"),
        (attributes(*ROWS), "lacks the line of attributes' names"),
        (attributes(NAMES[:2], *ROWS), "has too few"),
        (attributes(("Bald", "Big Nose", "Young"), *ROWS), "Write _ for a blank"),
        (attributes(("image_id", "Bald", "Big Nose", "Young"), *ROWS), "column Young holds ''"),
        (attributes(NAMES, *ROWS[:5], ROWS[5][:2]), "cut short"),
        (attributes(NAMES, *ROWS, ROWS[0]), "000001.jpg a second time"),
        (attributes(NAMES, ["000001.jpg", "1", "yes", "1"]), "Smiling holds 'yes'"),
        (attributes(("a", "b", "a"), *ROWS), "names a twice"),
        (PLAIN | {"list_eval_partition.txt": text(SPLITS[:-1])}, "no split for .*000012"),
    ],
)
def test_a_broken_copy_is_refused_with_its_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, files), needs="labels", dataset="CelebA")


def test_one_attribute_can_be_the_class(tmp_path):
    dataset, _ = load(write(tmp_path, PLAIN), attribute=" 5 o clock-shadow")
    assert (dataset.classes, dataset.multi_label) == (("not 5_o_Clock_Shadow", "5_o_Clock_Shadow"), False)
    assert dataset.train.labels.tolist() == [1, 0] * 4
    with pytest.raises(InputError, match="Did you mean Smiling"):
        load(tmp_path, attribute="Smilng")


@pytest.mark.parametrize("stored", [lambda x: x, lambda x: x > 0, lambda x: 2.0 * x - 1])
def test_rows_of_flags_are_attributes_even_where_one_split_looks_one_hot(tmp_path, stored):
    train, test = np.array([row(n) for n in range(8)]), np.eye(3, dtype=int)
    images = noise(8, 32, 32)
    np.savez(
        path := tmp_path / "a.npz",
        x_train=images,
        y_train=stored(train),
        x_test=images[:3],
        y_test=stored(test),
    )
    dataset, _ = load(path, needs="labels")
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == (train.tolist(), test.tolist())
    assert dataset.classes == ("0", "1", "2")


def test_splits_with_other_attributes_are_refused(tmp_path):
    images = noise(4, 32, 32)
    np.savez(
        tmp_path / "a.npz", x_train=images, y_train=np.ones((4, 3)), x_test=images, y_test=np.ones((4, 2))
    )
    with pytest.raises(InputError, match="differ in their attributes"):
        load(tmp_path / "a.npz", needs="labels")


def test_loose_images_serve_where_no_labels_are_needed(tmp_path):
    write(tmp_path, {"train/1.png": flat(1), "train/2.png": flat(2), "Test/3.png": flat(3)})
    dataset, _ = load(tmp_path, needs="images")
    assert (levels(dataset.train), levels(dataset.test), len(dataset.classes)) == ([1, 2], [3], 1)
    with pytest.raises(InputError, match="not in class folders"):
        load(tmp_path, needs="labels")
