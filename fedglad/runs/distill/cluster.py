"""A run under torchrun. Rank 0 plans it and writes it; the others take its settings, then its jobs."""

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fedglad.config.distill import DistillSettings
from fedglad.core.errors import InputError
from fedglad.core.records import Record
from fedglad.data.readers.python import PythonData
from fedglad.events import Listener, Notice, ignore
from fedglad.federation.engines.base import Engine
from fedglad.federation.engines.link import Closed, Link
from fedglad.federation.engines.torchrun import CONTROL, TorchrunEngine, Worker
from fedglad.runs import hardware
from fedglad.runs.distill.launch import RankZeroFailed, run_locally
from fedglad.runs.distill.plan import Plan, make_plan
from fedglad.runs.distill.run import Distillation
from fedglad.runs.identity import differences, fingerprints
from fedglad.runs.result import Classifier, Result

LONGEST_SILENCE = timedelta(days=365)
"""Ranks wait for as long as a job takes. One that dies is noticed by its connection."""


class RankZero(Distillation):
    def __init__(self, plan: Plan, listener: Listener, links: list[Link]) -> None:
        super().__init__(plan, listener)
        self.links = links

    @contextmanager
    def claim(self) -> Iterator[Path]:
        """Only once the other ranks agree, so that a refusal leaves no folder behind."""
        _enlist(self.links, self.plan)
        ranks, jobs = 1 + len(self.links), self.settings.compute.jobs
        self.listener(Notice(f"Running on {ranks} ranks, each with --jobs {jobs}."))
        with super().claim() as path:
            yield path

    def engine(self) -> Engine:
        journals, log_error = self.ledgers.journals, self.ledgers.log_error
        sources = self.plan.sources(journals)
        return TorchrunEngine(self.plan.method, sources, self.checkpoints, log_error, journals, self.links)


def run_on_cluster(
    settings: DistillSettings, listener: Listener, datasets: PythonData | None, dry_run: bool
) -> Result:
    """Every rank returns the same result, but rank 0 alone makes a dry run."""
    if dry_run:
        first = int(os.environ["RANK"]) == 0
        return run_locally(settings, listener, datasets, dry_run) if first else Result({}, Path())
    with _links() as links:
        if dist.get_rank() > 0:
            return _follow(links[0], datasets)
        result = RankZero(make_plan(_on_own_device(settings), listener, datasets), listener, links).run()
        for link in links:
            link.send(CONTROL, _record_of(result))
        return result


@contextmanager
def _links() -> Iterator[list[Link]]:
    """From rank 0 to each other rank, or from another to rank 0.

    They use gloo on GPUs too: all that is sent is bound for rank 0's disk, or comes from it.
    """
    if not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    group = dist.new_group(backend="gloo", timeout=LONGEST_SILENCE)
    assert isinstance(group, dist.ProcessGroup)
    links = [Link(group, rank) for rank in ([0] if dist.get_rank() else range(1, dist.get_world_size()))]
    with ExitStack() as closing:
        for link in links:
            closing.callback(link.close)
        yield links


def _on_own_device(settings: DistillSettings) -> DistillSettings:
    device = hardware.choose_device(settings.compute.device)
    if device.type != "cuda":
        return settings
    index = ((device.index or 0) + int(os.environ["LOCAL_RANK"])) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return settings.but(device=f"cuda:{index}")


def _identity(plan: Plan) -> dict[str, object]:
    own = {"fedglad version": version("fedglad"), "client sizes": plan.context.client_sizes}
    return {**fingerprints(plan.dataset, plan.settings), **own}


def _enlist(links: list[Link], plan: Plan) -> None:
    for link in links:
        link.send(CONTROL, Record(values=plan.settings.flat()))
    identity = _identity(plan)
    for link in links:
        theirs = link.receive(CONTROL).values
        if "error" in theirs:
            raise InputError(f"On rank {link.rank}: {theirs['error']}")
        if changed := differences(theirs, identity):
            raise InputError(
                f"Rank {link.rank} and rank 0 differ in their {' and '.join(changed)}. "
                "Give every node the same files at the same paths."
            )


def _record_of(result: Result) -> Record:
    """Other ranks may not see rank 0's disk."""
    weights = result.model.network.state_dict() if result.model else {}
    values = {"summary": result.summary, "classes": result.classes, "tables": result.tables}
    tensors = {"set": {"images": result.images, "labels": result.labels}, "weights": weights}
    return Record(tensors, values | {"folder": str(result.folder)})


def _follow(link: Link, datasets: PythonData | None) -> Result:
    try:
        told = link.receive(CONTROL).values
        try:
            settings = _on_own_device(DistillSettings(**told))
            plan = make_plan(settings, ignore, datasets).with_real_generator(ignore)
        except ValueError as error:
            link.send(CONTROL, Record(values={"error": str(error)}))
        else:
            link.send(CONTROL, Record(values=_identity(plan)))
            Worker(plan.method, plan.source, plan.evaluator.run_trial, link).serve()
        end = link.receive(CONTROL)
    except Closed:
        raise RankZeroFailed("Rank 0 stopped before the run was finished. Its message says why.") from None
    weights, dataset = end.parts["weights"], plan.dataset
    model = Classifier(plan.context.network(weights), dataset.mean, dataset.std) if weights else None
    members: dict[str, Any] = end.values | end.parts["set"] | {"folder": Path(end.values["folder"])}
    return Result(**members, model=model)
