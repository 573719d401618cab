"""The files and folders that a user has sent to one conversation. Plain methods block."""

import itertools
import os
import re
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from unicodedata import normalize

from anyio import CancelScope
from anyio.to_thread import run_sync

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.server.access import Access
from fleet_rlm.server.config import ServerRuntimeConfig
from fleet_rlm.server.conversations.files import ConversationFiles
from fleet_rlm.server.conversations.folder_body import FolderBody, can_be_kept, folders_of, is_git
from fleet_rlm.server.conversations.ignore_rules import check_ignore_rules
from fleet_rlm.server.conversations.quota import BLOCK_BYTES, Draft, Quota
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.storage.records import Folder, Upload
from fleet_rlm.server.units import in_units
from fleet_rlm.stored import make_private_folder
from fleet_rlm.workspace.selection import select
from fleet_rlm.workspace.sources import check_alias

MAX_UPLOADS = 100
MAX_FOLDER_FILES = 10_000
_STEP_BYTES = 16 * 2**20
"""How far ahead a file of unknown size takes its room."""
_SUFFIXES = re.compile(r"(?<=.)(\.[A-Za-z]\w{0,7}(\.\d+)?){0,2}\Z")


class NewFolder(Folder):
    """A folder that has just arrived."""

    left_out: list[str]
    """Its files that are private or ignored by git, or whose paths cannot be used."""


