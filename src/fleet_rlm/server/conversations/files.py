"""A conversation's files: what the user uploaded, and what its runs made. Plain methods block."""

import shutil
from contextlib import suppress
from pathlib import Path

from fleet_rlm.hosts import real_path_in
from fleet_rlm.runs.runlog import RunLog
from fleet_rlm.server.access import Access
from fleet_rlm.server.conversations.quota import sizes_in
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.storage.records import Artifact, Folder, Upload


class ConversationFiles:
    """One conversation's folder, and its runs' logs and artifacts."""

    def __init__(self, access: Access, conversation_id: str) -> None:
        """Only for an id that the store has found to be this user's."""
        self._folder = access.folder / "conversations" / conversation_id
        self.uploads_folder = self._folder / "uploads"
        self._runs_folder = access.runs_folder

    def upload_paths(self) -> list[str]:
        """Where the uploads are on this machine."""
        return sorted(map(str, self.uploads_folder.glob("*")))

    def uploads(self) -> list[Upload]:
        """The uploads' names and sizes."""
        found: list[Upload] = []
        for path in map(Path, self.upload_paths()):
            sizes = [size for size in sizes_in(path) if size is not None]
            if path.is_dir():
                found.append(Folder(name=path.name, size_bytes=sum(sizes), file_count=len(sizes)))
            elif sizes:
                found.append(Upload(name=path.name, size_bytes=sizes[0]))
        return found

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

    def _made(self, name: str) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := self._folder / name).mkdir(exist_ok=True)
        return folder


def _printable(path: Path) -> str:
    return path.as_posix().encode(errors="replace").decode()
