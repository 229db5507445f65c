"""`fedglad train`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from fedglad.cli.console import Console
from fedglad.cli.options import GroupedCommand, settings_options
from fedglad.config.train import PRESETS, TrainSettings, preset_values
from fedglad.evaluation.tables import at_most
from fedglad.events import Event, Measurement, Notice


@click.command(cls=GroupedCommand)
@click.option("--preset", metavar="NAME", help=f"Start from one of: {', '.join(PRESETS)}.")
@settings_options(TrainSettings, preset_values)
def train(settings: TrainSettings) -> None:
    """Train one classifier on real data or a synthetic set, with or without differential privacy.

    Settings resolve as defaults < --preset < --config < flags. Ctrl-C stops at a checkpoint.
    """
    from fedglad.central.run import MODEL_FILE, run_training
    from fedglad.experiment.hardware import explaining_memory

    batch = "--batch-size" if settings.epsilon is None else "--max-physical-batch-size"
    with Console() as console, explaining_memory(f"Lower {batch}, or --batch-test."), _stopping() as stop:

        def listener(event: Event) -> None:
            console(Notice(_epoch_line(event.values)) if isinstance(event, Measurement) else event)

        trained = run_training(settings, listener, stop)
    click.echo("\n".join(_results(trained.summary)))
    click.echo(f"Wrote {trained.folder / MODEL_FILE} and summary.json")


@contextmanager
def _stopping() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the step end: a private step that is lost has still been paid for."""
    stop = threading.Event()
    main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if main}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        stop.set()
        restore()

    for number in usual:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        restore()


def _epoch_line(values: dict[str, Any]) -> str:
    figures = [f"loss {values['loss']:.3f}"] if values["loss"] is not None else []
    figures += [f"{name} {values[name]['accuracy']:.1%}" for name in ("validation", "test") if name in values]
    figures += [f"ε {at_most(values['epsilon'])}"] if values["epsilon"] is not None else []
    return f"Epoch {values['epoch']}: {', '.join(figures)}"


def _results(summary: dict[str, Any]) -> Iterator[str]:
    yield f"Accuracy  {summary['accuracy']:.2%} on {summary['data']['test_images']:,} test images"
    yield "Seconds   " + ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in summary["seconds"].items())
    privacy, inherited = summary["privacy"], (summary["synthetic_set"] or {}).get("privacy")
    if inherited:
        yield f"Privacy   that of the set: ε = {at_most(inherited['epsilon'])} at δ = {inherited['delta']:g}"
    elif privacy is None:
        yield "Privacy   none: without --epsilon, the weights can reveal training examples"
    elif not privacy["guarantee"]:
        yield f"Privacy   NO guarantee: {privacy['no_guarantee_because']}"
    else:
        yield f"Privacy   ε = {at_most(privacy['epsilon'])} at δ = {privacy['delta']:g}"
        for block in privacy["blocks"]:
            yield f"Block {block['block']:<3} ε = {at_most(block['epsilon'])}, all jobs in {block['ledger']}"
