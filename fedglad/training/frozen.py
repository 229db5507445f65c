"""Real examples as a frozen backbone's features, so that a head trains without running the backbone."""

from dataclasses import dataclass

from torch import Tensor, nn

from fedglad.core.compute import Compute
from fedglad.data.features import features_of
from fedglad.models.backbone_network import Pretrained
from fedglad.models.backbones import Backbone
from fedglad.training.examples import Examples, RealExamples, take


@dataclass(frozen=True)
class FeatureExamples:
    features: Tensor
    class_ids: Tensor

    def __len__(self) -> int:
        return len(self.features)

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return take(self.features, rows), self.class_ids[rows].to(self.features.device)


def real_features(backbone: Backbone, examples: RealExamples, compute: Compute) -> Tensor:
    """The whole split's are cached, so every client, partition and seed shares them."""
    features = features_of(backbone, examples.split_images, compute.device, compute.stop_if_abandoned)
    return take(features, examples.indices)


def cached_for(network: nn.Module, examples: Examples, compute: Compute) -> Examples:
    """Their features if they are real and only the network's head learns, and otherwise themselves."""
    if isinstance(network, Pretrained) and network.trunk is None and isinstance(examples, RealExamples):
        return FeatureExamples(real_features(network.backbone, examples, compute), examples.class_ids)
    return examples
