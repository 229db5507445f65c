"""One plug-in of each kind: an objective, a space, a feature source, two methods and a model.

docs/python.md has the commands that run them, and what a plug-in can rely on.
"""

import copy
import math
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from fedglad.plugins import (
    SET_PARTS,
    Context,
    DistillingMethod,
    Exchange,
    Features,
    Method,
    Objective,
    Problem,
    Queries,
    Record,
    Round,
    Seed,
    ServerState,
    Space,
    Target,
    Turn,
    average,
)


class Moments(Objective):
    """An objective measures real data, then scores synthetic images against what it measured.

    This one matches each class's mean embedding, and the mean square of its thumbnails.
    """

    queries = Queries(by_class=1)  # for --epsilon: a measurement calls `means` once, over classes

    def __init__(self, problem: Problem, *, thumbnails: Annotated[float, Field(ge=0)] = 1.0):
        super().__init__(problem)
        self.weight = thumbnails

    def measure(self, seed: Seed, position: float) -> Target:
        network = self.problem.networks.draw(seed.at("network"), position)

        def features(images, cells=None):
            squares = F.adaptive_avg_pool2d(images, 8).flatten(1).square()
            return torch.cat([network.embed(images), self.weight * squares], dim=1)

        classes = self.problem.by_class
        means = self.problem.data.means(classes.cells, features, 256, seed.at("batch"))
        return ClassMeans(classes.pictures, classes.owners, features, means)


@dataclass
class ClassMeans:
    terms: list[int]  # the loss is a sum of terms, each over this many consecutive pictures
    owners: torch.Tensor
    features: object
    means: torch.Tensor

    def score(self, pictures: torch.Tensor, rows: slice) -> torch.Tensor:
        """The terms over `rows` of the set, which never cut through a term."""
        features, owners = self.features(pictures), self.owners[rows]
        return sum((features[owners == k].mean(0) - self.means[k]).square().sum() for k in owners.unique())


class HalfSize(Space):
    """A space turns parameters into images. This one stores a quarter of the pixels, and enlarges them.

    Images are normalised like the data, and `finish` keeps them between black and white. Without `encode`,
    the start is found by --start-steps steps of Adam.
    """

    def start(self, labels, seeds):
        """Random parameters, by name, with a row for each image."""
        channels, side, _ = self.image_format.shape
        rows = [torch.randn(channels, side // 2, side // 2, generator=seed.generator()) for seed in seeds]
        return {"small": torch.stack(rows).to(self.compute.device)}

    def render(self, latents):
        return self.image_format.finish(F.interpolate(latents["small"], scale_factor=2, mode="bilinear"))

    def rates(self, settings):
        return {"small": settings.lr_img or 0.1}

    def encode(self, images):
        """Parameters that come close to these images, from which a fit starts."""
        return {"small": F.avg_pool2d(images, 2)}


class Global(Features):
    """A feature source chooses the networks under which real and synthetic images are compared.

    This one takes the trained model as it is, and a new network until there is one.
    """

    def draw(self, seed, position):
        network = self.build(seed) if self.reference is None else copy.deepcopy(self.reference)
        return network.eval().requires_grad_(False)


TRAIN = Exchange("train", uploads=frozenset({"weights"}))


class ServerRate(Method):
    """A method has a client half and a server half, which share nothing but records of tensors and JSON.

    This one is FedAvg with a learning rate on the server.
    """

    def __init__(self, context: Context, *, rate: float = 1.0):
        super().__init__(context)
        self.rate = rate

    def client(self, turn: Turn) -> tuple[Record, Record]:
        network = self.train_locally(turn, turn.meter)
        return Record({"weights": network.state_dict()}), Record()  # the upload, and what the client keeps

    def server(self, state: ServerState, this: Round) -> ServerState:
        mean = average(this.ask(TRAIN, Record({"weights": state.weights}), this.meter), "weights")
        weights = {name: old + self.rate * (mean[name] - old) for name, old in state.weights.items()}
        return self.with_weights(state, weights)


BOTH = Exchange("train and distil", uploads=SET_PARTS | {"weights"})


class TrainThenDistil(DistillingMethod):
    """Clients make images with the run's space, features and objective, and the server trains on them.

    The default objective has the server fit the set, so choose another, such as --objective dm.
    """

    def client(self, turn):
        training, distilling = turn.meter.split([1, 4])  # shares of the progress bar
        network = self.train_locally(turn, training)
        upload, kept = self.distil_locally(turn, distilling, network)
        return upload | Record({"weights": network.state_dict()}), kept

    def server(self, state, this):
        asking, training = this.meter.split([10, 1])
        uploads = this.ask(BOTH, self.request(state), asking)
        state = self.pool_uploads(self.with_weights(state, average(uploads, "weights")), uploads, this)
        return self.train_on_pool(state, this, training)


class TwoLayers(nn.Sequential):
    """A model is built from the images' (channels, height, width) and the number of classes.

    The last `nn.Linear` that it declares must give the logits. That layer's input is the embedding that
    objectives match. Initial weights and dropout are drawn from the run's seed.
    """

    def __init__(self, shape: tuple[int, int, int], classes: int, *, hidden: int = 64):
        layers = nn.Linear(math.prod(shape), hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, classes)
        super().__init__(nn.Flatten(), *layers)
