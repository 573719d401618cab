"""Reading the caller's own volume."""

import codecs
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel

from fleet_rlm.errors import SandboxLost
from fleet_rlm.sandbox.files import Files
from fleet_rlm.server.auth import CurrentUser, Identity
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.sandboxes import Sandboxes
from fleet_rlm.server.work import Work
from fleet_rlm.threads import in_thread

router = APIRouter(prefix="/runtime/volume", tags=["volume"])

MAX_ENTRIES = 2000
T = TypeVar("T")
VolumePath = Annotated[str, Query(max_length=4096, pattern=r"^[^\x00]*$")]


class Entry(BaseModel):
    path: str
    kind: Literal["file", "folder", "link"]
    size: int


class Tree(BaseModel):
    entries: list[Entry]
    truncated: bool


class File(BaseModel):
    path: str
    size: int
    text: str | None
    truncated: bool


@router.get("/tree")
async def read_tree(
    user: CurrentUser, request: Request, path: VolumePath = ".", depth: Annotated[int, Query(ge=1, le=32)] = 4
) -> Tree:
    """`truncated` says that there are too many entries, not that there are deeper ones."""
    tree = await _read(request, user, lambda volume: volume.tree(path, depth, MAX_ENTRIES))
    entries = [  # A file's name need not be UTF-8.
        Entry(path=entry.path.encode(errors="replace").decode(), kind=entry.kind, size=entry.size_bytes)
        for entry in tree.entries
    ]
    return Tree(entries=entries, truncated=tree.truncated and len(entries) >= MAX_ENTRIES)


@router.get("/file")
async def read_file(user: CurrentUser, request: Request, path: VolumePath) -> File:
    """Its first MiB. `text` is null if that is not UTF-8 text."""
    head, text = await _read(request, user, lambda volume: volume.read_head(path)), None
    if b"\0" not in head.content:
        with suppress(UnicodeDecodeError):  # The cut may fall inside a character.
            text = codecs.getincrementaldecoder("utf-8-sig")().decode(head.content, final=not head.truncated)
    return File(path=path, size=head.size_bytes, text=text, truncated=head.truncated)


async def _read(request: Request, user: Identity, read: Callable[[Files], T]) -> T:
    work: Work = request.app.state.work
    sandboxes: Sandboxes = request.app.state.sandboxes

    async def attempt() -> T:
        async with sandboxes.use(user) as sandbox:
            return await in_thread(lambda: read(sandbox.interpreter.session.volume))

    try:
        with suppress(SandboxLost):  # The volume has outlived it.
            return await work.run(user, attempt)
        return await work.run(user, attempt)
    except FileNotFoundError:
        raise ApiError(404, "not_found", "Your volume has no such file or folder.") from None
    except OSError as error:
        raise ApiError(400, "bad_path", str(error)) from None
