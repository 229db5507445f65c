"""The errors that fedglad raises on purpose. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FedgladError(Exception):
    """Base of every error below."""


class InputError(FedgladError, ValueError):
    """A setting or a file is wrong. The command exits with status 2."""


class RunError(FedgladError, RuntimeError):
    """A run that had started could not finish. The command exits with status 1."""


@contextmanager
def as_input_error(kind: type[Exception]) -> Iterator[None]:
    """Raise what another package refuses as our own InputError, which callers know."""
    try:
        yield
    except kind as error:
        raise InputError(str(error)) from error


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest known name; empty if none is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def printable(text: str, filler: str = "?") -> str:
    """Someone else's text on one line, with nothing that could steer a terminal."""
    return "".join(letter if letter.isprintable() else filler for letter in text)
