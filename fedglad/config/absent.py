"""Flags that users may expect of `fedglad distill`, from GLaD, FedDG or release 0.1.0, and what to do."""

from fedglad.config.base import flag_name, plain_key
from fedglad.config.migration import CONSTANT, RETIRED
from fedglad.core.errors import InputError

_EXPERTS = (
    *("buffer_path", "load_all", "max_files", "max_experts", "num_experts"),
    *("max_start_epoch", "expert_epochs", "train_epochs"),
)

THEIRS = {
    "dsa": "Give --dsa-strategy, or --dsa-strategy none",
    "no_aug": "Give --no-augment-matching",
    "outer_loop": "Give --iterations, which counts every step on the images",
    "baseline_method": "Give --method fedavg, fedprox or fednova",
    "feddm": "Give --method feddm, or --preset feddm-cifar10",
    "mom_img": "Give --latent-optimizer sgd, whose momentum is 0.5",
    "idc_factor": "Give --tiles 4 or 16 to pack several pictures into each image",
    "save_it": "Give --force-save to keep every round",
    "eval_all": "Name every architecture in --eval-mode",
    "zca": "Leave it out. `fedglad evaluate --zca` reads sets that were whitened",
    **dict.fromkeys(
        _EXPERTS,
        "Leave it out. --objective mtt needs no stored experts: it matches each client's --local-epochs",
    ),
}


def refuse_absent(key: str) -> None:
    if (name := plain_key(key)) in THEIRS:
        raise InputError(f"fedglad lacks GLaD's or FedDG's --{key.lstrip('-')}. {THEIRS[name]}.")
    if name in RETIRED | CONSTANT:
        raise InputError(f"{flag_name(name)} is gone since release 0.1.0. Leave it out, or see CHANGELOG.md.")
