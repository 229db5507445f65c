"""What the server asks of clients, and what they answer."""

from dataclasses import dataclass

from fedglad.core.records import Record


@dataclass(frozen=True)
class Exchange:
    """One question to the clients in a round."""

    name: str
    uploads: frozenset[str]
    """The parts that an answer may hold, of: weights, images, latents, targets, generator."""
    numbers: frozenset[str] = frozenset()
    """The values that an answer must hold, each a finite number that is not negative."""
    kept: bool = True
    """Whether its turns are checkpointed. If not, clients have no state, and a resumed round asks again.

    A private run keeps every turn, since a second answer would have to be paid for.
    """


@dataclass(frozen=True)
class Request:
    round: int
    """Counted from 1."""
    exchange: Exchange
    content: Record
    turn: int = 1
    """The exchange's place in its round."""

    def record(self) -> Record:
        exchange = self.exchange
        declared = [exchange.name, sorted(exchange.uploads), sorted(exchange.numbers)]
        values = {"round": self.round, "turn": self.turn, "exchange": declared}
        if not exchange.kept:  # stored turns name their requests by hash, so theirs must not change
            values["kept"] = False
        return Record(values=values) | self.content.under("content")

    @staticmethod
    def of(record: Record) -> "Request":
        name, uploads, numbers = record.values["exchange"]
        exchange = Exchange(
            name, frozenset(uploads), frozenset(numbers), bool(record.values.get("kept", True))
        )
        number, turn = int(record.values["round"]), int(record.values["turn"])
        return Request(number, exchange, record.section("content"), turn)


@dataclass(frozen=True)
class Upload:
    client: int
    examples: int
    """The client's size, which is its weight in every average."""
    content: Record
