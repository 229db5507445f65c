"""The default: clients train and distil; the server averages their weights, then refines on their images."""

from fedglad.federation.averaging import average
from fedglad.federation.messages import Exchange, Record
from fedglad.federation.methods.base import Round, Turn
from fedglad.federation.methods.distilling import SET_PARTS, DistillingMethod
from fedglad.federation.state import ServerState

TRAIN_AND_DISTIL = Exchange("train and distil", SET_PARTS | {"weights"})


class FedGlad(DistillingMethod):
    def client(self, turn: Turn) -> tuple[Record, Record]:
        training, distilling = turn.meter.split([1, 4 * self.settings.distils_in(turn.request.round)])
        trained = self.train_locally(turn, training)
        upload, state = self.distil_locally(turn, distilling, trained)
        return upload | Record({"weights": trained.state_dict()}), state

    def server(self, state: ServerState, this: Round) -> ServerState:
        clients, pooling, refining = self.phases(this)
        uploads = this.ask(TRAIN_AND_DISTIL, self.request(state), clients)
        state = self.step_to(state, average(uploads, "weights"))
        return self.train_on_pool(self.pool_uploads(state, uploads, this, pooling), this, refining)
