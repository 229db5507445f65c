"""Run commands on the stand-in device, in the current folder. It prints how each went, as lines of JSON.

python -m tests.fedglad.devices.commands [NAME ...]
"""

import contextlib
import importlib.util
import json
import sys
import traceback
from pathlib import Path

from fedglad.config.names import METHODS, OBJECTIVES
from tests.fedglad import toy

TRAIN = "--data-path toy.npz --steps 2 --batch-size 8"
POOL = "ConvNet-w4,AlexNet-w4,VGG11-w4,ResNet18-w4,ViT-w16-d1,CNN-w4,FF-w4,squeezenet1_1"
BRIEF = {"iterations": 1, "start_steps": 1, "batch_train": 64, "epoch_eval_train": 1}
PIXELS = BRIEF | {"space": "p"}

# A distillation is given by its options.
COMMANDS = {
    "distill": BRIEF | {"eval_mode": "S"},
    "resume": "distill --resume --rounds 2 --out distill",
    "private": PIXELS | {"epsilon": 200, "lot_size": 60},
    "tiles": PIXELS | {"tiles": 4, "soft_labels": True, "eval_mode": "S"},
    **{f"method-{name}": PIXELS | {"method": name} for name in METHODS.entries},
    "method-sums": PIXELS | {"method": "sums", "width": None, "iterations": 3, "epsilon": 200},
    **{f"objective-{name}": PIXELS | {"objective": name} for name in OBJECTIVES.entries},
    "augmented": PIXELS | {"objective": "dm", "augment_matching": True, "dsa_strategy": "rotate"},
    "evaluate": f"evaluate distill --eval-mode {POOL}",
    "audit": "audit distill --examples 2 --order 2",
    "train": f"train {TRAIN} --width 4 --out train",
    "train-sparse": f"train {TRAIN} --width 128 --depth 2 --keep 0.2 --sparse-channels random",
    "train-private": f"train {TRAIN} --width 4 --epsilon 10",
    "ddpm": f"train {TRAIN} --task ddpm --width 8 --sampling-steps 1 --test-size 4 --out ddpm",
    "sample": "sample ddpm --count 2",
    "gan": f"generator train {TRAIN} --channels 4 --d-width 4 --test-size 4",
    "sweep": "sweep --data-path toy.npz --method fedavg --nworkers 2 --rounds 1 --width 4 --out sweep",
}


def arguments(name):
    if isinstance(command := COMMANDS[name], str):
        return command.split()
    flags = [flag.removesuffix("=True") for flag in toy.flags(Path(), **command, device=None)]
    return ["distill", *flags, "--out", name]


def serve_silos():
    """With the messages handed over in place of Flower."""
    from tests.fedglad.silos.test_site import Federation, coordinator

    (folder := Path("silos")).mkdir()
    federation = Federation(folder).open(device="auto")
    coordinator.open_hub, coordinator.find_nginx = lambda keys: contextlib.nullcontext(federation), str
    federation.run(**PIXELS, device="auto")


if importlib.util.find_spec("flwr"):
    COMMANDS["silos"] = serve_silos


def attach():
    """Make the stand-in the automatic choice, before anything else takes the real names."""
    from fedglad.core.compute import Compute
    from fedglad.models import streams
    from fedglad.runs import hardware
    from tests.fedglad.devices import stand_in

    choose, enter = hardware.choose_device, Compute._enter

    def entered(*given):
        enter(*given)
        stand_in.prepare_thread()

    def chosen(name):
        return choose(name) if name == "cpu" else stand_in.DEVICE

    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("choose_device") is choose:
            module.choose_device = chosen
    streams.Generator, Compute._enter = stand_in.DeviceGenerator, entered
    return stand_in


def main(names, device):
    from tests.fedglad.finished import command

    toy.flags(Path())
    for name in names:
        failure = None
        device.operations.clear()
        device.stalls.clear()
        try:
            COMMANDS[name]() if callable(COMMANDS[name]) else command(*arguments(name))
        except BaseException:
            failure = traceback.format_exc()
        outcome = {
            "name": name,
            "failure": failure,
            "operations": device.operations.total(),
            "stalls": device.stalls,
        }
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or COMMANDS, attach())
elif __name__ == "__mp_main__":  # a sweep's worker
    attach()
