"""The `path:line` citations of an answer, each with what is really there."""

import functools
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fleet_rlm.errors import SandboxError
from fleet_rlm.sandbox.session import DaytonaSandboxSession


@dataclass(frozen=True)
class Citation:
    path: str
    line: int
    end_line: int
    """The same as `line`, unless a range was cited."""
    text: str = ""
    verified: bool = False
    """The lines exist. Whether they support the claim is for the reader to judge."""
    problem: str | None = None
    """Why it is not verified."""
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"before": list(self.before), "after": list(self.after)}


CITATIONS = TypeAdapter(list[Citation])


def check_in_sandbox(session: DaytonaSandboxSession, text: str) -> list[Citation]:
    """Against the workspace and the context as they are now, with whatever code has done to them."""
    try:
        return CITATIONS.validate_python(session.driver.job("citations", text=text, roots=roots(session)))
    except ValidationError:
        raise SandboxError("The sandbox's reply about citations is malformed.") from None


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


def without_sandbox_paths(session: DaytonaSandboxSession, answer: Any) -> Any:
    """Text or JSON data, with each file under the name that the user knows."""
    rename = functools.partial(without_sandbox_paths, session)
    if isinstance(answer, dict):
        return {rename(key): rename(item) for key, item in answer.items()}
    if isinstance(answer, list):
        return list(map(rename, answer))
    for root in roots(session) if isinstance(answer, str) else ():
        answer = answer.replace(root, "")
    return answer


def roots(session: DaytonaSandboxSession) -> list[str]:
    """Where those names start. The files of a folder that is the only input go by their paths in it."""
    only = session.context_paths if len(session.context_paths) == 1 and not session.commit else []
    return [f"{folder}/" for folder in (session.workspace_path, *only, f"{session.driver.greeting.root}/context")]
