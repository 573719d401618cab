"""What every group of settings does: finding its values, checking them and hiding its secrets."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)

from fleet_rlm.config.env_file import broken_lines, file_variables, find_env_file, read_env_file, written_values
from fleet_rlm.config.reasons import reason
from fleet_rlm.config.refusal import refusal
from fleet_rlm.config.saved import SAVABLE, SavedKey, applying, find_saved_file, read_saved_file

MASK = "********"

VARIABLES: dict[str, list[str]] = {}
"""Each setting of every concern, and the spellings of its variable."""


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("expected a URL that starts with http:// or https://")
    return url.rstrip("/")


def _header_safe(key: SecretStr) -> SecretStr:
    # An HTTP client would refuse such a key later, and quote it in its error.
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key has no spaces, line breaks or non-ASCII characters such as curly quotes")
    return key


def _without_separators(number: object) -> object:
    is_grouped = isinstance(number, str) and re.fullmatch(r"[1-9]\d{0,2}([,\s]\d{3})+(\.\d+)?", number.strip())
    return re.sub(r"[,\s]", "", str(number)) if is_grouped else number


Grouped = BeforeValidator(_without_separators)
"""Lets a number be written as 8,000 or 8 000."""
ModelType = Literal["chat", "responses"]
Url = Annotated[str, AfterValidator(_http_url)]
Key = Annotated[SecretStr, AfterValidator(_header_safe)]


def variable(*names: str, **default: Any) -> Any:
    """A field that is read from the first of these variables that is set."""
    return Field(validation_alias=AliasChoices(*names), **(default or {"default": None}))


class _Source(NamedTuple):
    """The environment, or a file."""

    variables: Mapping[str, str]
    where: str = ""
    broken: Mapping[str, str] = {}
    is_saved: bool = False


class Concern(BaseModel):
    """Settings that are used together. Loading them checks no others."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, validate_default=True, defer_build=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        for name, field in cls.model_fields.items():
            if isinstance(field.validation_alias, AliasChoices):
                VARIABLES[name] = list(map(str, field.validation_alias.choices))

    @classmethod
    def load(cls, **arguments: Any) -> Self:
        """As they are now. Arguments are named as the fields; `None` is "not given"."""
        if unknown := sorted(arguments.keys() - cls.model_fields.keys()):
            raise refusal(f"Unknown setting: {', '.join(unknown)}")
        text = read_env_file(path := find_env_file())
        file = file_variables(text)
        sources = [_Source(os.environ), _Source(file, f" in {path}", broken_lines(text, VARIABLES))]
        if any(VARIABLES[name][0].startswith(SAVABLE) for name in cls.model_fields):
            text = read_saved_file(path := find_saved_file(os.environ, file))
            saved = applying(file_variables(text), os.environ, file)
            sources.append(_Source(saved, f" in {path}", broken_lines(text, VARIABLES), is_saved=True))
        return cls._checked(arguments, sources)

    @classmethod
    def given(
        cls, environment: Mapping[str, str], file: Mapping[str, str], saved: Mapping[str, str] | None = None
    ) -> Self:
        """As this environment, these variables of `.env` and these saved ones would make them."""
        saved = applying(saved or {}, environment, file)
        return cls._checked({}, [_Source(environment), _Source(file), _Source(saved, is_saved=True)])

    @classmethod
    def _checked(cls, arguments: Mapping[str, Any], sources: list[_Source]) -> Self:
        values, origins, problems = {}, {}, []
        for name in cls.model_fields:
            first = (spellings := VARIABLES[name])[0]
            if arguments.get(name) is not None:
                values[first], origins[first] = arguments[name], name
                continue
            for variables, where, broken, is_saved in sources:
                if is_saved and not first.startswith(SAVABLE):
                    break
                if spelling := next(filter(broken.get, spellings), None):
                    problems.append(f"Bad {spelling}{where}: {broken[spelling]}")
                    break
                if spelling := next(filter(variables.get, spellings), None):
                    is_saved_key = is_saved and spelling.endswith("_KEY")
                    values[first] = SavedKey(spelling, variables) if is_saved_key else variables[spelling]
                    origins[first] = spelling + where
                    break
        try:
            settings = cls(**values)
        except ValidationError as error:
            for item in error.errors():
                name = str(item["loc"][0])
                problems.append(f"Bad {origins.get(name, name)}: {reason(item)}")
        if problems:  # Raised out here so that it has no context: pydantic's error quotes the values.
            raise refusal("; ".join(problems))
        return settings

    def masked(self) -> dict[str, Any]:
        """Each variable and its value as JSON data, with keys and the credentials in URLs hidden."""
        return {VARIABLES[name][0]: _masked(value) for name, value in self}

    def secrets(self) -> list[str]:
        """What to redact: its own keys, and those of every other concern."""
        own = [value.get_secret_value() for _, value in self if isinstance(value, SecretStr)]
        return list(dict.fromkeys([*own, *known_secrets()]))

    def __repr_args__(self) -> list[tuple[str, object]]:
        return [(name, _masked(value)) for name, value in self]


def known_secrets() -> list[str]:
    """Every key in the environment and the two files, also one that is bad or overridden. It never raises."""
    names = [name for names in VARIABLES.values() for name in names if name.endswith(("_KEY", "_TOKEN", "_SECRET"))]
    values = [os.environ.get(name, "") for name in names]
    with suppress(ValueError):  # Whatever needs the file will say that it cannot be read.
        values += written_values(text := read_env_file(find_env_file()), names)
        values += written_values(read_saved_file(find_saved_file(os.environ, file_variables(text))), names)
    # Where the fault is a pair of quotes, the real key is inside them.
    return [secret for value in values for secret in (value.strip(), value.strip().strip("'\"“”‘’")) if secret]


def _masked(value: object) -> object:
    if isinstance(value, SecretStr):
        return MASK
    if isinstance(value, str) and "://" in value:
        return re.sub(r"\?[^#]+", f"?{MASK}", re.sub(r"://[^/?#]*@", f"://{MASK}@", value))
    return str(value) if isinstance(value, Path) else value
