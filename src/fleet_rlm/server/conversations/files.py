"""A conversation's files: what the user uploaded, and what its runs made. Plain methods block."""

import shutil
from contextlib import suppress
from pathlib import Path

from fleet_rlm.hosts import real_path_in
from fleet_rlm.server.access import Access
from fleet_rlm.server.conversations.quota import sizes_in
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.storage.records import Artifact, Folder, Upload
from fleet_rlm.stored import make_private_folder


class ConversationFiles:
    """One conversation's folder, and its runs' logs and artifacts."""

    def __init__(self, access: Access, conversation_id: str) -> None:
        """Only for an id that the store has found to be this user's."""
        self._folder = access.folder / "conversations" / conversation_id
        self.uploads_folder = self._folder / "uploads"
        self._access = access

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
            make_private_folder(self._folder)
            (self._folder / "runs").mkdir(exist_ok=True)
            (self._folder / "runs" / run_id).touch()

    def artifacts(self, run_id: str) -> list[Artifact]:
        """The files that a run made."""
        return [
            Artifact(turn_id=run_id, name=name.encode(errors="replace").decode(), size_bytes=path.stat().st_size)
            for name, path in self._access.made_by(run_id).items()
        ]

    def artifact(self, run_id: str, name: str) -> Path:
        """Where one of those is, if the run is this conversation's."""
        if run_id in self._run_ids():
            folder = self._access.run_log(run_id).artifacts
            with suppress(OSError, ValueError):
                if (path := real_path_in(folder, name)).is_file():
                    return path
        raise ApiError(404, "not_found", "This conversation has no such artifact.")

    def delete(self) -> None:
        """Delete the uploads, and every run's log and artifacts."""
        for run_id in self._run_ids():
            log = self._access.run_log(run_id)
            log.path.unlink(missing_ok=True)
            shutil.rmtree(log.artifacts, ignore_errors=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _run_ids(self) -> list[str]:
        return [path.name for path in self._folder.glob("runs/*")]
