from collections import Counter

import click
import pytest
from click.testing import CliRunner

from fedglad.cli.main import main
from fedglad.cli.options import ESSENTIALS, GroupedCommand
from fedglad.cli.train import task_command
from fedglad.config.base import flag_name
from fedglad.config.distill import DistillSettings
from fedglad.config.train import TASKS
from scripts import reference

MOST_UNDER_ONE_HEADING = 30
MOST_OWN_FLAGS = 90
GLADS_AND_FEDDGS = {
    *("dataset", "data_path", "res", "model", "width", "depth", "ipc", "logdir", "force_save"),
    *("space", "layer", "sg_batch", "avg_w", "rand_f", "pix_init", "learn_g", "learn_g_after"),
    *("special_gan", "rand_gan_con", "rand_gan_un", "iterations", "batch_real", "dis_metric"),
    *("syn_steps", "batch_syn", "lr_teacher", "lr_lr", "lr_img", "lr_w", "lr_g", "lr_net"),
    *("eval_mode", "num_eval", "eval_it", "wait_eval", "epoch_eval_train", "batch_train", "batch_test"),
    *("dsa_strategy", "server_epochs", "nworkers", "beta", "bias", "rounds", "frac", "local_epochs", "reg"),
}


def commands(command=main, name="fedglad"):
    """Every command and group, by the words that call it."""
    yield name, command
    if name == "fedglad train":
        yield from ((f"{name} --task {task}", task_command(task)) for task in TASKS.entries)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            yield from commands(command.get_command(context, word), f"{name} {word}")


COMMANDS = dict(commands())


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_options_are_explained_and_grouped_and_show_their_defaults(command):
    context = click.Context(command)
    options = [option for option in command.params if isinstance(option, click.Option) and not option.hidden]
    for option in options:
        assert option.help, option.name
        if isinstance(option.default, str | int | float) and option.default is not False:
            assert "default" in option.get_help_record(context)[1], option.name
    if len(options) > 12:
        assert isinstance(command, GroupedCommand)
        assert (
            max(Counter(getattr(option, "heading", "") for option in options).values())
            <= MOST_UNDER_ONE_HEADING
        )


def help_of(*words):
    return CliRunner().invoke(main, words, terminal_width=80).output


def test_distills_help_is_short_and_the_rest_is_one_flag_away():
    short, whole = help_of("distill", "--help"), help_of("distill", "--help-all")
    assert len(short.splitlines()) <= 50
    assert short.count("\n    fedglad distill --") == 3
    assert ESSENTIALS.keys() - {"preset"} <= DistillSettings.fields().keys()
    assert [name for name in DistillSettings.fields() if flag_name(name) not in whole] == []


@pytest.mark.parametrize("name", ["distill", "sweep"])
def test_the_short_help_names_only_flags_that_exist(name):
    flags = {flag for option in COMMANDS[f"fedglad {name}"].params for flag in option.opts}
    listed = {line.split()[0] for line in help_of(name, "--help").splitlines() if line.startswith("  -")}
    assert {"--dry-run", "--help-all"} <= listed <= flags


def test_distill_has_few_flags_of_its_own():
    flags = {option.name for option in COMMANDS["fedglad distill"].params} - {"help_all"}
    assert flags >= GLADS_AND_FEDDGS
    assert len(flags - GLADS_AND_FEDDGS) <= MOST_OWN_FLAGS


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "Run scripts/reference.py"


def test_a_flag_of_glad_that_is_lacking_says_what_to_use():
    assert "Give --iterations" in help_of("distill", "--outer_loop=10")


def test_iteration_is_the_local_epochs_of_feddgs_baselines():
    assert "given twice" in help_of("distill", "--method=fedavg", "--Iteration=2", "--Iteration_g=3")
    assert "no effect" in help_of("distill", "--method=fedavg", "--iterations=2")
