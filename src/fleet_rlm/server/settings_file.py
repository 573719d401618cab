"""Showing and changing the settings in `.env`."""

import io
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from dotenv.parser import parse_stream
from pydantic import BaseModel

from fleet_rlm.config import MASK, VARIABLES, Settings
from fleet_rlm.config.env_file import broken_lines, file_variables, find_env_file, read_env_file
from fleet_rlm.config.models import ModelSettings
from fleet_rlm.config.providers import DaytonaSettings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.providers.registry import provider_choices
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.key_flows import refuse_new_flows
from fleet_rlm.stored import write_whole

_FIELDS = [name for name in (*DaytonaSettings.model_fields, *ModelSettings.model_fields) if name != "app_env"]
WRITABLE = {VARIABLES[name][0]: VARIABLES[name] for name in _FIELDS}
"""Each name, and all of its spellings. Nothing about login, confinement or this machine's folders is here."""

_lock = threading.Lock()


class Setting(BaseModel):
    """One setting and where its value comes from. A secret's value is masked."""

    name: str
    value: str | None
    secret: bool
    source: Literal["environment", "file", "default"]
    choices: list[str] | None = None


def show() -> list[Setting]:
    """Each setting that can be changed here."""
    file = file_variables(read_env_file(find_env_file()))
    return [_shown(name, _find(os.environ, name), _find(file, name)) for name in WRITABLE]


def change(updates: Mapping[str, str | None]) -> list[str]:
    """Write all of them or none. An empty value removes one. Returns those that the environment overrides."""
    with _lock:
        values = {name: _checked(name, (value or "").strip()) for name, value in updates.items()}
        path = find_env_file()
        before = read_env_file(path)
        after = _edited(before, values)
        old, new = file_variables(before), file_variables(after)
        Settings.given({}, {name: value for name, value in values.items() if value})  # Even if it is overridden.
        if broken := broken_lines(_edited("", values), WRITABLE):
            raise ConfigurationError("; ".join(f"Bad {name}: {broken[name]}" for name in values if name in broken))
        if any(new.get(name, "") != value for name, value in values.items()):
            raise ApiError(409, "not_saved", f"{path} has a quote that is not closed. Mend it in an editor.")
        DaytonaSettings.given(os.environ, new).resolve_provider()
        refuse_new_flows(old, new, {spelling: value for name, value in values.items() for spelling in WRITABLE[name]})
        if after != before:
            _write(Path(os.path.realpath(path or ".env")), after)
    return [name for name in values if _find(os.environ, name)]


def _find(variables: Mapping[str, str], name: str) -> str:
    return next(filter(None, map(variables.get, WRITABLE[name])), "")


def _shown(name: str, exported: str, saved: str) -> Setting:
    try:
        value = Settings.given({name: exported}, {name: saved}).masked()[name]
    except ConfigurationError:  # It can still be mended here. The status says what is wrong with it.
        value = MASK
    return Setting(
        name=name,
        value=None if value is None else str(value),
        secret=name.endswith("_KEY"),
        source="environment" if exported else "file" if saved else "default",
        choices=provider_choices() if name == "FLEET_RLM_PROVIDER" else None,
    )


def _checked(name: str, value: str) -> str:
    if name not in WRITABLE:
        raise ApiError(422, "unknown_setting", f"{name} cannot be set here. These can: {', '.join(WRITABLE)}.")
    if not value.isprintable() or "${" in value:  # That would copy another variable, such as a key, into this one.
        raise ApiError(422, "bad_setting", f"{name} must be one line of text, without ${{...}}.")
    if MASK in value:
        raise ApiError(422, "bad_setting", f"{name} holds the mask. Send the whole value, or leave it out.")
    if name.endswith(("_MODEL", "_TARGET")) and "//" in value:  # Some vendors take a URL for a model's name.
        raise ApiError(422, "bad_setting", f"{name} must be a name, not an address.")
    return value


def _edited(text: str, values: Mapping[str, str]) -> str:
    names = {spelling: name for name in values for spelling in WRITABLE[name]}
    escaped = {name: re.sub(r"['\\]", r"\\\g<0>", value) for name, value in values.items() if value}
    lines = {name: f"{name}='{value}'" for name, value in escaped.items()}
    newline, edited = "\r\n" if "\r\n" in text else "\n", ""
    for binding in parse_stream(io.StringIO(text)):
        original = binding.original.string
        if binding.key in names:
            rest = original.lstrip()  # It starts with the blank lines above it.
            line = lines.pop(names[binding.key], None)
            original = original.removesuffix(rest) + (
                "export " * rest.startswith("export ") + line + newline if line else ""
            )
        edited += original
    if lines and edited and not edited.endswith("\n"):
        edited += newline
    return edited + "".join(line + newline for line in lines.values())


def _write(path: Path, text: str) -> None:
    """In one step, so that no reader pairs an old key with a new address. A new file is private."""
    try:
        write_whole(path, text.encode(), draft_prefix=".env-")  # No file named .env* is sent to a sandbox.
    except OSError as error:
        raise ApiError(409, "not_saved", f"{path} cannot be written: {error.strerror}.") from None
