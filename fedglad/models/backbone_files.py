"""Finds a pretrained model's files, in a folder or on Hugging Face. Only JSON and safetensors are fetched."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from fedglad.core.errors import InputError
from fedglad.core.files import read_text
from fedglad.models.names import HUB_ID, backbone_name

CONFIG, PREPROCESSOR, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
MAX_CONFIG_BYTES = 16 << 20

_REMEDIES = {
    CONFIG: "Give a model in timm's or transformers' format.",
    PREPROCESSOR: "An image encoder has one, with its mean and std. Choose one, or copy that file too.",
    WEIGHTS: "Pickled weights (.bin, .pth) could run code, so they are never read. If you trust them, "
    "save them as one safetensors file in a folder beside the model's JSON files, and name that folder.",
}


def find(name: str, file: str) -> Path:
    """One of the model's files. A copy in Hugging Face's cache is used without asking the network."""
    folder = Path(backbone_name(name))
    if folder.is_dir():
        if not (folder / file).is_file():
            raise _lacks(name, file)
        return folder / file
    if not HUB_ID.fullmatch(name):
        raise InputError(f"There is no folder {name}. Give the one that holds the backbone's {WEIGHTS}.")
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, file)
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, file))
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"There is no folder {name}, and Hugging Face shows no such model. Check the spelling. "
            "A private or gated model needs `hf auth login` first."
        ) from None
    except Exception as error:  # the hub's releases use different HTTP clients, each with its own errors
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            raise _lacks(name, file) from None
        raise InputError(
            f"The backbone {name} is not on this machine, and could not be fetched from Hugging Face "
            f"({type(error).__name__}). Where there is a connection, run "
            f"`hf download {name} --local-dir FOLDER`, copy FOLDER here, and name it in place of the id."
        ) from error


def read_config(name: str, file: str) -> dict[str, Any]:
    path = find(name, file)
    text = read_text(path, MAX_CONFIG_BYTES)
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged: it is not a JSON object. Fetch the model again.") from None


def _lacks(name: str, file: str) -> InputError:
    return InputError(f"The backbone {name} has no {file}. {_REMEDIES[file]}")
