"""The server's and the clients' state on disk: one safetensors file for each side and round."""

from pathlib import Path

from fedglad.federation.messages import Record


class Checkpoints:
    def __init__(self, folder: Path, keep_all: bool) -> None:
        self.folder, self.keep_all = folder, keep_all
        self._files: dict[str, list[Path]] = {}

    def save_client(self, client: int, round: int, state: Record) -> None:
        self._save(f"client_{client:05d}", round, state)

    def load_client(self, client: int) -> Record:
        """Its newest state. The tensors are mapped from the file, and cost nothing until they are read."""
        files = self._files.get(f"client_{client:05d}")
        return Record.load(files[-1]) if files else Record()

    def commit(self, round: int, server: Record) -> None:
        """End a round. Older files go only now, so a failure in mid-round leaves the last one whole."""
        self._save("server", round, server)
        for files in self._files.values():
            while len(files) > 1 and not self.keep_all:
                files.pop(0).unlink(missing_ok=True)

    def _save(self, owner: str, round: int, state: Record) -> None:
        path = self.folder / f"{owner}_round_{round:05d}.safetensors"
        state.save(path)
        files = self._files.setdefault(owner, [])
        if path not in files:
            files.append(path)
