"""What the server and every client know about a run. It holds no data."""

from dataclasses import dataclass

from fedglad.compute import Compute
from fedglad.config.distill import DistillSettings
from fedglad.distillation.split_backward import Renderer
from fedglad.federation.messages import Tensors
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network, Shape
from fedglad.seeds import Seed
from fedglad.training.trainer import Recipe


@dataclass(frozen=True)
class Context:
    settings: DistillSettings
    compute: Compute
    shape: Shape
    classes: int
    flip: bool
    client_sizes: list[int]
    renderer: Renderer | None
    """None if the method makes no images."""

    @property
    def seed(self) -> Seed:
        return Seed(self.settings.seed)

    @property
    def model(self) -> ModelSpec:
        return self.settings.model_spec(self.shape[1])

    def fresh_network(self, seed: Seed, spec: ModelSpec | None = None) -> Network:
        network = build_model(spec or self.model, self.shape, self.classes, seed.generator())
        return network.to(self.compute.device)

    def network(self, weights: Tensors, spec: ModelSpec | None = None) -> Network:
        """A network of its own that holds a copy of `weights`, in evaluation mode."""
        network = self.fresh_network(self.seed, spec)
        network.load_state_dict(weights)
        return network.eval()

    @property
    def local_recipe(self) -> Recipe:
        return self._recipe(self.settings.local_epochs, self.settings.lr_net, "none")

    @property
    def server_recipe(self) -> Recipe:
        return self._recipe(self.settings.server_epochs, self.settings.lr_server, self.settings.dsa_strategy)

    def _recipe(self, epochs: int, lr: float, augmentation: str) -> Recipe:
        return Recipe(
            epochs=epochs,
            batch_size=self.settings.batch_train,
            lr=lr,
            momentum=self.settings.momentum,
            weight_decay=self.settings.reg,
            cosine=self.settings.anneal,
            augmentation=augmentation,
            flip=self.flip,
        )
