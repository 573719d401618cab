"""`File`: a file or folder of the host's, as a value that passes into and out of a sandbox."""

import dataclasses
import os
import typing
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

from fleet_rlm.driver.tables import frame_name
from fleet_rlm.threads import assigned

Fetch = Callable[[str], "File | None"]
"""Copies out what is at a sandbox's path. Its `ValueError` is for the model to read."""

FOR_A_MODEL = object()
"""The context of a dump in which a `File` is described, and its path on the host is left out."""

_fetch: ContextVar[Fetch | None] = ContextVar("fetch", default=None)


class HostPath(PurePosixPath):
    """What `model_dump` makes of a `File`, so that it is still told from text. No sandbox or model can send one."""


def _dump(value: object, info: Any) -> object:
    if not isinstance(value, File):  # In a union, pydantic tries each member's serializer on any value.
        raise PydanticSerializationUnexpectedValue("It is not a File.")
    if info.context is FOR_A_MODEL:
        size = f", {value.path.stat().st_size:,} bytes" if value.path.is_file() else ""
        return f"<the path of {value.path.name}{'/' * value.path.is_dir()}{size}>"
    return value.root if info.mode_is_json() else HostPath(value)


def _validate(value: object) -> "File | None":
    if isinstance(value, File | HostPath):
        return File(value)
    if not (fetch := _fetch.get()):
        raise ValueError(
            "Text is never taken for a file of the host's. A program passes File(path), "
            "and only fleet_rlm.RLM can return a File that code has made."
        )
    if not isinstance(value, str) or not value:
        raise ValueError("Give the path of a file or folder.")
    return fetch(value)


class File(RootModel[str], frozen=True):  # A model, as those are what DSPy can save in demos and histories.
    """A file or folder on this machine.

    Given to a sandbox, it is copied in, and code sees its path there. Where one is expected from a sandbox, code gives
    a path, and what is there is copied out. Only `File(path)` names a file of the host's: validating text never does.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise ValueError("A File needs a path. For the working directory, give '.'.")
        root = str(Path(path).expanduser().absolute())
        self.__setstate__({"__dict__": {"root": root}, "__pydantic_fields_set__": {"root"}})

    @property
    def path(self) -> Path:
        """Where it is, as an absolute path."""
        return Path(self.root)

    def __fspath__(self) -> str:
        return self.root

    def __str__(self) -> str:
        return self.root

    def __repr__(self) -> str:
        return f"File({self.root!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        dump = core_schema.plain_serializer_function_ser_schema(_dump, info_arg=True)
        return core_schema.no_info_plain_validator_function(_validate, serialization=dump)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": "string", "description": "The path of a file or folder that exists in the sandbox."}


def fetching(fetch: Fetch) -> AbstractContextManager[None]:
    """In this block, text that is validated as a `File` is a sandbox's path, and becomes `fetch`'s copy of it."""
    return assigned(_fetch, fetch)


def holds_file(annotation: Any, seen: tuple[Any, ...] = ()) -> bool:
    """Whether the type is `File`, or has one among its arguments or fields."""
    if annotation is File or annotation in seen:
        return annotation is File
    inner = list(typing.get_args(annotation))
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        inner += [field.annotation for field in annotation.model_fields.values()]
    elif dataclasses.is_dataclass(annotation) or hasattr(annotation, "__required_keys__"):
        with suppress(NameError):
            inner += typing.get_type_hints(annotation).values()
    return any(holds_file(part, (*seen, annotation)) for part in inner)


def has_file_or_frame(value: object) -> bool:
    """Whether the value is one, or has one among its items or fields."""
    if isinstance(value, File) or frame_name(type(value)):
        return True
    if isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else ()
    return any(map(has_file_or_frame, items))
