"""What a GPU trains as a stack, against the same networks trained one at a time."""

from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from fedglad.core.compute import Compute
from fedglad.core.meter import UNWATCHED
from fedglad.core.seeds import Seed
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.models.stack import Stack, stack_size
from fedglad.training.examples import ImageSet
from fedglad.training.stacked import Stacker, Training
from fedglad.training.trainer import Recipe, train
from tests.fedglad import toy

CPU = Compute(torch.device("cpu"))
SGD = Recipe(epochs=2, batch_size=4, lr=0.01, momentum=0.9, weight_decay=0.01, augmentation="color_shift")


def training(label, size, recipe=SGD, soft=False, norm="auto"):
    draws, spec = Seed(size).generator(), replace(ModelSpec.parse(label), norm=norm)
    labels = torch.rand(size, 1, 3, generator=draws).softmax(2) if soft else None
    examples = ImageSet(torch.randn(size, 3, 16, 16, generator=draws), torch.arange(size) % 3, 1, labels)
    return Training(
        label, lambda: build_model(spec, (3, 16, 16), 3, Seed(size).generator()), examples, recipe, Seed(size)
    )


def stacked(*members):
    stacker = Stacker(dict(enumerate(members)), CPU)
    return [stacker.take(place, UNWATCHED) for place in range(len(members))]


@pytest.mark.parametrize(
    ("label", "sizes", "recipe", "soft"),
    [
        ("ConvNet-w4", (7, 3, 13), SGD, False),
        ("ResNet18-w4", (7, 8), replace(SGD, lr=1e-4, averaging=0.9, warmup=0.5, cosine=True), True),
        ("AlexNet-w8", (7, 8), replace(SGD, optimizer="muon", lr=1e-3), False),
    ],
)
def test_a_stack_ends_where_each_member_would(label, sizes, recipe, soft):
    members = [training(label, size, recipe, soft) for size in sizes]
    for member, found in zip(members, stacked(*members), strict=True):
        train(alone := member.build(), member.examples, recipe, member.seed, CPU, rate_flag="")
        start, wanted, got = map(
            torch.nn.utils.parameters_to_vector, (x.parameters() for x in (member.build(), alone, found))
        )
        assert (got - wanted).norm() < 0.01 * (wanted - start).norm()


def test_only_like_trainings_are_stacked():
    small, scheduled = partial(training, "ConvNet-w4"), replace(SGD, cosine=True)
    members = [small(5), training("ConvNet-w8", 5), small(5, scheduled), small(9, scheduled), small(9)]
    assert [network is not None for network in stacked(*members)] == [True, False, False, False, True]
    assert stacked(*[small(5, norm="batch")] * 2) == stacked(*[training("ViT-w16-d1", 5)] * 2) == [None, None]


def test_small_batches_do_not_fill_a_gpu_with_weights():
    assert stack_size(training("ResNet18-w64", 1).build(), 16 * 16) == 6  # of 11.2 million each


def test_a_stack_that_the_gpu_cannot_hold_is_left_to_train_one_by_one(monkeypatch):
    monkeypatch.setattr(Stack, "forward", forward := Mock(side_effect=torch.OutOfMemoryError))
    assert stacked(*[training("ConvNet-w4", 5)] * 3) == [None] * 3
    forward.assert_called_once()


def test_a_member_that_diverges_spoils_no_other():
    sound, broken = training("ConvNet-w4", 5), training("ConvNet-w4", 6)
    broken.examples.images.fill_(torch.nan)
    assert [network is not None for network in stacked(broken, sound)] == [False, True]


def test_a_run_stacks_its_clients_pool_and_evaluations_and_ends_alike(tmp_path, monkeypatch):
    def run(name):
        options = {"objective": "ridge", "space": "p", "nworkers": 3, "prior_shift": 1.0, "eval_mode": "S"}
        return toy.distill(tmp_path / name, num_eval=2, **options)

    alone, sizes, build = run("alone"), [], Stack.__init__
    monkeypatch.setattr(Compute, "stacks", True)
    monkeypatch.setattr(
        Stack, "__init__", lambda own, members: sizes.append(len(members)) or build(own, members)
    )
    together = run("together")
    assert sizes == [3, 2, 4]  # the clients; two steps' networks; two repeats of the set and its control
    torch.testing.assert_close(together.images, alone.images, rtol=0, atol=0.02)
    torch.testing.assert_close(together.model.state_dict(), alone.model.state_dict(), rtol=0, atol=1e-3)
    assert together.summary["evaluation"]["ConvNet-w8"]["lead"] == pytest.approx(
        alone.summary["evaluation"]["ConvNet-w8"]["lead"], abs=0.02
    )
