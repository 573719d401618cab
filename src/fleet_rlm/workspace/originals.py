"""The user's files as they were when they were sent to a sandbox.

They are read when they are needed, so a large input is not held twice. Only small files are kept in memory, in case
the user saves one before the agent's edit of it is noticed.
"""

import os
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fleet_rlm.driver.helpers.copies import SPARE_SUFFIX, TEXT_SUFFIX
from fleet_rlm.workspace.changes import Tree, Version
from fleet_rlm.workspace.documents import SUFFIXES, copy_name
from fleet_rlm.workspace.edits import Source, read_original

_KEPT_FILES = 2000
_KEPT_FILE_BYTES = 2**18
_KEPT_BYTES = 2**24
_STATE_FIELDS = 3


def state_of(path: str | Path) -> tuple[int, ...]:
    """It changes whenever a file does. A folder's never does."""
    try:
        status = os.lstat(path)
    except OSError:
        return (0, -1)
    return (0,) if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def is_users(root: Path) -> bool:
    """Not so the copy of a pipe or of a URL."""
    return not (
        root.parent.name.startswith("fleet-rlm-") and root.parent.parent == Path(tempfile.gettempdir()).resolve()
    )


class Originals:
    """Each by its name in the context."""

    def __init__(self) -> None:
        self._states: Mapping[str, tuple[int, ...]] = {}
        self._paths: Mapping[str, str] = {}
        self._kept: dict[str, Version] = {}

    def note(self, states: Mapping[str, tuple[int, ...]], paths: Mapping[str, str]) -> None:
        """The sandbox now has these. Each state starts with `state_of`, from before the file was sent."""
        kept = {name: version for name, version in self._kept.items() if states.get(name) == self._states[name]}
        self._states, self._paths, self._kept = states, paths, kept
        room = _KEPT_BYTES - sum(len(version.content) for version in kept.values())
        for name, state in states.items():
            if len(kept) == _KEPT_FILES:
                break
            if name not in kept and state[0] <= min(room, _KEPT_FILE_BYTES):
                with suppress(LookupError, OSError):
                    if version := self._read(name, Path(paths[name])):
                        kept[name], room = version, room - state[0]

    def source(self, root: Path, name: str) -> Source:
        """One of the context's files or folders."""

        def original(path: str) -> Version | None:
            full = f"{name}/{path}".removesuffix("/")
            return self._kept.get(full) or self._read(full, Path(self._paths.get(full, root / path)))

        return Source(os.fspath(root), Tree(name, root), original, root, lambda path: self._is_copy(f"{name}/{path}"))

    def _read(self, name: str, path: Path) -> Version | None:
        if len(state := self._states.get(name, ())) <= _STATE_FIELDS:  # It was not sent, or is a folder.
            return None
        version = read_original(path)
        if state_of(path) != state[:_STATE_FIELDS]:
            raise LookupError(name)
        return version

    def _is_copy(self, name: str) -> bool:
        documents = (name.removesuffix(suffix) for suffix in (TEXT_SUFFIX, SPARE_SUFFIX))
        return any(
            document.lower().endswith(SUFFIXES)
            and document in self._states
            and copy_name(document, self._states) == name
            for document in documents
        )
