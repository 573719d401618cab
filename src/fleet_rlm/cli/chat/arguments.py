"""Reading the `key=value` words after a tool's name."""

import json
import re
from contextlib import suppress
from typing import Any

import dspy
from pydantic import TypeAdapter, ValidationError

from fleet_rlm.errors import ConfigurationError

_KEY = re.compile(r"\s*(\w+)=")
# A backslash is itself, as regexes and code need it.
_VALUE = re.compile(r"""(?:"(.*?)"|'(.*?)'|(?!["'])(\S*))(?=\s+\w+=|\s*\Z)""", re.DOTALL)


def usage(tool: dspy.Tool) -> str:
    """How a tool is typed, with its optional arguments in brackets."""
    words = [
        f"[{key}={json.dumps(schema['default'])}]" if "default" in schema else f"{key}=..."
        for key, schema in (tool.args or {}).items()
    ]
    return " ".join([f"/{tool.name}", *words])


def parse(tool: dspy.Tool, text: str) -> dict[str, Any]:
    """Each value has the type that the tool declares. A text that starts with no key is all the first argument."""
    schemas, types = tool.args or {}, tool.arg_types or {}
    try:
        first = next(iter(schemas), None)
        words = {first: unquoted(text)} if text and first and not _KEY.match(text) else _split(text)
        if unknown := [key for key in words if key not in schemas]:
            raise ValueError(f"{tool.name} has no argument {unknown[0]}")
        if missing := [key for key, schema in schemas.items() if "default" not in schema and key not in words]:
            raise ValueError(f"{missing[0]} is missing")
        return {key: _typed(key, word, types.get(key, Any)) for key, word in words.items()}
    except ValueError as error:
        raise ConfigurationError(f"{error}. Usage: {usage(tool)}") from None


def unquoted(text: str) -> str:
    """Without the quotes around it, if it is one quoted string."""
    return text[1:-1] if re.fullmatch(r""""[^"]*"|'[^']*'""", text) else text


def _split(text: str) -> dict[str, str]:
    words, position = {}, 0
    while text[position:].strip():
        if not (key := _KEY.match(text, position)):
            raise ValueError(f"{text[position:].strip()!r:.40} is not key=value")
        if key[1] in words:
            raise ValueError(f"{key[1]} is given twice")
        if value := _VALUE.match(text, key.end()):
            words[key[1]], position = value[value.lastindex or 0], value.end()
            continue
        try:
            position = key.end() + _json_length(text[key.end() :])
        except ValueError:
            raise ValueError(f"The value of {key[1]} needs a pair of quotes around it") from None
        words[key[1]] = text[key.end() : position]
    return words


def _json_length(text: str) -> int:
    """Of the list or object at its start, which may have spaces in it."""
    return json.JSONDecoder().raw_decode(text if text.startswith(("[", "{")) else "")[1]


def _typed(key: str, word: str, kind: Any) -> Any:
    readings: list[Any] = [word]
    with suppress(ValueError):
        readings.insert(0 if kind is Any else 1, json.loads(word))
    if not word.startswith("["):
        readings.append([item.strip() for item in word.split(",")])
    adapter, problems = TypeAdapter(kind), []
    for reading in readings:
        try:
            return adapter.dump_python(adapter.validate_python(reading), mode="json")
        except ValidationError as error:
            problems.append(error.errors()[0]["msg"])
    raise ValueError(f"{key}={word!r:.40} does not fit. {problems[0]}")
