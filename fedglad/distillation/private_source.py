"""Examples that can be reached only through mechanisms that a ledger has been charged for.

A matching loss is not a sum over examples, so clipping the latents' gradients would guarantee nothing. The
targets are made private instead, and all fitting is post-processing. Each example belongs to one cell, chosen
by its label and by centres that are already released, so one query over all cells is one Gaussian mechanism.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fedglad.config.distill import DistillSettings
from fedglad.config.privacy import PrivateRunSettings
from fedglad.core.compute import Compute
from fedglad.core.errors import InputError
from fedglad.core.meter import Meter
from fedglad.core.seeds import Seed
from fedglad.distillation.client_data import SMALLEST_CLUSTER, Cells, ClassCounts, ClientData, Statistic
from fedglad.distillation.objectives.base import Queries
from fedglad.distillation.sums import noised_sums
from fedglad.models.backbones import Backbone
from fedglad.models.network import Network, Shape
from fedglad.privacy.accounting import Demand
from fedglad.privacy.clipping import clip
from fedglad.privacy.gradients import ExampleGradients
from fedglad.privacy.journal import TurnReleases
from fedglad.privacy.ledger import BudgetExhausted
from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.sgd import DpSgd
from fedglad.training.examples import Examples, RealExamples
from fedglad.training.trainer import Penalty, Recipe, train

WEIGHTS, PRIORS = "weights", "priors"
COUNTS, CENTRES, IMAGES, TARGETS = "counts", "centres", "images", "targets"
"""The mechanisms of training and of distillation, as the ledger names them."""
SHARES = {COUNTS: 0.03, CENTRES: 0.15, IMAGES: 0.2, TARGETS: 0.62}
"""Of the budget that is not spent on weights."""
PRIORS_PER_WEIGHTS = 0.05
"""The share of the class counts behind --prior-shift, over that of the weights."""

LLOYD_STEPS = 3
CENTRE_SIDE, IMAGE_SIDE = 8, 16
"""Noise grows with the number of values released, so clusters are found, and started, on small images."""
CLASS_REACH, CLUSTER_REACH = 0.8, 0.45
"""The clip bounds: a normalised pixel's typical distance from grey, and from its cluster's centre."""
TARGET_REACH = 0.5
"""Embeddings are clipped this far from their centre's, as a share of its norm."""
TALLY = 0.25
"""An example adds this share of the clip bound to its cell's count, in the same release."""
CLASS_PER_NOISE, CLUSTER_PER_NOISE = 20, 50
"""The examples that a class, and each cluster of a divided one, needs for a unit of noise on mean images."""


def training_demands(settings: DistillSettings, trainings: int, size: int) -> dict[str, Demand]:
    """Of so many local trainings, at a client of this size."""
    training, share = settings.training, settings.privacy.weight_share
    shifts = trainings * bool(training.local_epochs and training.prior_shift)
    return {
        WEIGHTS: Demand.epochs(trainings * training.local_epochs, settings.privacy.lot_size, size, share),
        PRIORS: Demand(1.0, shifts, PRIORS_PER_WEIGHTS * share),
    }


def set_demands(settings: DistillSettings, queries: Queries, size: int, classes: int) -> dict[str, Demand]:
    """Of all the sets that a client makes: finding each one's cells, and then its objective's queries."""
    fitting, sets = settings.fitting, len(settings.distilling_rounds)
    measurements = min(fitting.targets or fitting.iterations, fitting.iterations)
    by_cluster = settings.prior.pix_init == "clusters" or measurements * queries.by_cluster > 0
    by_class = measurements * queries.by_class > 0
    counts = {
        COUNTS: 1,
        CENTRES: by_cluster * (1 + LLOYD_STEPS) + by_class,
        IMAGES: by_cluster + by_class,
        TARGETS: measurements * (queries.by_class + queries.by_cluster),
    }
    rates = {TARGETS: min(1.0, fitting.batch_real * classes / size)}
    return {
        name: Demand(rates.get(name, 1.0), sets * count, SHARES[name] * (1 - settings.privacy.weight_share))
        for name, count in counts.items()
    }


@dataclass(frozen=True)
class Centres(Cells):
    """Cells that are described wholly by released values."""

    anchors: Tensor
    """An example joins the nearest of these thumbnails that has its class."""
    images: Tensor
    counts: Tensor


