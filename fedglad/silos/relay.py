"""The server's ServerApp. It registers the silos, starts a Flower run, and carries messages for the hub."""

import contextlib
import hashlib
import json
import queue
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Context, Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import ErrorCode
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.superlink.runtime.run_serverapp import run_serverapp

from fedglad.silos import wire
from fedglad.silos.envelope import POLL_SECONDS, next_task, unwrap, wrap
from fedglad.silos.keys import ServerKeys

LONGEST_PAUSE_SECONDS = 5
ROUTES = Path("routes.json")
"""From `main` to the app, which Flower loads afresh."""

BUNDLE = {
    "pyproject.toml": b"""
[project]
name = "fedglad-relay"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedglad"
components = { serverapp = "fedglad_relay:server", clientapp = "fedglad_relay:client" }
""",
    "fedglad_relay.py": b"from fedglad.silos import relay\n\nserver, client = relay.server, None\n",
}

server = ServerApp()
_pushing = threading.Lock()


@server.main()
def serve(grid: Grid, context: Context) -> None:
    """A thread for each message, because a broken upload can hold up a pull for minutes."""
    routes = json.loads(ROUTES.read_text(encoding="utf-8"))
    with wire.listen(Path(routes["socket"])) as listening:
        while True:
            arguments = (grid, routes["nodes"], wire.accept(listening))
            threading.Thread(target=_carry, args=arguments, daemon=True).start()


def _carry(grid: Grid, nodes: dict[str, int], hub: Connection) -> None:
    with hub, contextlib.suppress(EOFError, BrokenPipeError):
        order, payload = json.loads(hub.recv_bytes()), hub.recv_bytes()
        fate, reply = _deliver(
            grid, nodes.get(order["silo"]), payload, order["patience"], order["seconds"], hub
        )
        hub.send_bytes(fate)
        hub.send_bytes(reply)


def _deliver(
    grid: Grid, node: int | None, payload: bytes, patience: float, seconds: float, hub: Connection
) -> tuple[bytes, bytes]:
    """The hub sends nothing more, so its connection becomes readable only when it gives up."""
    if node is None:  # its key was withdrawn since the run began
        return wire.OFFLINE, b""
    end = time.monotonic() + patience
    while node not in grid.get_node_ids():
        if time.monotonic() >= end or hub.poll(POLL_SECONDS):
            return wire.OFFLINE, b""
    with _pushing:
        sent = list(filter(None, grid.push_messages([Message(wrap(payload), node, "query", ttl=seconds)])))
    pause = POLL_SECONDS
    while sent and not hub.poll(pause := min(1.1 * pause, LONGEST_PAUSE_SECONDS)):
        for reply in grid.pull_messages(sent):
            if not reply.has_error():
                return wire.ANSWERED, unwrap(reply)
            return wire.OFFLINE if reply.error.code == ErrorCode.NODE_UNAVAILABLE else wire.LOST, b""
        if node not in grid.get_node_ids():
            return wire.OFFLINE, b""
    return wire.LOST, b""


def main(address: str, folder: str, socket: str) -> None:
    keys = ServerKeys.read(Path(folder))
    authority, (bundle, _) = keys.authority.read_bytes(), build_fab_from_files(BUNDLE)
    with ControlHttpClient.from_server_address(address, False, authority, []) as control:
        nodes = {
            name: control.RegisterNode(RegisterNodeRequest(public_key=public_key_to_bytes(key))).node_id
            for name, key in keys.silos.items()
        }
        ROUTES.write_text(json.dumps({"socket": socket, "nodes": nodes}), encoding="utf-8")
        control.StartRun(
            StartRunRequest(fab=Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle))
        )
    token = next_task(address, authority, TaskType.SERVER_APP)
    run_serverapp(address, queue.Queue(), token, False, authority, runtime_dependency_install=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
