"""Finding and reading `.env`."""

import io
import os
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path

from dotenv.main import resolve_variables
from dotenv.parser import Binding, parse_stream

from fleet_rlm.config.refusal import refusal

# What a value looks like when it was copied from a shell or a web page.
_SLIPS = {
    r"\s[A-Z][A-Z0-9_]+=": "put each variable on a line of its own",
    r"^\$([A-Z][A-Z0-9_]+(/|$)|\()": "write another variable as ${NAME}; commands are not run",
    "^[“”‘’]": "use straight quotes",
}


def file_variables(text: str) -> dict[str, str]:
    """The variables that this text sets, with `${NAME}` filled in. Empty ones count as unset."""
    written = [(line.key, line.value) for line in _lines(text) if line.key]
    values = resolve_variables(written, override=True) if "${" in text else dict(written)  # It is slow.
    return {name: value for name, value in values.items() if value}


def find_env_file() -> Path | None:
    """`FLEET_RLM_ENV_PATH`, else the nearest `.env` from the working directory upward."""
    if named := os.environ.get("FLEET_RLM_ENV_PATH"):
        return Path(os.path.expanduser(named))
    here = Path.cwd()
    return next((path for folder in (here, *here.parents) if os.path.isfile(path := folder / ".env")), None)


def read_env_file(path: Path | None) -> str:
    """The file's text, which is empty if there is no file."""
    if path is None:
        return ""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise refusal(f"Cannot read {path} (.env, or FLEET_RLM_ENV_PATH): {error.strerror}") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise refusal(f"{path} is not UTF-8 (PowerShell's > writes UTF-16). Save it as UTF-8.")
    return text


def broken_lines(text: str, settings: Mapping[str, list[str]]) -> dict[str, str]:
    """The remedy for each variable of these settings that python-dotenv would skip or misread in silence.

    A lost key would quietly select another provider, so a line also spoils the variables that it swallows.
    """
    ours = {variable for spellings in settings.values() for variable in spellings}
    broken: dict[str, str] = {}
    for line in _lines(text):
        if line.error or re.match(r"\W", line.key or ""):  # Such as PowerShell's $env:NAME.
            named = ours.intersection(re.findall(r"\w+", line.original.string if line.error else line.key or ""))
            broken |= {variable: f"write {variable}=value, and close any quotes" for variable in named}
        elif line.key in ours:
            for pattern, remedy in _SLIPS.items():
                if re.search(pattern, line.value or ""):
                    swallowed = ours.intersection(re.findall(r"\s(\w+)=", line.value or ""))
                    broken |= dict.fromkeys([line.key, *swallowed], remedy)
    return broken


def written_values(text: str, variables: Collection[str]) -> list[str]:
    """What these variables are set to, and what was meant where a line is broken."""
    values = [value for name, value in file_variables(text).items() if name in variables]
    uncommented = "\n".join(line.original.string for line in _lines(text) if line.key or line.error)
    return values + re.findall(rf"\b(?:{'|'.join(variables)})[ \t]*[=:][ \t]*(?!\W?[$#])(\S+)", uncommented)


@lru_cache(maxsize=8)  # The file is read several times at each start of an interpreter.
def _lines(text: str) -> list[Binding]:
    return list(parse_stream(io.StringIO(text)))
