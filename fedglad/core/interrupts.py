"""Keep Ctrl-C out of work that must not be cut short."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interrupts_deferred(once: bool = False) -> Iterator[list[int]]:
    """Handle SIGINT and SIGTERM after the block, which sees those that arrive. With `once`, a second ends it.

    While safetensors builds a tensor, torch replaces any exception with a ValueError, even KeyboardInterrupt.
    """
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield []
        return
    arrived: list[int] = []

    def note(caught: int, frame: object) -> None:
        if once and arrived:
            raise KeyboardInterrupt
        arrived.append(caught)

    handlers = {
        number: signal.signal(number, note)
        for number in (signal.SIGINT, signal.SIGTERM)
        if callable(signal.getsignal(number))
    }
    try:
        yield arrived
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in arrived:
            signal.raise_signal(caught)
