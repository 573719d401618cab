"""The user's files, as the host has them: what is refused, how large they are, and what they say."""

import io
import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO

from fleet_rlm.driver import citations
from fleet_rlm.driver.helpers.copies import UNPACKED
from fleet_rlm.errors import WorkspaceError
from fleet_rlm.sandbox.archives import everything_in
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.workspace import documents
from fleet_rlm.workspace.citations import CITATIONS, Citation
from fleet_rlm.workspace.pipes import is_pipe
from fleet_rlm.workspace.selection import name_roots, select, with_tree
from fleet_rlm.workspace.trees import select_tree
from fleet_rlm.workspace.unpacking import unpack_archives

_BLOCK_BYTES = 4096
_SEARCH_SECONDS = 3


def refuse_unreadable(paths: Sequence[StrPath]) -> None:
    """Raise for a named path that is missing or closed to us, before it costs a sandbox."""
    for path, _ in name_roots([path for path in paths if not is_pipe(path)]):
        try:
            if path.is_dir():
                os.scandir(path).close()
            else:
                path.open("rb").close()
        except OSError as error:
            raise WorkspaceError(f"{path} cannot be read: {error.strerror}.") from None


class Inputs:
    """Citations are checked here and not in the sandbox, where code can change the files to suit its answer."""

    def __init__(
        self, paths: Sequence[StrPath], checkout: Path | None, encoding: str | None = None, tree: Path | None = None
    ) -> None:
        self.size, self._encoding = 0, encoding
        self._files: dict[str, str] = {}
        """The host's path for each path under the sandbox's root."""
        roots = with_tree(paths, tree)
        self._unpacked = unpack_archives(roots)
        selected = [(select_tree if root[0] == tree else select)(*root) for root in roots]
        context = chain(*selected, *self._unpacked)
        repo = everything_in(checkout.resolve()) if checkout else ()
        for place, entries in ("workspace", repo), ("context", context):
            for path, name in entries:
                is_file = os.path.isfile(path)
                self.size += _BLOCK_BYTES + (path.lstat().st_size if is_file else 0)
                if is_file and not name.startswith(".git/"):
                    self._files[f"/{place}/{name}"] = str(path)

    def __len__(self) -> int:
        return len(self._files)

    def context_files(self) -> Iterator[tuple[str, str]]:
        """Each one's name for the user, and its path. An unpacked archive's files stand for it."""
        unpacked = {name for archive in self._unpacked for _, name in islice(archive, 1)}
        for name, path in self._files.items():
            if name.startswith("/context/") and name.replace("/context/", UNPACKED, 1) not in unpacked:
                yield name.removeprefix("/context/").removeprefix(UNPACKED), path

    def check(self, text: str, root: str, roots: list[str], origins: dict[str, str]) -> list[Citation]:
        """`root` is the sandbox's, and the user's names for files start at one of `roots`.

        `origins` has the user's own path for each file or folder of the sandbox that has one.
        """
        sent = set(self._files.values())
        files = {root + name: path for name, path in self._files.items()}
        copies = {
            root + documents.copy_name(name, self._files): path
            for name, path in self._files.items()
            if name.startswith("/context/") and name.lower().endswith(documents.SUFFIXES)
        }

        def opener(name: str) -> IO[str]:
            path = os.path.realpath(files.get(name) or copies[name])
            if path not in sent:
                raise OSError("It is a link to a file that was not sent")
            if name in files:
                return citations.open_text(path, self._encoding if name.startswith(f"{root}/context/") else None)
            if (copy := documents.to_text(Path(path))) is None:
                raise OSError("The document has no text copy")
            return io.StringIO(copy, newline=None)

        def host_path(name: str) -> str | None:
            if name in copies and name not in files:
                name = next(document for document, path in files.items() if path == copies[name])
            for place, origin in origins.items():
                if f"{name}/".startswith(f"{place}/"):
                    return origin + name[len(place) :].replace("/", os.sep) if os.path.isdir(origin) else origin
            return None

        slashed = {place: origin.replace(os.sep, "/") for place, origin in origins.items()}
        found = citations.check(text, files | copies, roots, opener, origins=slashed, search_seconds=_SEARCH_SECONDS)
        return CITATIONS.validate_python([each | {"host_path": host_path(each.get("file", ""))} for each in found])
