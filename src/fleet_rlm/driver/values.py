"""Python values as data that is safe to read from anyone.

A value is packed into a JSON skeleton and a list of leaves. Types that JSON lacks are `{"$": tag, "v": content}`. Long
strings and all bytes are leaves: they are never copied into the skeleton, so a huge input is cheap to recognise and to
bind again, and can be written to a file in pieces.
"""

from __future__ import annotations

import json
import sys
from binascii import a2b_base64, b2a_base64
from itertools import accumulate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import IO, Any

INLINE_BYTES = 64 * 2**10
_LEAF_CHARS = 512
_PIECE = 2**20
_ITEM_BYTES = 8
_LEAF = {"$": "leaf", "v": 0}
_LEAF_TYPES = (str, bytes, memoryview)
_CONTAINERS = {"dict": dict, "tuple": tuple, "set": set, "frozenset": frozenset}

# `json.dumps` would build this anew for every message, which costs more than encoding a small one.
_encode = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, None, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True
)
_decode = json.JSONDecoder().raw_decode


class TransferError(ValueError):
    """A value cannot pass between the host and the sandbox."""

    __module__ = "builtins"  # Tracebacks then show the bare name.


class Packed:
    def __init__(self, skeleton: str, leaves: list[Any]) -> None:
        self.skeleton = skeleton
        self.leaves = leaves

    @property
    def size(self) -> int:
        return len(self.skeleton) + sum(map(len, self.leaves))

    def to_line(self) -> str:
        if not self.leaves:
            return self.skeleton
        leaves = [leaf if type(leaf) is str else [b2a_base64(leaf, newline=False).decode()] for leaf in self.leaves]
        return f"{self.skeleton}\t{''.join(_encode(leaves, 0))}"

    @classmethod
    def from_line(cls, line: str) -> Packed:
        skeleton, _, leaves = line.partition("\t")
        if not leaves:
            return cls(skeleton, [])
        _check_nesting(leaves, 2)
        try:
            return cls(skeleton, [leaf if type(leaf) is str else a2b_base64(leaf[0]) for leaf in json.loads(leaves)])
        except (ValueError, TypeError, LookupError) as error:
            raise TransferError("The value is malformed.") from error

    def to_chunks(self) -> Iterator[bytes]:
        """A file of records: `s` for text or `b` for bytes, upper case for a part's last; a length; the content."""
        for part in (self.skeleton, *self.leaves):
            for start in range(0, len(part) or 1, _PIECE):
                piece: Any = part[start : start + _PIECE]
                kind, data = (b"s", piece.encode("utf-8", "surrogatepass")) if type(part) is str else (b"b", piece)
                yield (kind if start + _PIECE < len(part) else kind.upper()) + len(data).to_bytes(4, "big")
                yield bytes(data)

    @classmethod
    def from_file(cls, file: IO[bytes], max_bytes: int) -> Packed:
        parts: list[Any] = []
        pieces: list[Any] = []
        size = 0
        while header := file.read(5):
            kind, length = header[:1], int.from_bytes(header[1:], "big")
            size += length + _ITEM_BYTES
            if size > max_bytes:
                raise _too_large(max_bytes)
            try:
                data = file.read(min(length, 4 * _PIECE))
                if len(data) != length:
                    raise ValueError("cut short")
                pieces.append(data.decode("utf-8", "surrogatepass") if kind in b"sS" else data)
                if kind.isupper():
                    parts.append(pieces[0][:0].join(pieces))
                    pieces.clear()
            except (ValueError, TypeError) as error:
                raise TransferError("The value is malformed.") from error
        if pieces or not parts or type(parts[0]) is not str:
            raise TransferError("The value is malformed.")
        return cls(parts[0], parts[1:])

    def unpack(self, max_depth: int) -> Any:
        """A fresh copy of the value. Only its immutable leaves are shared with other copies."""
        _check_nesting(self.skeleton, 3 * max_depth + 6)  # A dict with odd keys takes three levels of JSON.
        # Each leaf is handed out once, so a short skeleton cannot ask for many copies of a large one.
        leaves = iter(self.leaves)

        def revive(item: dict[str, Any]) -> Any:
            if "$" not in item:
                return item
            return next(leaves) if item["$"] == "leaf" else _revive(item["$"], item["v"])

        try:
            if "$" in self.skeleton:
                return json.loads(self.skeleton, object_hook=revive)
            value, end = _decode(self.skeleton)
            if end < len(self.skeleton):
                raise ValueError("extra data")
            return value
        except (TransferError, MemoryError):
            raise
        except Exception as error:
            raise TransferError("The value is malformed.") from error


