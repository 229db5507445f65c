import copy

import pytest
import torch

from fedglad.core.seeds import Seed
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
