"""Tables from names to code that is imported on first use, so that listing names needs no torch."""

import pkgutil
from dataclasses import dataclass, field
from typing import Any

from fedglad.core import trust
from fedglad.core.errors import InputError, suggestion


@dataclass(frozen=True)
class Registry:
    kind: str
    """What the entries are, as messages call them: "model", "dataset"."""
    entries: dict[str, str]
    """From each name to its `module:attribute`."""
    aliases: dict[str, str] = field(default_factory=dict)
    families: dict[str, dict[str, str]] = field(default_factory=dict)
    """Further entries that are too many to list, under what a message says in their place."""
    plugin_type: str | None = None
    """The `module:attribute` of the class that a plug-in derives from. None if no plug-ins are taken."""

    def canonical(self, name: str) -> str:
        """The registered spelling of `name`, which may be an alias or in another letter case."""
        if self.plugin_type and trust.names_code(name):
            return trust.checked_name(name)
        spellings = [*((known, known) for known in self._homes), *self.aliases.items()]
        for spelling, known in spellings:
            if spelling.lower() == name.strip().lower():
                return known
        close = suggestion(name, [spelling for spelling, _ in reversed(spellings)])
        choices = [*self.entries, *self.families, *["package.module:name"] * bool(self.plugin_type)]
        raise InputError(
            f"There is no {self.kind} called {name!r}.{close} Choose from: {', '.join(choices)}."
        )

    def load(self, name: str) -> Any:
        name = self.canonical(name)
        if name in self._homes:
            return pkgutil.resolve_name(self._homes[name])
        plugin, wanted = trust.load(name), pkgutil.resolve_name(str(self.plugin_type))
        if not (isinstance(plugin, type) and issubclass(plugin, wanted)):
            raise InputError(f"The plug-in {name} is no {self.kind}. Name a subclass of {wanted.__name__}.")
        if missing := sorted(getattr(plugin, "__abstractmethods__", ())):
            raise InputError(f"The plug-in {name} is incomplete. Define its {' and '.join(missing)}.")
        return plugin

    def built_in(self, name: str) -> Any:
        """What `load` gives, or None for a plug-in or a retired name. For reading a run without its code."""
        return self.load(name) if name in self._homes else None

    @property
    def _homes(self) -> dict[str, str]:
        return self.entries | {
            name: home for family in self.families.values() for name, home in family.items()
        }
