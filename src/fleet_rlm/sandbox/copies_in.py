"""The copies in a sandbox of the `File`s that it is given."""

import hashlib
import stat
import threading
from collections.abc import Callable
from pathlib import Path

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.sandbox.archives import Entry, everything_in, is_private
from fleet_rlm.sandbox.file import HostPath


class CopiesIn:
    """Remembers what one sandbox was sent, so that a `File` travels again only if it has changed."""

    def __init__(self, send: Callable[[list[Entry], str], str]) -> None:
        """`send` makes the entries all that one of the driver's folders holds, and gives that folder's path."""
        self._send = send
        self._sent: dict[HostPath, tuple[object, str]] = {}
        self._lock = threading.Lock()

    def place(self, value: object) -> str | None:
        """If the value is a dumped `File`, the path of its copy in the sandbox."""
        if type(value) is not HostPath:
            return None
        folder = hashlib.sha256(bytes(value)).hexdigest()[:8]
        try:
            source = Path(value).resolve(strict=True)
            name = source.name if value.name == ".." else value.name
            if not name or not (source.is_file() or source.is_dir()):
                raise OSError("it is not a file or folder that can be copied")
            entries = [(source, name), *((path, f"{name}/{rest}") for path, rest in everything_in(source, is_private))]
            state = [(entry, _state(path)) for path, entry in entries]
            with self._lock:
                if value not in self._sent or self._sent[value][0] != state:
                    self._sent[value] = state, f"{self._send(entries, f'files/{folder}')}/{name}"
                return self._sent[value][1]
        except OSError as error:
            raise WorkspaceError(f"{error.filename or value} cannot be sent: {error.strerror or error}.") from None


def _state(path: Path) -> tuple[int, ...]:
    status = path.lstat()
    if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
        raise OSError(0, "it is not a regular file", str(path))
    return () if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
