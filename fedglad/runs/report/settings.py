"""Runs' settings, arranged for reading."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedglad.config.base import Flag, flag_name
from fedglad.config.distill import DistillSettings


@dataclass(frozen=True)
class Setting:
    flag: str
    value: str
    meaning: str
    is_default: bool


def by_heading(settings: dict[str, Any]) -> dict[str, list[Setting]]:
    """Under the headings of --help. One that this version does not know is still shown."""
    headings: dict[str, list[Setting]] = {}
    for name, value in settings.items():
        field = DistillSettings.fields().get(name)
        meaning = str(field.description) if field else ""
        usual = field is not None and _text(field.default) == _text(value)
        setting = Setting(flag_name(name), _text(value), meaning, usual)
        headings.setdefault(Flag.of(field).heading if field else "Other", []).append(setting)
    return headings


def differing(runs: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """Each run's value of every setting on which they do not all agree."""
    names = dict.fromkeys(name for settings in runs for name in settings)
    values = {flag_name(name): [_text(settings.get(name)) for settings in runs] for name in names}
    return {flag: texts for flag, texts in values.items() if len(set(texts)) > 1}


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "–" if value is None else str(value)
