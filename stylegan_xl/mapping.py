"""The mapping network: from noise and a class to one w for each layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stylegan_xl.dense import Dense
from stylegan_xl.description import Architecture, require

ClassIds = Tensor | Sequence[int] | None


class MappingNetwork(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.spec = spec = architecture.mapping
        self.num_ws = architecture.num_ws
        if spec.embed_proj:
            table = torch.empty(spec.classes, spec.embed_proj.inputs)
            self.embed = nn.Embedding.from_pretrained(table, freeze=False)  # draws nothing from global state
            self.embed_proj = Dense(spec.embed_proj)
        for index, layer in enumerate(spec.layers):
            self.add_module(f"fc{index}", Dense(layer))
        self.w_avg = nn.Buffer(torch.zeros(max(spec.classes, 1), architecture.w_dim))  # a row for each class

    def forward(
        self,
        z: Tensor,
        class_ids: ClassIds = None,
        truncation_psi: float = 1.0,
        truncation_cutoff: int | None = None,
    ) -> Tensor:
        """Map N×z_dim noise and N class ids to N×num_ws×w_dim.

        A `truncation_psi` below 1 pulls the first `truncation_cutoff` rows, or all, towards the average w.
        """
        require(z.shape[1:] == (self.spec.z_dim,), f"z must be N×{self.spec.z_dim}, not {tuple(z.shape)}.")
        ids = self._checked(class_ids, len(z))
        x = _normalise(z.to(self.w_avg))
        if ids is not None:
            x = torch.cat([x, _normalise(self.embed_proj(self.embed(ids)))], dim=1)
        for index in range(len(self.spec.layers)):
            x = self.get_submodule(f"fc{index}")(x)
        ws = x[:, None].repeat(1, self.num_ws, 1)
        if truncation_psi != 1:
            average = self.w_avg if ids is None else self.w_avg[ids]
            ws[:, :truncation_cutoff] = average.lerp(x, truncation_psi)[:, None]
        return ws

    def _checked(self, class_ids: ClassIds, count: int) -> Tensor | None:
        classes = self.spec.classes
        if class_ids is None:
            require(not classes, f"This generator is conditional. Give class ids from 0 to {classes - 1}.")
            return None
        require(classes > 0, "This generator is unconditional. Give no class ids.")
        ids = torch.as_tensor(class_ids)
        whole = not ids.is_floating_point()
        require(
            ids.shape == (count,) and whole, f"Give {count} integer class ids, one for each z, not one-hot."
        )
        ids = ids.long()
        if ids.is_cpu:  # looking would stall a GPU, where the embedding checks them itself
            require(bool(((ids >= 0) & (ids < classes)).all()), f"Class ids must be from 0 to {classes - 1}.")
        return ids.to(self.w_avg.device)


def _normalise(x: Tensor) -> Tensor:
    return x * (x.square().mean(dim=1, keepdim=True) + 1e-8).rsqrt()
