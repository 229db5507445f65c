"""Making sense of arrays of images and labels, in the shapes and types that people store them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedglad.core.errors import InputError
from fedglad.data.readers.image_files import MAX_PIXELS
from fedglad.data.source import ArrayImages, Images, Part, Role

NO_LABEL = -1


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError):  # ragged; an array of objects is refused where it is used
        return np.array(None)


def channels_last(images: np.ndarray, title: str) -> np.ndarray:
    """N×H×W×C, from that, N×C×H×W or N×H×W."""
    if images.dtype.kind not in "buif":
        raise InputError(f"{title} holds {images.dtype} values. Images must be arrays of numbers.")
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and shape[1] < shape[3]:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] > 4 or images.size == 0:
        raise InputError(
            f"{title} has shape {shape}. Reshape it to N×H×W, N×H×W×C or N×C×H×W, "
            "with at least one image and up to 4 channels."
        )
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise InputError(f"{title} has images above the limit of {MAX_PIXELS:,} pixels. Reduce them first.")
    return images


def array_part(
    role: Role, images: Any, labels: Any, names: Sequence[Any] | None, title: str, multi_label: bool = False
) -> Part:
    pixels = channels_last(as_array(images), title)
    part = labelled_part(role, ArrayImages(title, pixels), labels, names, title, multi_label)
    if len(part.labels) != len(pixels):
        raise InputError(
            f"{title} has {len(pixels):,} images and {len(part.labels):,} labels. Give one label for each, "
            "with images along the first axis."
        )
    return part


def labelled_part(
    role: Role,
    images: Images,
    labels: Any,
    names: Sequence[Any] | None,
    title: str,
    multi_label: bool = False,
) -> Part:
    """A part from labels that are numbers, text or rows of flags. Numbers index `names`, if there are any.

    One-hot rows are classes, unless other splits show the data to be `multi_label`.
    """
    labels = as_array(labels)
    if are_attributes(labels) or (multi_label and _are_flags(labels)):
        return Part(role, images, _attribute_names(names, labels.shape[1], title), labels > 0)
    labels = _one_per_image(labels, title)
    if labels.dtype.kind == "f" and np.isnan(labels).all():
        labels = np.full(len(labels), NO_LABEL)
    if labels.dtype.kind in "US":
        return Part.of_names(role, images, [_text(label) for label in labels.tolist()])
    if (
        labels.dtype.kind not in "buif"
        or not (np.isfinite(labels) & (labels == np.trunc(labels + 0.0))).all()
    ):
        raise InputError(
            f"The labels of {title} are not all whole numbers or all text. Give each image a class."
        )
    labels = labels.astype(np.int64)
    if names is None:
        values, places = np.unique(labels, return_inverse=True)
        return Part(role, images, tuple(map(str, values)), places)
    if labels.min() < NO_LABEL or labels.max() >= len(names):
        raise InputError(
            f"The labels of {title} run from {labels.min()} to {labels.max()}, but there are {len(names)} "
            "class names. Number the classes from 0."
        )
    classes = [_text(name) for name in names]
    if len(set(classes)) < len(classes):  # ImageNet, for one, has two classes called "crane"
        classes = [f"{name} ({label})" for label, name in enumerate(classes)]
    if labels.min() == NO_LABEL:
        classes, labels = [*classes, ""], np.where(labels == NO_LABEL, len(classes), labels)
    return Part(role, images, tuple(classes), labels)


def are_attributes(labels: np.ndarray) -> bool:
    return _are_flags(labels) and bool(((labels > 0).sum(axis=1) != 1).any())


def _are_flags(labels: np.ndarray) -> bool:
    """Rows of 0 and 1 or, as CelebA has them, of −1 and 1."""
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "buif" or len(labels) == 0:
        return False
    return any(np.isin(labels, (absent, 1)).all() for absent in (0, -1))


def _attribute_names(names: Sequence[Any] | None, count: int, title: str) -> tuple[str, ...]:
    texts = tuple(map(_text, range(count) if names is None else names))
    if not len(set(texts)) == len(texts) == count:
        raise InputError(
            f"The labels of {title} have {count} columns, and there are {len(set(texts))} different names. "
            "Give each column one."
        )
    return texts


def _one_per_image(labels: np.ndarray, title: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if _are_flags(labels):
        return labels.argmax(axis=1)
    if labels.ndim != 1 or len(labels) == 0:
        raise InputError(
            f"The labels of {title} have shape {labels.shape} and are not rows of 0 and 1. "
            "Give each image one class, or such a row of attributes."
        )
    return labels


def _text(name: Any) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)
