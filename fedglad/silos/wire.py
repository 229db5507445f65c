"""Bytes between fedglad and its Flower process, over a socket in a folder that only the user can enter.

Use a connection's `send_bytes` and `recv_bytes` alone: its `send` and `recv` would pickle.
"""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Client, Connection
from pathlib import Path

ANSWERED, OFFLINE, LOST = b"answered", b"offline", b"lost"
"""What the relay says before a reply."""


@contextmanager
def socket_path() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fedglad-") as folder:  # a socket's path must be short
        yield Path(folder, "socket")


def listen(path: Path) -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(path))
    server.listen(socket.SOMAXCONN)
    return server


def accept(server: socket.socket) -> Connection:
    return Connection(server.accept()[0].detach())


def connect(path: Path) -> Connection:
    return Client(str(path), "AF_UNIX")
