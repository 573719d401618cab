"""DSPy's interpreter factory, and what it tells the model."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from fleet_rlm.driver.helpers import HELPERS
from fleet_rlm.interpreter.equipment import BEFORE_START, with_description
from fleet_rlm.workspace.pipes import with_context_read

T = TypeVar("T")

# The helpers that are described in full. The others are only named.
_FOR_FILES = ("search_files", "read_file", "find_files", "run")
_FOR_TEXT = ("grep", "chunk_by_size", "search_files", "read_file", "run")
_FOR_VOLUMES = ("save_to_volume", "load_from_volume")


class InterpreterFactory(Generic[T]):
    """Makes interpreters that all have the same keywords. Unlike a lambda, it pickles and carries instructions."""

    def __init__(self, kind: Callable[..., T], keywords: Mapping[str, Any]) -> None:
        self._kind = kind
        self._keywords = with_context_read(keywords)
        self.execution_instructions: str = self().execution_instructions  # type: ignore[attr-defined]

    def __call__(self) -> T:
        """A new interpreter, not yet started."""
        interpreter = self._kind(**self._keywords)
        interpreter._on_described = self._learn  # type: ignore[attr-defined]
        return interpreter

    def _learn(self, description: str) -> None:
        """DSPy reads the instructions from here before each step, by when the sandbox has started."""
        self.execution_instructions = with_description(self.execution_instructions, description)

    def __deepcopy__(self, memo: object) -> "InterpreterFactory[T]":
        return self  # Optimisers copy whole programs, and the copies must still report to the same observers.


def instructions(
    *, cell_seconds: float, checkpoints: bool = True, repo: bool = False, context: bool = False, volume: bool = False
) -> str:
    """What the model is told about the sandbox: its limits, what it holds, and its helpers."""
    failure = (
        "If a cell times out or crashes, the error says which variables you still have."
        if checkpoints
        else "A cell that crashes, or that cannot be interrupted at that limit, ends the run."
    )
    first = [*(_FOR_FILES if repo or context else _FOR_TEXT), *(_FOR_VOLUMES if volume else ())]
    others = [name for name in HELPERS if name[0] != "_" and name not in (*first, *_FOR_VOLUMES)]
    lines = [
        "These helpers need no import:",
        *(_describe(name, HELPERS[name]) for name in first),
        f"There are more, which help(name) explains: {', '.join(others)}.",
    ]
    if repo:
        lines.append("The working directory, REPO_PATH, is a git checkout of the user's repo.")
    if context:
        lines.append(
            "CONTEXT_PATHS lists the user's files and folders. A PDF, Office or HTML file may have its text beside it, "
            "with .txt added to its name. To the helpers, a zip or tar in that list is a folder, and they read "
            ".gz, .bz2 and .xz files as text."
        )
    if volume:
        lines.append("MEMORY_ROOT is storage that outlives this run, with the folders memory, artifacts and buffers.")
    lines += [
        "This is full CPython, without IPython's ! and %. Variables and files last from cell to cell. You see what a "
        "cell prints and its last expression. Threads, subprocesses and await work.",
        BEFORE_START,
        "An input of type File is a str with its path here. Use the variable, not the path in its preview.",
        f"A cell may run for {cell_seconds:g} s, tool calls included. {failure}",
    ]
    return "\n".join(lines)


@functools.cache
def _describe(name: str, helper: Callable[..., Any]) -> str:
    parameters = [item.replace(annotation=item.empty) for item in inspect.signature(helper).parameters.values()]
    summary = (inspect.getdoc(helper) or "").partition("\n")[0]
    return f"- `{name}{inspect.Signature(parameters)}`: {summary}"
