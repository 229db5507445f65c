"""Keep a site connected, through the server's restarts and from run to run."""

import contextlib
import select
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fedglad.config.silo import SiloSettings
from fedglad.core.errors import RunError
from fedglad.core.files import claimed
from fedglad.events import Listener, Notice
from fedglad.silos import wire
from fedglad.silos.keys import SiteKeys
from fedglad.silos.processes import (
    LOOPBACK,
    OWNER_ONLY,
    Child,
    flower_program,
    free_port,
    is_listening,
    own_program,
)
from fedglad.silos.silo import Silo

RETRY_SECONDS = 5
STALE_SECONDS = 150
"""The server turns away a node that it believes to be connected, until about a minute after that one died."""


def serve(
    settings: SiloSettings, listener: Listener, plugins: Sequence[str], announce: Callable[[Silo], None]
) -> None:
    """Answer the server until interrupted."""
    settings.check_choice()
    keys = SiteKeys.read(settings.keys)
    with claimed(
        settings.state_folder, "For a second silo on this machine, give another --state.", OWNER_ONLY
    ):
        announce(site := Silo(settings, listener, plugins))
        site.state.work.mkdir(exist_ok=True)
        with wire.socket_path() as path, wire.listen(path) as listening:
            listener(Notice(f"Waiting for the server at {keys.server}."))
            refused_since = None
            while True:
                refusal = _stay_connected(site, keys, path, listening)
                if refusal and refused_since is None:
                    listener(Notice(f"{refusal} Trying again for {STALE_SECONDS} s."))
                refused_since = (refused_since or time.monotonic()) if refusal else None
                if refused_since and time.monotonic() > refused_since + STALE_SECONDS:
                    raise RunError(f"{refusal} See {site.state.work / 'supernode.log'}.")
                time.sleep(RETRY_SECONDS)


def _stay_connected(site: Silo, keys: SiteKeys, path: Path, listening: socket.socket) -> str | None:
    """Until the SuperNode exits, as it does on meeting a new server. Returns why it never joined."""
    port, work = free_port(), site.state.work
    with Child("supernode", _supernode(keys, port), work) as node:
        node.wait_until(lambda: is_listening(LOOPBACK, port) or not node.running)
        with Child("pinned", [*own_program("pinned"), f"{LOOPBACK}:{port}", str(path)], work) as pinned:
            while node.running:
                pinned.check()
                if select.select([listening], [], [], 0.2)[0]:
                    with wire.accept(listening) as connection, contextlib.suppress(EOFError, ConnectionError):
                        connection.send_bytes(site.answer(connection.recv_bytes()))
    return _refusal(node)


def _refusal(node: Child) -> str | None:
    if node.said("SuperNode ID"):
        return None
    if not node.said("Failed to initialize the connection", "terminated gracefully"):
        node.check()  # it never reached the server: its key is unreadable, say
    if node.said("CERTIFICATE_VERIFY_FAILED"):
        return "The server's certificate is not the one that ca.crt vouches for, or not for this address."
    return (
        "The server turned this silo away: its key is not registered, it is connected already, or the two "
        "clocks differ."
    )


def _supernode(keys: SiteKeys, port: int) -> list[str]:
    return [
        flower_program("flower-supernode"),
        *("--superlink", str(keys.server), "--root-certificates", str(keys.authority)),
        *("--auth-supernode-private-key", str(keys.key)),
        *("--host", LOOPBACK, "--port", str(port)),
        *("--isolation", "process"),  # it launches nothing itself
    ]