def pack(value: object, max_bytes: int, max_depth: int, place: Callable[[Any], str | None] | None = None) -> Packed:
    """`place` is the host's: it sends a value that stands for a file, and gives the path to pack instead."""
    leaves: list[Any] = []
    room = max_bytes

    def walk(value: Any, depth: int) -> Any:
        nonlocal room
        kind = type(value)
        room -= len(value) + _ITEM_BYTES if kind in _LEAF_TYPES else _ITEM_BYTES
        if room < 0:
            raise _too_large(max_bytes)
        if kind is str:
            if len(value) < _LEAF_CHARS:
                return value
        elif kind is int:
            # Python refuses to read very long decimal numbers.
            return value if value.bit_length() < 64 else {"$": "int", "v": hex(value)}
        elif value is None or kind is float or kind is bool:
            return value
        if kind in _LEAF_TYPES:
            if kind is memoryview:
                value = value.cast("B") if value.c_contiguous and value.nbytes else value.tobytes()
            leaves.append(value)
            return _LEAF
        if depth > max_depth:
            raise RecursionError
        if kind is list:
            return [walk(item, depth + 1) for item in value]
        if kind is dict:
            if "$" not in value and {*map(type, value)} <= {str}:
                room -= sum(map(len, value))
                return {key: walk(item, depth + 1) for key, item in value.items()}
            pairs = [[walk(_hashable(key), depth + 1), walk(item, depth + 1)] for key, item in value.items()]
            return {"$": "dict", "v": pairs}
        if kind in (tuple, set, frozenset):
            items = value if kind is tuple else map(_hashable, value)
            return {"$": kind.__name__, "v": [walk(item, depth + 1) for item in items]}
        if place and (path := place(value)):
            return walk(path, depth)
        tag, content = _reduce(value)
        return {"$": tag, "v": walk(content, depth)} if tag else walk(content, depth)

    try:
        return Packed("".join(_encode(walk(value, 0), 0)), leaves)
    except RecursionError:
        raise TransferError(
            f"The value contains itself (a cycle), or is nested more than {max_depth} deep (Limits.value_depth)."
        ) from None
    finally:
        # It refers to itself, and so would keep the leaves until the collector runs.
        walk = None  # type: ignore[assignment]


def _hashable(key: Any) -> Any:
    if isinstance(key, tuple):
        for part in key:
            _hashable(part)
    elif hasattr(key, "__dataclass_fields__") or hasattr(key, "__pydantic_fields_set__"):
        raise TransferError(f"A {type(key).__qualname__} arrives as a dict, so it cannot be a key or in a set.")
    return key


def _loaded(module: str, name: str) -> Any:
    """A class to test against. If its module was never imported, it has no instances."""
    return getattr(sys.modules.get(module), name, ())


def _reduce(value: Any) -> tuple[str, Any]:
    """A tag, if the type is to be rebuilt, and simpler content."""
    kind = type(value)
    for library in {base.__module__.partition(".")[0] for base in kind.__mro__} & {"numpy", "pandas"}:
        from . import arrays

        if reduced := (arrays.reduce_numpy if library == "numpy" else arrays.reduce_pandas)(value):
            return reduced
    if isinstance(value, (_loaded("polars", "DataFrame"), _loaded("pyarrow", "Table"))):
        from . import tables

        if reduced := tables.reduce_table(value):
            return reduced
    if isinstance(value, _loaded("enum", "Enum")):
        return "", value.value
    if isinstance(value, _loaded("datetime", "timedelta")):
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if isinstance(value, _loaded("datetime", "time")) and value.tzinfo and value.utcoffset() is None:
        raise TransferError("A time in a named zone has no offset without a date. Use a datetime.")
    for name in ("datetime", "date", "time"):
        if isinstance(value, base := _loaded("datetime", name)):
            return name, base.isoformat(value)
    if isinstance(value, _loaded("decimal", "Decimal")):
        return "decimal", str(value)
    if isinstance(value, _loaded("uuid", "UUID")):
        return "uuid", str(value)
    if isinstance(value, _loaded("pathlib", "PurePath")):
        return "", str(value)
    if isinstance(value, complex):
        return "complex", [value.real, value.imag]
    if isinstance(value, _loaded("_collections_abc", "MappingView")):
        return "", list(value)
    if isinstance(value, bytearray):
        return "bytearray", bytes(value)
    if isinstance(value, _loaded("pydantic.main", "BaseModel")):
        return "", value.model_dump()
    if hasattr(kind, "__dataclass_fields__"):
        return "", {field.name: getattr(value, field.name) for field in sys.modules["dataclasses"].fields(value)}
    if isinstance(value, str):
        return "", str.__str__(value)
    for base in (int, float, bytes, dict, list, tuple, set, frozenset):
        if issubclass(kind, base):
            return "", base(value)
    name = (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )
    raise TransferError(
        f"A value of type {name} cannot pass between the host and the sandbox. Convert it to plain data."
    )


def _revive(tag: str, content: Any) -> Any:
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](content)
    if tag in ("numpy", "pandas", "table"):
        from .arrays import revive_numpy, revive_pandas
        from .tables import revive_table

        try:
            return {"numpy": revive_numpy, "pandas": revive_pandas, "table": revive_table}[tag](*content)  # type: ignore[operator]
        except ImportError as error:
            raise TransferError(f"The value needs {error.name or tag}, which the receiving side lacks.") from None
    import datetime
    import decimal
    import uuid

    revivers: dict[str, Callable[[Any], Any]] = {
        "int": lambda digits: int(digits, 16),
        "bytearray": lambda data: bytearray(memoryview(data)),
        "complex": lambda parts: complex(*parts),
        "datetime": datetime.datetime.fromisoformat,
        "date": datetime.date.fromisoformat,
        "time": datetime.time.fromisoformat,
        "timedelta": lambda parts: datetime.timedelta(*parts),
        "decimal": decimal.Decimal,
        "uuid": uuid.UUID,
    }
    return revivers[tag](content)


def _check_nesting(text: str, limit: int) -> None:
    """Refuse deep JSON before the parser sees it, as that can overflow the C stack."""
    if len(text) <= limit or text.count("[") + text.count("{") <= limit:
        return
    unescaped = text.encode("utf-8", "surrogatepass").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(bytes.maketrans(b"[{]}", b"\1\1\xff\xff"), bytes(set(range(256)) - set(b'"[]{}')))
    steps = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    if max(accumulate(memoryview(steps).cast("b")), default=0) > limit:
        raise TransferError("The value is nested too deeply (Limits.value_depth).")


def _too_large(max_bytes: int) -> TransferError:
    return TransferError(f"The value is larger than {max_bytes:,} bytes (Limits.value_bytes).")
