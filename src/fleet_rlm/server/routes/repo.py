"""Which folders a local repo may be in, and fetching a conversation's repo again."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from fleet_rlm.errors import SandboxLost
from fleet_rlm.runtime.workspace import Workspace
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.routes import CurrentCaller
from fleet_rlm.server.services import Caller

router = APIRouter(tags=["repo"])


class Roots(BaseModel):
    """The folders that the server offers."""

    mode: Literal["local", "shared"]
    roots: list[str]


class Refreshed(BaseModel):
    """The commit that is now in use."""

    commit: str | None
    warnings: list[str]


@router.get("/runtime/roots")
async def read_roots(caller: CurrentCaller) -> Roots:
    """As in the status, which has to start a sandbox for the rest."""
    return Roots(mode="shared" if caller.config.is_shared else "local", roots=list(map(str, caller.config.roots)))


@router.post("/sessions/{session_id}/repo/refresh")
async def refresh_repo(caller: CurrentCaller, session_id: str) -> Refreshed:
    """Fetch the branch's latest commit. Variables and unapplied edits stay."""
    return await caller.services.conversations.between_turns(
        caller.identity, session_id, lambda agent: _refresh(caller, agent.workspace)
    )


def _refresh(caller: Caller, workspace: Workspace) -> Refreshed:
    if not workspace.repo_url:
        raise ApiError(409, "no_repo", "This conversation has no repo.")
    caller.repo(workspace.repo_url)  # It may no longer be offered.
    before, told = workspace.commit, workspace.pending.notes
    try:
        workspace.refresh_repo()
    except SandboxLost:  # It may have expired while the user was away.
        workspace.release()
        workspace.refresh_repo()
    warnings = [note for note in workspace.pending.notes if note not in told]
    if note := workspace.left_behind(workspace.repo_url, workspace.repo_ref):
        warnings.append(note)
    if workspace.commit != before:
        workspace.pending.tell(f"The user has fetched the repo again. It is now at commit {workspace.commit}.")
    return Refreshed(commit=workspace.commit, warnings=warnings)
