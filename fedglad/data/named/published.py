"""Finding a published dataset on disk, or downloading it."""

import os
from dataclasses import dataclass
from pathlib import Path

from fedglad.config.data import DataSettings
from fedglad.core.download import download
from fedglad.core.errors import InputError
from fedglad.core.files import cache_folder
from fedglad.data.layout.decision import read_tree
from fedglad.data.source import ROLE_NAMES, Part
from fedglad.data.tree import open_tree
from fedglad.events import Listener

MIRROR_VARIABLE = "FEDGLAD_DATA_MIRROR"


@dataclass(frozen=True)
class Published:
    name: str
    classes: int
    url: str
    """The folder that holds the files."""
    checksums: dict[str, str]
    """The MD5 of each file, by name."""
    folder: str = ""
    """Where the files go under --data-path. These are torchvision's places, so the two share downloads."""
    unpacked: tuple[str, ...] = ()
    """The folders that an archive may have been unpacked to."""

    def read(self, settings: DataSettings, listener: Listener) -> list[Part]:
        path = self.locate(settings, listener)
        parts = read_tree(open_tree(path), settings, listener).parts
        found = len({name for part in parts for name in part.classes})
        if found != self.classes:
            raise InputError(
                f"{path} has {found} classes, and {self.name} has {self.classes}. "
                "Check --data-path, or leave out --dataset to read it as your own data."
            )
        return list(parts)

    def locate(self, settings: DataSettings, listener: Listener) -> Path:
        """The archive or folder that holds the data, after downloading whatever is missing."""
        root = settings.data_path or cache_folder("datasets")
        if root.suffix and not root.is_dir():  # meant as a file, whether or not it is there
            return root
        for name in self.unpacked:
            if (root / name).is_dir():
                return root / name
        for folder in (root / self.folder, root):
            if self._is_unpacked_in(folder):
                return folder
        mirror = os.environ.get(MIRROR_VARIABLE)
        url = f"{mirror.rstrip('/')}/{self.name}" if mirror else self.url
        for name, md5 in self.checksums.items():
            download(f"{url}/{name}", root / self.folder / name, md5, listener)
        return root / self.folder / name if len(self.checksums) == 1 else root / self.folder

    def _is_unpacked_in(self, folder: Path) -> bool:
        present = {_bare(path.name) for path in folder.iterdir()} if folder.is_dir() else set()
        if len(self.checksums) > 1 and present >= set(map(_bare, self.checksums)):
            return True
        return not present.isdisjoint((*ROLE_NAMES, "data-batch-1"))


def _bare(name: str) -> str:
    """A file's name without what varies between copies of a dataset."""
    return name.lower().removesuffix(".gz").removesuffix(".bin").replace(".", "-").replace("_", "-")
