"""Install the lowest versions that pyproject.toml states, and run the main commands on them.

It makes a temporary environment of several GB, and takes some minutes.

    python -m scripts.lowest [--environment DIR]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = ("parquet", "tensorboard")
"""Flower is left out, since it raises other packages' versions."""

SMALL = "--preset tiny --nworkers 2 --rounds 1 --epoch-eval-train 1"
BRIEF = "--steps 2 --batch-size 16"
COMMANDS = (
    "--help",
    "partition",
    f"distill {SMALL} --tensorboard --out run",
    "distill --resume --rounds 2 --out run",
    f"distill {SMALL} --epsilon 10 --out private",
    "export run --out set.npz",
    "export run --format png --out pictures",
    "evaluate set.npz --eval-mode ViT-w16-d1,squeezenet1_1 --epoch-eval-train 1",
    "audit run --examples 4",
    "report run private",
    "sweep --preset tiny --nworkers 2 --rounds 1 --method fedavg --beta 0.5 1 --parallel 1",
    f"train {BRIEF} --width 8 --epsilon 10",
    f"train {BRIEF} --task ddpm --width 8 --sampling-steps 2 --test-size 16 --out ddpm",
    "sample ddpm --count 4",
    f"generator train {BRIEF} --channels 4 --d-width 4 --test-size 16 --out gan",
    "generator sample gan/generator.safetensors --out grid.png",
)


def lowest_requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = (line for extra in EXTRAS for line in project["optional-dependencies"][extra])
    return [line.replace(">=", "==") for line in (*project["dependencies"], *extras)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--environment", type=Path, metavar="DIR", help="make it here, and keep it")
    kept = parser.parse_args().environment
    with tempfile.TemporaryDirectory() as work:
        environment = (kept or Path(work, "environment")).absolute()
        venv.create(environment, with_pip=True)
        python = environment / ("Scripts" if os.name == "nt" else "bin") / "python"
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile", ROOT, *lowest_requirements()]
        if subprocess.run(install).returncode:
            sys.exit("The lowest versions cannot be installed together. Raise those that pip names.")
        variables = os.environ | {"FEDGLAD_CACHE": str(environment / "cache"), "PYTHONPATH": ""}
        failures = 0
        for command in COMMANDS:
            words = [python, "-m", "fedglad", *command.split()]
            result = subprocess.run(words, cwd=work, env=variables, capture_output=True, text=True)
            print(f"{'FAILED' if result.returncode else 'ok':<8}fedglad {command}", flush=True)
            if result.returncode:
                print(result.stderr, flush=True)
                failures += 1
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
