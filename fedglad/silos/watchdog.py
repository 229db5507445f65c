"""Run a command for as long as standard input is open, so that it ends with its starter, even a killed one.

It must lead a process group of its own, all of which it takes along.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

PARTING_SECONDS = 8


def main(command: list[str]) -> None:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while child.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(PARTING_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
