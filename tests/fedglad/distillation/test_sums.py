import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fedglad
from fedglad.distillation.gaussians import SHRINKAGE, Gaussians, combined, denoised
from fedglad.distillation.sums import pooled_means
from fedglad.events import Notice
from fedglad.models.backbones import load_backbone
from fedglad.models.scattering import scatter
from fedglad.privacy.sums import QUERIES, feature_sums, mean_image
from tests.fedglad import toy
from tests.fedglad.pretrained import published, tiny_backbone

QUICK = {"ipc": 1, "iterations": 0, "eval_mode": "none", "device": "cpu", "jobs": 1}


def one_shot(out, **options):
    return fedglad.distill(**{"dataset": toy.datasets(), "out": out} | QUICK | options)


def central_lda(features, labels):
    means = np.stack([features[labels == label].mean(0) for label in np.unique(labels)])
    within = np.cov((features - means[labels]).T, bias=True)
    weight = np.linalg.solve(within + SHRINKAGE * within.trace() / len(within) * np.eye(len(within)), means.T)
    return lambda rows: rows @ weight - (means * weight.T).sum(1) / 2


def noised_sites(features, labels, multiplier, owners):
    draws = torch.Generator().manual_seed(0)

    def release(name, total, bound):
        own = multiplier * (QUERIES[name][0] / QUERIES[name][1]) ** 0.5
        return total() + own * bound * torch.randn(total().shape, generator=draws), own

    def site(rows):
        sums = feature_sums(features[rows], labels[rows], int(labels.max()) + 1, release)
        dark = torch.full((int(rows.sum()), 3, 8, 8), 0.3)
        return sums | {"images": mean_image(lambda: dark, float(sums["examples"]), release)[None]}

    return [site(owners == k) for k in owners.unique()]


@pytest.mark.parametrize("cuts", [[120], [40, 40, 40], [7, 50, 63]])
def test_the_head_is_the_central_one_for_any_split(tmp_path, cuts):
    (images, labels), _, test = toy.arrays()
    clients = list(zip(images.split(cuts), labels.split(cuts), strict=True))
    one_shot(tmp_path / "run", dataset=test, clients=clients, method="sums")
    central = central_lda(scatter(images / 255).double().numpy(), labels.numpy())
    expected = torch.from_numpy(central(scatter(test[0] / 255).double().numpy()))
    found = fedglad.load_model(tmp_path / "run")(test[0] / 255).detach()
    torch.testing.assert_close(
        found - found[:, :1], (expected - expected[:, :1]).float(), rtol=1e-2, atol=0.3
    )


def test_a_class_with_too_few_different_images_is_withheld_and_named(tmp_path):
    (images, labels), _, test = toy.arrays()
    few = torch.cat([torch.arange(40), torch.tensor([80, 81, 82, 83] * 3)])
    sites = {"north": (images[few], labels[few]), "south": (images[:80], labels[:80])}
    events = []
    result = one_shot(
        tmp_path / "run",
        dataset=test,
        clients=sites,
        classes=["trouser", "pullover", "trainer"],
        method="sums",
        listener=events.append,
    )
    assert any("north withholds 'trainer'" in event.text for event in events if isinstance(event, Notice))
    assert result.labels.tolist() == [0, 1]
    assert not fedglad.load_model(tmp_path / "run").classifier.weight[2].any()


def test_five_images_of_a_class_at_a_site_are_enough_and_a_site_of_one_adds_nothing(tmp_path):
    (images, labels), _, test = toy.arrays()
    five, one = (images[::8], labels[::8]), (images[1:2], labels[1:2])
    for name, clients in (("alone", [five]), ("joined", [five, one])):
        result = one_shot(tmp_path / name, dataset=test, clients=clients, method="sums")
        assert result.labels.tolist() == [0, 1, 2]
    torch.testing.assert_close(*(fedglad.load_model(tmp_path / x).state_dict() for x in ("alone", "joined")))


def test_an_absent_class_never_wins_however_tight_the_others_are():
    tight = Gaussians(torch.tensor([0, 2]), torch.eye(2), torch.full((2,), 1e-6), torch.eye(2), 0.0)
    between = torch.tensor([[0.501, 0.499], [0.499, 0.501]])
    assert F.linear(between, *tight.head(3)).argmax(1).tolist() == [0, 2]


