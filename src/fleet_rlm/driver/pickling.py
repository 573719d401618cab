"""Pickling a namespace for a fresh worker, which cannot import what cells defined. The host never reads these."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import abc
import dataclasses
import enum
import functools
import importlib
import marshal
import pickle
import sys
import threading
import types
import typing
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO, Any

_FUNCTION_PARTS = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")
_SLOT_TYPES = (types.MemberDescriptorType, types.GetSetDescriptorType)
_CACHED_FUNCTION = type(functools.cache(int))
# `dataclasses` compares these by identity.
_MARKERS = {id(v): name for name, v in vars(dataclasses).items() if type(v).__module__ == "dataclasses"}

counterparts: dict[str, object] = {}
"""The driver's own objects, by name. Each side fills it, so that the reader's stand in for the writer's."""


class Pickler(pickle.Pickler):
    """All that it dumps shares one memo, so an object that two variables hold stays one object."""

    def __init__(self, file: IO[bytes], variables: Iterable[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._file = file
        self._views = _views_among(variables)
        self._counterparts = {id(item): name for name, item in counterparts.items()}

    def try_dump(self, *records: object) -> bool:
        """Dump all of these, or leave no trace of them in the file and the memo. A list comes first, as a mark."""
        position = self._file.tell()
        try:
            for record in records:
                self.dump(record)
            self._file.flush()
        except Exception:
            self._file.seek(position)
            self._file.truncate()
            memo = self.memo.copy()
            first = memo[id(records[0])][0]
            self.memo = {key: entry for key, entry in memo.items() if entry[0] < first}
            return False
        return True

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if id(item) in self._counterparts:
            return _counterpart, (self._counterparts[id(item)],)
        if id(item) in _MARKERS:
            return getattr, (dataclasses, _MARKERS[id(item)])
        if id(item) in self._views:
            return _reduce_view(item)
        if issubclass(kind, types.ModuleType):
            return _reduce_module(item)
        if issubclass(kind, type):
            return NotImplemented if _is_importable(item) else _reduce_class(item)
        if kind in _UNLESS_IMPORTABLE and not _is_importable(item):
            return _UNLESS_IMPORTABLE[kind](item)
        if issubclass(kind, enum.Enum) and not _is_importable(kind):
            return _make_member, (kind, item._value_), vars(item), None, None, _set_attributes
        if kind.__module__ == "multiprocessing.connection":
            raise TypeError("It would come as the bare number of a descriptor.")
        return _REDUCERS[kind](item) if kind in _REDUCERS else NotImplemented


def _counterpart(name: str) -> object:
    return counterparts[name]


def _is_importable(item: Any) -> bool:
    found = sys.modules.get(item.__module__)
    if getattr(found, "__spec__", None) is None:  # `__main__`, or a module that was made by hand
        return False
    for part in getattr(item, "__qualname__", item.__name__).split("."):
        found = getattr(found, part, None)
    return found is item


def _set_attributes(item: object, attributes: dict[str, object]) -> None:
    """Past any `__setattr__` of its own."""
    for name, value in attributes.items():
        base: Any = type if isinstance(item, type) else object
        base.__setattr__(item, name, value)


def _reduce_module(module: types.ModuleType) -> Any:
    name = module.__name__
    if sys.modules.get(name) is not module:  # as from `spec_from_file_location`
        state = {key: value for key, value in vars(module).items() if key != "__builtins__"}
        return types.ModuleType, (name,), state, None, None, _set_attributes
    return _import, (name, [inner for inner in sys.modules if inner.startswith(f"{name}.")])


def _import(name: str, submodules: list[str]) -> types.ModuleType:
    """After `import a.b`, the only variable is `a`."""
    module = importlib.import_module(name)
    for submodule in submodules:
        with suppress(Exception):
            importlib.import_module(submodule)
    return module


def _reduce_function(function: types.FunctionType) -> Any:
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    home = module if getattr(module, "__dict__", None) is function.__globals__ else function.__globals__
    parts = {name: getattr(function, name) for name in _FUNCTION_PARTS if hasattr(function, name)}
    return _make_function, (function.__code__, home, function.__closure__), parts, None, None, _set_attributes


def _make_function(code: types.CodeType, home: Any, closure: Any) -> types.FunctionType:
    return types.FunctionType(code, home if isinstance(home, dict) else vars(home), closure=closure)


def _reduce_cell(cell: types.CellType) -> Any:
    contents = {}
    with suppress(ValueError):
        contents["cell_contents"] = cell.cell_contents
    return types.CellType, (), contents, None, None, _set_attributes


def _reduce_cached_function(function: Any) -> Any:
    return _make_cached_function, (function.__wrapped__, function.cache_parameters())


def _make_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_class(cls: type) -> Any:
    if cls.__module__ == "builtins":  # Python's own, such as that of functions
        names = [name for name, value in vars(types).items() if value is cls]
        if names:
            return getattr, (types, names[0])
    if not _is_written_in_python(cls):
        return NotImplemented
    members = {name: value for name, value in vars(cls).items() if not isinstance(value, _SLOT_TYPES)}
    members.pop("_abc_impl", None)
    outline: dict[str, object] = {"__qualname__": cls.__qualname__}
    outline |= {name: members.pop(name) for name in ("__module__", "__doc__", "__slots__") if name in members}
    return _make_class, (type(cls), cls.__name__, cls.__bases__, outline), members, None, None, _set_attributes


def _is_written_in_python(cls: type) -> bool:
    heap_type, immutable = 1 << 9, 1 << 8
    native = (types.WrapperDescriptorType, types.MethodDescriptorType)
    has_native = any(isinstance(value, native) and value.__objclass__ is cls for value in vars(cls).values())
    return cls.__flags__ & (heap_type | immutable) == heap_type and not has_native


def _make_class(metaclass: Any, name: str, bases: tuple[type, ...], outline: dict[str, object]) -> type:
    """Empty, for its members to follow. What its metaclass and `__init_subclass__` did is among those already."""
    ancestors = {ancestor for base in bases for ancestor in base.__mro__ if _is_written_in_python(ancestor)}
    hooks = {base: vars(base)["__init_subclass__"] for base in ancestors if "__init_subclass__" in vars(base)}
    for base in hooks:
        type.__delattr__(base, "__init_subclass__")
    try:
        cls: type = type.__new__(metaclass, name, bases, outline)
    finally:
        for base, hook in hooks.items():
            type.__setattr__(base, "__init_subclass__", hook)
    if isinstance(cls, abc.ABCMeta):
        _abc._abc_init(cls)
    return cls


def _make_member(cls: Any, value: object) -> object:
    return object.__new__(cls) if cls._member_type_ is object else cls._member_type_.__new__(cls, value)


def _reduce_type_variable(variable: Any) -> Any:
    options = {name: getattr(variable, f"__{name}__") for name in ("bound", "covariant", "contravariant")}
    return functools.partial(typing.TypeVar, **options), (variable.__name__, *variable.__constraints__)


def _reduce_lock(make: Callable[[], object], lock: Any) -> Any:
    if not repr(lock).startswith("<unlocked"):
        raise TypeError("Its holder cannot come.")
    return make, ()


def _views_among(variables: Iterable[Any]) -> set[int]:
    """NumPy's own pickle would part a view from its array. Those inside a DataFrame are pandas' to look after."""
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    arrays = {id(item): item for item in variables if type(item) is array}
    views = [item for item in arrays.values() if type(item.base) is array and item.base.dtype.kind in "biufc"]
    sharers = Counter([*arrays, *(id(view.base) for view in views)])
    return {id(view) for view in views if sharers[id(view.base)] > 1 and view.base.flags.forc and view.size}


def _reduce_view(view: Any) -> Any:
    offset = view.ctypes.data - view.base.ctypes.data
    return _make_view, (view.base, view.shape, view.dtype, offset, view.strides, view.flags.writeable)


def _make_view(base: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    view = type(base)(shape, dtype, base, offset, strides)
    view.flags.writeable = writeable
    return view


_UNLESS_IMPORTABLE: dict[type, Callable[[Any], Any]] = {
    types.FunctionType: _reduce_function,
    _CACHED_FUNCTION: _reduce_cached_function,
    typing.TypeVar: _reduce_type_variable,
}
_REDUCERS: dict[type, Callable[[Any], Any]] = {
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    types.CellType: _reduce_cell,
    types.MappingProxyType: lambda proxy: (types.MappingProxyType, (dict(proxy),)),
    property: lambda item: (property, (item.fget, item.fset, item.fdel, item.__doc__)),
    classmethod: lambda item: (classmethod, (item.__func__,)),
    staticmethod: lambda item: (staticmethod, (item.__func__,)),
    type(threading.Lock()): functools.partial(_reduce_lock, threading.Lock),
    type(threading.RLock()): functools.partial(_reduce_lock, threading.RLock),
}