class PrivateSource(ClientData):
    def __init__(
        self,
        examples: Examples,
        nominal_size: int,
        shape: Shape,
        classes: int,
        compute: Compute,
        settings: PrivateRunSettings,
        releases: TurnReleases,
        makes_set: bool,
    ) -> None:
        """A turn that `makes_set` goes on without training, should the budget for that be spent."""
        self._examples, self._nominal_size = examples, nominal_size
        self._shape, self._classes, self._makes_set = shape, classes, makes_set
        self._compute, self._releases = compute, releases
        self._batch, self._max_norm = settings.max_physical_batch_size, settings.max_grad_norm
        self.gradient_bound = self._max_norm

    def __len__(self) -> int:
        return self._nominal_size

    def train(
        self, network: Network, recipe: Recipe, seed: Seed, penalty: Penalty | None, meter: Meter
    ) -> None:
        def trained(paid: Mechanism) -> dict[str, Tensor]:
            privacy = DpSgd(paid, len(self), self._max_norm, self._batch, self._releases.secret)
            train(network, self._examples, recipe, seed, self._compute,
                  rate_flag="--lr-net", penalty=penalty, privacy=privacy, meter=meter)  # fmt: skip
            return network.state_dict()

        with self._if_affordable():
            network.load_state_dict(self._releases.once(WEIGHTS, recipe.steps(len(self)), trained))
        network.eval()

    def class_counts(self) -> list[int]:
        with self._if_affordable():
            return self._counts(PRIORS)
        return [0] * self._classes

    def class_totals(self) -> ClassCounts:
        """Classes too small for their mean to rise above the noise count as absent."""
        declared = self._releases.declared
        noise = declared[IMAGES].noise_multiplier if declared[IMAGES].count else 0
        smallest = max(round(CLUSTER_PER_NOISE * noise), SMALLEST_CLUSTER)
        counts = [count * (count >= CLASS_PER_NOISE * noise) for count in self._counts(COUNTS)]
        return ClassCounts(counts, smallest)

    def classes(self, labels: Sequence[int]) -> Centres:
        return self._moved(self._class_centres(labels), IMAGES, IMAGE_SIDE, CLUSTER_REACH)

    def clusters(
        self, sizes: dict[int, int], network: Network | None, class_totals: ClassCounts, seed: Seed
    ) -> Centres:
        """Lloyd's algorithm on thumbnails, from each class's mean moved a little in random directions."""
        means, repeats = self._class_centres(list(sizes)), torch.tensor(list(sizes.values()))
        parents = torch.repeat_interleave(repeats)
        nudges = torch.randn(len(parents), self._shape[0], 4, 4, generator=seed.generator())
        images = means.images[parents] + 0.01 * self._enlarged(nudges.to(means.images.device))
        counts = (means.counts / repeats.to(means.counts.device))[parents]
        cells = Centres([means.labels[parent] for parent in parents], means.anchors[parents], images, counts)
        for _ in range(LLOYD_STEPS):
            cells = self._moved(cells, CENTRES, CENTRE_SIDE, CLUSTER_REACH)
        return self._moved(cells, IMAGES, IMAGE_SIDE, CLUSTER_REACH)

    def mean_images(self, cells: Cells, limit: int | None, seed: Seed) -> Tensor:
        assert isinstance(cells, Centres)
        return cells.images

    def means(self, cells: Cells, statistic: Statistic, limit: int | None, seed: Seed) -> Tensor:
        """The declared sampling rate takes the place of `limit`."""
        assert isinstance(cells, Centres)
        origins, bound = self._origins(cells, statistic)

        def offsets(images: Tensor, owners: Tensor) -> Tensor:
            with self._compute.autocast():
                return statistic(images, owners).float() - origins[owners]

        sums = self._release(TARGETS, cells, offsets, origins.shape[1], bound)
        return origins + sums / cells.counts[:, None]

    def clipping(self, cells: Cells, statistic: Statistic) -> Statistic:
        assert isinstance(cells, Centres)
        origins, bound = self._origins(cells, statistic)
        return lambda rows, owners: origins[owners] + clip(rows - origins[owners], bound)

    def gradients(
        self, cells: Cells, network: Network, view: Statistic, limit: int, seed: Seed
    ) -> list[Sequence[Tensor]]:
        assert isinstance(cells, Centres)
        each = ExampleGradients(network, self._shape, self._compute.autocast)
        labels, sizes = torch.tensor(cells.labels), [parameter.numel() for parameter in each.parameters]

        def rows(images: Tensor, owners: Tensor) -> Tensor:
            return each(view(images, owners), labels[owners].to(images.device)).clipped_rows(self._max_norm)

        means = self._release(TARGETS, cells, rows, sum(sizes), self._max_norm) / cells.counts[:, None]
        return [list(map(Tensor.view_as, mean.split(sizes), each.parameters)) for mean in means]

    def sums(self, backbone: Backbone) -> dict[str, Tensor]:
        assert isinstance(self._examples, RealExamples)
        return noised_sums(backbone, self._examples, self._classes, self._compute, self._releases.noised)

    def reveal(self, sizes: dict[int, int], seed: Seed) -> Tensor:
        raise InputError("A private client never shows real images. Use --pix-init clusters or noise.")

    def forfeit_rest(self) -> None:
        """Pay for a set's queries that were not made. An ε that follows noised counts would be no bound."""
        declared, made = self._releases.declared, self._releases.made
        for name in (CENTRES, IMAGES, TARGETS) if made[COUNTS] else ():
            if (rest := declared[name].count // declared[COUNTS].count - made[name]) > 0:
                with suppress(BudgetExhausted):
                    self._releases.once(name, rest, lambda paid: {})

    def _if_affordable(self) -> suppress:
        return suppress(*[BudgetExhausted] * self._makes_set)

    def _counts(self, mechanism: str) -> list[int]:
        counts = torch.bincount(self._examples.class_ids, minlength=self._classes).double()
        noised, _ = self._releases.noised(mechanism, lambda: counts, 1.0)
        return noised.clamp(0, len(self)).round().long().tolist()

    def _class_centres(self, labels: Sequence[int]) -> Centres:
        grey = torch.zeros(len(labels), *self._shape, device=self._compute.device)
        start = Centres(list(labels), _thumbnails(grey, CENTRE_SIDE), grey, grey.new_zeros(len(labels)))
        return self._moved(start, CENTRES, CENTRE_SIDE, CLASS_REACH)

    def _moved(self, cells: Centres, mechanism: str, side: int, reach: float) -> Centres:
        """One step of Lloyd's algorithm: assign examples to the centres, and move those to their means."""
        cells = replace(cells, anchors=_thumbnails(cells.images, CENTRE_SIDE))
        origins = _thumbnails(cells.images, side)
        bound = reach * math.sqrt(origins.shape[1])

        def tallied(images: Tensor, owners: Tensor) -> Tensor:
            return F.pad(
                clip(_thumbnails(images, side) - origins[owners], bound), (0, 1), value=TALLY * bound
            )

        sums = self._release(mechanism, cells, tallied, origins.shape[1] + 1, bound * math.hypot(1, TALLY))
        # A floor keeps a nearly empty cell close to where it was, and not out in the noise.
        floor = max(
            CLUSTER_PER_NOISE / 2 * self._releases.declared[IMAGES].noise_multiplier, SMALLEST_CLUSTER
        )
        counts = (sums[:, -1] / (TALLY * bound)).clamp(min=floor)
        steps = (sums[:, :-1] / counts[:, None]).unflatten(1, (-1, side, side))
        return replace(cells, images=cells.images + self._enlarged(steps), counts=counts)

    @torch.no_grad()
    def _origins(self, cells: Centres, statistic: Statistic) -> tuple[Tensor, float]:
        """The statistic of each centre, and the clip bound. Offsets from there need less noise than rows."""
        owners = torch.arange(len(cells.labels))
        batches = zip(*(x.split(self._batch) for x in (cells.images, owners)), strict=True)
        with self._compute.autocast():
            origins = torch.cat([statistic(*batch).float() for batch in batches])
        return origins, TARGET_REACH * max(float(origins.norm(dim=1).mean()), 1e-6)

    @torch.no_grad()
    def _release(
        self,
        mechanism: str,
        cells: Centres,
        rows: Callable[[Tensor, Tensor], Tensor],
        width: int,
        bound: float,
    ) -> Tensor:
        """Each cell's sum of its members' rows, estimated from a lot. Clean sums never leave here."""

        def total() -> Tensor:
            totals = torch.zeros(len(cells.labels), width, device=self._compute.device)
            for images, owners in self._lot(cells, self._releases.declared[mechanism].rate):
                totals.index_add_(0, owners.to(totals.device), clip(rows(images, owners), bound))
            return totals

        return self._releases.noised(mechanism, total, bound)[0].to(self._compute.device)

    def _lot(self, cells: Centres, rate: float) -> Iterator[tuple[Tensor, Tensor]]:
        """A new lot's images with their cells, in batches. Those of a class with no cell are left out."""
        lot, labels = self._releases.secret.lot(len(self._examples), rate), torch.tensor(cells.labels)
        lot = lot[torch.isin(self._examples.class_ids[lot], labels)]
        for start in range(0, len(lot), self._batch):
            images, classes = self._examples.batch(lot[start : start + self._batch])
            # The quicker formula's rounding depends on the batch, so one example could move another.
            distances = torch.cdist(
                _thumbnails(images, CENTRE_SIDE), cells.anchors, compute_mode="donot_use_mm_for_euclid_dist"
            )
            foreign = classes.cpu()[:, None] != labels
            yield images, distances.cpu().nan_to_num().masked_fill(foreign, torch.inf).argmin(1)
            self._compute.stop_if_abandoned()

    def _enlarged(self, images: Tensor) -> Tensor:
        return F.interpolate(images, size=self._shape[1:], mode="bicubic")


def _thumbnails(images: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(images, images.shape[2] // side).flatten(1)
