"""Tables from names to code that is imported on first use, so that listing names needs no torch."""

import pkgutil
from dataclasses import dataclass, field
from typing import Any

from fedglad.errors import InputError, suggestion


@dataclass(frozen=True)
class Registry:
    kind: str
    """What the entries are, as messages call them: "model", "dataset"."""
    entries: dict[str, str]
    """From each name to its `module:attribute`."""
    aliases: dict[str, str] = field(default_factory=dict)

    def canonical(self, name: str) -> str:
        """The registered spelling of `name`, which may be an alias or in another letter case."""
        spellings = {known: known for known in self.entries} | self.aliases
        for spelling, known in spellings.items():
            if spelling.lower() == name.strip().lower():
                return known
        raise InputError(
            f"There is no {self.kind} called {name!r}.{suggestion(name, spellings)} "
            f"Choose from: {', '.join(self.entries)}."
        )

    def load(self, name: str) -> Any:
        return pkgutil.resolve_name(self.entries[self.canonical(name)])
