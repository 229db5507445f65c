"""The default: clients train and distil; the server averages their weights, and refines them on the images.

With a federated objective the server fits one set for all. With any other, the clients' sets are the set.
"""

import numpy as np

from fedglad.config.names import OBJECTIVES
from fedglad.core.records import Forms, Record
from fedglad.federation.averaging import average
from fedglad.federation.context import Context
from fedglad.federation.messages import Exchange, Request
from fedglad.federation.methods.base import Round, Turn
from fedglad.federation.methods.distilling import SET_PARTS, DistillingMethod
from fedglad.federation.methods.shared_set import EXCHANGES, SharedSet
from fedglad.federation.state import ServerState
from fedglad.federation.workload import Probe, Workload

TRAIN_AND_DISTIL = Exchange("train and distil", SET_PARTS | {"weights"})


class FedGlad(DistillingMethod):
    can_share_set = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.shared = SharedSet(self) if OBJECTIVES.load(self.settings.fitting.objective).federated else None
        self.validates_fit = self.shared is not None

    @property
    def most_images(self) -> int:
        return self.shared.pool_size + self.context.classes if self.shared else super().most_images

    def fraction(self, number: int) -> float:
        return 1.0 if self.shared and self.shared.fits_in(number) else super().fraction(number)

    def images_in(self, number: int, class_counts: np.ndarray) -> float:
        if self.shared:
            return self.shared.fits_in(number) * self.ipc * self.context.classes
        return super().images_in(number, class_counts)

    def fitting_workload(self, probe: Probe) -> Workload:
        return self.shared.workload(probe) if self.shared else super().fitting_workload(probe)

    def client(self, turn: Turn) -> tuple[Record, Record]:
        if self.shared and turn.request.exchange in EXCHANGES:
            return self.shared.answer(turn), Record()
        distils = not self.shared and self.settings.distils_in(turn.request.round)
        training, distilling = turn.meter.split([1, 4 * distils])
        weights = Record({"weights": (trained := self.train_locally(turn, training)).state_dict()})
        if self.shared:
            return self.shared.offer(turn, distilling) | weights, Record()
        upload, state = self.distil_locally(turn, distilling, trained)
        return upload | weights, state

    def server(self, state: ServerState, this: Round) -> ServerState:
        fits = bool(self.shared and self.shared.fits_in(this.number))
        clients, starting, refining, fitting = this.meter.split([10, 0, 1, 150 * fits])
        if not self.shared:
            uploads = this.ask(TRAIN_AND_DISTIL, self.request(state), clients)
            state = self.pool_uploads(self.step_to(state, average(uploads, "weights")), uploads, this)
            return self.train_on_pool(state, this, refining)
        request = Record({"weights": state.weights}) | self.shared.request(state, this)
        uploads = this.ask(TRAIN_AND_DISTIL, request, clients)
        state = self.shared.pool(self.step_to(state, average(uploads, "weights")), uploads, this, starting)
        state = self.shared.calibrate(self.train_on_pool(state, this, refining), this)
        return self.shared.fit(state, this, fitting)

    def upload_forms(self, request: Request) -> dict[str, Forms]:
        if self.shared and request.exchange in EXCHANGES:
            return self.shared.upload_forms(request)
        return super().upload_forms(request)
