"""A checkpoint can be whole and yet not this run's: people copy files between folders."""

from dataclasses import asdict
from pathlib import Path

import torch
from pydantic import NonNegativeInt, TypeAdapter

from fedglad.core.records import Record, Tensors, forms
from fedglad.federation.loop import Absence, Outcome
from fedglad.federation.methods.base import LAST_STEP, Method
from fedglad.federation.state import ServerState
from fedglad.runs.schemas import UNPACKING_ERRORS, fitting_together, mismatch


def restored_outcome(record: Record, method: Method, folder: Path) -> Outcome:
    with fitting_together(folder, *UNPACKING_ERRORS):
        outcome = Outcome.of(record, method.context)
        counts = [outcome.number, outcome.upload_bytes, outcome.total_upload_bytes, *outcome.clients]
        TypeAdapter(list[NonNegativeInt]).validate_python(counts, strict=True)
        TypeAdapter(list[Absence]).validate_python([asdict(absence) for absence in outcome.absences])
    clients = len(method.context.client_sizes)
    if max(outcome.clients, default=0) >= clients or not _fits(outcome.state, method):
        raise mismatch(folder)
    return outcome


def _fits(state: ServerState, method: Method) -> bool:
    context = method.context
    found, expected = (
        {label: forms(x) for label, x in one.models.items()} for one in (state, method.start())
    )
    parameters: Tensors = dict(context.fresh_network(context.seed).named_parameters())
    return (
        all(found.get(label) == wanted for label, wanted in expected.items())
        and forms(state.extra.parts.get(LAST_STEP, parameters)) == forms(parameters)
        and all(
            (part.images.dtype, part.labels.dtype, part.labels.ndim) == (torch.float32, torch.int64, 1)
            and part.images.shape == (len(part.labels), *context.shape)
            and all(label in range(context.classes) for label in part.labels.tolist())
            for part in state.pool.values()
        )
    )
