"""What the server and every client know about a run. It holds no data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from fedglad.config.distill import DistillSettings
from fedglad.config.sparsity import Stage
from fedglad.core.compute import Compute
from fedglad.core.devices import send
from fedglad.core.records import Tensors
from fedglad.core.seeds import Seed
from fedglad.distillation.split_backward import Renderer
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.network import Network, Shape
from fedglad.training.examples import Normalisation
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
    normalisation: Normalisation
    class_names: Sequence[str] = ()
    site_names: Sequence[str] = ()
    """Of the clients, if the data came divided."""

    def client_name(self, client: int) -> str:
        """What messages call a client."""
        return f"site {self.site_names[client]}" if self.site_names else f"client {client}"

    @property
    def seed(self) -> Seed:
        return Seed(self.settings.compute.seed)

    @property
    def model(self) -> ModelSpec:
        return self.settings.network.spec(self.shape[1])

    def client_seed(self, number: int, client: int) -> Seed:
        return self.seed.at("client", number, client)

    def fresh_network(self, seed: Seed, spec: ModelSpec | None = None) -> Network:
        network = build_model(
            spec or self.model, self.shape, self.classes, seed.generator(), self.normalisation
        )
        return send(network, self.compute.device)

    def network(self, weights: Tensors, spec: ModelSpec | None = None) -> Network:
        """A network of its own that holds a copy of `weights`, in evaluation mode."""
        network = self.fresh_network(self.seed, spec)
        network.load_state_dict(weights)
        return network.eval()

    def local_recipe(self, number: int) -> Recipe:
        """A client's training in round `number`."""
        training, privacy = self.settings.training, self.settings.privacy
        epochs, augmentation = training.local_epochs, training.local_augmentation
        recipe = self._recipe("clients", number, epochs, training.lr_net, augmentation)
        return recipe if privacy.epsilon is None else replace(recipe, batch_size=privacy.lot_size)

    def server_recipe(self, number: int) -> Recipe:
        training = self.settings.training
        return self._recipe(
            "server", number, training.server_epochs, training.lr_server, training.augmentation
        )

    def kept(self, number: int, clients: Sequence[int], pooled: int) -> dict[Stage, float]:
        """The mean fraction kept in a round, by these clients and on this many pooled examples."""
        trainings: dict[Stage, tuple[Recipe, list[int]]] = {
            "clients": (self.local_recipe(number), [self.client_sizes[client] for client in clients]),
            "server": (self.server_recipe(number), [pooled] if pooled else []),
        }
        return {
            stage: fmean(map(recipe.mean_kept, sizes))
            for stage, (recipe, sizes) in trainings.items()
            if stage in self.settings.sparse.sparse_stages and recipe.epochs and sizes
        }

    def _recipe(self, stage: Stage, number: int, epochs: int, lr: float, augmentation: str) -> Recipe:
        return Recipe(
            epochs=epochs,
            batch_size=self.settings.training.batch_train,
            lr=lr * self.settings.rate_scale(number),
            momentum=self.settings.training.momentum,
            weight_decay=self.settings.training.reg,
            augmentation=augmentation,
            flip=self.flip,
            sparsity=self.settings.sparse.sparsity_in(stage),
            earlier_epochs=(number - 1) * epochs,
            planned_epochs=self.settings.federation.planned_rounds * epochs,
        )
