"""Finding and reading `.env`."""

import io
import os
import re
from collections.abc import Iterable
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from fleet_rlm.errors import ConfigurationError

# What a value looks like when it was copied from a shell or a web page.
_SLIPS = {
    r"\s[A-Z][A-Z0-9_]+=": "put each variable on a line of its own",
    r"^\$([A-Z][A-Z0-9_]+(/|$)|\()": "write another variable as ${NAME}; commands are not run",
    "^[“”‘’]": "use straight quotes",
}


def file_variables(text: str) -> dict[str, str]:
    return {name: value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value}


def find_env_file() -> Path | None:
    """`FLEET_RLM_ENV_PATH`, else the nearest `.env` from the working directory upward."""
    if named := os.environ.get("FLEET_RLM_ENV_PATH"):
        return Path(named).expanduser()
    here = Path.cwd()
    return next((path for folder in (here, *here.parents) if os.path.isfile(path := folder / ".env")), None)


def read_env_file(path: Path | None) -> str:
    if path is None:
        return ""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path} (.env, or FLEET_RLM_ENV_PATH): {error.strerror}") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise ConfigurationError(f"{path} is not UTF-8 (PowerShell's > writes UTF-16). Save it as UTF-8.")
    return text


def refuse_broken_lines(path: Path | None, text: str, variables: Iterable[str]) -> None:
    """python-dotenv skips or misreads these in silence, and a lost key would quietly select another provider."""
    ours = re.compile("|".join(rf"\b{variable}\b" for variable in variables))
    for line in parse_stream(io.StringIO(text)):
        if not (variable := ours.search(line.original.string if line.error else line.key or "")):
            continue
        if line.error or re.match(r"\W", line.key or ""):  # Such as PowerShell's $env:NAME.
            raise ConfigurationError(f"Bad {variable[0]} in {path}: write {variable[0]}=value, and close any quotes")
        for pattern, remedy in _SLIPS.items():
            if line.key == variable[0] and re.search(pattern, line.value or ""):
                raise ConfigurationError(f"Bad {variable[0]} in {path}: {remedy}")
