"""A run's folder, and the names of the files in it."""

import itertools
import json
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from fedglad.errors import InputError
from fedglad.events import Event, Measurement, Notice
from fedglad.files import read_json, write_json, write_text

FORMAT = 1
BEST = "best"
LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


class RunFolder:
    """As a context manager, it releases the claim that `create` made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.ledgers = path / "ledgers"
        self.outside = path / "outside-guarantee"
        self.report = path / "report.html"
        self.summary = path / "summary.json"
        self._lock = FileLock(path / ".lock", thread_local=False)  # the system frees it if we are killed
        self._logging = threading.Lock()

    @staticmethod
    def create(out: Path | None, logdir: Path, name: str, resume: bool = False) -> "RunFolder":
        """Claim `out`, or else a new folder in `logdir`. Two processes never hold the same one."""
        if out is None:
            plain = name.rpartition(":")[2]  # a plug-in's colon is illegal on Windows
            out = _new_folder(logdir, f"{plain}-{time.strftime('%Y%m%d-%H%M%S')}")
        folder = RunFolder(out)
        folder.check(resume)
        out.mkdir(parents=True, exist_ok=True)
        folder._claim()
        try:
            folder._check_content(resume)
            folder.metrics.touch()
        except BaseException:
            folder._lock.release()
            raise
        return folder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def check(self, resume: bool) -> None:
        """Refuse a folder in which a run can neither start nor, with `resume`, continue."""
        existing = next(place for place in (self.path, *self.path.absolute().parents) if place.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file, so it cannot hold a run. Choose another --out.")
        if self.metrics.is_file():
            self._claim()
            self._lock.release()
        if self.path.exists():
            self._check_content(resume)

    def place(self, name: str, private: bool) -> Path:
        """Of a file that tells of the clients' data without any noise."""
        return (self.outside if private else self.path) / name

    @property
    def partition(self) -> Path:
        return self._found("partition.json")

    def log(self, event: Event) -> None:
        """A listener that appends notices and measurements to metrics.jsonl."""
        if isinstance(event, Measurement):
            line = {"event": event.name, **event.values}
        elif isinstance(event, Notice):
            line = {"event": "notice", **asdict(event)}
        else:
            return
        with self._logging, self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT} | line) + "\n")

    def rewind_log(self, round: int) -> None:
        """Drop torn lines, and the measurements from this round's on, since they will be made again."""
        kept, stale = [], False
        for line in self.metrics.read_text(encoding="utf-8", errors="replace").splitlines():
            try:
                event = json.loads(line)
                stale |= event["event"] == "round" and event["round"] >= round
            except (ValueError, LookupError, TypeError, RecursionError):
                continue
            if not stale or event["event"] == "notice":
                kept.append(line + "\n")
        write_text(self.metrics, "".join(kept))

    def remove_scratch(self) -> None:
        """Delete what a killed process was writing."""
        for scratch in self.path.rglob(".partial-*"):
            if scratch.is_file():
                scratch.unlink()

    def write_seconds(self, seconds: dict[str, float], private: bool) -> None:
        write_json(self.place("seconds.json", private), {"format": FORMAT, "seconds": seconds})

    def read_seconds(self) -> dict[str, float]:
        """The time spent on "rounds" and on "evaluation", over all sittings. It is 0 where unknown."""
        try:
            seconds = read_json(self._found("seconds.json"), FORMAT)["seconds"]
            return {work: float(seconds[work]) for work in ("rounds", "evaluation")}
        except (ValueError, LookupError, TypeError):
            return {"rounds": 0.0, "evaluation": 0.0}

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary, summary)

    def read_summary(self) -> dict[str, Any]:
        if self.summary.is_file():
            return read_json(self.summary, FORMAT)
        if self.config.is_file():
            raise InputError(f"{self.path} did not finish: it has no summary.json. Finish it with --resume.")
        raise InputError(
            f"{self.path} is not a run's folder: it has no summary.json. Give the folder of a finished run."
        )

    def _found(self, name: str) -> Path:
        return self.place(name, private=(self.outside / name).is_file())

    def _claim(self) -> None:
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another process is running in {self.path}. Wait for it, or choose another --out."
            ) from None

    def _check_content(self, resume: bool) -> None:
        if not {entry.name for entry in self.path.iterdir()} - LITTER - {".lock"}:
            return
        if not self.metrics.is_file() and not (self.config.is_file() and self.checkpoints.is_dir()):
            remedy = "Choose another --out, or delete it"
        elif not resume:
            verb = "extend it with --resume --rounds N" if self.summary.exists() else "continue with --resume"
            remedy = f"Choose another --out, or {verb}"
        elif self.config.is_file() or not (self.checkpoints.exists() or self.summary.exists()):
            return
        else:
            remedy = "To continue it, restore its config.toml"
        raise InputError(f"{self.path} is not empty, and a run never overwrites. {remedy}.")


def _new_folder(parent: Path, stem: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def round_tag(number: int) -> str:
    return f"{number:05d}"
