"""The copies on the host of what code names where a `File` is expected: for outputs, and for tools' arguments."""

import functools
import inspect
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from types import GenericAlias, SimpleNamespace
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from fleet_rlm.driver.values import TransferError
from fleet_rlm.errors import SandboxError, SandboxLost
from fleet_rlm.hosts import allowed_name
from fleet_rlm.sandbox.archives import unpack_safely
from fleet_rlm.sandbox.driver import Driver
from fleet_rlm.sandbox.file import File, fetching, holds_file
from fleet_rlm.sandbox.tools import folder_for_call

MAX_ENTRIES = 10_000


class CopiesOut:
    """Fetches what code names, up to `Limits.download_bytes` and `MAX_ENTRIES` in all."""

    def __init__(self, driver: Driver, worker: str) -> None:
        self._driver, self._worker = driver, worker
        self._bytes, self._entries = driver.limits.download_bytes, MAX_ENTRIES

    def fetch(self, path: str, target: Path) -> PurePosixPath:
        """Copy what is at `path` to the new `target`, and give `path` in full. A `ValueError` says why it cannot."""
        driver = self._driver
        try:
            match driver.job("export_for", worker=self._worker, path=path, room=[self._bytes, self._entries]):
                case wire, str(full_path):
                    source = PurePosixPath(full_path)
                case _:
                    raise SandboxError("The sandbox's reply is malformed.")
            with driver.transfer.take(wire, self._bytes + 2048 * (self._entries + 10)) as archive:
                size, entries = unpack_safely(archive, target, (self._bytes, self._entries))
            if not target.exists():
                raise OSError("It is not a file or folder")
        except SandboxLost:
            raise
        except (OSError, SandboxError, TransferError) as error:
            cause = str(getattr(error, "strerror", None) or error).replace(str(target), "its folder")
            raise ValueError(f"{path[:300]!r} cannot be copied out of the sandbox: {cause}") from None
        self._bytes, self._entries = self._bytes - size, self._entries - entries
        return source


def plain_name(path: str) -> str:
    """What the copy of a sandbox's path is called on the host."""

    def is_plain(character: str) -> bool:  # Not a joiner, with which macOS has more ways to spell ".git".
        return (character.isprintable() or unicodedata.category(character) == "Zs") and character != "\\"

    name = "".join(c if is_plain(c) else "_" for c in PurePosixPath(path).name)
    return "files" if name.lower() in ("", "..", ".git") else allowed_name(name)


class FileParameters:
    """Which parameters of each tool take a `File`. Reading a signature costs more than all the rest of a call."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, dict[str, Any]]] = {}

    def of(self, name: str, tool: Callable[..., Any]) -> dict[str, Any]:
        """Their types, for the tool that has this name now."""
        known = self._known.get(name)
        if not known or known[0] is not tool:
            known = self._known[name] = tool, _file_parameters(tool)
        return known[1]


def with_files(
    tool: Callable[..., Any],
    types: dict[str, Any],
    args: list[Any],
    kwargs: dict[str, Any],
    new_copies: Callable[[], CopiesOut],
) -> tuple[list[Any], dict[str, Any]]:
    """A tool's arguments, with a copy, which lasts for the call, of each sandbox's path that it takes as a `File`."""
    if not types:
        return args, kwargs
    copies = new_copies()

    def fetch(path: str) -> File:
        copies.fetch(path, target := Path(folder_for_call(), plain_name(path)))
        return File(target)

    signature = inspect.signature(tool)
    bound = signature.bind_partial(*args, **kwargs)
    with fetching(fetch):
        for name in types.keys() & bound.arguments.keys():
            kind, parameter = types[name], signature.parameters[name]
            many: dict[object, Any] = {
                parameter.VAR_POSITIONAL: GenericAlias(tuple, (kind, ...)),
                parameter.VAR_KEYWORD: GenericAlias(dict, (str, kind)),
            }
            bound.arguments[name] = validated(name, bound.arguments[name], many.get(parameter.kind, kind))
    return list(bound.args), bound.kwargs


def validated(name: str, value: object, annotation: Any) -> Any:
    """The value as this type. What is wrong with it is said in few words."""
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, (name, *fault['loc'])))}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()[:5]
        )
        raise ValueError("; ".join(faults)) from None


def _file_parameters(tool: Callable[..., Any]) -> dict[str, Any]:
    function = inspect.unwrap(tool)
    try:
        signature = inspect.signature(tool)
    except (TypeError, ValueError):  # Some built-ins have none.
        return {}
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    names = getattr(function if inspect.isroutine(function) else type(function).__call__, "__globals__", {})
    types = {}
    for name, parameter in signature.parameters.items():
        with suppress(Exception):  # One at a time, as another may name what only a type checker imports.
            hint = get_type_hints(SimpleNamespace(__annotations__={name: parameter.annotation}), names, None, True)[
                name
            ]
            if holds_file(hint):
                types[name] = hint
    return types
