"""The public interface, as plain statements that a later release must still make."""

import dataclasses
import inspect
import re
from collections import defaultdict

import click

import fedglad
import stylegan_xl
import stylegan_xl.errors
from fedglad import events, plugins
from fedglad.cli.main import main
from fedglad.cli.train import task_command
from fedglad.config.evaluation import FIGURES, POOLS
from fedglad.config.names import METHODS, OBJECTIVES
from fedglad.config.train import TASKS
from fedglad.data.registry import DATASETS
from fedglad.distillation.client_data import ClientData
from fedglad.distillation.networks import MatchingNetworks
from fedglad.federation.messages import Request, Upload
from fedglad.models.names import MODELS
from stylegan_xl.catalogue import LAYOUTS, OFFICIAL_NAMES
from tests.stylegan_xl.snapshots import tiny

CONSTRUCTED = (plugins.Objective, plugins.Method, plugins.Exchange, plugins.Record)
"""The classes whose constructors users call."""
MEMBERS = {
    fedglad.Result: "images labels summary folder",
    fedglad.SyntheticDataset: "images labels classes manifest",
    events.Notice: "text",
    events.Progress: "task done total unit",
    events.Measurement: "name values",
    plugins.Objective: "measure after_step",
    plugins.Problem: "settings picture_labels networks by_class by_group data",
    MatchingNetworks: "draw",
    ClientData: "means",
    plugins.Target: "terms score",
    plugins.Seed: "at generator",
    plugins.Method: "client server train_locally with_weights",
    plugins.Turn: "client request state seed meter",
    Request: "round content",
    plugins.Round: "number ask seed meter",
    Upload: "client examples content",
    plugins.Context: "shape classes network",
    plugins.ServerState: "weights",
    plugins.Record: "parts values",
    stylegan_xl.Architecture: "f_shape",
    stylegan_xl.Generator: "to_f from_f f_shape z_dim c_dim w_dim num_ws img_resolution img_channels "
    "layer_names architecture",
}
"""As docs/python.md, extending.md and generators.md list them."""


def describe():
    """For each subject, what it `offers`, which may only grow, and what it `requires`, which may not."""
    found = defaultdict(lambda: {"offers": [], "requires": []})
    for subject, kind, statement in (*_commands(), *_names(), *_python()):
        found[subject][kind].append(statement)
    return {subject: {kind: sorted(set(x)) for kind, x in kinds.items()} for subject, kinds in found.items()}


def breaks(then, now):
    """What would stop a script that was written for `then`."""
    faults = []
    for subject, old in then.items():
        new = now.get(subject, {"offers": [], "requires": []})
        faults += [f"{subject} no longer has: {x}" for x in old["offers"] if x not in new["offers"]]
        faults += [f"{subject} now requires: {x}" for x in new["requires"] if x not in old["requires"]]
    return faults


def commands(command=main, name="fedglad"):
    """Every command and group, by the words that call it."""
    yield name, command
    if name == "fedglad train":
        yield from ((f"{name} --task {task}", task_command(task)) for task in TASKS.entries)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            yield from commands(command.get_command(context, word), f"{name} {word}")


def _commands():
    for name, command in commands():
        yield "commands", "offers", name
        arguments = [one for one in command.params if isinstance(one, click.Argument)]
        for place, argument in enumerate(arguments):
            yield name, "offers", f"argument {place}: {argument.name}{'...' * (argument.nargs == -1)}"
        for parameter in command.params:
            if parameter.required:
                yield name, "requires", parameter.opts[0]
            if parameter not in arguments:
                yield from ((name, "offers", statement) for statement in _option(parameter))


def _option(option):
    first, *aliases = option.opts
    yield first + " VALUE" * (0 if option.is_flag else option.nargs)
    yield from (f"{alias} means {first}" for alias in aliases)
    yield from option.secondary_opts
    if option.multiple:
        yield f"{first} repeats"
    choices = [*getattr(option.type, "choices", ()), *filter(str.islower, (option.metavar or "").split("|"))]
    if first == "--preset":
        choices += re.search(r"one of: ([\w, -]+)", option.help)[1].split(", ")
    yield from (f"{first} {choice.removesuffix('...')}" for choice in choices)


def _names():
    for registry in (DATASETS, METHODS, MODELS, OBJECTIVES):
        yield from ((f"{registry.kind}s", "offers", x) for x in (*registry.entries, *registry.aliases))
    lists = {"pools": POOLS, "figures": FIGURES, "layouts": LAYOUTS, "official generators": OFFICIAL_NAMES}
    yield from ((subject, "offers", name) for subject, names in lists.items() for name in names)


def _python():
    errors = [name for name in vars(stylegan_xl.errors) if name.endswith("Error")]
    for module in (fedglad, events, plugins, stylegan_xl, stylegan_xl.errors):
        for name in errors if module is stylegan_xl.errors else module.__all__:
            yield f"import {module.__name__}", "offers", name
            value, subject = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value) or value in CONSTRUCTED:
                yield from _signature(subject, value)
            elif isinstance(value, type) and issubclass(value, Exception):
                yield from ((subject, "offers", f"is a {base.__name__}") for base in value.__mro__[1:-2])
    for owner, names in MEMBERS.items():
        yield from _members(owner, names.split())
    for name in ("mapping", "synthesis"):
        yield from _signature(f"Generator.{name}", getattr(tiny(), name).forward)


def _members(owner, names):
    known = {*dir(tiny() if owner is stylegan_xl.Generator else owner), *inspect.get_annotations(owner)}
    known |= {field.name for field in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else set()
    for name in known.intersection(names):
        yield owner.__name__, "offers", name
        if inspect.isfunction(member := getattr(owner, name, None)):
            yield from _signature(f"{owner.__name__}.{name}", member)
    for name in getattr(owner, "__abstractmethods__", ()):
        yield owner.__name__, "requires", name


def _signature(subject, function):
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            yield subject, "offers", one.kind.description
            continue
        if one.kind is not one.POSITIONAL_ONLY:
            yield subject, "offers", f"keyword {one.name}"
        if one.kind is not one.KEYWORD_ONLY:
            yield subject, "offers", f"place {place}: {one.name}"
        if one.default is one.empty:
            yield subject, "requires", one.name
