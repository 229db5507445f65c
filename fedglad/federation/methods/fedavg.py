"""FedAvg (McMahan et al., 2017): clients train, and the server averages their weights."""

from fedglad.core.records import Record
from fedglad.federation.averaging import average
from fedglad.federation.messages import Exchange
from fedglad.federation.methods.base import Method, Round, Turn
from fedglad.federation.state import ServerState

TRAIN = Exchange("train", frozenset({"weights"}))


class FedAvg(Method):
    def client(self, turn: Turn) -> tuple[Record, Record]:
        return Record({"weights": self.train_locally(turn, turn.meter).state_dict()}), Record()

    def server(self, state: ServerState, this: Round) -> ServerState:
        uploads = this.ask(TRAIN, Record({"weights": state.weights}), this.meter)
        return self.step_to(state, average(uploads, "weights"))
