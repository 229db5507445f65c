from dataclasses import dataclass, replace

import pytest
import torch

from fedglad.core.seeds import Seed
from fedglad.distillation import latents as storage
from fedglad.distillation.distiller import random_latents
from fedglad.distillation.latents import LatentOptimizer, gather
from fedglad.training.tiles import unpack_tiles
from tests.fedglad import toy

LABELS = torch.tensor([0, 0, 0, 1, 1, 2, 2])


@dataclass
class Coupled:
    """Each term couples all of its pictures."""

    terms: list

    def score(self, pictures, rows):
        loss, start = 0, 0
        for size in self.terms:
            if rows.start <= start < rows.stop:
                part = pictures[start - rows.start :][:size]
                loss = loss + (start + 1) * (part.mean(0) - 0.1).square().sum()
            start += size
        return loss


def split_gradients(renderer, latents, target):
    gradients = {name: torch.full_like(tensor, torch.nan) for name, tensor in latents.items()}

    def keep(rows, chunk):
        for name, gradient in chunk.items():
            gradients[name][rows] = gradient

    return renderer.backward(latents, target, keep), gradients


def relative_error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("space", [{"space": "p"}, {"layer": -1}, {"layer": 0}, {"layer": 2}, {"layer": 4}])
@pytest.mark.parametrize(
    ("terms", "tiles", "chunk"), [([7], 1, 3), ([3, 2, 2], 1, 2), ([1] * 7, 1, 4), ([3, 5, 12, 6, 2], 4, 2)]
)
def test_gradients_equal_one_whole_backward_pass(space, terms, tiles, chunk):
    renderer = toy.plan(sg_batch=chunk, tiles=tiles, clamp=False, **space).context.renderer
    latents, target = random_latents(renderer, LABELS, Seed(0)), Coupled(terms)
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in latents.items()}
    expected = target.score(unpack_tiles(renderer.space.render(leaves), tiles), slice(0, sum(terms)))
    expected.backward()

    loss, gradients = split_gradients(renderer, latents, target)

    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, leaf in leaves.items():
        assert relative_error(gradients[name], leaf.grad) < 2e-3  # rounding may tip one leaky ReLU


def test_the_generators_own_gradients_add_up_over_chunks():
    renderer = toy.plan(sg_batch=2, clamp=False).context.renderer
    weight = renderer.space.generator.requires_grad_(True).synthesis.layers[-2].weight
    latents, target = random_latents(renderer, LABELS, Seed(0)), Coupled([7])
    (expected,) = torch.autograd.grad(target.score(renderer.space.render(latents), slice(0, 7)), weight)

    split_gradients(renderer, latents, target)

    assert relative_error(weight.grad, expected) < 2e-3


def test_chunks_change_no_gradient_at_fifty_images_a_class():
    renderer, target = toy.plan(sg_batch=50, clamp=False).context.renderer, Coupled([50])
    latents = random_latents(renderer, torch.zeros(50).long(), Seed(0))
    _, whole = split_gradients(renderer, latents, target)
    _, chunked = split_gradients(replace(renderer, chunk_size=8), latents, target)
    assert max(relative_error(chunked[name], whole[name]) for name in latents) < 2e-3


def test_memory_follows_the_chunk_at_fifty_images_a_class():
    def largest_graph(count, chunk):
        renderer = toy.plan(sg_batch=chunk).context.renderer
        sizes = []

        class Watched:
            def render(self, latents):
                sizes.append(0)

                def saved(tensor):
                    sizes[-1] += tensor.nbytes
                    return tensor

                with torch.autograd.graph.saved_tensors_hooks(saved, lambda tensor: tensor):
                    return renderer.space.render(latents)

        latents = random_latents(renderer, torch.zeros(count).long(), Seed(0))
        split_gradients(replace(renderer, space=Watched()), latents, Coupled([count]))
        return max(sizes)

    assert largest_graph(50, 5) == largest_graph(10, 5) < 0.6 * largest_graph(10, 10)


def test_a_start_does_not_depend_on_the_chunk():
    small, large = (
        random_latents(toy.plan(sg_batch=chunk, rand_f=True).context.renderer, LABELS, Seed(3))
        for chunk in (2, 7)
    )
    torch.testing.assert_close(small, large, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["sgd", "adam"])
@pytest.mark.parametrize("mapped", [False, True])
def test_stepping_by_chunks_equals_pytorchs_optimiser(method, mapped, monkeypatch):
    if mapped:
        monkeypatch.setattr(storage, "MAX_RESIDENT_BYTES", 8)
    random = torch.Generator().manual_seed(0)
    whole = torch.randn(5, 3, generator=random)
    latents = gather(5, 2, lambda rows: {"w": whole[rows]})
    assert latents["w"].untyped_storage().resizable() != mapped
    ours = LatentOptimizer(latents, {"w": 0.2}, method)
    theirs = (
        torch.optim.SGD([whole], 0.1, 0.5) if method == "sgd" else torch.optim.Adam([whole], 0.1, (0.5, 0.9))
    )
    for _ in range(4):
        whole.grad = torch.randn(5, 3, generator=random)
        ours.begin_step(0.5)
        for rows in (slice(0, 2), slice(2, 5)):
            ours.update(rows, {"w": whole.grad[rows].clone()})
        theirs.step()
    torch.testing.assert_close(latents["w"], whole)
