"""What is stored, as the rest of the server sees it."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, NonNegativeInt

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runtime.agent.state import AgentState
from fleet_rlm.server.errors import ApiError

FORMAT_VERSION = 1

Status = Literal["running", "done", "error", "cancelled", "interrupted"]


def in_utc(time: datetime) -> datetime:
    """SQLite forgets the zone, and PostgreSQL answers in the session's."""
    return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)


Time = Annotated[datetime, AfterValidator(in_utc)]


class Upload(BaseModel):
    """A file that the user sent."""

    name: str
    size_bytes: int


class Folder(Upload):
    """A folder that the user sent."""

    file_count: int


class Artifact(Upload):
    """A file that a run made."""

    turn_id: str


class Manifest(BaseModel):
    """All that a process needs to take a conversation up."""

    version: int
    revision: NonNegativeInt
    state: dict[str, Any] | None
    """The agent's. `None` only at revision 0."""
    artifacts: list[Artifact]
    had_sandbox: bool
    repo_commit: str | None = None
    """The one that was last fetched."""

    @classmethod
    def empty(cls) -> Self:
        """That of a new conversation."""
        return cls(version=FORMAT_VERSION, revision=0, state=None, artifacts=[], had_sandbox=False)

    @classmethod
    def read(cls, text: str, revision: int) -> Self:
        """Raises `ApiError` if it is damaged, of a newer format, or of another revision."""
        try:
            stored = json.loads(text)
            if stored["version"] > FORMAT_VERSION:
                raise damaged(f"It has format version {stored['version']}. Upgrade fleet-rlm to open it.")
            manifest = cls.model_validate(stored)
            if revision:
                AgentState.read(manifest.state)
        except ConfigurationError as error:
            raise damaged(str(error)) from None
        except (ValueError, LookupError, TypeError):
            raise damaged("Its manifest is damaged.") from None
        if manifest.revision != revision:
            raise damaged(f"Its manifest has revision {manifest.revision}, and should have {revision}.")
        return manifest


class Summary(BaseModel):
    """A conversation in a list. `title` is the start of its first message, unless it was renamed."""

    id: str
    title: str
    created_at: Time
    updated_at: Time


class Match(Summary):
    """A conversation that a search found. `excerpt` is empty if the title has all the words."""

    excerpt: str


class SavedTurn(BaseModel):
    """A message, and the events that answered it."""

    id: str
    message: str
    status: Status
    created_at: Time
    events: list[StreamEvent]


def damaged(reason: str) -> ApiError:
    """The error for a conversation that cannot be read."""
    return ApiError(409, "damaged_state", f"This conversation cannot be read. {reason}")


def number_of(event: StreamEvent) -> int:
    """An event's place in its turn, from 1."""
    return int(event.id.rpartition(".")[2])


def status_after(event: StreamEvent) -> Status:
    """The status of a turn whose latest event this is."""
    if event.kind == "error":
        return "interrupted" if event.payload.get("code") == "interrupted" else "error"
    return "done" if event.kind == "final" else "cancelled" if event.kind == "cancelled" else "running"


def interruption(event_id: str, timestamp: datetime) -> StreamEvent:
    """The last event of a turn that its server did not finish."""
    text = "The server stopped before this turn ended."
    return StreamEvent(kind="error", text=text, payload={"code": "interrupted"}, id=event_id, timestamp=timestamp)
