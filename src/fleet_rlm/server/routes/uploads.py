"""Sending files and folders to a conversation."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, Request
from pydantic import BaseModel, NonNegativeInt
from starlette.requests import ClientDisconnect

from fleet_rlm.server.config import ServerRuntimeConfig
from fleet_rlm.server.conversations.folder_body import FolderBody
from fleet_rlm.server.conversations.quota import Quota
from fleet_rlm.server.conversations.uploads import MAX_FOLDER_FILES, MAX_UPLOADS, NewFolder, Uploads
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.routes import CurrentCaller
from fleet_rlm.server.services import Caller
from fleet_rlm.server.storage.records import Upload
from fleet_rlm.threads import in_thread

router = APIRouter(tags=["sessions"])

_ONE = "/sessions/{session_id}/uploads/{name}"
_BODY = {"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}}


class UploadLimits(BaseModel):
    """What the caller may upload."""

    max_upload_bytes: int
    max_uploads: int
    max_folder_files: int
    quota_bytes: int | None
    used_bytes: int | None
    """Of the quota, if there is one."""


class Intent(BaseModel):
    """A file or folder that is yet to be sent."""

    name: str
    size_bytes: NonNegativeInt
    file_count: NonNegativeInt = 1


@router.get("/uploads/limits")
def upload_limits(caller: CurrentCaller, request: Request) -> UploadLimits:
    """The limits on uploads, and how much of the quota is used."""
    config: ServerRuntimeConfig = request.app.state.config
    quota_bytes = config.upload_quota_bytes
    return UploadLimits(
        max_upload_bytes=config.max_upload_bytes,
        max_uploads=MAX_UPLOADS,
        max_folder_files=MAX_FOLDER_FILES,
        quota_bytes=quota_bytes,
        used_bytes=quota_bytes and Quota(caller, quota_bytes).used(),
    )


@router.post("/sessions/{session_id}/upload-check", status_code=204)
async def check_upload(caller: CurrentCaller, request: Request, session_id: str, intent: Intent) -> None:
    """Gives the refusal that this upload would get. A browser reads one only when it has sent the whole body."""
    files = await caller.services.conversations.files(caller.identity, session_id)
    uploads = Uploads(request.app.state.config, caller, files)
    await in_thread(lambda: uploads.check(intent.name, intent.size_bytes, intent.file_count))


@router.put(_ONE, status_code=201, openapi_extra=_BODY)
async def upload(caller: CurrentCaller, request: Request, session_id: str, name: str) -> Upload:
    """The body is the file. It replaces an upload of the same name."""
    async with _changing(caller, request, session_id) as uploads:
        return await uploads.receive_file(name, _size(request), _body(request), replace=True)


@router.post(_ONE, status_code=201, openapi_extra=_BODY)
async def add_upload(
    caller: CurrentCaller, request: Request, session_id: str, name: str, folder: bool = False
) -> NewFolder | Upload:
    """It replaces nothing: if the name is taken, the answer has another.

    A folder's body is a line of JSON that lists each file's `[path, size]`, and then those files' bytes in a row.
    """
    async with _changing(caller, request, session_id) as uploads:
        if folder:
            return await uploads.receive_folder(name, FolderBody(_body(request)))
        return await uploads.receive_file(name, _size(request), _body(request), replace=False)


@router.delete(_ONE, status_code=204)
async def delete_upload(caller: CurrentCaller, request: Request, session_id: str, name: str) -> None:
    """Delete an upload."""
    async with _changing(caller, request, session_id) as uploads:
        await in_thread(lambda: uploads.remove(name))


@asynccontextmanager
async def _changing(caller: Caller, request: Request, session_id: str) -> AsyncIterator[Uploads]:
    async with caller.services.conversations.changing_files(caller.identity, session_id) as files:
        try:
            yield Uploads(request.app.state.config, caller, files)
        except ClientDisconnect:
            raise ApiError(400, "invalid_request", "The upload was cut short.") from None


def _size(request: Request) -> int | None:
    length = request.headers.get("content-length", "")
    return int(length) if length.isdecimal() else None


def _body(request: Request) -> AsyncIterator[bytes]:
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(415, "invalid_request", "Send the file itself as the body, not a form: curl -T, not -F.")
    return request.stream()
