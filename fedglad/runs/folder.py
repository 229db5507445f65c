"""A run's folder, the names of the files in it, and the place for what no guarantee covers."""

import itertools
import json
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedglad.core.errors import InputError
from fedglad.core.files import SCRATCH_PREFIX, claimed, read_json, write_json, write_text
from fedglad.events import Event, Measurement, Notice

FORMAT = 1
BEST = "best"
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
OUTSIDE = "outside-guarantee"
OLD_NOTES = "training.json"
"""Where release 0.1.0 kept a training's fingerprint and seconds."""
_BUSY = "Wait for that run, or choose another --out."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.ledgers = path / "ledgers"
        self.progress = path / "progress.json"
        """While a run is unfinished, the summary of its last round that has a set."""
        self.report = path / "report.html"
        self.summary = path / "summary.json"
        self._logging = threading.Lock()

    @staticmethod
    @contextmanager
    def claim(out: Path | None, logdir: Path, name: str, resume: bool = False) -> Iterator["RunFolder"]:
        """Hold `out`, or else a new folder in `logdir`. Two processes never hold the same one."""
        if out is None:
            plain = name.rpartition(":")[2]  # a plug-in's colon is illegal on Windows
            out = _new_folder(logdir, f"{plain}-{time.strftime('%Y%m%d-%H%M%S')}")
        folder = RunFolder(out)
        folder.check(resume)
        with claimed(out, _BUSY):
            folder._check_content(resume)
            new = not folder.metrics.exists() and not folder.config.exists()
            folder.metrics.touch()
            if new and folder.outside.is_dir():  # that of a run which was deleted or renamed
                (aside := _new_folder(folder.outside.parent, f"{folder.outside.name}-earlier")).rmdir()
                folder.outside.rename(aside)
            yield folder

    def check(self, resume: bool) -> None:
        """Refuse a folder in which a run can neither start nor, with `resume`, continue."""
        existing = next(place for place in (self.path, *self.path.absolute().parents) if place.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file, so it cannot hold a run. Choose another --out.")
        if self.metrics.is_file():
            with claimed(self.path, _BUSY):
                pass
        if self.path.exists():
            self._check_content(resume)

    @property
    def outside(self) -> Path:
        """For what tells of the data without noise: beside any run, or sweep, that holds this folder."""
        real = self.path.resolve()
        for folder in (real, *real.parents):
            run = RunFolder(folder)
            if run._is_ours() and (folder == real or run.config.is_file()):
                if folder.parent.name == "cells" and ((sweep := folder.parents[1]) / "grid.toml").is_file():
                    return sweep.parent / f"{sweep.name}.{OUTSIDE}" / folder.name
                return folder.parent / f"{folder.name}.{OUTSIDE}"
        return real / OUTSIDE

    def make_outside(self) -> Path:
        """`outside`, open to its owner alone. It takes over the folder that release 0.1.0 kept inside."""
        outside, inside = self.outside, self.path.resolve() / OUTSIDE
        try:
            outside.mkdir(0o700, parents=True, exist_ok=True)
            outside.chmod(0o700)
        except (FileExistsError, PermissionError) as error:
            raise InputError(
                f"Cannot keep {outside} for what no privacy guarantee covers: {error.strerror}. "
                "Put the run in a folder of your own, with nothing of that name beside it."
            ) from None
        if inside != outside and inside.is_dir():
            shutil.copytree(inside, outside, dirs_exist_ok=True)
            outside.chmod(0o700)  # copying took over the old folder's mode
            shutil.rmtree(inside)
        return outside

    def place(self, name: str, private: bool) -> Path:
        """Of a file that tells of the data without any noise."""
        if (former := self.path / OUTSIDE / name).exists():
            return former
        return (self.outside if private else self.path) / name

    def find(self, name: str) -> Path:
        """Such a file, whether or not the run is private."""
        return self.place(name, private=not (self.path / name).is_file())

    def log(self, event: Event, outside: bool = False) -> None:
        """A listener that appends notices and measurements to metrics.jsonl, or to its `outside` twin."""
        if isinstance(event, Measurement):
            line = {"event": event.name, **event.values}
        elif isinstance(event, Notice):
            line = {"event": "notice", **asdict(event)}
        else:
            return
        path = self.outside / "full-metrics.jsonl" if outside else self.metrics
        with self._logging, path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT} | line) + "\n")

    def rewind_log(self, unit: str, first: float) -> None:
        """Drop torn lines, and the measurements from this round or step on, since they will be made again."""
        kept, stale = [], False
        for event in self._events():
            stale |= isinstance(position := event.get(unit), int) and position >= first
            if not stale or event["event"] == "notice":
                kept.append(json.dumps(event) + "\n")
        write_text(self.metrics, "".join(kept))

    def measurements(self, name: str) -> list[dict[str, Any]]:
        return [event for event in self._events() if event["event"] == name]

    def remove_scratch(self) -> None:
        """Delete what a killed process was writing."""
        for scratch in self.path.rglob(f"{SCRATCH_PREFIX}*"):
            if scratch.is_file():
                scratch.unlink()

    def write_seconds(self, seconds: dict[str, float], private: bool) -> None:
        write_json(self.place("seconds.json", private), {"format": FORMAT, "seconds": seconds})

    def read_seconds(self, kinds: Collection[str] = ("rounds", "evaluation")) -> dict[str, float]:
        """The time spent on each kind of work, over the run and its resumes. It is 0 where unknown."""
        path = next(filter(Path.is_file, map(self.find, ("seconds.json", OLD_NOTES))), self.path)
        try:
            seconds = read_json(path, FORMAT)["seconds"]
            return {work: float(seconds[work]) for work in kinds}
        except (ValueError, LookupError, TypeError):
            return dict.fromkeys(kinds, 0.0)

    def write_fingerprints(self, data: dict[str, str], threads: int, private: bool) -> None:
        content = {"format": FORMAT, "data": data, "threads": threads}
        write_json(self.place("fingerprints.json", private), content)

    def read_fingerprints(self) -> dict[str, Any]:
        """Empty if they are gone, as from a private run's folder that was shared."""
        if (path := self.find("fingerprints.json")).is_file():
            return {"data": {}} | read_json(path, FORMAT)
        if (path := self.find(OLD_NOTES)).is_file():
            return {"data": {"training data": read_json(path, FORMAT).get("fingerprint")}}
        return {}

    def write_summary(self, summary: dict[str, Any], full: dict[str, Any] | None = None) -> None:
        """`full` also has the figures that a private run must leave out."""
        if full is not None and full != summary:
            write_json(self.full_summary, full)
        write_json(self.summary, summary)
        self.progress.unlink(missing_ok=True)

    @property
    def full_summary(self) -> Path:
        return self.outside / "full-summary.json"

    def read_full_summary(self) -> dict[str, Any]:
        """For its owner's eyes: it may hold figures that no guarantee covers."""
        return read_json(self.full_summary, FORMAT) if self.full_summary.is_file() else self.read_summary()

    def read_result(self) -> dict[str, Any]:
        """The summary or, of a run that never finished, as much of one as describes its last set."""
        stopped = not self.summary.is_file() and self.progress.is_file()
        return read_json(self.progress, FORMAT) if stopped else self.read_summary()

    def read_summary(self) -> dict[str, Any]:
        if self.summary.is_file():
            return read_json(self.summary, FORMAT)
        if self.config.is_file():
            raise InputError(f"{self.path} did not finish: it has no summary.json. Finish it with --resume.")
        raise InputError(
            f"{self.path} is not a run's folder: it has no summary.json. Give the folder of a finished run."
        )

    def _events(self) -> Iterator[dict[str, Any]]:
        for line in self.metrics.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            with suppress(ValueError, RecursionError):  # a line may be torn
                if isinstance(event := json.loads(line), dict) and "event" in event:
                    yield event

    def _is_ours(self) -> bool:
        """Other tools write a metrics.jsonl and a config.toml too."""
        return _may_start(self.metrics, b'{"format":') or (
            _may_start(self.config, b"format = ") and self.checkpoints.is_dir()
        )

    def _check_content(self, resume: bool) -> None:
        if not content_of(self.path):
            return
        if not self._is_ours():
            remedy = "Choose another --out, or delete it"
        elif not resume:
            remedy = "Choose another --out, or continue with --resume"
        elif self.config.is_file() or not (self.checkpoints.exists() or self.summary.exists()):
            return
        else:
            remedy = "To continue it, restore its config.toml"
        raise InputError(f"{self.path} is not empty, and a run never overwrites. {remedy}.")


def content_of(folder: Path) -> set[str]:
    """The names in a folder, but for its lock and what file managers leave."""
    return {entry.name for entry in folder.iterdir()} - LITTER - {".lock"}


def _may_start(path: Path, start: bytes) -> bool:
    """Whether a file starts so, as far as it has been written."""
    try:
        with path.open("rb") as file:
            return start.startswith(file.read(len(start)))
    except OSError:
        return False


def _new_folder(parent: Path, stem: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        with suppress(FileExistsError):
            (path := parent / (stem if attempt == 1 else f"{stem}-{attempt}")).mkdir()
            break
    return path


def round_tag(number: int) -> str:
    return f"{number:05d}"
