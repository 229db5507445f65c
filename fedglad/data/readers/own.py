"""A user's own data."""

from fedglad.config.data import DataSettings
from fedglad.data.source import Source
from fedglad.errors import InputError
from fedglad.events import Listener


def read_own(settings: DataSettings, listener: Listener) -> Source:
    raise InputError("--data-path cannot be read yet.")
