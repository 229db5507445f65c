"""`fedglad.audit`."""

from typing import Any

from fedglad.audits.run import Audit, canaries_alone
from fedglad.audits.targets import open_target
from fedglad.commands.arguments import Plugins, allowed, load
from fedglad.config.audit import AuditSettings
from fedglad.core.errors import InputError
from fedglad.core.files import PathLike, as_path
from fedglad.events import Listener, ignore
from fedglad.runs.hardware import explaining_memory
from fedglad.runs.result import Result


def audit(
    path: PathLike | None = None,
    *,
    plugins: Plugins = (),
    dry_run: bool = False,
    listener: Listener = ignore,
    **options: Any,
) -> Result:
    """Run `fedglad audit` on a result, a run's folder or an export, with any of its flags as keywords.

    A run that was given its data in memory needs it again. The result shows real images: do not share it.
    With `epsilon` in place of a path, it only plants canaries, and writes nothing.
    """
    settings, data = load(AuditSettings, options, plugins := allowed(plugins, {}))
    if (path is None) == (settings.epsilon is None):
        raise InputError("Give either a PATH to audit, or --epsilon E to test private sums with canaries.")
    if path is None:
        return canaries_alone(settings, dry_run)
    with explaining_memory("Use --device cpu, or leave --save-gradients out."):
        target = open_target(path := as_path(path), settings, plugins, listener, data)
        return Audit(path, target, settings, listener).run(dry_run)
