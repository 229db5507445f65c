"""The setting that sends a command's events to TensorBoard as well."""

from importlib.util import find_spec

from pydantic import field_validator

from fedglad.config.base import Settings, option


class TensorBoardSettings(Settings):
    tensorboard: bool = option(False, "Also log the events to tensorboard/ in the folder.", group="Output")

    @field_validator("tensorboard")
    @classmethod
    def _installed(cls, wanted: bool) -> bool:
        if wanted and find_spec("tensorboard") is None:
            raise ValueError("--tensorboard needs its extra. Run: pip install 'fedglad[tensorboard]'")
        return wanted
