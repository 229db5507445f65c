import torch

from fedglad.evaluation.controls import unfitted
from fedglad.seeds import Seed
from fedglad.training.examples import ImageSet
from tests.fedglad import toy


def test_initial_images_do_not_depend_on_the_chunk_size():
    like = ImageSet(torch.zeros(5, 1, 32, 32), torch.tensor([0, 0, 1, 2, 2]))
    whole, chunked = (
        unfitted(like, toy.plan(sg_batch=size).context.renderer, Seed(0)).images for size in (5, 2)
    )
    torch.testing.assert_close(chunked, whole, atol=1e-4, rtol=0)
    assert not torch.allclose(whole[0], whole[1], atol=1e-2)
