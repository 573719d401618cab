"""The `path:line` citations of an answer, each with what is really there."""

import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from fleet_rlm.driver import citations
from fleet_rlm.driver.helpers.copies import UNPACKED
from fleet_rlm.errors import SandboxError
from fleet_rlm.sandbox.driver import Driver
from fleet_rlm.sandbox.file import File
from fleet_rlm.sandbox.files import StrPath

_QUOTE_CHARACTERS = 1000
_STRAIGHT = str.maketrans("\u201c\u201d\xbb\u300d", '""""')
SHARED_ROOTS: ContextVar[Sequence[StrPath] | None] = ContextVar("shared_roots", default=None)
"""A shared server sets this while it makes a workspace, whose citations then do not show the server's folders."""


@dataclass(frozen=True)
class Citation:
    """Lines that an answer cites, with the text that is there and the lines around it.

    `before` and `after` have three lines each, and `problem` says what is wrong. `host_path` is the user's own file, or
    the archive or document that the lines came from.
    """

    path: str
    line: int
    end_line: int
    """The same as `line`, unless a range was cited."""
    text: str = ""
    verified: bool = False
    """The lines exist in the user's file. Whether they support the claim is for the reader to judge."""
    problem: str | None = None
    """Why it is not verified, or what is wrong with its quote."""
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    changed: bool = False
    """The lines are the agent's own: its copy has `text` there, and the user's file does not."""
    # Programs compare citations with those that they build from the fields above.
    quote: str | None = field(default=None, compare=False)
    """The words that the answer quotes beside it."""
    quote_found: bool | None = field(default=None, compare=False)
    """Whether the lines hold them, whatever the spacing and quotation marks. `None` with no quote."""
    host_path: str | None = field(default=None, compare=False)
    """The user's own file, if it is on this machine. On a shared server it is relative to the server's root."""

    def to_dict(self) -> dict[str, Any]:
        """As JSON data."""
        return asdict(self) | {"before": list(self.before), "after": list(self.after)}


CITATIONS = TypeAdapter(list[Citation])


def state(cited: Mapping[str, Any]) -> str:
    """What a reader is told of a citation, given as data. One that was stored may lack the later fields."""
    if cited.get("changed"):
        return "changed by the agent"
    if not cited["verified"] or cited.get("quote_found") is False:
        return "wrong"
    return "quote found" if cited.get("quote_found") else "line exists"


def is_wrong(cited: Mapping[str, Any]) -> bool:
    """Whether it failed either check."""
    return state(cited) == "wrong"


def under_roots(cited: Citation, roots: Sequence[StrPath]) -> Citation:
    """With a `host_path` that starts at one of `roots`, or with none."""
    if cited.host_path:
        path = Path(cited.host_path).resolve()
        for root in (Path(root).expanduser().resolve() for root in roots):
            if path.is_relative_to(root):
                return replace(cited, host_path=path.name if path == root else path.relative_to(root).as_posix())
    return replace(cited, host_path=None)


def unchecked(text: str) -> list[Citation]:
    """The citations of a text, as if there were no files."""
    return CITATIONS.validate_python(citations.check(text, (), ()))


def marked_where_changed(driver: Driver, text: str, roots: list[str], checked: list[Citation]) -> list[Citation]:
    """The sandbox says what its copies hold. That can take `verified` away, and never give it."""
    try:
        copies = CITATIONS.validate_python(driver.job("citations", text=text, roots=roots))
    except (SandboxError, OSError, ValidationError):
        return checked
    by_place = {(copy.path, copy.line, copy.end_line): copy for copy in copies if copy.verified}

    def marked(original: Citation) -> Citation:
        copy = by_place.get((original.path, original.line, original.end_line))
        if not copy:
            return original
        # `text` is only the start of a long line or range.
        if original.verified and original.text == copy.text and (original.quote_found or not copy.quote_found):
            return original
        problem = "The agent changed this in its own copy"
        return replace(copy, verified=False, changed=True, problem=problem, host_path=original.host_path)

    return list(map(marked, checked))


def prose(answer: object) -> str:
    """The text in which a typed answer's citations are looked for. A record with a path and a line is one."""
    match answer:
        case {"path": str(path), "line": int(line), **rest}:
            text = rest.pop("text", None)
            words = " ".join(str(rest.pop("quote", None) or text or "").split())[:_QUOTE_CHARACTERS]
            quote = f" \xab{words.translate(_STRAIGHT)}\xbb" if words else ""
            return f"`{path}:{line}`{quote}\n{prose(rest)}"
        case BaseModel():
            return prose(dict(answer))
        case dict():
            return prose(list(answer.items()))
        case list() | tuple():
            return "\n".join(map(prose, answer))
    return str(answer)


def without_sandbox_paths(roots: list[str], answer: Any) -> Any:
    """Text or JSON data, with each file under the name that the user knows."""
    if isinstance(answer, dict):
        return {without_sandbox_paths(roots, key): without_sandbox_paths(roots, item) for key, item in answer.items()}
    if isinstance(answer, BaseModel) and not isinstance(answer, File):  # A copy, so that no validator runs twice.
        changed = {name: new for name, old in answer if (new := without_sandbox_paths(roots, old)) != old}
        return answer.model_copy(update=changed)
    if isinstance(answer, list):
        return [without_sandbox_paths(roots, item) for item in answer]
    if isinstance(answer, str):
        for root in roots:
            answer = answer.replace(root, "")
        answer = re.sub(rf"(?<![\w/.-]){re.escape(UNPACKED)}", "", answer)
    return answer
