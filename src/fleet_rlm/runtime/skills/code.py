"""Reading a run's code, without running it: which of it matters, and what it spells out."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal

from fleet_rlm.runtime.skills.words import words

Role = Literal["sought", "chosen", "fixed"]
"""A literal is looked for, or one of the texts that a branch picks from, or there whatever the input."""

_SEEKERS = re.compile(
    r"(full)?match|search.*|find.*|compile|grep|regex_extract|count|contains|(start|end)swith|r?split|get|open|read.*"
    r"|run|round|most_common|group|llm_query.*"
)
_CUTTERS = {"read", "readlines", "read_file", "islice", "head", "tail", "peek", "seek"}
_CUT = 20
_REGEX_SYNTAX = re.compile(r"\{\d*,?\d*\}|0-9|[aA]-[fzFZ]")


def live(cells: Iterable[str]) -> list[list[ast.stmt]]:
    """Each cell's statements, without those that only served to look at the input."""
    bodies = [list(_flat(_parsed(code))) for code in cells]
    waiting, kept = [], set()
    setters: dict[str, list[ast.stmt]] = defaultdict(list)
    for statement in (statement for body in bodies for statement in body):
        for node in nodes([statement]):
            match node:
                case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    setters[name].append(statement)
                case ast.Expr() | ast.Name(id="SUBMIT" | "run" | "subprocess"):
                    waiting.append(statement)
                case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store()):
                    waiting.append(statement)
    while waiting:
        if (statement := waiting.pop()) not in kept:
            kept.add(statement)
            waiting += [setter for name in names([statement]) for setter in setters.pop(name, ())]
    return [[statement for statement in body if statement in kept] for body in bodies]


def literals(body: Iterable[ast.AST]) -> list[str]:
    """The words of the strings and numbers that are written in it."""
    return [word for word, _, _ in roles(body)]


def roles(body: Iterable[ast.AST]) -> Iterator[tuple[str, Role, bool]]:
    """Each such word, what it is used for, and whether it is in a string."""
    waiting: list[tuple[ast.AST, Role]] = [(node, "fixed") for node in body]
    while waiting:
        node, role = waiting.pop()
        picked: Role = "sought" if role == "sought" else "chosen"
        inner: dict[str, Role | None] = {"format_spec": None}
        match node:
            case _ if _only_shows(node):
                continue
            case ast.Constant(value=bytes() | str() | int() | float() as value) if not isinstance(value, bool):
                text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
                yield from ((word, role, isinstance(value, str)) for word in words(_REGEX_SYNTAX.sub(" ", text)))
            case ast.JoinedStr(values=parts) if role == "chosen":
                # The branch vouches for the "Yes" of f"Yes, {n} errors, all harmless", and not for the rest.
                found = (each for part in parts for each in roles([part]))
                yield from ((word, use if at else role, quoted) for at, (word, use, quoted) in enumerate(found))
                continue
            case ast.If() | ast.IfExp():
                inner = {"test": "sought", "body": picked, "orelse": picked}
            case ast.Compare():
                role = "sought"
            case ast.Subscript():
                inner = {"slice": "sought"}
            case ast.Call() if _SEEKERS.fullmatch(called(node)):
                inner = {"args": "sought", "keywords": "sought"}
        for field, children in ast.iter_fields(node):
            if use := inner.get(field, role):
                listed = children if isinstance(children, list) else [children]
                waiting += [(child, use) for child in listed if isinstance(child, ast.AST)]


def cuts(body: list[ast.stmt]) -> Iterator[str]:
    """The numbers at which it stops or starts reading. They did no harm to this input, but will to a longer one."""
    items = names(node.target for node in nodes(body) if isinstance(node, ast.For | ast.comprehension))
    numbers, bounds = {}, list[ast.AST]()
    for node in nodes(body):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=int(number))):
                numbers[name] = number
            case ast.Subscript(slice=ast.Slice()) if not names([node]) & items:  # Not one item, or one chunk.
                bounds.append(node.slice)
            case ast.Call() if called(node) in _CUTTERS:
                bounds += [*node.args, *node.keywords]
            case ast.keyword(arg="limit" | "nrows"):
                bounds.append(node)
    for node in nodes(bounds):
        bound = numbers.get(node.id) if isinstance(node, ast.Name) else getattr(node, "value", None)
        if isinstance(bound, int) and bound >= _CUT:
            yield str(bound)


def names(body: Iterable[ast.AST]) -> set[str]:
    """The variables that it reads or sets."""
    return {node.id for node in nodes(body) if isinstance(node, ast.Name)}


def called(call: ast.Call) -> str:
    """The last name of what is called, as `read` in `file.read()`."""
    return str(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))


def nodes(code: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """As `ast.walk`, without the statements that only show something."""
    waiting = list(code)
    while waiting:
        if not _only_shows(node := waiting.pop()):
            yield node
            waiting.extend(ast.iter_child_nodes(node))


def _parsed(code: str) -> list[ast.stmt]:
    with suppress(SyntaxError, ValueError, MemoryError):
        return ast.parse(code).body
    return []


def _flat(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield statement
        if isinstance(statement, ast.With):
            inner, statement.body = statement.body, []
            yield from _flat(inner)


def _only_shows(node: ast.AST) -> bool:
    match node:
        case ast.Expr(value=ast.Call(func=ast.Name(id="print" | "display"), keywords=keywords)):
            return all(keyword.arg != "file" for keyword in keywords)
        case ast.For(orelse=[]) | ast.If(orelse=[]):
            return all(map(_only_shows, node.body))
    return isinstance(node, ast.Expr) and not isinstance(node.value, ast.Call | ast.Await)
