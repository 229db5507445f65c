"""What every public function returns."""

import base64
import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

Table = list[dict[str, Any]]

MOST_ROWS = 30
"""A notebook shows the last ones."""


class Classifier(nn.Module):
    """A trained network behind its normalisation. It takes N×C×H×W images, 0 black and 1 white."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network.cpu()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.std)


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """What a command made. In a notebook it shows its pictures and tables."""

    summary: dict[str, Any]
    """Plain JSON values. Of a run, the content of summary.json."""
    folder: Path
    """Where the command wrote."""
    classes: list[str] = field(default_factory=list)
    """The name of each label."""
    tables: dict[str, Table] = field(default_factory=dict)
    """Each is a list of rows, as `pandas.DataFrame` takes it."""
    files: list[Path] = field(default_factory=list)
    """The main ones that were written."""
    model: Classifier | None = None
    """The global model, or the classifier that was trained. It is on the CPU."""
    images: Tensor = field(default_factory=lambda: torch.empty(0))
    """The set that was evaluated and that `export` writes: float32, N×C×H×W, 0 black and 1 white."""
    labels: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))

    def __fspath__(self) -> str:
        """So that a result can be given wherever its folder can."""
        return str(self.folder)

    def __repr__(self) -> str:
        return f"<Result in {self.folder}: {len(self.images):,} images, tables {list(self.tables)}>"

    def _repr_html_(self) -> str:
        pictures = [
            base64.b64encode(path.read_bytes()).decode() for path in self.files if path.suffix == ".png"
        ]
        parts = [f'<img src="data:image/png;base64,{picture}">' for picture in pictures]
        for name, rows in self.tables.items():
            parts.append(f"<h4>{name}</h4>" + tabulate(rows[-MOST_ROWS:], "keys", "html", floatfmt=".4g"))
        return "\n".join(parts) or f"<pre>{html.escape(repr(self))}</pre>"


def existing(folder: Path, *names: str) -> list[Path]:
    return [path for name in names if (path := folder / name).is_file()]
