"""A folder as one request's body: a line of JSON that lists `[path, size]`, and then those files' bytes in a row."""

import re
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import PurePosixPath

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from fleet_rlm.hosts import is_forbidden, is_legible
from fleet_rlm.server.errors import ApiError
from fleet_rlm.workspace.kept_out import fold

_LISTING = TypeAdapter(list[tuple[str, NonNegativeInt]])
_LISTING_BYTES = 4 * 2**20
_NAME_BYTES = 255
_PATH_BYTES = 700
_DEEPEST = 50


def is_git(name: str) -> bool:
    """In any spelling. git on this machine would obey the settings that it found there."""
    return bool(re.fullmatch(r"\.git|git~\d+", fold(name)))


def can_be_kept(path: str) -> bool:
    """Whether a folder's file can have this path here."""
    names = path.split("/")
    is_short = len(path.encode()) <= _PATH_BYTES and all(len(name.encode()) <= _NAME_BYTES for name in names)
    is_plain = is_legible(path) and not is_forbidden(path) and not any(map(is_git, names))
    return is_short and is_plain and len(names) <= _DEEPEST


def folders_of(paths: list[str]) -> set[PurePosixPath]:
    """All that lie on the way to these files, with the top one."""
    parents = {PurePosixPath(path).parent for path in paths}
    return parents.union(*(parent.parents for parent in parents))


class FolderBody:
    """Reads it in order, and holds only the listing and one chunk."""

    def __init__(self, body: AsyncIterable[bytes]) -> None:
        self._chunks, self._unread = aiter(body), b""

    async def listing(self) -> list[tuple[str, int]]:
        """Each file's path in the folder, and its size."""
        line = bytearray()
        async for chunk in self._chunks:
            start, newline, self._unread = chunk.partition(b"\n")
            line += start
            if len(line) > _LISTING_BYTES:
                raise ApiError(413, "too_large", "The folder's list of files is too long. Send it as a .zip.")
            if newline:
                break
        try:
            listing = _LISTING.validate_json(line)
        except ValidationError:
            raise _malformed("it must start with a line of JSON that lists each file's [path, size]") from None
        for path, _ in listing:
            if {"", ".", ".."} & set(path.split("/")):
                raise _malformed(f"{path!r:.200} is not a path inside it")
        return listing

    async def file(self, size: int) -> AsyncIterator[bytes]:
        """The next file's bytes."""
        while size:
            if not await self._has_more():
                raise _malformed("it has fewer bytes than its list says")
            piece, self._unread = self._unread[:size], self._unread[size:]
            size -= len(piece)
            yield piece

    async def end(self) -> None:
        """Nothing may follow the last file."""
        if await self._has_more():
            raise _malformed("it has more bytes than its list says")

    async def _has_more(self) -> bool:
        while not self._unread:
            if (chunk := await anext(self._chunks, None)) is None:
                return False
            self._unread = chunk
        return True


def _malformed(why: str) -> ApiError:
    return ApiError(422, "invalid_request", f"The folder cannot be read: {why}.")
