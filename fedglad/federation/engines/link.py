"""Records between two ranks of torch.distributed, on numbered channels."""

import queue
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from fedglad.core.errors import RunError
from fedglad.core.records import Record

POLL_SECONDS = 0.1
PARTING_SECONDS = 10
_END = -1


class Closed(RunError):
    """The other rank has finished, or is lost."""


class Link:
    """Only its two threads wait on the network, so that a caller can always be interrupted."""

    def __init__(self, group: dist.ProcessGroup, rank: int) -> None:
        self.rank, self._group = rank, group
        self._outbox: queue.Queue[tuple[int, bytearray]] = queue.Queue()
        self._inboxes: dict[int, queue.Queue[Record]] = {}
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._write, self._read)]
        for thread in self._threads:
            thread.start()

    def send(self, channel: int, record: Record) -> None:
        self._outbox.put((channel, bytearray(record.encode())))

    def receive(self, channel: int, while_waiting: Callable[[], None] = lambda: None) -> Record:
        """The channel's next record. `while_waiting` is called now and then, and may raise to give up."""
        while True:
            closed = self._closed.is_set()
            try:
                return self._inbox(channel).get(block=not closed, timeout=POLL_SECONDS)
            except queue.Empty:
                if closed:
                    raise Closed(f"Rank {self.rank} is gone. Continue the run with --resume.") from None
                while_waiting()

    def forget(self, channel: int) -> None:
        self._inboxes.pop(channel, None)

    def close(self) -> None:
        self._outbox.put((_END, bytearray()))
        for thread in self._threads:
            thread.join(PARTING_SECONDS)

    def _inbox(self, channel: int) -> queue.Queue[Record]:
        return self._inboxes.setdefault(channel, queue.Queue())

    def _write(self) -> None:
        try:
            while True:
                channel, message = self._outbox.get()
                dist.send(torch.tensor([channel, len(message)]), self.rank, self._group)
                if channel == _END:
                    return
                dist.send(torch.frombuffer(message, dtype=torch.uint8), self.rank, self._group)
        except RuntimeError:  # the connection broke
            self._closed.set()

    def _read(self) -> None:
        try:
            while True:
                dist.recv(header := torch.empty(2, dtype=torch.int64), self.rank, self._group)
                channel, length = header.tolist()
                if channel == _END:
                    return
                dist.recv(message := torch.empty(length, dtype=torch.uint8), self.rank, self._group)
                self._inbox(channel).put(Record.decode(message.numpy().tobytes()))
        except RuntimeError:
            return
        finally:
            self._closed.set()
            self._outbox.put((_END, bytearray()))
