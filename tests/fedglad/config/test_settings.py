import pytest

from fedglad.config.distill import DistillSettings
from fedglad.config.files import read_config, write_config
from fedglad.config.presets import PRESETS
from fedglad.core.errors import InputError

resolve, preset_values = DistillSettings.resolve, DistillSettings.preset_values


def test_later_layers_win_and_displace_their_rivals():
    settings = resolve(
        {"rounds": 2, "ipc": 3, "beta": 0.1, "seed": 4}, {"round": 5, "budget": 7}, {"bias": 0.5}
    )
    assert (settings.rounds, settings.seed) == (5, 4)
    assert (settings.ipc, settings.budget, settings.beta, settings.bias) == (None, 7, None, 0.5)


def test_a_methods_own_defaults_yield_to_what_is_given():
    assert resolve({"method": "FedDM"}).objective == "dm"
    assert resolve({"method": "FedDM", "objective": "DC"}).objective == "dc"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"nworker": 3}, "Did you mean nworkers"),
        ({"rounds": 0}, "--rounds cannot be 0"),
        ({"rounds": "many"}, "--rounds cannot be 'many'"),
        ({"rounds": True}, "--rounds takes a value"),
        ({"rounds": 1, "round": 2}, "given twice"),
        ({"lr_net": "nan"}, "finite"),
        ({"frac": 1.5}, "--frac"),
        ({"sg_batch": "0"}, "greater than 0, or it should be 'auto'"),
        ({"method": "fedavrg"}, "Did you mean fedavg"),
        ({"model": "VGG11", "depth": 3}, "fixed depth"),
        ({"eval_mode": "ConvNet,ResNet19"}, "Did you mean ResNet18"),
        ({"ipc": 1, "budget": 5}, "exclude each other"),
        ({"generator": "compact", "rand_gan_un": True}, "exclude each other"),
        ({"tiles": 3}, "1, 4 or 16"),
        ({"soft_labels": True, "learn_labels": True}, "only one"),
        ({"keep_latents": True, "pool": "all"}, "--pool last"),
    ],
)
def test_wrong_settings_are_explained(values, message):
    with pytest.raises(InputError, match=message):
        resolve(values)


@pytest.mark.parametrize(
    ("mode", "labels"),
    [
        ("none", []),
        ("S", ["ConvNet-w32"]),
        ("cifar", ["ConvNet-w32", "AlexNet", "ResNet18", "VGG11", "ViT"]),
        ("imagenet", ["ConvNet-w32", "ResNet18ImageNet", "ResNet34"]),
        ("vitcifar, ViT,convnet", ["ViT", "ConvNet"]),
    ],
)
def test_pools(mode, labels):
    settings = resolve({"eval_mode": mode})
    assert [spec.label for spec in settings.pool_specs(settings.network.spec(32))] == labels


@pytest.mark.parametrize("name", PRESETS)
def test_settings_survive_their_file(name, tmp_path):
    settings = resolve(preset_values(name))
    write_config(tmp_path / "config.toml", settings)
    assert resolve(read_config(tmp_path / "config.toml")) == settings


@pytest.mark.parametrize("name", [name for name in PRESETS if name.startswith(("fed", "glad"))])
def test_published_presets_have_none_of_our_aids(name):
    settings = resolve(preset_values(name))
    aids = ("prior_shift", "server_momentum", "targets", "clamp")
    aids += ("keep_latents", "soft_labels", "holdout")
    assert [aid for aid in aids if getattr(settings, aid)] == []
    assert {settings.rate_scale(number) for number in range(1, settings.rounds + 1)} == {1}
    assert settings.distilling_rounds == list(range(1, settings.rounds + 1))
    assert (settings.latent_optimizer, settings.pix_init, settings.local_augmentation) == (
        "sgd",
        "noise",
        "none",
    )
