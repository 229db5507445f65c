import torch

import stylegan_xl
from tests.stylegan_xl.snapshots import dumps, official, tiny


def test_a_checkpoint_with_fp16_layers_runs_both_ways_in_float32(tmp_path):
    generator = tiny()
    root = official(generator)
    for name in generator.layer_names:
        layer, weight = root["synthesis"][name], getattr(generator.synthesis, name).weight
        weight.copy_(weight.half())
        layer.state["use_fp16"], layer.state["_buffers"]["weight"] = True, weight.half()
    (tmp_path / "half.pkl").write_bytes(dumps({"G_ema": root}))

    def image_and_gradient(network):
        ws = network.mapping(torch.ones(1, network.z_dim), [0]).requires_grad_()
        image = network.synthesis(ws)
        return image, *torch.autograd.grad(image.square().sum(), ws)

    found = image_and_gradient(stylegan_xl.load(tmp_path / "half.pkl"))
    assert all(tensor.dtype == torch.float32 and tensor.any() for tensor in found)
    torch.testing.assert_close(found, image_and_gradient(generator))