def test_small_sites_do_not_drown_the_mean_image_in_their_noise():
    owners = torch.cat([torch.zeros(5000), 1 + torch.arange(450) // 50])
    sites = noised_sites(torch.ones(len(owners), 4), torch.arange(len(owners)) % 10, 3.73, owners)
    alone, pooled = (pooled_means(some, "images", torch.tensor([0])) - 0.3 for some in (sites[:1], sites))
    assert pooled.norm() < 1.1 * alone.norm()


def test_a_backbone_makes_one_shot_the_default_and_several_can_share_the_fit(tmp_path):
    names = [tiny_backbone(tmp_path / name, seed=seed) for seed, name in enumerate("ab")]
    alone = one_shot(tmp_path / "alone", backbone=names[0], iterations=5, nworkers=2, beta=5)
    both = one_shot(tmp_path / "both", backbone=names, iterations=5, nworkers=2, beta=5)
    assert (both.summary["method"], both.summary["rounds"]) == ("sums", 1)
    assert both.summary["global_accuracy"] == alone.summary["global_accuracy"]
    assert both.summary["upload_bytes"] == 2 * alone.summary["upload_bytes"]
    assert not torch.equal(alone.images, both.images)


def test_the_set_does_not_depend_on_the_generators_chunks(tmp_path):
    sets = [
        one_shot(tmp_path / str(chunk), method="sums", ipc=2, iterations=3, space="wp", sg_batch=chunk).images
        for chunk in (1, 6)
    ]
    torch.testing.assert_close(*sets, rtol=0, atol=2e-3)


def test_fitting_teaches_a_published_backbone_more_than_mean_images_do(tmp_path):
    options = {"backbone": published().name, "eval_mode": "S", "nworkers": 1}
    (row,) = one_shot(tmp_path / "run", iterations=80, **options).summary["evaluation"].values()
    assert row["synthetic"]["mean"] > row["centroids"]["mean"] + 0.1


def test_epsilon_alone_gives_one_shot_and_spends_it_all(tmp_path):
    result = one_shot(tmp_path / "run", epsilon=200, objective="ridge", nworkers=1, iterations=2)
    assert (result.summary["method"], result.summary["global_model"]) == ("sums", "scattering")
    assert 198 <= result.summary["privacy"]["epsilon"] <= 200
    assert result.summary["global_accuracy"] > 0.8 and result.labels.tolist() == [0, 1, 2]
    ledger = json.loads(next((tmp_path / "run").rglob("client_00000.json")).read_text())
    assert {name: line["charged"] for name, line in ledger["runs"]["run"].items()} == {
        name: count for name, (count, _) in QUERIES.items()
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rounds": 3}, "has one round"),
        ({"model": "ConvNet"}, "needs fixed features"),
        ({"lr_net": 1}, "no effect"),
    ],
)
def test_what_one_shot_cannot_do_is_refused(tmp_path, options, cause):
    with pytest.raises(fedglad.InputError, match=cause):
        one_shot(tmp_path / "run", method="sums", **options)


def test_a_class_that_no_site_could_release_alone_counts_once_summed():
    draws = torch.Generator().manual_seed(0)
    labels, centres = torch.arange(6000) % 3, 1 + 0.4 * torch.randn(3, 32, generator=draws)
    features = 5 * (centres[labels] + 0.3 * torch.randn(6000, 32, generator=draws))
    sites = noised_sites(features, labels, 3.73, torch.arange(6000) // 60)  # ε 1, and 20 of a class at a site
    assert combined(sites[:1], unit=False) is None
    weight, bias = combined(sites, unit=False).head(3)
    assert (F.linear(features, weight, bias).argmax(1) == labels).float().mean() > 0.9


def test_denoising_recovers_the_variance_along_each_eigenvector():
    true, noise = torch.cat([torch.tensor([8.0, 4.0]), torch.full((398,), 0.3)]).double(), 1.0
    wigner = torch.randn(400, 400, generator=torch.Generator().manual_seed(0)).double() * noise / 800**0.5
    observed, axes = torch.linalg.eigh(true.diag() + wigner + wigner.T)
    oracle = true @ axes.square()
    assert (denoised(observed, noise) - oracle).norm() < 0.2 * (observed - oracle).norm()


def test_scattering_barely_moves_with_a_shift_and_tells_orientations_apart():
    stripes = (torch.arange(32) % 4 < 2).float().expand(1, 1, 32, 32)
    upright, shifted, turned = map(scatter, (stripes, stripes.roll(1, 3), stripes.transpose(2, 3)))
    assert upright.norm() == pytest.approx(1) and upright.shape[1] == load_backbone("scattering").width
    assert (upright - shifted).norm() < 0.5 * (upright - turned).norm()
