"""A generator for other data, which starts from all that an existing one can give it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stylegan_xl.fresh import calibrate, initialised
from stylegan_xl.generator import Generator
from stylegan_xl.mapping import MappingNetwork
from stylegan_xl.schedule import altered


def remodel(
    old: Generator,
    *,
    heads: Sequence[int] = (),
    img_channels: int,
    classes: Sequence[int | None],
    seed: int = 0,
) -> Generator:
    """A copy with a further head of each depth in `heads`, each of which doubles the resolution.

    `classes` holds, for each class of the copy, the class of `old` that it starts as, or None for a new one.
    Without any, the copy is unconditional.
    """
    random = torch.Generator().manual_seed(seed)
    new = initialised(altered(old.architecture, heads, img_channels, len(classes)), random)
    with torch.no_grad():
        _inherit_mapping(new.mapping, old.mapping, classes)
        new.synthesis.input.load_state_dict(old.synthesis.input.state_dict())
        inherited = {layer.spec: layer.state_dict() for layer in old.synthesis.layers}
        if not heads:
            colours = old.synthesis.layers[-1].state_dict()
            colours |= {name: _recoloured(colours[name], img_channels) for name in ("weight", "bias")}
            inherited[new.architecture.layers[-1]] = colours
        for layer in new.synthesis.layers:
            if layer.spec in inherited:
                layer.load_state_dict(inherited[layer.spec])
    calibrate(new, random, [layer for layer in new.synthesis.layers if layer.spec not in inherited])
    new.provenance = old.provenance.model_copy(update={"classes": ()})
    return new


def _inherit_mapping(new: MappingNetwork, old: MappingNetwork, classes: Sequence[int | None]) -> None:
    tensors = new.state_dict()
    for name, tensor in old.state_dict().items():
        if name in ("embed.weight", "w_avg"):
            for row, origin in enumerate(classes):
                if origin is not None:
                    tensors[name][row] = tensor[origin]
        elif name == "fc0.weight" and tensor.shape != tensors[name].shape:
            # Classes came or went. What z does stays, and new classes start without effect.
            z_dim, scale = new.spec.z_dim, old.spec.layers[0].weight_gain / new.spec.layers[0].weight_gain
            tensors[name].zero_()[:, :z_dim] = tensor[:, :z_dim] * scale
        elif name in tensors:
            tensors[name].copy_(tensor)


def _recoloured(tensor: Tensor, channels: int) -> Tensor:
    return tensor if len(tensor) == channels else tensor.mean(0).expand(channels, *tensor.shape[1:])


def namesakes(generator: Generator, classes: Sequence[str]) -> list[int | None]:
    """The generator's class of each name. Letter case counts only if it tells classes apart."""
    known = generator.provenance.classes[: generator.c_dim]
    cased = any(len(set(map(str.casefold, names))) < len(names) for names in (known, classes))
    ids = {name if cased else name.casefold(): index for index, name in enumerate(known)}
    return [ids.get(name if cased else name.casefold()) for name in classes]
