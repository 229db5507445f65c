"""What the trainer needs to know to take private steps (Abadi et al., 2016)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from fedglad.privacy.mechanism import Mechanism
from fedglad.privacy.secret import Secret

Reduction = Literal["sum", "mean"]


@dataclass(frozen=True)
class DpSgd:
    mechanism: Mechanism
    """What has been paid for, as `Account.charge` returns it: the training takes `count` steps."""
    nominal_size: int
    """The public number of examples. The true one is used for nothing but drawing lots."""
    max_grad_norm: float
    max_physical_batch_size: int
    secret: Secret = field(default_factory=Secret)
    reduction: Reduction = "sum"
    """`sum` divides by the expected lot size. `mean` divides by the actual one, and gives no guarantee."""

    def lots(self, examples: int) -> Iterator[Tensor]:
        return (self.secret.lot(examples, self.mechanism.rate) for _ in range(self.mechanism.count))

    def divisor(self, lot_size: int) -> float:
        return self.mechanism.rate * self.nominal_size if self.reduction == "sum" else max(lot_size, 1)
