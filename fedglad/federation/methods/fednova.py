"""FedNova (Wang et al., 2020): updates are divided by the work behind them before they are averaged."""

from fedglad.core.records import Record
from fedglad.federation.averaging import average, shares
from fedglad.federation.messages import Exchange
from fedglad.federation.methods.base import Method, Round, Turn
from fedglad.federation.state import ServerState
from fedglad.training.trainer import Recipe

TRAIN = Exchange("train", frozenset({"weights"}), numbers=frozenset({"steps"}))


class FedNova(Method):
    def client(self, turn: Turn) -> tuple[Record, Record]:
        received, network = turn.request.content.parts["weights"], self.train_locally(turn, turn.meter)
        steps = effective_steps(self.context.local_recipe(turn.request.round), len(turn.data))
        update = {
            name: (weight.detach() - received[name]) / (steps or 1)
            for name, weight in network.named_parameters()
        }
        # Running statistics are not sums of gradients, so they travel as they are.
        return Record({"weights": network.state_dict() | update}, {"steps": steps}), Record()

    def server(self, state: ServerState, this: Round) -> ServerState:
        uploads = this.ask(TRAIN, Record({"weights": state.weights}), this.meter)
        mean = average(uploads, "weights")
        steps = sum(
            share * one.content.values["steps"] for share, one in zip(shares(uploads), uploads, strict=True)
        )
        names = [name for name, _ in self.context.network(state.weights).named_parameters()]
        return self.step_to(state, mean | {name: state.weights[name] + steps * mean[name] for name in names})


def effective_steps(recipe: Recipe, examples: int) -> float:
    """The paper's ‖a‖₁: how often, in all, momentum SGD applies a gradient at the full rate."""
    steps, velocity, total = recipe.steps(examples), 0.0, 0.0
    for step in range(steps):
        velocity = recipe.momentum * velocity + 1
        total += velocity * recipe.rate(step, steps) / recipe.lr
    return total
