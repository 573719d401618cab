"""Refusing bad arguments, before anything is made."""

import keyword
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.workspace.trees import check_uncommitted


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    """Refuse an argument that is neither None nor of this kind, which `wanted` puts in words."""
    if value is not None and not isinstance(value, kind):
        raise ConfigurationError(f"{name} must be {wanted}, not {type(value).__name__}.")


def check_count(name: str, value: object) -> None:
    """Refuse what is not a whole number from 1 up."""
    if not isinstance(value, int) or value < 1:
        raise ConfigurationError(f"{name} must be a positive whole number, not {value!r}.")


def checked_seconds(name: str, value: float) -> float:
    """The value, if it can be a time limit."""
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigurationError(f"{name} must be a positive number of seconds, not {value!r}.")
    return value


def check_names(what: str, names: Iterable[object]) -> None:
    """Refuse a name that code in the sandbox could not use."""
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name == "SUBMIT":
            raise ConfigurationError(f"{what} names must be Python identifiers other than SUBMIT, not {name!r}.")


def check_workspace(
    repo_url: StrPath | None = None,
    repo_ref: str | None = None,
    context_paths: Sequence[StrPath] = (),
    volume_name: str | None = None,
    uncommitted: bool = False,
) -> None:
    """Refuse arguments that could make no workspace, before any sandbox is made."""
    if uncommitted:
        check_uncommitted(repo_url, repo_ref)
    if repo_ref and not repo_url:
        raise ConfigurationError("repo_ref needs repo_url.")
    if isinstance(context_paths, str) or not isinstance(context_paths, Sequence):
        raise ConfigurationError("context_paths must be a list of paths.")
    if volume_name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", volume_name):
        raise ConfigurationError(f"A volume's name is up to 63 letters, digits, '.', '_' and '-', not {volume_name!r}.")
