"""A conversation's files: what the user uploaded, and what its runs made. Plain methods block."""

import os
import secrets
import shutil
import threading
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio

from fleet_rlm.hosts import real_path_in
from fleet_rlm.runs.runlog import RunLog
from fleet_rlm.server.access import Access
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.storage.records import Artifact, Upload
from fleet_rlm.workspace.sources import check_alias

MAX_UPLOADS = 100
_counting = threading.Lock()


class ConversationFiles:
    """One conversation's folder, and its runs' logs and artifacts."""

    def __init__(self, access: Access, conversation_id: str) -> None:
        """Only for an id that the store has found to be this user's."""
        self._folder = access.folder / "conversations" / conversation_id
        self._runs_folder = access.runs_folder

    def upload_paths(self) -> list[str]:
        """Where the uploads are on this machine."""
        return sorted(map(str, self._folder.glob("uploads/*")))

    def uploads(self) -> list[Upload]:
        """The uploads' names and sizes."""
        found = []
        for path in map(Path, self.upload_paths()):
            with suppress(FileNotFoundError):
                found.append(Upload(name=path.name, size_bytes=path.stat().st_size))
        return found

    async def receive(self, name: str, body: AsyncIterable[bytes]) -> Upload:
        """The file appears whole or not at all."""
        target, partial, size = self._upload(name), anyio.Path(self._folder / secrets.token_hex(8)), 0
        with _disk_errors():
            await anyio.to_thread.run_sync(self._make_room, target)
            try:
                async with await partial.open("wb") as file:
                    async for chunk in body:
                        size += await file.write(chunk)
                await anyio.to_thread.run_sync(self._keep, Path(partial), target)
            finally:
                await partial.unlink(missing_ok=True)
        return Upload(name=name, size_bytes=size)

    def remove_upload(self, name: str) -> None:
        """Delete one upload."""
        try:
            self._upload(name).unlink()
        except FileNotFoundError:
            raise ApiError(404, "not_found", "This conversation has no such upload.") from None

    def note_run(self, run_id: str) -> None:
        """A user's runs share a folder, so an empty file says which are this conversation's."""
        with suppress(OSError):  # As with its log, a full disk does not cost the run.
            (self._made("runs") / run_id).touch()

    def artifacts(self, run_id: str) -> list[Artifact]:
        """The files that a run made."""
        folder = RunLog(self._runs_folder, run_id).artifacts
        paths = sorted(filter(Path.is_file, folder.rglob("*")))
        return [
            Artifact(turn_id=run_id, name=_printable(path.relative_to(folder)), size_bytes=path.stat().st_size)
            for path in paths
        ]

    def artifact(self, run_id: str, name: str) -> Path:
        """Where one of those is, if the run is this conversation's."""
        if run_id in self._run_ids():
            folder = RunLog(self._runs_folder, run_id).artifacts
            with suppress(OSError, ValueError):
                if (path := real_path_in(folder, name)).is_file():
                    return path
        raise ApiError(404, "not_found", "This conversation has no such artifact.")

    def delete(self) -> None:
        """Delete the uploads, and every run's log and artifacts."""
        for run_id in self._run_ids():
            log = RunLog(self._runs_folder, run_id)
            log.path.unlink(missing_ok=True)
            shutil.rmtree(log.artifacts, ignore_errors=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _run_ids(self) -> list[str]:
        return [path.name for path in self._folder.glob("runs/*")]

    def _upload(self, name: str) -> Path:
        try:
            check_alias(name)
        except ValueError:
            raise ApiError(422, "invalid_request", "A file's name must be short, printable and without '/'.") from None
        return self._folder / "uploads" / name

    def _make_room(self, target: Path) -> None:
        if len(os.listdir(self._made("uploads"))) >= MAX_UPLOADS and not target.exists():
            raise ApiError(413, "too_large", f"A conversation may have {MAX_UPLOADS} uploads.")

    def _keep(self, partial: Path, target: Path) -> None:
        with _counting:  # Others may have arrived while this one did.
            self._make_room(target)
            partial.replace(target)

    def _made(self, name: str) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := self._folder / name).mkdir(exist_ok=True)
        return folder


def _printable(path: Path) -> str:
    return path.as_posix().encode(errors="replace").decode()


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ApiError(507, "save_failed", f"The file could not be saved: {error.strerror}.") from error
