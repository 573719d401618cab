"""Whether what a run submits comes from the input."""

import ast
from collections.abc import Iterable

from fleet_rlm.runtime.skills.code import called, literals, names, nodes

_READERS = {"open", "run", "use_skill", "search_files", "find_files", "list_files", "check_output", "Popen", "popen"}
_READERS |= {"walk", "listdir", "scandir", "glob", "rglob", "iterdir", "getsize", "stat", "connect", "loadtxt"}


class Flow:
    """Follows what was read from the input through the variables, statement by statement."""

    def __init__(self, body: Iterable[ast.stmt]) -> None:
        self.submits_computed = False
        self._computed: set[str] = set()
        self._constants: dict[str, ast.AST] = {}
        self._follow(body)

    @property
    def constants(self) -> list[str]:
        """The words of the variables that were given a literal, and never anything else."""
        return literals(value for name, value in self._constants.items() if name not in self._computed)

    def _follow(self, body: Iterable[ast.stmt]) -> None:
        for statement in body:
            match statement:
                case ast.Try():
                    self._follow(statement.body + statement.orelse + statement.finalbody)
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ):
                    if self._is_all_computed(value):
                        self._computed.add(name)
                    else:
                        self._computed.discard(name)
                    self._constants[name] = value if isinstance(value, ast.Constant) else ast.Pass()
                case ast.Expr(value=ast.Call(func=ast.Name(id="SUBMIT"), args=args, keywords=keywords)):
                    self.submits_computed = all(map(self._is_all_computed, [*args, *(k.value for k in keywords)]))
                case _:
                    self._spread(statement)
                    if "SUBMIT" in names([statement]):  # The input may decide which branch submits.
                        self.submits_computed = self._is_computed(statement)

    def _spread(self, *code: ast.AST) -> None:
        """All that compound code assigns or changes depends on all that it reads."""
        if not any(map(self._is_computed, code)):
            return
        for node in nodes(code):
            match node:
                case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    self._computed.add(name)
                case ast.Subscript(value=owner, ctx=ast.Store()) | ast.Attribute(value=owner, ctx=ast.Store()):
                    self._computed |= names([owner])
                case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
                    self._computed |= names([owner])
                case ast.Name(id="add_buffer"):
                    self._computed.add("get_buffer")

    def _is_all_computed(self, value: ast.expr) -> bool:
        parts = value.values if isinstance(value, ast.Dict) else getattr(value, "elts", None)
        return all(map(self._is_all_computed, parts)) if parts else self._is_computed(value)

    def _is_computed(self, code: ast.AST) -> bool:
        functions = (called(node) for node in nodes([code]) if isinstance(node, ast.Call))
        return bool(names([code]) & self._computed) or any(f in _READERS or f.startswith("read") for f in functions)
