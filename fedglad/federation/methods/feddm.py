"""FedDM (Xiong et al., 2023): clients send only images, and the server trains the model on them."""

from fedglad.core.records import Record
from fedglad.federation.messages import Exchange
from fedglad.federation.methods.base import Round, Turn
from fedglad.federation.methods.distilling import SET_PARTS, DistillingMethod
from fedglad.federation.state import ServerState

DISTIL = Exchange("distil", SET_PARTS)


class FedDM(DistillingMethod):
    trains_locally = False

    def client(self, turn: Turn) -> tuple[Record, Record]:
        return self.distil_locally(turn, turn.meter)

    def server(self, state: ServerState, this: Round) -> ServerState:
        clients, training = this.meter.split([10, 1])
        uploads = this.ask(DISTIL, self.request(state), clients)
        return self.train_on_pool(self.pool_uploads(state, uploads, this), this, training)
