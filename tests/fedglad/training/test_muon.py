import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from fedglad.core.seeds import Seed
from fedglad.models.adapter import Adapted
from fedglad.models.build import build_model
from fedglad.models.names import ModelSpec
from fedglad.training.muon import Muon, orthogonalised


def by_svd(matrix):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_only_the_singular_values_change(shape):
    matrices = torch.randn(2, *shape, generator=Seed(0).generator())
    torch.testing.assert_close(
        orthogonalised(matrices), torch.stack(list(map(by_svd, matrices))), atol=1e-4, rtol=0
    )
    assert not orthogonalised(torch.zeros(1, *shape)).any()


def test_two_steps_against_a_loop_and_adamw():
    draws = Seed(0).generator()
    network = build_model(ModelSpec("ConvNet", 4), (1, 8, 8), 3, draws)
    twin, optimizer = copy.deepcopy(network), Muon(network, 0.01, (0.9, 0.99), 0.5)
    momenta = {block.conv.weight: 0 for block in twin.blocks}
    adam = torch.optim.AdamW(
        [x for x in twin.parameters() if x not in momenta], 0.01, (0.9, 0.99), weight_decay=0.5
    )
    for _ in range(2):
        for own, other in zip(network.parameters(), twin.parameters(), strict=True):
            own.grad = torch.randn(own.shape, generator=draws)
            other.grad = own.grad.clone()
        optimizer.step()
        optimizer.zero_grad()
        adam.step()
        for weight in momenta:
            momenta[weight] = 0.9 * momenta[weight] + weight.grad
            step = by_svd((weight.grad + 0.9 * momenta[weight]).flatten(1))
            weight.data = 0.995 * weight.data - 0.004 * step.shape[1] ** 0.5 * step.view(weight.shape)
    torch.testing.assert_close(network.state_dict(), twin.state_dict())
    assert all(parameter.grad is None for parameter in network.parameters())


@pytest.mark.filterwarnings("error")
def test_any_plugins_layers_learn():
    """Channels-last is how a fine-tuned backbone keeps its weights."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Conv2d(2, 4, 3), weight_norm(nn.Conv2d(4, 4, 1)), nn.Flatten(), nn.Linear(4, 3)
        network = Adapted(nn.Sequential(*layers)).to(memory_format=torch.channels_last)
        network(torch.randn(5, 2, 3, 3)).square().sum().backward()
    before = copy.deepcopy(network.state_dict())
    Muon(network, 0.01, (0.9, 0.99), 0.0).step()
    assert not [name for name, weight in network.state_dict().items() if weight.equal(before[name])]


def test_a_huge_matrix_follows_adamw():
    network = Adapted(nn.Sequential(nn.Linear(1025, 1025), nn.Linear(1025, 8), nn.Linear(8, 3)))
    huge, small, _ = network.body
    following = set(Muon(network, 0.01, (0.9, 0.99), 0.0).param_groups[0]["params"])
    assert huge.weight in following and small.weight not in following
