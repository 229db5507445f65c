"""A site's ClientApp. It hands each message to the silo, whatever code the server's bundle holds.

This is the only place that patches Flower. A SuperNode installs and runs whatever bundle the server sends,
and no public interface prevents that: `--isolation process` still runs the bundle, and `--trusted-entities`
runs any that a listed party has signed, only under a SuperLink that relays signatures. So the two private
functions that install and load a bundle are replaced, and the silo refuses to start if either is gone.
"""

import importlib
import multiprocessing
import sys
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.supercore.constant import TaskType

from fedglad.silos import wire
from fedglad.silos.envelope import next_task, unwrap, wrap

runtime = importlib.import_module("flwr.supernode.runtime.run_clientapp")


def forwarding_app(silo: Path) -> ClientApp:
    app = ClientApp()

    @app.query()
    def forward(message: Message, context: Context) -> Message:
        try:
            with wire.connect(silo) as connection:
                connection.send_bytes(unwrap(message))
                reply = connection.recv_bytes()
        except Exception:  # Flower would send its text to the server
            reply = b""
        return Message(wrap(reply), reply_to=message)

    return app


def pin(app: ClientApp) -> None:
    replacements = {
        "install_from_fab": lambda *arguments, **options: None,
        "get_load_client_app_fn": lambda **options: lambda *bundle: app,
    }
    if missing := replacements.keys() - set(runtime.run_clientapp.__code__.co_names):
        sys.exit(
            f"This Flower lacks {', '.join(sorted(missing))}, so the silo cannot be pinned to its own code."
        )
    vars(runtime).update(replacements)


def main(address: str, silo: str) -> None:
    pin(forwarding_app(Path(silo)))
    while True:
        token = next_task(address, None, TaskType.CLIENT_APP)
        task = multiprocessing.get_context("fork").Process(  # Flower ends a task by ending its process
            target=runtime.run_clientapp,
            args=(address, token),
            kwargs={"insecure": True, "runtime_dependency_install": False},
        )
        task.start()
        task.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
