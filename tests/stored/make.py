"""Store a tiny sample of each of this release's formats, for later releases to open.

    python -m tests.stored.make

It replaces tests/stored/VERSION/. The folder of a version that has been released must never change.
"""

import contextlib
import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

import fedglad
import stylegan_xl
from fedglad.config.distill import DistillSettings
from fedglad.config.silo import SiloSettings
from fedglad.core.records import Record
from fedglad.events import ignore
from fedglad.federation.messages import Request
from fedglad.federation.methods.fedavg import TRAIN
from fedglad.runs.distill.plan import make_plan
from fedglad.silos.coordinator import terms_of
from fedglad.silos.engine import read_reply
from fedglad.silos.silo import Silo
from tests.fedglad import toy
from tests.fedglad.finished import command
from tests.fedglad.pretrained import tiny_backbone
from tests.stylegan_xl import snapshots

HERE = Path(__file__).resolve().parent
DATA = "--data-path data.npz --device cpu --width 4"
ROUND = f"{DATA} --jobs 1 --beta 100 --rounds 1 --batch-train 8"
RUN = f"{ROUND} --ipc 1 --iterations 2"
JUDGED = "--eval-mode S --epoch-eval-train 30"
LATENTS = "--generator generator.safetensors --layer -1 --start-steps 40"
PRIVATE = "--epsilon 900 --lot-size 8"
SITE = (
    "--data-path data.npz --device cpu --backbone ./backbone --res 32 --epsilon 900 --classes trouser trainer"
)
COMBINE = "distill --contributions site.safetensors --backbone ./backbone --device cpu --ipc 1 --iterations 2"
STEPS = "--data-path data.npz --device cpu --steps 4 --batch-size 4"
COMMANDS = [
    f"distill {RUN} {JUDGED} {LATENTS} --nworkers 2 --local-epochs 3 --out run",
    f"distill {RUN} --eval-mode none --space p --nworkers 1 {PRIVATE} --out private",
    f"contribute {SITE} --state contributor --out site.safetensors",
    f"{COMBINE} --out combined",
    *(f"export run --out exports/set.{kind}" for kind in ("npz", "pt", "safetensors")),
    "export run --format png --out exports/png",
    f"train {DATA} --epochs 1 --batch-size 4 --epsilon 900 --lr 0.2 --blocks 2 --ledgers ledgers --out train",
    f"train {DATA} --epochs 2 --batch-size 8 --out plain",
    f"generator train {STEPS} --generator generator.safetensors --d-width 1 --out gan",
    f"train --task ddpm {STEPS} --width 8 --sampling-steps 2 --out ddpm",
    f"sweep {ROUND} --method fedavg --seed 0 --nworkers 1 --parallel 1 --out sweep",
]
SILO = {"data_path": "data.npz", "state": "silo", "device": "cpu", "epsilon": 10}
SILO |= {"examples": 48, "classes": ["trouser", "trainer"], "res": 32}
NEVER_READ = ("*.html", "*.pdf", "*.tex", "*.log", "*.lock", "partition.png", "images_*.png", "samples*.png")
TOO_LARGE = ("ddpm/checkpoints/*", "gan/checkpoints/step_00000000.*")


def write_data():
    """From the bundled sample of Fashion-MNIST (Zalando SE, MIT licence)."""
    arrays = {"classes": SILO["classes"]}
    for name, count, (images, labels) in zip(
        ("train", "val", "test"), (24, 4, 10), toy.arrays(), strict=True
    ):
        rows = torch.cat([(labels == label).nonzero()[:count, 0] for label in (0, 2)])
        arrays |= {f"x_{name}": images[rows] // 32 * 32, f"y_{name}": labels[rows] // 2}  # it packs smaller
    np.savez_compressed("data.npz", **arrays)


def sample(generator):
    """A few pixels, which depend on all of a generator."""
    ws = generator.mapping(torch.linspace(-1, 1, generator.z_dim)[None], [1])
    return generator.synthesis(ws)[0, :, ::8, ::8].flatten().tolist()


def diffuse():
    """The same of the diffusion model in this folder."""
    command("sample", "ddpm", "--count", 1, "--device", "cpu", "--out", "drawn.pt")
    images = torch.load("drawn.pt")["images"]
    Path("drawn.pt").unlink()
    return images[0, :, ::8, ::8].flatten().tolist()


def ask_silo(request):
    """The upload of the silo in this folder, as client 0 of one fixed run, and the ε that it has spent."""
    site = Silo(SiloSettings.resolve(SILO), ignore)
    terms = terms_of(make_plan(DistillSettings.resolve(request.values["settings"]), ignore), "0" * 32)
    message = terms.record() | request.section("request").under("request")
    reply, upload = read_reply(site.answer(message.encode()), max_upload=1)
    assert reply.absence is None, reply.absence
    return upload, site.state.ledger.epsilon(1e-5)


def write_samples():
    """Into the working folder. Returns the figures that opening them must give."""
    write_data()
    tiny_backbone(Path("backbone"), num_classes=0)
    generator = snapshots.tiny(resolution=32, channels=4, classes=2, img_channels=1)
    stylegan_xl.save(generator, "generator.safetensors")
    Path("generator.pkl").write_bytes(snapshots.dumps({"G_ema": snapshots.official(generator)}))
    for line in COMMANDS:
        command(*line.split())
    settings = {"data_path": "data.npz", "method": "fedavg", "nworkers": 1, "width": 4, "rounds": 1}
    settings |= {"epsilon": 3, "lot_size": 8, "device": "cpu", "eval_mode": "none"}
    start = make_plan(DistillSettings.resolve(settings), ignore).method.start().weights
    request = Request(1, TRAIN, Record({"weights": start})).record().under("request")
    (request := request | Record(values={"settings": settings})).save(Path("silo-request.safetensors"))
    upload, spent = ask_silo(request)
    sets = {run: fedglad.load_synthetic(run).images.mean((1, 2)).tolist() for run in ("run", "private")}
    drawn = {"generator": sample(generator), "gan": sample(stylegan_xl.load("gan/generator.safetensors"))}
    return drawn | {"ddpm": diffuse(), "sets": sets, "silo": [upload.digest(), spent]}


def tidy(folder):
    """Drop what is only for people to look at, and make this machine's paths relative."""
    for path in {path for pattern in NEVER_READ + TOO_LARGE for path in folder.rglob(pattern)}:
        path.unlink()
    for path in filter(Path.is_file, folder.rglob("*")):
        if path.suffix in (".toml", ".json", ".jsonl"):
            path.write_bytes(path.read_bytes().replace(f"{folder}/".encode(), b""))
        for place in (folder, HERE.parents[1]):
            assert bytes(place) not in path.read_bytes(), f"{path} names {place}"


def main():
    out = HERE / version("fedglad")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("expected.json").write_text(json.dumps(write_samples(), indent=0, sort_keys=True) + "\n")
        tidy(Path.cwd())
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(scratch, out)
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    print(f"Wrote {out}: {size / 1e3:,.0f} kB")


if __name__ == "__main__":
    main()
