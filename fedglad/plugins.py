"""What a plug-in imports. examples/mine.py uses it, and docs/python.md says what is public."""

from fedglad.core.records import Record
from fedglad.core.seeds import Seed
from fedglad.distillation.features.base import Features
from fedglad.distillation.objectives.base import Objective, Problem, Queries
from fedglad.distillation.spaces.base import Space
from fedglad.distillation.split_backward import Target
from fedglad.federation.averaging import average
from fedglad.federation.context import Context
from fedglad.federation.messages import Exchange
from fedglad.federation.methods.base import Method, Round, Turn
from fedglad.federation.methods.distilling import SET_PARTS, DistillingMethod
from fedglad.federation.state import ServerState
from fedglad.privacy.accounting import Demand

__all__ = [
    "SET_PARTS",
    "Context",
    "Demand",
    "DistillingMethod",
    "Exchange",
    "Features",
    "Method",
    "Objective",
    "Problem",
    "Queries",
    "Record",
    "Round",
    "Seed",
    "ServerState",
    "Space",
    "Target",
    "Turn",
    "average",
]