class Uploads:
    """An upload appears whole or not at all."""

    def __init__(self, config: ServerRuntimeConfig, access: Access, files: ConversationFiles) -> None:
        self._folder, self._max_bytes = files.uploads_folder, config.max_upload_bytes
        self._quota = Quota(access, config.upload_quota_bytes)
        self._is_shared = config.is_shared

    def check(self, name: str, size: int, file_count: int) -> None:
        """Refuse now what would be refused when it is sent."""
        _check_name(name)
        self._check_size(size, file_count)
        with _disk_errors(), self._quota.lock():
            self._check_count()
            self._quota.require(max(size, file_count * BLOCK_BYTES))

    async def receive_file(self, name: str, size: int | None, body: AsyncIterable[bytes], *, replace: bool) -> Upload:
        """`size` is what the request says of itself, if anything."""
        async with self._draft(name, replace) as draft:
            written, length = 0, await run_sync(self._lengthen, draft, size or 0, 0)
            async for chunk in body:
                if written + len(chunk) > length:
                    length = await run_sync(self._lengthen, draft, written + len(chunk), _STEP_BYTES)
                written += await run_sync(_write, draft, written, chunk)
            await run_sync(os.truncate, draft, written)
            if self._is_shared:
                await run_sync(check_ignore_rules, {name: draft})
            return Upload(name=await run_sync(self._keep, draft, name, replace), size_bytes=written)

    async def receive_folder(self, name: str, body: FolderBody) -> NewFolder:
        """Only what the model will be given is kept."""
        async with self._draft(name, replace=False) as draft:
            listing = await body.listing()
            self._check_size(sum(size for _, size in listing), len(listing))
            laid_out = await run_sync(self._lay_out, draft, listing)
            for path, size in listing:
                written = 0
                async for piece in body.file(size):
                    if path in laid_out:
                        written += await run_sync(_write, draft / path, written, piece)
            await body.end()
            if self._is_shared:
                await run_sync(check_ignore_rules, {path: draft / path for path in laid_out})
            kept = await run_sync(_drop_unselected, draft, laid_out)
            return NewFolder(
                name=await run_sync(self._keep, draft, name, False),
                size_bytes=sum(size for path, size in listing if path in kept),
                file_count=len(kept),
                left_out=[path for path, _ in listing if path not in kept],
            )

    def remove(self, name: str) -> None:
        """Delete one upload."""
        with _disk_errors(), self._quota.lock():
            if name not in self._names():
                _check_name(name)
                raise ApiError(404, "not_found", "This conversation has no such upload.")
            draft = Draft(self._folder.parent)
            try:
                (self._folder / name).replace(draft.path)  # So that no turn sees half of a folder.
            finally:
                draft.discard()

    @asynccontextmanager
    async def _draft(self, name: str, replace: bool) -> AsyncIterator[Path]:
        def begin() -> Draft:
            with self._quota.lock():
                self._check_count(name if replace else None)
                make_private_folder(self._folder.parent)
                self._folder.mkdir(exist_ok=True)
                return Draft(self._folder.parent)

        _check_name(name)
        with _disk_errors():
            draft = await run_sync(begin)
            try:
                yield draft.path
            finally:
                with CancelScope(shield=True):
                    await run_sync(draft.discard)

    def _lengthen(self, draft: Path, size: int, ahead: int) -> int:
        self._check_size(size)
        with self._quota.lock():
            counted = max(draft.stat().st_size, BLOCK_BYTES) if draft.exists() else 0
            room = self._quota.require(max(size, BLOCK_BYTES) - counted)
            length = min(size + ahead, counted + room, self._max_bytes)
            with draft.open("ab") as file:
                file.truncate(length)
        return length

    def _lay_out(self, draft: Path, listing: list[tuple[str, int]]) -> set[str]:
        files = [(path, size) for path, size in listing if can_be_kept(path)]
        folders = folders_of([path for path, _ in files])
        self._check_size(0, len(folders))
        with self._quota.lock():
            self._quota.require(sum(max(size, BLOCK_BYTES) for _, size in files) + len(folders) * BLOCK_BYTES)
            for folder in sorted(folders):
                (draft / folder).mkdir(exist_ok=True)
            for path, size in files:
                if (draft / path).exists():
                    raise ApiError(422, "invalid_request", f"The folder has two files or folders called {path}.")
                with (draft / path).open("xb") as file:
                    file.truncate(size)
        return {path for path, _ in files}

    def _keep(self, draft: Path, name: str, replace: bool) -> str:
        with self._quota.lock():
            self._check_count(name if replace else None)  # Others may have arrived while this one did.
            if not replace:
                name = self._unused(name, is_folder=draft.is_dir())
            elif (self._folder / name).is_dir():
                raise ApiError(409, "invalid_request", f"{name} is a folder. Remove it first.")
            draft.replace(self._folder / name)
        return name

    def _unused(self, name: str, is_folder: bool) -> str:
        """app-2.log: the suffix still says what it is, and a citation of it needs no quoting."""
        suffixes = None if is_folder else _SUFFIXES.search(name)
        cut = suffixes.start() if suffixes else len(name)
        numbered = (f"{name[:cut]}-{number}{name[cut:]}" for number in itertools.count(2))
        taken = set(map(_spelling, self._names()))
        return next(each for each in itertools.chain([name], numbered) if _spelling(each) not in taken)

    def _names(self) -> list[str]:
        return [path.name for path in self._folder.glob("*")]

    def _check_count(self, replaced: str | None = None) -> None:
        if len(set(self._names()) - {replaced}) >= MAX_UPLOADS:
            message = f"A conversation may have {MAX_UPLOADS} uploads. A folder counts as one."
            raise ApiError(413, "too_large", message)

    def _check_size(self, size: int, file_count: int = 1) -> None:
        if size > self._max_bytes:
            raise ApiError(413, "too_large", f"An upload may have {in_units(self._max_bytes)} at most.")
        if file_count > MAX_FOLDER_FILES:
            message = f"A folder may have {MAX_FOLDER_FILES:,} files at most. Send a part of it, or a .zip."
            raise ApiError(413, "too_large", message)


def _check_name(name: str) -> None:
    try:
        check_alias(name)
    except ValueError:
        raise ApiError(422, "invalid_request", "A file's name must be short, printable and without '/'.") from None
    if is_git(name):
        raise ApiError(422, "invalid_request", "An upload cannot be called .git.")


def _spelling(name: str) -> str:
    """The same for names that macOS takes for one."""
    return normalize("NFC", name).casefold()


def _write(path: Path, offset: int, data: bytes) -> int:
    """The file is not held open, so deleting its conversation frees the disk at once, and ends the upload."""
    with path.open("r+b") as file:
        file.seek(offset)
        return file.write(data)


def _drop_unselected(draft: Path, paths: set[str]) -> set[str]:
    try:
        selected = {path for path, _ in select(draft, draft.name)}
    except WorkspaceError:
        raise ApiError(422, "invalid_request", "The folder has a .gitignore that is not UTF-8.") from None
    kept = {path for path in paths if draft / path in selected}
    if not kept:
        raise ApiError(422, "invalid_request", "The folder has no files, but for those that git ignores and .env.")
    for path in paths - kept:
        (draft / path).unlink()
    return kept


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ApiError(507, "save_failed", f"The file could not be saved: {error.strerror}.") from error
