"""A run's images as small PNGs that lie within the page."""

import base64
import io
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from fedglad.runs.grids import contact_sheet, spread_evenly
from fedglad.runs.report.records import RunRecord
from fedglad.runs.sets import SetStore
from fedglad.training.examples import ImageSet, Normalisation

MOST_CLASSES, MOST_IN_CLASS, REAL_IN_CLASS = 30, 10, 5
MOST_CLIENTS, MOST_ROUNDS, MOST_IN_ROW = 20, 5, 20
LARGEST_SIDE = 128
"""Larger images are reduced to this. From this size on, half as many fill a strip."""


@dataclass(frozen=True)
class Strip:
    """Some of the images of a class or a client, side by side."""

    uri: str
    shown: int
    count: int
    fill: float
    """Its share of a full strip's width."""


@dataclass(frozen=True)
class Galleries:
    by_class: dict[int, Strip]
    """Of the best set."""
    real: dict[int, Strip]
    """Training images of the same classes, if the run kept any."""
    classes: int
    """How many have images, shown or not."""
    by_client: dict[int, dict[int, Strip]]
    """What each client made in each of `rounds`. The server counts as client -1."""
    clients: int
    rounds: list[int]

    @staticmethod
    def of(run: RunRecord) -> "Galleries":
        store, best = SetStore(run.path), run.summary["synthetic_set"]["best_round"]
        normalisation = Normalisation(run.summary["data"]["mean"], run.summary["data"]["std"])

        def by_class(found: ImageSet | None, most: int) -> dict[int, Strip]:
            if found is None:
                return {}
            labels = found.labels.unique().tolist()[:MOST_CLASSES]
            return {
                label: _strip(found.images[found.labels == label], normalisation, most) for label in labels
            }

        images = store.load(best).images
        own, real = by_class(images, MOST_IN_CLASS), by_class(store.real(), REAL_IN_CLASS)
        making = [number for number in store.making_rounds() if number <= run.summary["rounds"]]
        rounds = _some_rounds(making, run.summary["synthetic_set"]["rounds"][-1])
        cells: dict[int, dict[int, Strip]] = {}
        for number in rounds:
            for origin, part in store.load(number).parts.items():
                if origin.round == number:
                    row = cells.setdefault(origin.client, {})
                    if origin.client in sorted(cells)[:MOST_CLIENTS]:
                        row[number] = _strip(part.images, normalisation, MOST_IN_ROW // len(rounds))
        shown = {client: cells[client] for client in sorted(cells)[:MOST_CLIENTS]}
        return Galleries(own, real, len(images.labels.unique()), shown, len(cells), rounds)


def heat_map(counts: list[list[int]]) -> str:
    """A pixel for each client and class, for a table that is too large to print."""
    table = np.array(counts, dtype=float)
    levels = Image.fromarray((255 * table / max(table.max(), 1)).round().astype(np.uint8))
    return _uri(ImageOps.colorize(levels, "white", "#1d5fb4"))


def _some_rounds(rounds: list[int], best: int) -> list[int]:
    """Evenly spaced from the first to the last, with the best in place of the nearest."""
    places = np.linspace(0, len(rounds) - 1, min(len(rounds), MOST_ROUNDS)).round().astype(int)
    chosen = {rounds[place] for place in places}
    return sorted(chosen - {min(chosen, key=lambda number: abs(number - best))} | {best})


def _strip(images: Tensor, normalisation: Normalisation, most: int) -> Strip:
    room = most / 2 if images.shape[2] >= LARGEST_SIDE else most
    pixels = normalisation.undo(images[spread_evenly(len(images), int(room))])
    if pixels.shape[2] > LARGEST_SIDE:
        pixels = F.interpolate(pixels, size=LARGEST_SIDE, mode="area")
    sheet, gaps = (contact_sheet(cells, len(pixels), gap=1) for cells in (pixels, 0 * pixels[:, :1]))
    sheet.putalpha(ImageOps.invert(gaps))  # the page shows through, in either theme
    return Strip(_uri(sheet), len(pixels), len(images), len(pixels) / room)


def _uri(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), format="PNG")
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
