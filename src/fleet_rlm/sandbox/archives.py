"""Files on their way into a sandbox, as one tar stream that is never held in memory or on disk."""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

_CHUNK_BYTES = 2**20


def everything_in(folder: Path) -> Iterator[tuple[Path, str]]:
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            path = Path(parent, name)
            yield path, path.relative_to(folder).as_posix()


def tar_stream(entries: Iterable[tuple[Path, str]]) -> Iterator[bytes]:
    """Each entry is a path and its name in the archive. Links are kept as links."""
    for path, name in entries:
        status = path.lstat()
        member = tarfile.TarInfo(name)
        member.mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
        if stat.S_ISLNK(status.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
        elif stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
        else:
            member.size = status.st_size
        yield member.tobuf()
        if member.size:
            with path.open("rb") as file:
                yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
