"""Small datasets in each format, written without the code under test."""

import gzip
import io
import pickle
import struct
import zlib

import numpy as np
from PIL import Image

from fedglad.config.data import DataSettings
from fedglad.data.loading import load_dataset
from fedglad.data.readers.python import PythonData
from fedglad.events import Notice


def load(path=None, datasets=None, needs="classes", private=False, summary=False, **options):
    """The dataset, and its notices as one text. The `summary` of the data is left out unless asked for."""
    events = []
    if datasets is not None and not isinstance(datasets, PythonData):
        datasets = PythonData(datasets)
    dataset = load_dataset(
        DataSettings.resolve({"data_path": path, **options}), events.append, datasets, needs, private
    )
    notices = [event.text for event in events if isinstance(event, Notice)]
    return dataset, "\n".join(text for text in notices if summary or not text.startswith("Read "))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def flat(level, side=32):
    """A grey image whose level identifies it."""
    return np.full((side, side), level, np.uint8)


def levels(split):
    return split.images[:, 0, 16, 16].tolist()


def class_names(dataset, split):
    return [dataset.classes[label] for label in split.labels]


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, kind, **options)
    return buffer.getvalue()


def write(folder, files):
    """Files from bytes, or from images, which become PNG."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else encode(content))
    return folder


def class_files(prefix="", count=10, classes=("cat", "dog"), first=0):
    """`count` images of each class, with levels that count up from `first`."""
    return {
        f"{prefix}{name}/{level:03}.png": flat(level)
        for place, name in enumerate(classes)
        for level in range(first + place * count, first + (place + 1) * count)
    }


def pictures(folder, count=10, first=0):
    """Images in one folder, with levels that count up from `first`."""
    return {f"{folder}/p{level:03}.png".lstrip("/"): flat(level) for level in range(first, first + count)}


def splits(dataset):
    """The levels in the training, validation and test split."""
    return [sorted(levels(x)) if x else [] for x in (dataset.train, dataset.validation, dataset.test)]


def everything(dataset):
    """From each image's level to its class."""
    parts = filter(None, (dataset.train, dataset.validation, dataset.test))
    return {
        level: name for x in parts for level, name in zip(levels(x), class_names(dataset, x), strict=True)
    }


def png(width, height, depth, colour_type, rows):
    """A PNG of kinds that Pillow cannot write."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def idx_files(images, labels):
    """The same images as the training and the test split."""
    return {
        f"{split}-{kind}-ubyte.gz": gzip.compress(idx(array), mtime=0)
        for split in ("train", "t10k")
        for kind, array in (("images-idx3", images), ("labels-idx1", labels.astype(np.uint8)))
    }


def python2_batch(rows, labels, key=b"labels", by_columns=False):
    """A CIFAR batch with the opcodes that Python 2 wrote."""

    def text(content):
        return b"T" + struct.pack("<I", len(content)) + content

    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\0K\1\x87R(K\3"
        + text(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    )
    shape = struct.pack("<cHcHc", b"M", rows.shape[0], b"M", rows.shape[1], b"\x86")
    raw = (b"\x88" if by_columns else b"\x89") + text(rows.tobytes("F" if by_columns else "C"))
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    array += b"(K\1" + shape + dtype + raw + b"tb"
    listed = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\2}(" + text(b"data") + array + text(key) + listed + b"u."


def cifar10_files(images, labels, folder="", by_columns=False):
    """The Python version, from 6 equal batches of N×3×32×32 images, of which the last is for testing."""
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    batches = zip(names, np.split(images.reshape(len(images), -1), 6), np.split(labels, 6), strict=True)
    files = {folder + name: python2_batch(rows, part, by_columns=by_columns) for name, rows, part in batches}
    return files | {f"{folder}batches.meta": pickle.dumps({b"label_names": [b"c%d" % n for n in range(10)]})}
