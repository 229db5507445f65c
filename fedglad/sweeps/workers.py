"""Run each cell in a process of its own, so that no crash or kill of one touches the others."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from fedglad.config.distill import DistillSettings
from fedglad.core.errors import FedgladError, RunError
from fedglad.data.readers.python import PythonData
from fedglad.events import Event, Measurement, Notice
from fedglad.runs.distill.launch import launch
from fedglad.runs.hardware import GB, choose_device, memory_budget
from fedglad.sweeps.cells import Cell
from fedglad.sweeps.folder import SweepFolder
from fedglad.sweeps.sources import source_digest

_CELL_BYTES = 1.5 * GB  # of the memory budget, which is half the machine's
_LONGEST_MESSAGE = 1000  # fits a pipe's buffer, so that a worker can end before it is read


@dataclass(frozen=True)
class Slot:
    """Room for one cell at a time."""

    device: str
    threads: int
    sharers: int
    """How many slots its device has."""


def choose_slots(devices: Sequence[str], parallel: int | None, cells: int) -> list[Slot]:
    """By default a cell on each GPU or, on a CPU, as many as its cores and memory take."""
    if list(devices) in ([], ["auto"]) and torch.cuda.is_available():
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [str(choose_device(str(name))) for name in devices or ["auto"]]
    threads = torch.get_num_threads()
    if parallel is None and devices == ["cpu"]:
        parallel = min(threads, int(memory_budget(DistillSettings(), torch.device("cpu")) // _CELL_BYTES))
    count = max(min(parallel or len(devices), cells), 1)
    places = [devices[index % len(devices)] for index in range(count)]
    return [Slot(device, max(threads // count, 1), places.count(device)) for device in places]


def run_cells(
    cells: Sequence[Cell], slots: Sequence[Slot], folder: SweepFolder, data: PythonData | None = None
) -> Generator[tuple[Cell, str | None], None, None]:
    """Yield each cell as it ends, with the reason if it failed. Closing this ends the workers."""
    context = _context(slots)
    pickled = pickle.dumps(data)  # or torch would move it to shared memory, of which containers have little
    waiting, free = deque(cells), deque(slots)
    running: dict[Any, tuple[Any, Connection, Cell, Slot]] = {}
    try:
        while waiting or running:
            while waiting and free:
                cell, slot = waiting.popleft(), free.popleft()
                inbox, outbox = context.Pipe(duplex=False)
                worker = context.Process(
                    target=_work, args=(cell, pickled, slot, folder.run(cell), folder.log(cell), outbox)
                )
                worker.start()
                running[worker.sentinel] = worker, inbox, cell, slot
                outbox.close()
            for sentinel in wait(list(running)):
                worker, inbox, cell, slot = running.pop(sentinel)
                worker.join()
                free.append(slot)
                with inbox:
                    yield cell, None if folder.summary(cell) else _reason(inbox, worker.exitcode)
    finally:
        for worker, *_ in running.values():
            worker.kill()  # a run can be resumed from wherever it is killed
        for worker, *_ in running.values():
            worker.join()


def _context(slots: Sequence[Slot]) -> Any:
    """Where it is safe, workers are forked from a process that has paid for importing torch already."""
    if sys.platform != "linux" or any(slot.device != "cpu" for slot in slots):
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "matplotlib.figure"])
    return context


def _reason(inbox: Connection, status: int) -> str:
    try:
        return inbox.recv()
    except (EOFError, OSError):
        if status >= 0:
            return f"Its process ended with status {status}."
        return f"Its process was killed by signal {-status}. If memory ran out, lower --parallel."


def _work(cell: Cell, data: bytes, slot: Slot, out: Path, log: Path, outbox: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep hears Ctrl-C, and ends its workers
    threading.Thread(target=_end_with_the_sweep, daemon=True).start()
    try:
        log.parent.parent.mkdir(0o700, exist_ok=True)
        log.parent.mkdir(exist_ok=True)
        with log.open("ab") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        settings = _occupy(slot, cell, out)
        for name, digest in cell.sources.items():
            if source_digest(name) != digest:
                raise RunError(f"The source of {name} changed during the sweep. Start the sweep again.")
        launch(settings, _log, pickle.loads(data))
    except Exception as error:
        explained = isinstance(error, FedgladError)
        reason = str(error) if explained else f"{type(error).__name__}: {error}"
        outbox.send(reason[:_LONGEST_MESSAGE])
        _log(Notice(reason if explained else traceback.format_exc()))
        sys.exit(1)


def _occupy(slot: Slot, cell: Cell, out: Path) -> DistillSettings:
    """Confine this process to its slot, and return settings that plan for no more."""
    torch.set_num_threads(slot.threads)
    device, memory = torch.device(slot.device), None
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    if slot.sharers > 1 and (alone := cell.point.settings()).compute.memory is None:
        memory = memory_budget(alone, device) / GB / slot.sharers
    return cell.point.settings(out=out, resume=True, device=slot.device, engine="local", memory=memory)


def _log(event: Event) -> None:
    """A worker's standard error is its log file."""
    if isinstance(event, Notice | Measurement):
        line = event.text if isinstance(event, Notice) else f"{event.name}: {event.values}"
        os.write(2, f"{line}\n".encode(errors="backslashreplace"))


def _end_with_the_sweep() -> None:
    """A sweep that is killed cannot end its workers, and they would keep their cells locked."""
    if sweep := multiprocessing.parent_process():
        sweep.join()
        os._exit(1)
