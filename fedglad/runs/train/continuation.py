"""What must be as it was for a training to continue, or to be audited."""

from typing import Any

from fedglad.config.files import read_config
from fedglad.config.train import LENGTHS, TrainSettings
from fedglad.core.errors import InputError
from fedglad.core.files import read_json, write_json
from fedglad.runs.folder import RunFolder
from fedglad.runs.identity import differences, refuse_changes

FORMAT = 1
NOTES = "training.json"


def check_settings(folder: RunFolder, settings: TrainSettings) -> None:
    now = settings.flat()
    defaults = type(settings).defaults()  # for unset or newer settings
    then = (
        defaults
        | dict.fromkeys(LENGTHS)
        | {"task": settings.task}
        | settings.respell(read_config(folder.config))
    )
    changed = [name for name in differences(then, now) if name not in settings.free]
    refuse_changes(folder.path, changed, then, now)


def write_notes(folder: RunFolder, fingerprint: str, seconds: dict[str, float], private: bool) -> None:
    """Both depend on the data without noise, so they stay out of checkpoints."""
    notes = {"format": FORMAT, "fingerprint": fingerprint, "seconds": seconds}
    write_json(folder.place(NOTES, private), notes)


def check_data(folder: RunFolder, fingerprint: str) -> dict[str, Any]:
    """Refuse other data than the run's, unless its notes were deleted. Returns its seconds so far."""
    notes = read_json(path, FORMAT) if (path := folder.find(NOTES)).is_file() else {}
    if notes.get("fingerprint", fingerprint) != fingerprint:
        raise InputError(
            f"This is not the data that {folder.path} was trained on. Restore it, or give its new path."
        )
    return notes.get("seconds", {})
