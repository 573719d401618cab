"""Conversations, their uploads and their artifacts."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect, HTTPConnection

from fleet_rlm.server.auth import CurrentUser
from fleet_rlm.server.conversations.service import Conversation, Conversations
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.storage.records import Summary, Upload
from fleet_rlm.threads import in_thread

router = APIRouter(prefix="/sessions", tags=["sessions"])

_BYTES = "application/octet-stream"
_FILE: dict[str, Any] = {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}}
# A sandbox wrote the file, so no browser may run it as a page of this site.
_INERT = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox; default-src 'none'"}


async def _service(connection: HTTPConnection) -> Conversations:
    service: Conversations = connection.app.state.conversations
    return service


Service = Annotated[Conversations, Depends(_service)]


class Sessions(BaseModel):
    sessions: list[Summary]


@router.post("", status_code=201)
async def create_session(user: CurrentUser, service: Service) -> Summary:
    return await service.store.create(user)


@router.get("")
async def list_sessions(
    user: CurrentUser,
    service: Service,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Sessions:
    return Sessions(sessions=await service.store.summaries(user, limit, offset))


@router.get("/{session_id}")
async def read_session(user: CurrentUser, service: Service, session_id: str) -> Conversation:
    return await service.read(user, session_id)


@router.delete("/{session_id}", status_code=204)
async def delete_session(user: CurrentUser, service: Service, session_id: str) -> None:
    await service.delete(user, session_id)


@router.put("/{session_id}/uploads/{name}", status_code=201, openapi_extra={"requestBody": _FILE})
async def upload(user: CurrentUser, service: Service, request: Request, session_id: str, name: str) -> Upload:
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(415, "invalid_request", "Send the file itself as the body, not a form: curl -T, not -F.")
    try:
        return await service.upload(user, session_id, name, request.stream())  # `Gate` limits its size.
    except ClientDisconnect:
        raise ApiError(400, "invalid_request", "The upload was cut short.") from None


@router.delete("/{session_id}/uploads/{name}", status_code=204)
async def delete_upload(user: CurrentUser, service: Service, session_id: str, name: str) -> None:
    files = await service.files(user, session_id)
    await in_thread(lambda: files.remove_upload(name))


@router.get("/{session_id}/artifacts/{turn_id}/{name:path}", response_class=FileResponse, responses={200: _FILE})
async def download(user: CurrentUser, service: Service, session_id: str, turn_id: str, name: str) -> FileResponse:
    files = await service.files(user, session_id)
    path = await in_thread(lambda: files.artifact(turn_id, name))
    return FileResponse(path, headers=_INERT, media_type=_BYTES, filename=path.name)
