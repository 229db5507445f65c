"""What each release stored and offered, in a folder named for its version. `make.py` writes one."""

from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).resolve().parent.glob("*/expected.json"))
