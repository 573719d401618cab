"""The `path:line` citations of an answer, each with what is really there."""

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


def without_sandbox_paths(session: DaytonaSandboxSession, text: str) -> str:
    """The text with each file under the name that the user knows."""
    for root in roots(session):
        text = text.replace(root, "")
    return text


def roots(session: DaytonaSandboxSession) -> list[str]:
    """Where those names start. The files of a folder that is the only input go by their paths in it."""
    only = session.context_paths if len(session.context_paths) == 1 and not session.commit else []
    return [f"{folder}/" for folder in (session.workspace_path, *only, f"{session.driver.greeting.root}/context")]
