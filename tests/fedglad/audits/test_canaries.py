import math

import numpy as np
import pytest
from scipy.stats import beta

import fedglad
from fedglad.audits.canaries import audit_canaries, lower_bound
from fedglad.core.seeds import Seed
from fedglad.privacy.secret import Secret
from tests.fedglad import toy
from tests.fedglad.finished import command
from tests.fedglad.pretrained import tiny_backbone


class Faint(Secret):
    """With a tenth of the noise, in every release or only in those of one shape."""

    def __init__(self, shape=None):
        super().__init__(np.random.default_rng(0))
        self.shape = shape

    def noised(self, total, deviation):
        return super().noised(total, deviation / (10 if self.shape in (None, total.shape) else 1))


@pytest.mark.parametrize("epsilon", [1, 3])
def test_the_bound_stays_under_the_claim_and_passes_it_with_a_tenth_of_the_noise(epsilon):
    sound = audit_canaries(epsilon, 1e-5, Seed(0), Secret(np.random.default_rng(0)))
    broken = audit_canaries(epsilon, 1e-5, Seed(0), Faint())
    assert 0 < sound["lower_bound"] < epsilon < broken["lower_bound"] <= broken["highest_possible"]
    assert (sound["flagged"], broken["flagged"]) == (False, True)


def test_one_release_with_too_little_noise_is_named():
    bounds = audit_canaries(1, 1e-5, Seed(0), Faint((256, 256)))["by_release"]
    assert bounds["class sums"] < 1 < bounds["scatter"]


@pytest.mark.parametrize(("epsilon", "delta"), [(10, 1e-5), (1, 0.01)])
def test_a_claim_that_no_attack_could_refute_gets_no_verdict(epsilon, delta):
    assert "no verdict" in command("audit", "--epsilon", epsilon, "--delta", delta)


def test_without_delta_the_bound_is_clopper_and_pearsons_log_odds():
    least = beta.ppf(0.05, 90, 11)
    assert lower_bound(90, 100, 1000, 0, 0.05) == pytest.approx(math.log(least / (1 - least)), abs=1e-3)
    assert 0 < lower_bound(90, 100, 1000, 1e-4, 0.05) < lower_bound(90, 100, 1000, 0, 0.05)
    assert lower_bound(50, 100, 1000, 0, 0.05) == lower_bound(0, 100, 1000, 0, 0.05) == 0


def test_the_command_needs_a_path_or_an_epsilon():
    assert "4,000 canaries: not flagged" in command("audit", "--epsilon", 2)
    assert "either a PATH" in command("audit", status=2)
    assert "--client is for the audit of a run" in command("audit", "--epsilon", 2, "--client", 1, status=2)


@pytest.mark.parametrize("private", [False, True])
def test_a_run_of_sums_is_audited(private, tmp_path):
    chosen = {"epsilon": 500} if private else {"backbone": tiny_backbone(tmp_path / "tiny")}
    brief = {"space": "p", "ipc": 1, "iterations": 1, "eval_mode": "none", "nworkers": 1}
    run = fedglad.distill(dataset=toy.datasets(), out=tmp_path / "run", **brief, **chosen)
    found = fedglad.audit(run, dataset=toy.datasets()).summary
    assert (found["gradients"], found["synthetic_set"]["pictures"]) == (None, 3)
    assert 0 < found["model"]["membership"]["auc"]["value"] < 1
    assert bool(found["canaries"]) == private
