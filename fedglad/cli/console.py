"""Events on the terminal: notices and measurements as lines, progress as bars with the time left."""

import logging
import signal
import sys
import threading
from contextlib import ExitStack
from typing import Self

from tqdm import tqdm

from fedglad.cli.output import measurement_line
from fedglad.events import Event, Notice, Progress

SHARE_FORMAT = "{l_bar}{bar}| {elapsed} so far, {remaining} left"


class Console(logging.Handler):
    """A listener that writes to standard error. While open, it shows the kernels' notices too.

    It also takes SIGTERM, which schedulers send, as Ctrl-C: child processes are ended, and advice is printed.
    """

    def __init__(self) -> None:
        super().__init__()
        self._bars: dict[str, tqdm] = {}
        self._drawing, self._closing = threading.Lock(), ExitStack()

    def __enter__(self) -> Self:
        (logger := logging.getLogger("fedglad_kernels")).addHandler(self)
        self._closing.callback(logger.removeHandler, self)
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._closing.callback(signal.signal, signal.SIGTERM, before)
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()
        for bar in self._bars.values():
            bar.close()

    def emit(self, record: logging.LogRecord) -> None:
        self(Notice(record.getMessage()))

    def __call__(self, event: Event) -> None:
        with self._drawing:
            if isinstance(event, Notice):
                tqdm.write(event.text, file=sys.stderr)
            elif isinstance(event, Progress):
                self._advance(event)
            elif line := measurement_line(event):
                tqdm.write(line, file=sys.stderr)

    def _advance(self, progress: Progress) -> None:
        if progress.task not in self._bars:
            self._bars[progress.task] = tqdm(
                desc=progress.task,
                total=progress.total,
                unit=progress.unit,
                unit_scale=progress.unit == "B",
                bar_format=SHARE_FORMAT if progress.unit == "%" else None,
                smoothing=0,
                mininterval=0.2 if sys.stderr.isatty() else 15,  # a log file gets a line now and then
                miniters=0,
                dynamic_ncols=True,
            )
        bar = self._bars[progress.task]
        bar.total = progress.total
        bar.update(progress.done - bar.n)
        if progress.done == progress.total:
            self._bars.pop(progress.task).close()
