import json
import re
import subprocess
import sys
import tomllib

import click
import pytest
from click.testing import CliRunner

import fedglad as library
import stylegan_xl
from fedglad.cli.distill import distill
from fedglad.cli.main import main
from fedglad.config.distill import DistillSettings
from fedglad.config.presets import PRESETS
from fedglad.federation.methods.costs import examples_measured
from fedglad.federation.workload import Probe
from fedglad.runs.distill.estimate import estimate
from stylegan_xl.catalogue import LAYOUTS
from tests.fedglad import toy

CONTRACT = """dataset data-path res nworkers beta bias frac rounds round iterations Iteration local-epochs
Iteration_g server-epochs inner_loop ipc space layer sg-batch avg-w rand-f pix-init lr-img lr-w lr-g lr-net
learn-g learn-g-after rand-gan-con rand-gan-un special-gan model width depth eval-mode num-eval eval-it
wait-eval epoch-eval-train dsa-strategy batch-real batch-train batch-test batch-syn syn-steps lr-lr lr-teacher
dis-metric reg force-save logdir save-path out method objective generator seed partition-seed device precision
latent-optimizer norm pool dry-run preset config"""


def fedglad(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def parsed(line, monkeypatch):
    """The settings that a command line gives."""
    seen = []

    def stop(settings, *_):
        seen.append(settings)
        raise click.exceptions.Exit

    monkeypatch.setattr("fedglad.commands.distill.launch", stop)
    assert fedglad("distill", *line.split()).exit_code == 0
    return seen[0]


def test_help_needs_no_torch():
    code = (
        "import sys; from fedglad.cli.main import main, COMMANDS\n"
        "for words in [[], *([name] for name in COMMANDS)]: main([*words, '--help'], standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    assert "Evaluation:" in result.stdout


def test_the_contracts_flags_exist():
    known = {name.replace("_", "-") for parameter in distill.params for name in parameter.opts}
    assert {f"--{name.replace('_', '-')}" for name in CONTRACT.split()} <= known


def test_feddgs_published_command_as_typed(monkeypatch):
    settings = parsed(
        "--preset feddg-cifar10 --dataset=CIFAR10 --space=wp --layer=5 --data_path=./data --eval_mode CIFAR "
        "--beta 0.5 --batch_real 256 --batch_train 256 --batch_test 128 --ipc=10 --nworkers 10 --round 21 "
        "--Iteration 101 --Iteration_g 22 --avg_w --save_path elsewhere",
        monkeypatch,
    )
    assert (settings.method, settings.rounds, settings.iterations, settings.local_epochs) == (
        "feddg",
        21,
        101,
        22,
    )
    assert (settings.avg_w, settings.logdir.name, settings.lr_img) == (True, "elsewhere", 1000)


def test_flags_override_the_file_which_overrides_the_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.toml").write_text("rounds = 7\nwidth = 24\navg_w = true\nrand_f = true")
    settings = parsed(
        "--preset tiny --config c.toml --width 8 --no-avg-w --layer -1 --client-dirs a b", monkeypatch
    )
    assert (settings.budget, settings.rounds, settings.width, settings.layer) == (100, 7, 8, -1)
    assert (settings.avg_w, settings.rand_f, settings.nworkers) == (False, True, 2)


def test_distill_then_export(tmp_path):
    result = fedglad("distill", *toy.flags(tmp_path, eval_mode="S", out=tmp_path / "run"))
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert f"{summary['global_accuracy']:.1%}" in result.stdout
    assert str(tmp_path / "run/images_best.png") in result.stdout
    assert fedglad("export", tmp_path / "run", "--format", "PT", "--out", tmp_path / "set.pt").exit_code == 0
    assert json.loads((tmp_path / "set.json").read_text())["files"] == {"set.pt": "pt"}


def test_a_dry_run_writes_nothing_and_predicts_the_traffic(tmp_path):
    flags = toy.flags(tmp_path, width=64, rounds=2, out=tmp_path / "run")
    dry = fedglad("distill", "--dry-run", *flags)
    assert not (tmp_path / "run").exists()
    real = fedglad("distill", *flags)
    shown, stored = map(tomllib.loads, (dry.stdout, (tmp_path / "run/config.toml").read_text()))
    assert shown.items() <= stored.items()
    assert {"width", "iterations", "jobs"} <= shown.keys()
    uploaded = json.loads((tmp_path / "run/summary.json").read_text())["upload_bytes"]
    for said in (dry.stderr, real.stderr.partition("Round 1")[0]):
        assert re.search(rf"Time +\d.*\nMemory +[\d.]+ [MG]B\nUpload +{uploaded / 1e6:.1f} MB", said)


def test_the_estimate_counts_a_learned_generator_in_the_rounds_that_distil(tmp_path):
    options = {"rounds": 2, "distil_every": 2, "learn_g": True, "layer": -1, "ipc": 1}
    uploaded = toy.distill(tmp_path, **options).summary["upload_bytes"]
    assert estimate(toy.plan(**options)).upload_bytes == pytest.approx(uploaded)


def test_a_class_is_measured_on_at_most_a_batch_however_the_set_is_sized():
    def measured(plan):
        return examples_measured(plan.method, Probe(plan.context, plan.training_data, plan.class_counts))

    sizes = ({"budget": 12}, {"ipc": 2})
    assert [measured(toy.plan(objective="dm", batch_real=5, **size)) for size in sizes] == [30, 30]
    assert measured(toy.plan(batch_real=5)) == 120


def test_an_official_generator_is_timed_before_it_is_fetched(tmp_path, monkeypatch):
    monkeypatch.setitem(LAYOUTS, "cifar10", {"channels": 8, "w_dim": 16})
    monkeypatch.setenv("FEDGLAD_CACHE", str(tmp_path))
    monkeypatch.setenv("STYLEGAN_XL_MIRROR", "unusable")
    flags = toy.flags(tmp_path, generator="cifar10", out=tmp_path / "run")
    assert "from 0 to 10" in fedglad("distill", *flags, "--layer=16").stderr
    result = fedglad("distill", *flags)
    assert re.search(r"Time +\d.*The quick alternative", result.stderr, re.S)
    assert result.exit_code == 2
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--nworker=3", "--nworkers"),
        ("--preset=tinny", "Did you mean tiny"),
        ("--config=absent.toml", "absent.toml"),
        ("--data-path=absent", "absent"),
        ("--generator=absent.pkl", "absent.pkl"),
        ("--device=cuda:99", "--device cpu"),
        ("--device=tpu", "no device called"),
        ("--dsa-strategy=colour", "Did you mean color"),
        ("--local-augmentation=flipp", "Did you mean flip"),
        ("--depth=7", "shallower"),
        ("--eval-mode=imagenet", "ResNet18ImageNet"),
        ("--out=toy.npz/run", "is a file"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(flag, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = fedglad("distill", *toy.flags(tmp_path), flag)
    assert (result.exit_code, result.stderr.count("Error:")) == (2, 1)
    assert message in result.stderr
    assert not (tmp_path / "runs").exists()


def test_a_failed_run_has_status_1(tmp_path):
    result = fedglad("distill", *toy.flags(tmp_path, method="fedavg", lr_net=1e30, out=tmp_path / "run"))
    assert result.exit_code == 1
    assert "Lower --lr-net" in result.stderr


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_runs_briefly(name, tmp_path):
    """At its own rates and cut, on toy data, with a narrow generator of enough layers."""
    stylegan_xl.save(stylegan_xl.create("imagenet32", channels=8, w_dim=16), tmp_path / "g.safetensors")
    generator = tmp_path / "g.safetensors" if "layer" in PRESETS[name] else None
    brief = toy.SMALL | {
        "generator": generator,
        "res": 32,
        "rounds": 2,
        "eval_mode": "S",
        "num_eval": 1,
        "ipc": 1,
    }
    brief |= {"holdout": "none"}
    if "epsilon" in PRESETS[name]:  # the toy's classes would vanish in the noise
        brief |= {"epsilon": 500, "lot_size": 30}
    unused = DistillSettings.resolve(PRESETS[name]).unused()
    brief = {setting: value for setting, value in brief.items() if setting not in unused}
    result = library.distill(preset=name, dataset=toy.datasets(), out=tmp_path / "run", **brief)
    assert result.images.isfinite().all()
    sets = 1 if name in ("tiny", "cpu-cifar10", "single-cifar10") else 2  # the server's, or each client's
    assert len(result.images) == 3 * sets * (result.summary["method"] not in ("fedavg", "fedprox", "fednova"))
