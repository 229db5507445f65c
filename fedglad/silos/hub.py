"""The server's Flower processes, as a way to send bytes to silos and wait for theirs."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

from fedglad.core.files import claimed
from fedglad.federation.clients import overdue
from fedglad.federation.patience import Overdue
from fedglad.federation.validation import LeftOut
from fedglad.silos import wire
from fedglad.silos.keys import ServerKeys
from fedglad.silos.processes import (
    LOOPBACK,
    OWNER_ONLY,
    Child,
    flower_program,
    free_port,
    is_listening,
    own_program,
)
from fedglad.silos.proxy import start_proxy


@dataclass(frozen=True)
class Hub:
    relay: Path
    children: list[Child]

    def ask(
        self, messages: Mapping[str, bytes], seconds: float, patience: float, check: Callable[[str], None]
    ) -> Iterator[tuple[str, bytes | LeftOut]]:
        """Each silo's reply as it comes, within `seconds`, unless `check` raises Overdue for it.

        One that is offline has `patience` to connect.
        """
        end, waiting = time.monotonic() + seconds, dict[Connection, str]()
        self._check()
        with ExitStack() as closing:
            for silo, message in messages.items():
                waiting[connection := closing.enter_context(wire.connect(self.relay))] = silo
                connection.send_bytes(
                    json.dumps({"silo": silo, "seconds": seconds, "patience": patience}).encode()
                )
                connection.send_bytes(message)
            while waiting and (left := end - time.monotonic()) > 0:
                ready = wait(list(waiting), min(left, 1))
                self._check()
                for connection in [one for one in waiting if one in ready]:
                    yield waiting.pop(connection), _reply(connection)
                for connection, silo in list(waiting.items()):
                    try:
                        check(silo)
                    except Overdue as error:
                        yield waiting.pop(connection), overdue(error)
        for silo in waiting.values():
            yield silo, overdue(Overdue.after(seconds))

    def _check(self) -> None:
        for child in self.children:
            child.check()


def _reply(relay: Connection) -> bytes | LeftOut:
    try:
        fate, reply = relay.recv_bytes(), relay.recv_bytes()
    except (EOFError, OSError):
        fate = wire.LOST
    if fate == wire.ANSWERED:
        return reply
    return LeftOut("it is not connected" if fate == wire.OFFLINE else "its reply was lost on the way")


@contextmanager
def open_hub(keys: ServerKeys) -> Iterator[Hub]:
    """The port opens last, when the silos are registered, so that none is turned away for being early."""
    work, port = keys.folder / "work", free_port()
    with ExitStack() as stack:
        stack.enter_context(claimed(work, "A federation holds one run at a time: wait for it.", OWNER_ONLY))
        hub = Hub(stack.enter_context(wire.socket_path()), [])

        def start(child: Child, ready: Callable[[], bool]) -> None:
            hub.children.append(stack.enter_context(child))
            child.wait_until(ready)

        start(Child("superlink", _superlink(keys, port), work), lambda: is_listening(LOOPBACK, port))
        relay = [*own_program("relay"), f"{LOOPBACK}:{port}", str(keys.folder), str(hub.relay)]
        start(Child("relay", relay, work), hub.relay.exists)
        start(start_proxy(keys, port, work), (work / "nginx.pid").exists)
        yield hub


def _superlink(keys: ServerKeys, port: int) -> list[str]:
    return [
        flower_program("flower-superlink"),
        *("--host", LOOPBACK, "--port", str(port)),
        *("--isolation", "process"),  # it launches nothing itself
        *("--ssl-certfile", str(keys.certificate), "--ssl-keyfile", str(keys.key)),
        *("--ssl-ca-certfile", str(keys.authority)),
        "--enable-supernode-auth",
    ]
