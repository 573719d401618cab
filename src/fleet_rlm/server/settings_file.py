"""Showing and changing the settings in `.env`, and those that are saved with the user's data."""

import io
import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from dotenv.parser import parse_stream
from pydantic import BaseModel

from fleet_rlm.config import MASK, VARIABLES, Settings
from fleet_rlm.config.env_file import broken_lines, file_variables, find_env_file, read_env_file
from fleet_rlm.config.models import ModelSettings
from fleet_rlm.config.providers import DaytonaSettings
from fleet_rlm.config.saved import applying, find_saved_file, read_saved_file, saved_variables
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.providers.registry import provider_choices
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.key_flows import Files, refuse_new_flows
from fleet_rlm.stored import make_private_folder, write_whole

_FIELDS = [name for name in (*DaytonaSettings.model_fields, *ModelSettings.model_fields) if name != "app_env"]
WRITABLE = {VARIABLES[name][0]: VARIABLES[name] for name in _FIELDS}
"""Each name, and all of its spellings. Nothing about login, confinement or this machine's folders is here."""

Place = Literal["env", "user"]
"""Where a change is written: `.env`, or the file with the user's data."""

_lock = threading.Lock()


class Setting(BaseModel):
    """One setting and where its value comes from. A secret's value is masked."""

    name: str
    value: str | None
    secret: bool
    source: Literal["environment", "file", "user", "default"]
    choices: list[str] | None = None
    unused: bool = False
    """Whether the user's file has a value for it that does not apply here."""


def paths() -> dict[Place, Path | None]:
    """The two files. There may be no `.env`."""
    env = find_env_file()
    return {"env": env, "user": find_saved_file(os.environ, file_variables(read_env_file(env)))}


def show() -> list[Setting]:
    """Each setting that can be changed here."""
    files = _read()
    usable, withheld = applying(files.saved, os.environ, files.env), _withheld_keys(files)
    choices = {"FLEET_RLM_PROVIDER": provider_choices(), "DSPY_LM_CACHE": ["False", "True"]}
    settings = [_shown(name, files.env, usable, choices.get(name)) for name in WRITABLE]
    for setting in settings:
        is_in_use = setting.source == "user" and setting.name not in withheld
        setting.unused = bool(_find(files.saved, setting.name)) and not is_in_use
    return settings


def change(updates: Mapping[str, str | None], place: Place = "env") -> list[str]:
    """Write all of them or none. An empty value removes one. Returns those that are overridden."""
    with _lock:
        values = {name: _checked(name, (value or "").strip()) for name, value in updates.items()}
        path, old = paths()[place], _read()
        before = read_saved_file(path) if path and place == "user" else read_env_file(path)
        after = _edited(before, _with_its_model(values, old) if place == "user" else values)
        written = file_variables(after)
        new = old._replace(saved=written) if place == "user" else old._replace(env=written)
        Settings.given({}, {name: value for name, value in values.items() if value})  # Even if it is overridden.
        if broken := broken_lines(_edited("", values), WRITABLE):
            raise ConfigurationError("; ".join(f"Bad {name}: {broken[name]}" for name in values if name in broken))
        if any(written.get(name, "") != value for name, value in values.items()):
            raise ApiError(409, "not_saved", f"{path} has a quote that is not closed. Mend it in an editor.")
        DaytonaSettings.given(os.environ, *new).resolve_provider()
        refuse_new_flows(old, new, {spelling: value for name, value in values.items() for spelling in WRITABLE[name]})
        if after != before:
            _write(Path(os.path.realpath(path or ".env")), after, place)
    if place == "user":
        shown = [setting for setting in show() if setting.name in values]
        return [setting.name for setting in shown if setting.unused or setting.source in ("environment", "file")]
    return [name for name in values if _find(os.environ, name)]


def _read() -> Files:
    env = file_variables(read_env_file(find_env_file()))
    return Files(env, saved_variables(os.environ, env))


def _with_its_model(values: Mapping[str, str], files: Files) -> Mapping[str, str]:
    """A key or an address is saved with the model that it was entered for, as another folder may name another."""
    models = {}
    for name, value in values.items():
        if value and name.startswith("DSPY_") and name.endswith(("_KEY", "_BASE")):
            for model in ["DSPY_LM_MODEL", *["DSPY_DELEGATE_LM_MODEL"] * ("DELEGATE" in name)]:
                models[model] = _find(os.environ, model) or _find(files.env, model)
    return {name: model for name, model in models.items() if model and name not in files.saved} | dict(values)


def _withheld_keys(files: Files) -> list[str]:
    """Those that are set, and yet are not sent, since the address or the vendor is not the one saved with them."""
    withheld = []
    with suppress(ConfigurationError):  # The status tells of it.
        models = ModelSettings.given(os.environ, *files)
        for name, key, lm in (
            ("DSPY_LLM_API_KEY", models.lm_api_key, models.planner_lm),
            ("DSPY_DELEGATE_LM_API_KEY", models.delegate_lm_api_key, models.delegate_lm),
        ):
            if key and (model := lm()) and model.kwargs.get("api_key") != key.get_secret_value():
                withheld.append(name)
    try:
        DaytonaSettings.given(os.environ, *files).key()
    except ConfigurationError:
        withheld.append("DAYTONA_API_KEY")
    return withheld


def _find(variables: Mapping[str, str], name: str) -> str:
    return next(filter(None, map(variables.get, WRITABLE[name])), "")


def _shown(name: str, file: Mapping[str, str], saved: Mapping[str, str], choices: list[str] | None) -> Setting:
    exported, in_file, users = (_find(variables, name) for variables in (os.environ, file, saved))
    try:
        value = Settings.given({name: exported or in_file or users}, {}).masked()[name]
    except ConfigurationError:  # It can still be mended here. The status says what is wrong with it.
        value = MASK
    return Setting(
        name=name,
        value=None if value is None else str(value),
        secret=name.endswith("_KEY"),
        source="environment" if exported else "file" if in_file else "user" if users else "default",
        choices=choices,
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


def _write(path: Path, text: str, place: Place) -> None:
    """In one step, so that no reader pairs an old key with a new address. A new file is private."""
    try:
        if place == "user":
            make_private_folder(path.parent)
        write_whole(path, text.encode(), draft_prefix=".env-")  # No file named .env* is sent to a sandbox.
    except OSError as error:
        raise ApiError(409, "not_saved", f"{path} cannot be written: {error.strerror}.") from None
