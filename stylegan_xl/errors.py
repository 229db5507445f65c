"""The errors that this package raises on purpose. Each message names the cause and the remedy."""

from fedglad_kernels.selection import KernelError


class StyleGanError(Exception):
    """Base of every error below."""


class CheckpointError(StyleGanError, ValueError):
    """A file is not a generator that can be loaded."""


class ConfigurationError(StyleGanError, ValueError):
    """An architecture, cut or class id is not valid."""


class BackendError(StyleGanError, KernelError):
    """A back end cannot run on this machine."""


class DownloadError(StyleGanError, OSError):
    """A file could not be fetched whole."""
