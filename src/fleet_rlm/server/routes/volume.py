"""Reading the caller's own volume, and deleting from it."""

import codecs
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from fleet_rlm.errors import SandboxLost
from fleet_rlm.interpreter.interpreter import DaytonaInterpreter
from fleet_rlm.sandbox.files import Files
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.routes import CurrentCaller
from fleet_rlm.server.routes.inert import FILE, inert_stream
from fleet_rlm.server.services import Caller
from fleet_rlm.threads import in_thread

router = APIRouter(prefix="/runtime/volume", tags=["volume"])

MAX_ENTRIES = 2000
_PIECE_BYTES = 4 * 2**20
T = TypeVar("T")
VolumePath = Annotated[str, Query(max_length=4096, pattern=r"^[^\x00]*$")]


class Entry(BaseModel):
    """A file, folder or link in the volume. `size` is in bytes."""

    path: str
    kind: Literal["file", "folder", "link"]
    size: int


class Tree(BaseModel):
    """What is under a folder."""

    entries: list[Entry]
    truncated: bool


class File(BaseModel):
    """The start of a file. `size` is that of all of it, in bytes."""

    path: str
    size: int
    text: str | None
    truncated: bool


@router.get("/tree")
async def read_tree(
    caller: CurrentCaller, path: VolumePath = ".", depth: Annotated[int, Query(ge=1, le=32)] = 4
) -> Tree:
    """`truncated` says that there are too many entries, not that there are deeper ones."""
    tree = await _use(caller, lambda volume: volume.tree(path, depth, MAX_ENTRIES))
    entries = [  # A file's name need not be UTF-8.
        Entry(path=entry.path.encode(errors="replace").decode(), kind=entry.kind, size=entry.size_bytes)
        for entry in tree.entries
    ]
    return Tree(entries=entries, truncated=tree.truncated and len(entries) >= MAX_ENTRIES)


@router.get("/file")
async def read_file(caller: CurrentCaller, path: VolumePath) -> File:
    """Its first MiB. `text` is null if that is not UTF-8 text."""
    head, text = await _use(caller, lambda volume: volume.read_head(path)), None
    if b"\0" not in head.content:
        with suppress(UnicodeDecodeError):  # The cut may fall inside a character.
            text = codecs.getincrementaldecoder("utf-8-sig")().decode(head.content, final=not head.truncated)
    return File(path=path, size=head.size_bytes, text=text, truncated=head.truncated)


@router.get("/download", response_class=Response, responses={200: FILE})
async def download_file(caller: CurrentCaller, path: VolumePath) -> Response:
    """A whole file, as bytes."""
    size = (await _use(caller, lambda volume: volume.read_head(path, 0))).size_bytes
    return inert_stream(_pieces(caller, path, size), PurePosixPath(path).name, size)


@router.delete("/file", status_code=204)
async def delete_file(caller: CurrentCaller, path: VolumePath, recursive: bool = False) -> None:
    """Delete a file; with `recursive`, a folder and all that it holds."""
    await _use(caller, lambda volume: volume.remove(path, recursive=recursive))


async def _pieces(caller: Caller, path: str, size: int) -> AsyncIterator[bytes]:
    """Each is fetched when the client has taken the last, so the file is never on the server's disk."""

    def read(interpreter: DaytonaInterpreter) -> tuple[bytes, int]:
        return interpreter.session.volume._read(path, min(_PIECE_BYTES, size - sent), sent)

    services, user, sent = caller.services, caller.identity, 0
    while sent < size:
        async with services.work.one_at_a_time(user), services.sandboxes.use(user) as sandbox:
            piece, size_now = await in_thread(partial(read, sandbox.interpreter))
        if not piece or size_now < size:
            raise OSError("A file of a volume was cut short while it was being downloaded.")
        sent += len(piece)
        yield piece


async def _use(caller: Caller, use: Callable[[Files], T]) -> T:
    try:
        with suppress(SandboxLost):  # The volume has outlived it.
            return await caller.in_sandbox(lambda session: use(session.volume))
        return await caller.in_sandbox(lambda session: use(session.volume))
    except FileNotFoundError:
        raise ApiError(404, "not_found", "Your volume has no such file or folder.") from None
    except OSError as error:
        raise ApiError(400, "bad_path", str(error)) from None
