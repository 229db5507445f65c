"""Making sense of arrays of images and labels, in the shapes and types that people store them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedglad.data.readers.image_files import MAX_PIXELS
from fedglad.data.source import ArrayImages, Images, Part, Role
from fedglad.errors import InputError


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


def array_part(role: Role, images: Any, labels: Any, names: Sequence[Any] | None, title: str) -> Part:
    pixels = channels_last(as_array(images), title)
    part = labelled_part(role, ArrayImages(title, pixels), labels, names, title)
    if len(part.labels) != len(pixels):
        raise InputError(
            f"{title} has {len(pixels):,} images and {len(part.labels):,} labels. Give one label for each, "
            "with images along the first axis."
        )
    return part


def labelled_part(role: Role, images: Images, labels: Any, names: Sequence[Any] | None, title: str) -> Part:
    """A part from labels that are numbers, one-hot rows or text. Numbers index `names`, if there are any."""
    labels = _one_per_image(as_array(labels), title)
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
    if labels.min() < 0 or labels.max() >= len(names):
        raise InputError(
            f"The labels of {title} run from {labels.min()} to {labels.max()}, but there are {len(names)} "
            "class names. Number the classes from 0."
        )
    classes = [_text(name) for name in names]
    if len(set(classes)) < len(classes):  # ImageNet, for one, has two classes called "crane"
        classes = [f"{name} ({label})" for label, name in enumerate(classes)]
    return Part(role, images, tuple(classes), labels)


def _one_per_image(labels: np.ndarray, title: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (np.count_nonzero(labels, axis=1) == 1).all():
        return labels.argmax(axis=1)
    if labels.ndim != 1 or len(labels) == 0:
        raise InputError(
            f"The labels of {title} have shape {labels.shape} and are not one-hot. Give each image one class."
        )
    return labels


def _text(name: Any) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)
