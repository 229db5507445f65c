import torch
from torch.nn.utils import parametrizations

from fedglad.models.discriminator import spectral_norm


def test_the_spectral_norm_is_pytorchs():
    def two_passes(normed):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            layer, images = normed(torch.nn.Conv2d(3, 5, 4)), torch.randn(2, 2, 3, 8, 8)
        outputs = torch.stack([layer(batch) for batch in images])
        return outputs, torch.autograd.grad(outputs.square().sum(), layer.parameters()), layer.state_dict()

    ours, theirs = two_passes(spectral_norm), two_passes(parametrizations.spectral_norm)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
