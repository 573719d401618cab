"""What the agent knows of a tool, beyond what DSPy does."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any, Literal, TypeVar, cast

import dspy

from fleet_rlm.runs.run import Run, current_run

F = TypeVar("F", bound=Callable[..., Any])

Effect = Literal["read", "edit", "execute", "other"]
Risk = bool | Callable[[Mapping[str, Any]], bool]


@dataclass(frozen=True)
class Traits:
    """What `agent_tool` marks a function with."""

    effect: Effect = "other"
    risky: Risk = False
    delegates: bool = False

    def is_risky(self, args: Mapping[str, Any]) -> bool:
        """Whether a call with these arguments needs approval."""
        return self.risky(args) if callable(self.risky) else self.risky


Guard = Callable[[Traits, str, Mapping[str, Any]], None]
guard: ContextVar[Guard | None] = ContextVar("guard", default=None)
"""Set while a tool runs unapproved. A risky function asks it first, since any code at all may stand between them."""


def agent_tool(effect: Effect = "other", *, risky: Risk = False, delegates: bool = False) -> Callable[[F], F]:
    """Mark a function or a method as a tool. Its docstring and annotations are what the model reads.

    Args:
        effect: What it does, for approvals and the evidence gate. `read` only looks. `edit` changes the file named by
            its argument `path`. `execute` runs something, and returns a dict with `exit_code`.
        risky: Whether a call needs approval, or a function of its arguments that decides. That sees defaults too.
        delegates: It runs an RLM, so the mode `tools_only` leaves it out.
    """
    traits = Traits(effect, risky, delegates)

    def mark(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(mark(function.__func__))
        if inspect.ismethod(function):  # It takes no attributes.
            function = _guarded(function, traits)
        function.traits = traits
        return _guarded(function, traits) if risky and inspect.isfunction(function) else function

    return cast(Callable[[F], F], mark)


def _guarded(function: Callable[..., Any], traits: Traits) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        _ask_guard(function, traits, args, kwargs)
        return function(*args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return functools.wraps(function)(acall if inspect.iscoroutinefunction(function) else call)


def _ask_guard(function: Callable[..., Any], traits: Traits, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if ask := guard.get():
        named = _by_name(function, args, kwargs)
        ask(traits, function.__name__, {name: value for name, value in named.items() if name not in ("self", "cls")})


def _by_name(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults, since a call that leaves out `target="prod"` is as risky as one that says it."""
    named: dict[str, Any] = {}
    with suppress(TypeError, ValueError):  # It has no signature, or the call is going to fail.
        signature = inspect.signature(function)
        named = {name: each.default for name, each in signature.parameters.items() if each.default is not each.empty}
        named |= signature.bind_partial(*args).arguments
    return named | dict(kwargs)


def marks_of(function: Any, args: Mapping[str, Any]) -> Iterator[tuple[Traits, Mapping[str, Any]]]:
    """The marks on a callable and on all that it says it wraps, outermost first, each with the arguments it gets."""
    if isinstance(traits := getattr(function, "traits", None), Traits):
        yield traits, _by_name(function, (), args)
    if isinstance(function, functools.partial):
        yield from marks_of(function.func, _by_name(function.func, function.args, {**function.keywords, **args}))
    elif isinstance(function, dspy.Tool):
        yield from marks_of(function.func, args)
    elif inspect.ismethod(function):
        yield from marks_of(function.__func__, args)
    elif wrapped := getattr(function, "__dict__", {}).get("__wrapped__"):
        yield from marks_of(wrapped, args)
    elif callable(function) and inspect.ismethod(function.__call__):
        yield from marks_of(function.__call__, args)


def traits_of(tool: dspy.Tool) -> Traits:
    """Its outermost mark, or the defaults if it has none."""
    return next((traits for traits, _ in marks_of(tool, {})), Traits())


def tools_of(*owners: object) -> list[dspy.Tool]:
    """Their marked methods, in the order in which they are written."""
    members = ((owner, name, member) for owner in owners for name, member in vars(type(owner)).items())
    methods = [getattr(owner, name) for owner, name, member in members if hasattr(member, "traits")]
    return [calling(method, _described(method.__func__)) for method in methods]


def calling(function: Callable[..., Any], described: dspy.Tool) -> dspy.Tool:
    """A tool with the name and schemas of another. Working them out anew would be most of the cost of an agent."""
    return described.model_copy(update={"func": function, "args": copy.deepcopy(described.args)})


@functools.cache
def _described(method: Callable[..., Any]) -> dspy.Tool:
    return dspy.Tool(MethodType(method, object()))  # Bound, so that `self` is no argument.


def this_run() -> Run:
    """The run that is calling this tool."""
    if not (run := current_run()):
        raise RuntimeError("This tool works only in a run. Call it through the agent's execute_command.")
    return run
