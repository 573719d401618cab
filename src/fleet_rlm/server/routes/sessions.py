"""Conversations and their artifacts."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse
from pydantic import AfterValidator, BaseModel, Field

from fleet_rlm.server.conversations.service import Conversation, ConversationPage
from fleet_rlm.server.routes import CurrentCaller
from fleet_rlm.server.routes.inert import FILE, inert_file
from fleet_rlm.server.storage.records import Match, Summary
from fleet_rlm.threads import in_thread

router = APIRouter(prefix="/sessions", tags=["sessions"])


class Sessions(BaseModel):
    """One page of the caller's conversations."""

    sessions: list[Match | Summary]


def _one_line(title: str) -> str:
    if not title.split():
        raise ValueError("A title cannot be blank.")
    return " ".join(title.split())


class Renaming(BaseModel):
    """Each run of white space becomes one space."""

    title: Annotated[str, Field(max_length=200), AfterValidator(_one_line)]


@router.post("", status_code=201)
async def create_session(caller: CurrentCaller) -> Summary:
    """An empty conversation, to upload to before the first message."""
    summary = await caller.services.conversations.store.create(caller.identity)
    caller.services.conversations.notices.send(caller.identity, summary.id)
    return summary


@router.get("")
async def list_sessions(
    caller: CurrentCaller,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    q: Annotated[str, Query(max_length=200)] = "",
) -> Sessions:
    """The caller's conversations, the latest first. With `q`, those that have each of its words."""
    store, user = caller.services.conversations.store, caller.identity
    if not q.strip():
        return Sessions(sessions=list(await store.summaries(user, limit, offset)))
    async with caller.services.work.one_at_a_time(user):
        return Sessions(sessions=list(await store.search(user, q, limit, offset)))


@router.get("/{session_id}")
async def read_session(
    caller: CurrentCaller,
    session_id: str,
    last: Annotated[int | None, Query(ge=1, le=1000)] = None,
    before: str | None = None,
) -> ConversationPage | Conversation:
    """A conversation with its turns, events and files; or with only the `last` turns `before` the one of this id."""
    return await caller.services.conversations.read(caller.identity, session_id, last, before)


@router.patch("/{session_id}")
async def rename_session(caller: CurrentCaller, session_id: str, body: Renaming) -> Summary:
    """Give a conversation another title."""
    conversations = caller.services.conversations
    summary = await conversations.store.rename(caller.identity, session_id, body.title)
    conversations.notices.send(caller.identity, session_id)
    return summary


@router.delete("/{session_id}", status_code=204)
async def delete_session(caller: CurrentCaller, session_id: str) -> None:
    """Delete a conversation with its sandbox, files and run logs."""
    await caller.services.conversations.delete(caller.identity, session_id)


@router.get("/{session_id}/artifacts/{turn_id}/{name:path}", response_class=FileResponse, responses={200: FILE})
async def download(caller: CurrentCaller, session_id: str, turn_id: str, name: str) -> FileResponse:
    """A file that a turn made."""
    files = await caller.services.conversations.files(caller.identity, session_id)
    path = await in_thread(lambda: files.artifact(turn_id, name))
    return inert_file(path, path.name)
