"""The `path:line` citations of an answer, each with what is really there."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fleet_rlm.driver import citations
from fleet_rlm.errors import SandboxError
from fleet_rlm.sandbox.driver import Driver


@dataclass(frozen=True)
class Citation:
    """Lines that an answer cites, with the text that is there and the lines around it."""

    path: str
    line: int
    end_line: int
    """The same as `line`, unless a range was cited."""
    text: str = ""
    verified: bool = False
    """The lines exist in the user's file. Whether they support the claim is for the reader to judge."""
    problem: str | None = None
    """Why it is not verified."""
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    changed: bool = False
    """The lines are the agent's own: its copy has `text` there, and the user's file does not."""

    def to_dict(self) -> dict[str, Any]:
        """As JSON data."""
        return asdict(self) | {"before": list(self.before), "after": list(self.after)}


CITATIONS = TypeAdapter(list[Citation])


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
        if not copy or (original.verified and original.text == copy.text):
            return original
        return replace(copy, verified=False, changed=True, problem="The agent changed this in its own copy")

    return list(map(marked, checked))


def prose(answer: object) -> str:
    """The text in which a typed answer's citations are looked for. A record with a path and a line is one."""
    match answer:
        case {"path": str(path), "line": int(line), **rest}:
            rest.pop("text", None)  # A quoted line may name others, which the answer does not cite.
            return f"`{path}:{line}`\n{prose(rest)}"
        case dict():
            return prose(list(answer.items()))
        case list() | tuple():
            return "\n".join(map(prose, answer))
    return str(answer)


def without_sandbox_paths(roots: list[str], answer: Any) -> Any:
    """Text or JSON data, with each file under the name that the user knows."""
    if isinstance(answer, dict):
        return {without_sandbox_paths(roots, key): without_sandbox_paths(roots, item) for key, item in answer.items()}
    if isinstance(answer, list):
        return [without_sandbox_paths(roots, item) for item in answer]
    if isinstance(answer, str):
        for root in roots:
            answer = answer.replace(root, "")
    return answer
