"""The programs that a server or a site runs beside fedglad."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Self

from fedglad.core.errors import InputError, RunError

FLOWER = "1.42"
"""Names that are not public are used, so another release must be tried first."""
LOOPBACK = "127.0.0.1"
OWNER_ONLY = 0o700
START_SECONDS = 180
POLL_SECONDS = 0.1

QUIET_FLOWER = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def require_flower() -> None:
    if os.name != "posix":
        raise InputError("Silos and their server need Linux or macOS. On Windows, use WSL.")
    try:
        found = metadata.version("flwr")
    except metadata.PackageNotFoundError:
        found = "none"
    if not found.startswith(f"{FLOWER}."):
        raise InputError(f"Silos need Flower {FLOWER}, and found {found}. Run: pip install 'fedglad[flower]'")


def flower_program(name: str) -> str:
    """The one beside this Python comes first, whether or not its environment is active."""
    if found := shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name):
        return found
    raise InputError(f"Cannot find {name}. Run: pip install 'fedglad[flower]'")


def own_program(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"fedglad.silos.{module}"]


def environment(work: Path) -> dict[str, str]:
    """Flower's own variables can turn on tracing or other ports, so none is inherited."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    direct = ",".join(filter(None, [kept.get("no_proxy") or kept.get("NO_PROXY"), LOOPBACK, "localhost"]))
    return kept | QUIET_FLOWER | {"FLWR_HOME": str(work / "flower"), "no_proxy": direct, "NO_PROXY": direct}


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


class Child:
    """It runs in `work`, logs there, and never outlives this process."""

    def __init__(self, name: str, command: list[str], work: Path) -> None:
        self.name, self.log = name, work / f"{name}.log"
        with self.log.open("wb") as log:
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", str(Path(__file__).with_name("watchdog.py")), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=work,
                env=environment(work),
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._watchdog.communicate()

    @property
    def running(self) -> bool:
        return self._watchdog.poll() is None

    def said(self, *phrases: str) -> bool:
        return any(phrase in line for line in self._lines() for phrase in phrases)

    def check(self) -> None:
        if not self.running:
            last = "".join(f"\n  {line}" for line in deque(filter(None, self._lines()), maxlen=5))
            raise RunError(f"The {self.name} process stopped. {self.log} ends:{last}")

    def wait_until(self, ready: Callable[[], bool]) -> None:
        end = time.monotonic() + START_SECONDS
        while not ready():
            self.check()
            if time.monotonic() > end:
                raise RunError(f"The {self.name} process did not start in {START_SECONDS} s. See {self.log}.")
            time.sleep(POLL_SECONDS)

    def _lines(self) -> Iterator[str]:
        with self.log.open(encoding="utf-8", errors="replace") as log:
            for line in log:
                yield re.sub(r"\x1b\[[0-9;]*m|[\x00-\x1f]", "", line).strip()
