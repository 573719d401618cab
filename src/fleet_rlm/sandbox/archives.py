"""Files on their way into and out of a sandbox, as tar streams that are never held in memory."""

import errno
import functools
import logging
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from fleet_rlm.errors import SandboxError, WorkspaceError
from fleet_rlm.hosts import NewFiles, is_executable, link_target
from fleet_rlm.stored import remove_abandoned_drafts, replacing

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2**20
_MAX_HEADER_BYTES = 2**16
_LONG_HEADERS = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)

Entry = tuple[Path, str]
"""A path on the host, and its name in the archive."""
OnUnreadable = Callable[[Entry, OSError], object]


def is_private(name: str) -> bool:
    """Whether a file or folder of this name stays at home, whatever git says."""
    return name.lower() == ".git" or name.lower().startswith(".env")


def everything_in(folder: Path, leave_out: Callable[[str], bool] = lambda name: False) -> Iterator[Entry]:
    """A folder that cannot be read is an error, or it would be copied as an empty one."""
    folders = [(folder, "")] if folder.is_dir() else []
    for parent, start in folders:
        for path in parent.iterdir():
            if leave_out(path.name):
                continue
            yield path, start + path.name
            if stat.S_ISDIR(path.lstat().st_mode):
                folders.append((path, f"{start}{path.name}/"))


def tar_stream(entries: Iterable[Entry], on_unreadable: OnUnreadable | None = None) -> Iterator[bytes]:
    """Links are kept as links. A file that grows meanwhile, such as a log, is sent as it was."""
    for path, name in entries:
        member = tarfile.TarInfo(name)
        try:
            file = _describe(path, member)
        except OSError as error:
            if on_unreadable is None:
                raise
            on_unreadable((path, name), error)
            continue
        if file is None:
            yield member.tobuf()
            continue
        with file:
            yield member.tobuf()
            for start in range(0, member.size, _CHUNK_BYTES):
                wanted = min(_CHUNK_BYTES, member.size - start)
                if len(chunk := file.read(wanted)) < wanted:
                    raise WorkspaceError(f"{path} shrank while it was being sent. Try again.")
                yield chunk
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _describe(path: Path, member: tarfile.TarInfo) -> IO[bytes] | None:
    status = path.lstat()
    member.mode = 0o755 if is_executable(status.st_mode) or stat.S_ISDIR(status.st_mode) else 0o644
    if stat.S_ISLNK(status.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, link_target(path)
    elif stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
    elif stat.S_ISREG(status.st_mode):
        member.size = status.st_size
        return path.open("rb")
    else:
        raise OSError(0, "It is not a regular file", str(path))
    return None


class _BoundedMember(tarfile.TarInfo):
    """tarfile reads a header of any size into memory, and a negative size sends it round in circles."""

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:  # tarfile's hook for subclasses
        if self.type in _LONG_HEADERS and not 0 <= self.size <= _MAX_HEADER_BYTES:
            raise ValueError(f"it has a header of {self.size:,} bytes")
        member: tarfile.TarInfo = super()._proc_member(tar)  # type: ignore[misc]
        if tar.offset <= self.offset:
            raise ValueError("a member has a negative size")
        return member


def unpack_safely(archive: IO[bytes], target: Path, room: tuple[int, int] | None = None) -> tuple[int, int]:
    """Unpack a sandbox's archive, whose root is `.`: only files and folders, and only at or beneath `target`.

    Returns how many bytes and entries it has. `room` is the most of each.
    """
    size = entries = 0
    target = target.resolve()
    tidy_once, new_files = functools.cache(remove_abandoned_drafts), NewFiles()
    try:
        with tarfile.open(fileobj=archive, mode="r:", tarinfo=_BoundedMember) as tar:
            for member in tar:
                size, entries = size + max(member.size, 0), entries + 1
                if room and (size > room[0] or entries > room[1]):
                    raise SandboxError(f"The sandbox's archive has more than {room[0]:,} bytes or {room[1]:,} files.")
                name = PurePosixPath(member.name)
                path = target.joinpath(*name.parts)
                leads_out = name.is_absolute() or ".." in name.parts
                if not leads_out and (why := new_files.why_not(target, "/".join(name.parts))):
                    logger.warning("%r was not downloaded: %s.", member.name, why)
                    continue
                if leads_out or path.resolve() != path:
                    raise SandboxError(f"The sandbox's archive would write outside {target}: {member.name!r:.200}")
                if ".git" in map(str.lower, name.parts):
                    # Its settings and hooks would run the sandbox's commands at the user's next `git status`.
                    if name.name.lower() == ".git":
                        logger.warning("%r was not downloaded: git would run what it says.", member.name)
                elif member.isdir():
                    path.mkdir(parents=True, exist_ok=True)
                elif member.isreg() and not member.issparse() and (content := tar.extractfile(member)):
                    _write(content, path, executable=bool(member.mode & stat.S_IXUSR))
                    tidy_once(path.parent)
                else:
                    logger.warning("%r was not downloaded: it is a link or a special file.", member.name)
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise SandboxError(f"The sandbox's archive is damaged: {error}") from error
    return size, entries


def _write(content: IO[bytes], path: Path, *, executable: bool) -> None:
    """A download that fails leaves the earlier file as it was."""
    if path.exists() and not path.is_file():  # Replacing would destroy a pipe, or a device such as /dev/null.
        raise FileExistsError(errno.EEXIST, "It exists, and is not a regular file", str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, 0o777 if executable else 0o666) as file:
        shutil.copyfileobj(content, file)
