"""What the agent changed in its copy of the user's files: reading that, taking it away, and applying it."""

from collections.abc import Callable
from typing import Annotated, TypeVar

from fastapi import APIRouter, Path, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict

from fleet_rlm.server.conversations import review
from fleet_rlm.server.errors import ApiError, ErrorBody
from fleet_rlm.server.routes import CurrentCaller
from fleet_rlm.server.routes.inert import FILE, inert_bytes
from fleet_rlm.server.services import Caller
from fleet_rlm.threads import in_thread
from fleet_rlm.workspace.changes import Change, Changes, printable
from fleet_rlm.workspace.merging import Side

T = TypeVar("T")
Index = Annotated[int, Path(ge=0)]

router = APIRouter(prefix="/sessions/{session_id}/changes", tags=["changes"])


class ChangeSets(BaseModel):
    """All that is not applied yet."""

    sets: list[review.ChangeSet]


class Applying(BaseModel):
    """`prefer` is the side that has the lines which clash. Without it, a clash stops everything."""

    model_config = ConfigDict(extra="forbid")

    prefer: Side | None = None


class Applied(BaseModel):
    """The files of the set."""

    paths: list[str]


@router.get("")
async def list_changes(caller: CurrentCaller, session_id: str) -> ChangeSets:
    """The changed files of the repo, and of each upload."""
    return ChangeSets(sets=await _reading(caller, session_id, lambda changes: review.change_sets(caller, changes)))


@router.get("/{set_id}/patch", response_class=Response, responses={200: FILE})
async def download_patch(caller: CurrentCaller, session_id: str, set_id: str) -> Response:
    """The exact patch, for `git apply`."""
    return inert_bytes(await _reading(caller, session_id, lambda changes: review.pick(changes, set_id).patch()))


@router.get("/{set_id}/files/{index}/diff")
async def read_diff(caller: CurrentCaller, session_id: str, set_id: str, index: Index) -> review.Diff:
    """The diff of the file at this place in the set's list."""
    return await _reading(caller, session_id, lambda changes: review.diff(_file(changes, set_id, index)))


@router.get("/{set_id}/files/{index}", response_class=Response, responses={200: FILE})
async def download_file(caller: CurrentCaller, session_id: str, set_id: str, index: Index) -> Response:
    """That file, as the agent left it."""
    change = await _reading(caller, session_id, lambda changes: _file(changes, set_id, index))
    if not change.after:
        raise ApiError(404, "not_found", "The agent deleted this file.")
    return inert_bytes(change.after.content)


@router.post("/{set_id}/apply", response_model=Applied, responses={409: {"model": review.NotApplied | ErrorBody}})
async def apply_changes(
    caller: CurrentCaller, session_id: str, set_id: str, body: Applying | None = None
) -> Applied | JSONResponse:
    """Merge the set into the user's files, all or nothing. Only a local server does, and only under its roots."""
    if caller.config.is_shared:
        raise ApiError(403, "cannot_apply", "A shared server changes no files.")
    prefer = body.prefer if body else None
    outcome = await caller.services.conversations.between_turns(
        caller.identity, session_id, lambda agent: review.apply_set(caller, agent.workspace, set_id, prefer)
    )
    if isinstance(outcome, review.NotApplied):
        return JSONResponse(outcome.model_dump(), 409)
    return Applied(paths=list(map(printable, outcome.paths)))


async def _reading(caller: Caller, session_id: str, read: Callable[[Changes], T]) -> T:
    async with caller.services.work.one_at_a_time(caller.identity):
        manifest = await caller.services.conversations.store.manifest(caller.identity, session_id)
        return await in_thread(lambda: read(review.stored_changes(caller, manifest.state)))


def _file(changes: Changes, set_id: str, index: int) -> Change:
    try:
        return review.pick(changes, set_id).files[index]
    except IndexError:
        raise ApiError(404, "not_found", "These changes have no such file.") from None
