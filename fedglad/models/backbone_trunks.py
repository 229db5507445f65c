"""Builds a pretrained network without its classifier, from code that timm or transformers already holds."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from fedglad.core.errors import InputError
from fedglad.models.backbone_files import CONFIG, PREPROCESSOR, WEIGHTS, find, read_config
from fedglad.models.names import EXAMPLE_BACKBONE

_LOADS_MORE = ("_", "auto_map", "attn_implementation", "quantization_config", "transformers_weights")
"""Keys of a configuration that can make transformers fetch code or read other files."""


@dataclass(frozen=True)
class Trunk:
    module: nn.Module
    """Maps normalised images to one vector each."""
    mean: Sequence[float]
    std: Sequence[float]
    trained_side: int
    patch: int


def read_trunk(name: str) -> Trunk:
    config = read_config(name, CONFIG)
    if "architecture" in config:
        return _from_timm(name, config)
    if "model_type" in config:
        return _from_transformers(name, config)
    raise InputError(f"The {CONFIG} of {name} is neither timm's nor transformers'. Try {EXAMPLE_BACKBONE}.")


def _from_timm(name: str, config: dict[str, Any]) -> Trunk:
    import timm

    if not timm.is_model(config["architecture"]):
        raise _unknown(name, config["architecture"], "timm")
    weights = load_file(find(name, WEIGHTS))
    # Unlike create_model, an entry point takes no argument that names a file to load.
    build = timm.models.model_entrypoint(config["architecture"].partition(".")[0])
    arguments = (config.get("model_args") or {}) | {"num_classes": 0}
    if "global_pool" in config:
        arguments["global_pool"] = config["global_pool"]
    module = build(pretrained=False, **arguments)
    if getattr(module, "dynamic_img_size", None) is False:
        module = build(pretrained=False, **arguments | {"dynamic_img_size": True})
    _require_all(name, module.load_state_dict(weights, strict=False).missing_keys)
    stated = config.get("pretrained_cfg", config)
    patch = getattr(getattr(module, "patch_embed", None), "patch_size", 1)
    return Trunk(module, stated["mean"], stated["std"], stated["input_size"][-1], _side(patch))


def _from_transformers(name: str, stated: dict[str, Any]) -> Trunk:
    try:
        import transformers
    except ImportError:
        raise InputError(
            f"The backbone {name} needs transformers. Install it: pip install 'fedglad[transformers]'"
        ) from None

    if stated["model_type"] not in transformers.CONFIG_MAPPING:
        raise _unknown(name, stated["model_type"], "transformers")
    if "vision_config" in stated:  # the image half of a model such as CLIP
        stated = {"model_type": f"{stated['model_type']}_vision_model"} | stated["vision_config"]
    stated = {key: value for key, value in stated.items() if not key.startswith(_LOADS_MORE)}
    if "mask_ratio" in stated:
        stated["mask_ratio"] = 0.0
    kind = transformers.CONFIG_MAPPING[stated["model_type"]]
    architecture: Any = transformers.MODEL_MAPPING.get(kind, None)
    composite = stated.get("is_encoder_decoder") or any("backbone" in key for key in stated)
    if composite or getattr(architecture, "main_input_name", None) != "pixel_values":
        raise InputError(
            f"{name} is a {stated['model_type']} model, which is not an image encoder. "
            f"Choose one that gives a vector for an image, such as {EXAMPLE_BACKBONE}."
        )
    config, preprocessor = kind.from_dict(stated), read_config(name, PREPROCESSOR)
    with _quiet(transformers.logging):
        model, loading = architecture.from_pretrained(
            find(name, WEIGHTS).parent, config=config, use_safetensors=True, output_loading_info=True
        )
    if hasattr(getattr(model, "pooler", None), "dense"):  # ViT's is untrained: the class token is the feature
        model.pooler = None
    _require_all(name, set(loading["missing_keys"]) & set(model.state_dict()))
    normalises = preprocessor.get("do_normalize", True)
    mean, std = (preprocessor["image_mean"], preprocessor["image_std"]) if normalises else ([0.0], [1.0])
    side, patch = getattr(config, "image_size", 224), getattr(config, "patch_size", 1)
    return Trunk(_Pooled(model.float()), mean, std, _side(side), _side(patch))


class _Pooled(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        stretches = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if stretches else {}

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(pixel_values=x, **self.options)
        if output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """transformers would report the classifier that we leave out on purpose."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _side(size: int | Sequence[int]) -> int:
    return size if isinstance(size, int) else size[-1]


def _require_all(name: str, missing: Iterable[str]) -> None:
    if lacking := sorted(key for key in missing if not key.endswith("num_batches_tracked")):
        raise InputError(
            f"The {WEIGHTS} of {name} lacks {len(lacking)} of the tensors that its {CONFIG} calls for, "
            f"such as {lacking[0]}. Take both files from the same model."
        )


def _unknown(name: str, architecture: str, library: str) -> InputError:
    return InputError(
        f"{name} is a {architecture} model, which this {library} does not have, and a model's own code is "
        f"never run. Upgrade {library}, or choose another backbone."
    )
