"""A lower bound on the ε of private sums, from planted canaries (Steinke, Nasr and Jagielski, 2023).

A coin decides whether each canary joins the data. The data goes through a private client's own code, and an
attacker who sees only the upload guesses the coins. A guarantee limits how many guesses can be right.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom
from torch import Tensor

from fedglad.core.compute import Compute
from fedglad.core.records import Tensors
from fedglad.core.seeds import Seed
from fedglad.data.dataset import Split
from fedglad.distillation.sums import noised_sums
from fedglad.federation.methods.sums import sum_demands
from fedglad.models.backbones import Backbone
from fedglad.privacy.accounting import calibrate
from fedglad.privacy.journal import Journal, TurnReleases
from fedglad.privacy.ledger import Account, Ledger
from fedglad.privacy.secret import Secret
from fedglad.privacy.sums import SCATTER, SUMS
from fedglad.training.examples import Normalisation, RealExamples

CLIENTS, CANARIES, SHAPE = 4, 1000, (1, 16, 16)
"""Each client has this many canaries. They are disjoint, so together they have one client's ε."""
GUESSES = (100, 1000)
"""The attacker guesses only where it is surest. Each number is a test, and they share the chance of error."""
CONFIDENCE = 0.95


class _Pixels(Backbone):
    """The guarantee holds for any features. Under these, random patterns are all but orthogonal."""

    def __init__(self) -> None:
        self.name = self.identity = "canaries"
        self.width = torch.Size(SHAPE).numel()

    def __call__(self, images: Tensor) -> Tensor:
        return F.normalize(images.flatten(1) - 0.5)


def audit_canaries(epsilon: float, delta: float, seed: Seed, secret: Secret) -> dict[str, Any]:
    mechanisms, draws = calibrate(sum_demands(1), epsilon, delta), seed.at("canaries").generator()
    images = 255 * torch.randint(2, (CLIENTS, CANARIES, *SHAPE), generator=draws, dtype=torch.uint8)
    planted = torch.rand(CLIENTS, CANARIES, generator=draws) < 0.5
    with TemporaryDirectory() as folder:
        accounts = [
            Ledger(Path(folder, f"{k}", "ledger.json")).declare("audit", mechanisms) for k in range(CLIENTS)
        ]
        scores = [
            _scores(_upload(own, chosen, account, secret), own)
            for own, chosen, account in zip(images, planted, accounts, strict=True)
        ]
    of_sums, of_scatter = torch.cat(scores, 1)
    attacks = {SUMS: of_sums, SCATTER: of_scatter, "both": of_sums + of_scatter}
    error = (1 - CONFIDENCE) / len(attacks) / len(GUESSES)

    def bound(score: Tensor, guesses: int) -> float:
        ranked = planted.flatten()[score.argsort()]
        right = int(ranked[-guesses // 2 :].sum() + (~ranked[: guesses // 2]).sum())
        return lower_bound(right, guesses, planted.numel(), delta, error)

    bounds = {name: max(bound(score, guesses) for guesses in GUESSES) for name, score in attacks.items()}
    highest = max(lower_bound(n, n, planted.numel(), delta, error) for n in GUESSES)
    return {
        "canaries": planted.numel(),
        "claimed_epsilon": epsilon,
        "delta": delta,
        "confidence": CONFIDENCE,
        "lower_bound": max(bounds.values()),
        "by_release": bounds,
        "highest_possible": highest,
        # Where even sums with no noise would pass, passing shows nothing.
        "flagged": max(bounds.values()) > epsilon if highest > epsilon else None,
    }


def lower_bound(right: int, guesses: int, canaries: int, delta: float, error: float) -> float:
    """The largest ε under which so many right guesses have a chance of at most `error`."""
    fewer = np.arange(1, right + 1)

    def excess(epsilon: float) -> float:
        tail = binom.sf(right - 1, guesses, expit(epsilon))
        slope = ((binom.sf(right - 1 - fewer, guesses, expit(epsilon)) - tail) / fewer).max(initial=0)
        return tail + 2 * canaries * delta * slope - error

    return brentq(excess, 0, 30, xtol=1e-4) if excess(0) < 0 else 0.0


def _upload(images: Tensor, planted: Tensor, account: Account, secret: Secret) -> Tensors:
    """Each canary is a class of its own, so that nothing but noise hides it."""
    examples = RealExamples.of(Split(images[planted], planted.nonzero()[:, 0]), Normalisation([0.0], [1.0]))
    releases = TurnReleases(Journal(account, account.ledger.path.parent), "audit", secret)
    return noised_sums(_Pixels(), examples, CANARIES, Compute(torch.device("cpu")), releases.noised)


def _scores(upload: Tensors, images: Tensor) -> Tensor:
    """How much of each canary is in its class's sum, and in the scatter, in units of their spread."""
    features = _Pixels()(images / 255)
    upper = features.new_zeros(features.shape[1], features.shape[1])
    upper[*torch.triu_indices(*upper.shape)] = upload["scatter"]
    scores = torch.stack([(upload["sums"] * features).sum(1), (features @ upper * features).sum(1)])
    return (scores - scores.mean(1, keepdim=True)) / scores.std(1, keepdim=True)
