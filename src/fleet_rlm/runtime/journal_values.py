"""A run's result as plain data that names its classes, and back.

Each tuple in that data is `(kind, class name, content)`. A result's own tuples are written so too, and so nothing that
a sandbox or a model sent can name a class. No constructor or validator runs twice: it might change the value again.
"""

import dataclasses
import pkgutil
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextlib import suppress
from datetime import datetime
from enum import Enum
from typing import Any, get_args
from zoneinfo import ZoneInfo

import dspy
from pydantic import BaseModel, TypeAdapter

from fleet_rlm.driver.values import Packed, TransferError, pack
from fleet_rlm.runs.dspy_private import input_keys, set_completions, set_input_keys

_MAX_BYTES, _MAX_DEPTH = 2**63, 600
_SCALARS = (str, int, float, bool, bytes, type(None))
_BASES: tuple[Any, ...] = (OrderedDict, dict, list, tuple, set, frozenset, str, int, float, bytes)


def packed(value: object) -> Packed:
    """Plain data in the driver's encoding, of any size."""
    return pack(value, _MAX_BYTES, _MAX_DEPTH)


def unpacked(line: str) -> Any:
    """The data of a line from `packed`."""
    return Packed.from_line(line).unpack(_MAX_DEPTH)


def flatten(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Raises if the value could not come back even as plain data."""
    cls = type(value)
    if cls in _SCALARS:
        return value
    if id(value) in within:
        raise TransferError("The value contains itself.")
    within += (id(value),)
    if cls is list:
        return [flatten(item, within) for item in value]
    if cls is dict and all(type(key) in _SCALARS for key in value):
        return {key: flatten(item, within) for key, item in value.items()}
    with suppress(TransferError):
        kind, content = _take_apart(value)
        return kind, _name(cls), flatten(content, within) if kind != "packed" else content
    with suppress(Exception):  # Paths, URLs, addresses and the like, and models that serialise a field themselves.
        adapter = TypeAdapter(cls)
        copy = adapter.validate_json(text := adapter.dump_json(value))
        lacks_attributes = dataclasses.is_dataclass(value) and dir(copy) != dir(value)  # Its == sees only fields.
        if type(copy) is cls and copy == value and not lacks_attributes:
            return "json", _name(cls), text.decode()
    return "plain", _name(cls), flatten(_as_plain(value), within)


def _as_plain(value: Any) -> Any:
    if isinstance(value, defaultdict):
        return dict(value)
    if isinstance(value, MappingView):
        return list(value)  # type: ignore[call-overload]
    with suppress(TransferError):
        return unpacked(packed(value).to_line())
    name = type(value).__qualname__
    raise TransferError(f"A {name}, or something in it, cannot be stored. Return plain data or a model.")


def _take_apart(value: Any) -> tuple[str, Any]:
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, Enum):
        return "enum", value.value
    if isinstance(value, dspy.Prediction):
        completions = value.completions and _without_history(value.completions)
        return "prediction", [_without_history(value), value.get_lm_usage(), completions]
    if isinstance(value, dspy.Example):
        return "example", [dict(value.items(include_dspy=True)), input_keys(value)]
    if isinstance(value, BaseModel):
        fields = {name: attributes[name] for name in type(value).model_fields if name in attributes}
        return "model", [fields, value.model_extra, list(value.model_fields_set), value.__pydantic_private__]
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        others = {name: item for name, item in attributes.items() if name not in {*fields, "__orig_class__"}}
        return "dataclass", [fields, others]
    if isinstance(value, defaultdict) and isinstance(factory := value.default_factory, type):
        return "defaultdict", [_name(factory), dict(value)]
    if type(value) is datetime and isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
        return "zoned", [value.replace(tzinfo=None), value.tzinfo.key, value.fold]
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic):  # Alone, it is packed as a number.
        return "element", numpy.array([value])
    if not isinstance(value, defaultdict):
        for base in _BASES:
            if isinstance(value, base):
                items = [list(pair) for pair in value.items()] if isinstance(value, dict) else value
                plain = str.__str__(value) if base is str else base(value) if base in _SCALARS else list(items)
                return "builtin", [plain, attributes]
    if type(unpacked(line := packed(value).to_line())) is not type(value):
        raise TransferError
    return "packed", line


def _without_history(fields: Any) -> dict[str, Any]:
    """An RLM's history repeats its inputs, which can be huge."""
    return {name: value for name, value in fields.items() if not isinstance(value, dspy.History)}


def _name(cls: type) -> str:
    is_ours = (
        str(cls.__module__).startswith("fleet_rlm.") and getattr(sys.modules["fleet_rlm"], cls.__name__, None) is cls
    )
    return f"{'fleet_rlm' if is_ours else cls.__module__}:{cls.__qualname__}"  # A public name outlasts a move.


class Rebuilder:
    """Call it on what `flatten` gave, to have the value back."""

    def __init__(self, declared: Iterable[Any], warn: Callable[[str], None]) -> None:
        """`declared` has the program's annotations, which tell apart classes that have one name."""
        self._warn = warn
        self._classes: dict[str, type] = {}
        waiting = list(declared)
        while waiting:
            waiting += get_args(annotation := waiting.pop())
            if isinstance(annotation, type) and _name(annotation) not in self._classes:
                self._classes[_name(annotation)] = annotation
                if issubclass(annotation, BaseModel):
                    waiting += [field.annotation for field in annotation.model_fields.values()]

    def __call__(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self(item) for item in data]
        if isinstance(data, dict):
            return {key: self(item) for key, item in data.items()}
        if not isinstance(data, tuple):
            return data
        kind, name, content = data
        if kind == "plain":
            self._warn(f"A resumed batch gives a {name} as plain data, since a journal cannot hold all of it.")
            return self(content)
        return unpacked(content) if kind == "packed" else self._build(kind, self._find(name), self(content))

    def _build(self, kind: str, cls: Any, content: Any) -> Any:
        value: Any
        match kind, content:
            case "json", text:
                return TypeAdapter(cls).validate_json(text)
            case "element", array:
                return array[0]
            case "zoned", [moment, zone, fold]:
                return moment.replace(tzinfo=ZoneInfo(zone), fold=fold)
            case "enum", member if issubclass(cls, Enum):
                return cls(member)
            case "defaultdict", [factory, items] if issubclass(cls, defaultdict):
                defaultdict.__init__(value := defaultdict.__new__(cls), self._find(factory), items)
            case "prediction", [fields, usage, completions] if issubclass(cls, dspy.Prediction):
                dspy.Prediction.__init__(value := object.__new__(cls), fields)
                value.set_lm_usage(usage)
                set_completions(value, completions)
            case "example", [fields, inputs] if issubclass(cls, dspy.Example):
                dspy.Example.__init__(value := object.__new__(cls), fields)
                set_input_keys(value, inputs)
            case "model", [fields, extra, given, private] if issubclass(cls, BaseModel):
                state = {"__pydantic_extra__": extra, "__pydantic_private__": private}
                state |= {"__dict__": _fitted(cls, fields, cls.model_fields), "__pydantic_fields_set__": set(given)}
                BaseModel.__setstate__(value := object.__new__(cls), state)
            case "dataclass", [fields, others] if hasattr(cls, "__dataclass_fields__"):
                value, declared = object.__new__(cls), {field.name: field for field in dataclasses.fields(cls)}
                for name, item in (_fitted(cls, fields, declared) | others).items():
                    object.__setattr__(value, name, item)
            case "builtin", [items, attributes] if issubclass(cls, _BASES):
                base = next(base for base in _BASES if issubclass(cls, base))
                value = base.__new__(cls, items)
                if base in (OrderedDict, dict, list, set):
                    base.__init__(value, items)
                for name, item in attributes.items():
                    object.__setattr__(value, name, item)
            case _:
                raise TypeError(f"{_name(cls)} is no longer the kind of class that it was.")
        return value

    def _find(self, name: str) -> type:
        if name not in self._classes:
            self._classes[name] = _class_named(name)
        return self._classes[name]


def _class_named(name: str) -> type:
    with suppress(ImportError, AttributeError, ValueError):
        if isinstance(found := pkgutil.resolve_name(name), type):  # Pydantic would call a function.
            return found
    if not (alike := [cls for cls in _subclasses(object) if _name(cls) == name]):
        raise LookupError(f"There is no class {name}. Define it before the batch starts.")
    return alike[-1]  # It was made in a function, and the newest is in use.


def _subclasses(base: type) -> Iterator[type]:
    cls: type
    for cls in type.__subclasses__(base):
        if cls.__base__ is base:
            yield cls
            yield from _subclasses(cls)


def _fitted(cls: type, stored: dict[str, Any], declared: Mapping[str, Any]) -> dict[str, Any]:
    """A field that was added since takes its default."""
    if gone := stored.keys() - declared.keys():
        raise TypeError(f"{_name(cls)} no longer has the field {min(gone)}.")
    return {name: stored[name] if name in stored else _default(cls, name, field) for name, field in declared.items()}


def _default(cls: type, name: str, field: Any) -> Any:
    if not isinstance(field, dataclasses.Field):
        if not field.is_required():
            return field.get_default(call_default_factory=True)
    elif field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    elif field.default is not dataclasses.MISSING:
        return field.default
    raise TypeError(f"{_name(cls)} has a new field {name}, with no default.")
