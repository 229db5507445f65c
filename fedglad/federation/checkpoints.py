"""What a run keeps on disk so that it can continue: a file for each client's turn, and for each round.

A turn's file holds the upload and the state that the client was left in, so both are committed or neither is.
It names the request by its hash, and the same request is answered from it, with no work and no privacy spent.
"""

import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, StrictInt

from fedglad.core.checkpoints import ROUNDS, CheckpointStore
from fedglad.core.records import Record
from fedglad.events import Listener, Notice, ignore
from fedglad.federation.messages import Request

Position = tuple[int, int]
"""A round, and an exchange's place in it."""

_TURN = re.compile(r"client_(\d+)_round_(\d+)_(\d+)\.safetensors")


class _Turn(BaseModel):
    request: str
    upload: dict[str, Any]
    state: dict[str, Any]


class _Round(BaseModel):
    turns: list[tuple[StrictInt, StrictInt, StrictInt]]


class Checkpoints(CheckpointStore):
    def __init__(self, folder: Path, keep_all: bool, listener: Listener = ignore) -> None:
        super().__init__(folder, ROUNDS, listener)
        self.keep_all = keep_all
        self.pinned: set[int] = set()
        """Rounds to keep besides the last two."""
        names = [path.name for path in folder.glob("*.safetensors")]
        self._turns: dict[int, set[Position]] = {}
        for match in filter(None, map(_TURN.fullmatch, names)):
            self._turns.setdefault(int(match[1]), set()).add((int(match[2]), int(match[3])))
        self._indexing = threading.Lock()

    def answer(
        self, request: Request, key: str, client: int, work: Callable[[Record], tuple[Record, Record]]
    ) -> Record:
        """The upload that is stored under `key`. Failing that, `work` makes one from the client's state."""
        if not request.exchange.kept:
            return work(Record())[0]
        position = (request.round, request.turn)
        path = self._turn_path(client, position)
        if (stored := self.read(path, _Turn)) and stored.values["request"] == key:
            return stored.section("upload")
        before = self.client_state(client, position)
        upload, after = work(before)
        kept = after if after.parts or after.values else before
        (Record(values={"request": key}) | upload.under("upload") | kept.under("state")).save(path)
        with self._indexing:
            self._turns.setdefault(client, set()).add(position)
        return upload

    def client_state(self, client: int, before: Position) -> Record:
        for position in sorted(self._turns.get(client, ()), reverse=True):
            if position < before and (stored := self.read(self._turn_path(client, position), _Turn)):
                return stored.section("state")
        return Record()

    def commit(self, round: int, server: Record) -> None:
        """End a round. Older files go only now, so a failure in mid-round leaves the last ones whole."""
        needs = [[client, *position] for client, position in self._last_turns(round).items()]
        (server | Record(values={"turns": needs})).save(self.path(round))
        self.prune(round)

    def prune(self, round: int) -> None:
        """Keep what it takes to continue from this round, or from the one before."""
        if self.keep_all:
            return
        kept = {round - 1, round} | self.pinned
        self.keep_only(kept, below=round)
        needed = {turn for number in kept for turn in self._last_turns(number).items()}
        for client, positions in self._turns.items():
            for position in [p for p in positions if p[0] < round and (client, p) not in needed]:
                self._turn_path(client, position).unlink(missing_ok=True)
                positions.remove(position)

    def whole(self, number: int) -> Record | None:
        """The server's record of a round, if the clients' states are whole too."""
        server = self.read(self.path(number), _Round)
        turns = server.values["turns"] if server else ()
        whole = all(self.read(self._turn_path(k, (n, i)), _Turn) for k, n, i in turns)
        if server and whole and server.values.get("round", number) == number:
            return server
        self._listener(Notice(f"Round {number}'s checkpoint is not whole. Falling back to the one before."))
        return None

    def _last_turns(self, round: int) -> dict[int, Position]:
        so_far = {client: [p for p in turns if p[0] <= round] for client, turns in self._turns.items()}
        return {client: max(positions) for client, positions in sorted(so_far.items()) if positions}

    def _turn_path(self, client: int, position: Position) -> Path:
        return self.folder / f"client_{client:05d}_round_{position[0]:05d}_{position[1]}.safetensors"


def stored_state(folder: Path, round: int, client: int | None) -> Record:
    """A client's state, or with None the server's, as a round left it. It is empty if that was pruned."""
    checkpoints = Checkpoints(folder, keep_all=True)
    if client is None:
        return checkpoints.read(checkpoints.path(round)) or Record()
    # An older turn's state would be another set's, so none is offered in place of a pruned one.
    turns = [position for position in checkpoints._turns.get(client, ()) if position[0] == round]
    stored = checkpoints.read(checkpoints._turn_path(client, max(turns))) if turns else None
    return stored.section("state") if stored else Record()
