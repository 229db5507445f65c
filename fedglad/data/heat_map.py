"""The picture of a partition."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedglad.core.files import PNG_KIND, atomic_path

MOST_LABELLED = 30
"""Rows or columns beyond which cells are too small for their numbers and names."""

LONGEST_NAME = 24


def save_heat_map(path: Path, counts: np.ndarray, classes: Sequence[str], title: str, kind: str) -> None:
    """Draw a clients × classes table of counts as a PNG."""
    from matplotlib.figure import Figure  # slow to import, and most users of partitions draw nothing

    rows, columns = np.clip(counts.shape, 4, MOST_LABELLED)
    figure = Figure(figsize=(2.2 + 0.55 * columns, 1.8 + 0.32 * rows), layout="constrained")
    axes = figure.subplots()
    cells = axes.imshow(counts, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
    figure.colorbar(cells, label="images")
    axes.set_title(_drawable(title) or "Training images", parse_math=False)
    axes.set(xlabel="class", ylabel="client")
    if len(counts) <= MOST_LABELLED:
        axes.set_yticks(range(len(counts)))
    if len(classes) <= MOST_LABELLED:
        names = [_drawable(name[:LONGEST_NAME]) or f"#{label}" for label, name in enumerate(classes)]
        axes.set_xticks(range(len(names)), names, rotation=35, ha="right", parse_math=False)
    if max(counts.shape) <= MOST_LABELLED:
        for (client, label), count in np.ndenumerate(counts):
            colour = "white" if count > 0.6 * counts.max() else "black"
            axes.text(label, client, str(count), ha="center", va="center", size=8, c=colour, in_layout=False)
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110, metadata={PNG_KIND: kind})


def _drawable(text: str) -> str | None:
    """`text`, unless the font lacks some of its characters and would draw boxes."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    font = get_font(findfont(FontProperties()))
    return text if all(font.get_char_index(ord(character)) for character in text) else None
