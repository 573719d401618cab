"""Reading `output="count: int, worst: list[str]"`. It may come from a web client, so it is never evaluated."""

import ast
from datetime import date, datetime
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, FiniteFloat, JsonValue
from typing_extensions import TypedDict, is_typeddict  # pydantic refuses typing's on Python 3.11.

from fleet_rlm.errors import ConfigurationError

_MAX_CHARACTERS = 2000
_TYPES: dict[str, Any] = {
    "str": str,
    "int": int,
    "float": FiniteFloat,
    "bool": bool,
    "date": date,
    "datetime": datetime,
    "list": list[JsonValue],
    "dict": dict[str, JsonValue],
}
# Subscripted at run time, which a type checker would take for annotations.
_LIST: Any = list
_DICT: Any = dict
_LITERAL: Any = Literal


def parse_output(output: str | type[BaseModel]) -> Any:
    """A `TypedDict` of these fields. A Pydantic class stands for itself."""
    if _is_model(output):
        return output
    try:
        if not isinstance(output, str) or len(output) > _MAX_CHARACTERS:
            raise ValueError(f"it must be a Pydantic class, or a string of at most {_MAX_CHARACTERS} characters")
        return _type(ast.parse(f"{{{output}}}", mode="eval").body, top=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = error if isinstance(error, ValueError) else "it is not a list of `name: type`"
        raise ConfigurationError(
            f'Bad output: {cause}. Write it like "count: int, worst: list[str]", with str, int, float, bool, date, '
            "datetime, list[T], dict[str, T], Literal['a', 'b'], T | None and {name: T}."
        ) from None


def holds_text(kind: Any, around: tuple[Any, ...] = ()) -> bool:
    """Whether a value of this type has room for free text. A mapping's keys are no such room."""
    if _is_model(kind):  # It may hold itself.
        fields = () if kind in around else kind.model_fields.values()
        return any(holds_text(field.annotation, (*around, kind)) for field in fields)
    parts = kind.__annotations__.values() if is_typeddict(kind) else get_args(kind)[get_origin(kind) is dict :]
    return kind in (str, JsonValue, Any, list, dict) or any(holds_text(part, around) for part in parts)


def _is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _type(node: ast.expr, *, top: bool = False) -> Any:
    match node:
        case ast.Dict(keys, values) if keys:
            fields = {_name(key): _type(value) for key, value in zip(keys, values, strict=True)}
            if len(fields) < len(keys):
                raise ValueError("a name is used twice")
            return TypedDict("Answer" if top else "Item", fields)  # type: ignore[operator]
        case _ if top:
            raise SyntaxError
        case ast.Name(name) if name in _TYPES:
            return _TYPES[name]
        case ast.BinOp(left, ast.BitOr(), right):
            return _type(left) | (None if ast.unparse(right) == "None" else _type(right))
        case ast.Subscript(ast.Name("Optional"), item):
            return _type(item) | None
        case ast.Subscript(ast.Name("list"), item):
            return _LIST[_type(item)]
        case ast.Subscript(ast.Name("dict"), ast.Tuple([ast.Name("str"), item])):
            return _DICT[str, _type(item)]
        case ast.Subscript(ast.Name("Literal"), choices):
            items = choices.elts if isinstance(choices, ast.Tuple) else [choices]
            allowed = [
                item.value for item in items if isinstance(item, ast.Constant) and type(item.value) in (str, int)
            ]
            if items and len(allowed) == len(items):
                return _LITERAL[tuple(allowed)]
    raise ValueError(f"{ast.unparse(node)!r} is not a type that can be asked for")


def _name(key: ast.expr | None) -> str:
    match key:
        case ast.Name(name) | ast.Constant(str(name)):
            return name
    raise SyntaxError
