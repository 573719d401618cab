"""Finding and reading `.env`."""

import io
import os
import re
from collections.abc import Iterable
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from fleet_rlm.errors import ConfigurationError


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
    """python-dotenv skips a line that it cannot parse, and a skipped key would quietly select another provider."""
    ours = re.compile("|".join(rf"\b{variable}\b" for variable in variables))
    for line in parse_stream(io.StringIO(text)):
        if line.error and (variable := ours.search(line.original.string)):
            raise ConfigurationError(f"Bad {variable[0]} in {path}: write {variable[0]}=value, and close any quotes")
