"""What the author of a plug-in imports. docs/extending.md shows each in use, and says what is public."""

from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.distillation.objectives.base import Objective, Problem
from fedglad.distillation.split_backward import Target
from fedglad.federation.averaging import average
from fedglad.federation.context import Context
from fedglad.federation.messages import Exchange
from fedglad.federation.methods.base import Method, Round, Turn
from fedglad.federation.state import ServerState

__all__ = [
    "Context",
    "Exchange",
    "Method",
    "Objective",
    "Problem",
    "Record",
    "Round",
    "Seed",
    "ServerState",
    "Target",
    "Turn",
    "average",
]
