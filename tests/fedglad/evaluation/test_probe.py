"""Frozen backbones in the pool."""

import pytest
import torch
import torch.nn.functional as F

from fedglad.core.seeds import Seed
from fedglad.evaluation.comparison import Candidate, Comparison
from fedglad.evaluation.probe import LinearProbe
from fedglad.evaluation.tables import CORESETS, detail_lines
from fedglad.events import ignore
from fedglad.models.backbones import load_backbone
from fedglad.training.examples import ImageSet
from fedglad.training.logistic import logistic_head
from tests.fedglad import toy
from tests.fedglad.pretrained import tiny_backbone

LABELS = torch.arange(3)


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return [tiny_backbone(tmp_path_factory.mktemp("backbone"), seed=seed) for seed in (0, 1)]


def test_each_backbone_fits_a_head_to_the_herding_of_its_own_features(names):
    options = {"eval_mode": ",".join(names), "coresets": "all", "dsa_strategy": "auto", "full_control": True}
    evaluator = toy.plan(space="p", **options).evaluator
    results = Comparison(evaluator, ignore).results(Candidate(ImageSet(torch.randn(3, 1, 32, 32), LABELS)))
    (images, labels), _, (test, test_labels) = toy.arrays()
    for name, row in zip(names, results.values(), strict=True):
        features, tested = (load_backbone(name)(x / 255) for x in (images, test))
        classes = [features[labels == label] for label in LABELS]
        nearest = torch.stack([own[(own - own.mean(0)).norm(dim=1).argmin()] for own in classes])
        guesses = F.linear(tested, *logistic_head(nearest, LABELS, 3)).argmax(1)
        recall = [(guesses[test_labels == label] == label).double().mean().item() for label in LABELS]
        assert row["herding"]["recall"] == pytest.approx(recall, abs=0.051)
        assert set(CORESETS) < row.keys()
    assert "logistic regression" in detail_lines(results, "abc")[-1]


def test_only_what_an_export_keeps_reaches_the_head(names):
    evaluator = toy.plan(space="p", eval_mode=names[0]).evaluator
    pixels = (255 * torch.randn(3, 1, 32, 32, generator=Seed(0).generator())).round() / 255
    heads = [
        evaluator.train(
            evaluator.pool[0], ImageSet(evaluator.test.normalisation.apply(x), LABELS), LinearProbe(), Seed(0)
        ).classifier.weight
        for x in (pixels.clamp(0, 1), pixels + 0.4 / 255, pixels + 0.6 / 255)
    ]
    assert torch.equal(heads[0], heads[1]) and not torch.equal(heads[0], heads[2])
