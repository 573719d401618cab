"""Unpacking the zips and tars that are named as inputs, on the host and within limits, to be read like folders."""

import copy
import errno
import io
import itertools
import logging
import lzma
import os
import re
import shutil
import stat
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

from fleet_rlm.driver.helpers.copies import ARCHIVES, UNPACKED
from fleet_rlm.driver.helpers.formats import compression_of
from fleet_rlm.driver.helpers.unpacking import decompressed
from fleet_rlm.errors import WorkspaceError
from fleet_rlm.hosts import NewFiles
from fleet_rlm.sandbox.archives import (
    _LONG_HEADERS,
    _MAX_HEADER_BYTES,
    Entry,
    _BoundedMember,
    everything_in,
    is_private,
)
from fleet_rlm.stored import temporary_folder

logger = logging.getLogger(__name__)

MAX_BYTES = 32 * 2**30
MAX_ENTRIES = 100_000
MAX_NESTING = 5
FREE_BYTES = 2**29
MAX_RATIO = 200
"""Beyond `FREE_BYTES`, the bytes that may come out for each that has been read."""
_MAX_FOLDER_DEPTH = 100
_ENTRIES_BEFORE_COUNTING = 5000
_ZIP_INDEX_BYTES = 24 * 2**20
_TAR_HEADER_BYTES = 2**20
_CHUNK_BYTES = 2**18
_BAD_NAME = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL)
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, RuntimeError)

_Member = tuple[str, int, Iterable[bytes] | None]
"""Its name, its mode, and the content of a file."""
_in_use: "weakref.WeakValueDictionary[tuple[object, ...], Unpacked]" = weakref.WeakValueDictionary()


class _TooMuch(Exception):
    pass


class _Unreadable(Exception):
    pass


class Unpacked:
    """An archive's files. They are on the host for as long as this object is held, and no longer.

    An encrypted or damaged one has none. Its `notes` are then a file in place of its folder, which says why.
    """

    def __init__(self, archive: Path, name: str) -> None:
        folder, remove = temporary_folder(self, "fleet-rlm-unpacked-")
        folder = self._folder = folder.resolve()
        self._name = f"{UNPACKED}{name}"
        self.notes: list[Entry] = []
        try:
            with _Rationed(archive) as file:
                _Unpacker(file).unpack(file, name, folder, 1)
        except _Unreadable as error:
            shutil.rmtree(folder)
            folder.mkdir(0o700)
            (note := folder / "note").write_text(str(error), "utf-8", "replace")
            self.notes = [(note, self._name)]
            logger.warning("%s is sent as it is, and its files are not searched or cited: %s.", name, str(error))
        except BaseException as error:
            remove()
            if not isinstance(error, _TooMuch | OSError):
                raise
            advice = "Unpack it yourself if you trust it, and name the folder; in a folder, an archive is sent as it is"
            raise WorkspaceError(f"{name} cannot be unpacked: {error}. {advice}.") from None

    def __iter__(self) -> Iterator[Entry]:
        if self.notes:
            return
        yield self._folder, self._name
        yield from ((path, f"{self._name}/{name}") for path, name in everything_in(self._folder))


def unpack_archives(roots: Iterable[Entry]) -> list[Unpacked]:
    """Those of the roots that are archives. One that is held elsewhere, and unchanged, is not unpacked again."""
    found = []
    for path, name in roots:
        if name.lower().endswith(ARCHIVES) and path.is_file():
            status = path.stat()
            key = os.getpid(), path, name, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            found.append(_in_use.get(key) or _in_use.setdefault(key, Unpacked(path, name)))
    return found


def _blocks(file: IO[bytes], size: int = _CHUNK_BYTES) -> Iterator[bytes]:
    return iter(lambda: file.read(size), b"")


def _tar_content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    if content := archive.extractfile(member):
        yield from _blocks(content)


class _Rationed(io.BufferedReader):
    """zipfile reads its whole index at once, and makes an object of each line."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))

    def read(self, size: int | None = -1) -> bytes:
        if size and size > _ZIP_INDEX_BYTES:
            raise _TooMuch(f"its list of entries is over {_ZIP_INDEX_BYTES >> 20} MiB")
        return super().read(size)


class _TarMember(_BoundedMember):
    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in _LONG_HEADERS and self.size > _MAX_HEADER_BYTES:  # A bomb, and not mere damage.
            raise _TooMuch(f"it has a header of {self.size:,} bytes")
        return super()._proc_member(tar)


class _TarStream:
    """What tarfile reads, forwards only. It would hold a header of any length in memory."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._position = blocks, 0
        self.limit, self.last, self.unread = _TAR_HEADER_BYTES, b"", bytearray()

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.limit - self._position:
            raise ValueError("a header is too long")
        while len(self.unread) < size and (block := next(self._blocks, None)) is not None:
            self.unread += block
        self.last = bytes(self.unread[:size])
        del self.unread[:size]
        self._position += len(self.last)
        return self.last

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while position != self._position and self.read(min(position - self._position, _CHUNK_BYTES)):
            pass


class _Unpacker:
    """One named archive and those inside it share the limits, which hold for what really comes out."""

    def __init__(self, outermost: IO[bytes]) -> None:
        self._outermost, self._size = outermost, os.fstat(outermost.fileno()).st_size
        self._bytes = self._entries = 0
        self._new_files = NewFiles()

    def unpack(self, file: _Rationed, name: str, folder: Path, nesting: int) -> None:
        if nesting > MAX_NESTING:
            raise _TooMuch(f"it has archives more than {MAX_NESTING} deep")
        left_out: dict[str, list[str]] = {}
        is_zip = name.lower().endswith(".zip")
        try:
            with closing(self._zip_members(file) if is_zip else self._tar_members(file)) as members:
                for done, (member, mode, content) in enumerate(members):
                    if done == _ENTRIES_BEFORE_COUNTING and not is_zip:
                        self._count_ahead(Path(file.name), done)
                    self._count_entry()
                    if why := self._place(member, mode, content, folder, name, nesting):
                        left_out.setdefault(why, []).append(f"{member!r:.200}")
        except (*_DAMAGE, OSError, OverflowError, MemoryError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # The disk's fault.
                raise
            detail = getattr(error, "strerror", None) or str(error)
            raise _Unreadable(f"it is damaged, or of a kind that cannot be read ({detail:.200})") from None
        for why, names in left_out.items():
            more = f" and {len(names) - 3:,} more" * (len(names) > 3)
            logger.warning("Of %s, %s were left out: %s%s.", name, why, ", ".join(names[:3]), more)

    def _count_ahead(self, tar: Path, done: int) -> None:
        """A tar has no index, and reading its headers is much faster than making its files."""
        with _Rationed(tar) as file:
            counter = _Unpacker(file)
            counter._entries = self._entries - done
            for _ in counter._tar_members(file):
                counter._entries += 1

    def _place(
        self, member: str, mode: int, content: Iterable[bytes] | None, folder: Path, archive: str, nesting: int
    ) -> str | None:
        """Returns what kind of entry it is, if it is left out and the user should know."""
        without_drive = re.sub(r"\A[A-Za-z]:/", "", member.replace("\\", "/"))
        parts = [part for part in without_drive.split("/") if part not in ("", ".")]
        if ".." in parts:
            return "names that lead out of it"
        if not parts or any(is_private(part) or part == "__MACOSX" or part.startswith("._") for part in parts):
            return None
        if content is None and not stat.S_ISDIR(mode):
            return "links, and special or sparse files"
        path = folder.joinpath(*parts)
        try:
            if len(parts) > _MAX_FOLDER_DEPTH or self._new_files.why_not(folder, "/".join(parts)):
                raise ValueError
            self._make_folder(path if content is None else path.parent)
            if content is None:
                return None
            file = path.open("wb")
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno not in _BAD_NAME:
                raise
            return "names that clash or that no file can have"
        with file:
            file.writelines(content)
        if mode & stat.S_IXUSR:
            path.chmod(0o700)
        if path.name.lower().endswith(ARCHIVES):
            self._unpack_in_place(path, "/".join([archive, *parts]), nesting + 1)
        return None

    def _make_folder(self, path: Path) -> None:
        if not path.is_dir():
            self._make_folder(path.parent)
            self._count_entry()
            path.mkdir()

    def _unpack_in_place(self, path: Path, name: str, nesting: int) -> None:
        """One that is unreadable should not cost the user the rest of the bundle."""
        folder = Path(tempfile.mkdtemp(dir=path.parent))
        try:
            with _Rationed(path) as file:
                self.unpack(file, name, folder, nesting)
        except _Unreadable as error:
            shutil.rmtree(folder)
            logger.warning("%r was not unpacked: %s.", name, str(error))
        else:
            path.unlink()
            folder.rename(path)

    def _zip_members(self, file: _Rationed) -> Generator[_Member, None, None]:
        with zipfile.ZipFile(file) as archive:
            members = sorted(archive.infolist(), key=lambda member: member.header_offset)
            self._expect(sum(member.file_size for member in members), len(members))
            if any(member.flag_bits & 1 for member in members):
                raise _Unreadable("it is encrypted")
            for member in members:
                name, mode = member.filename, member.external_attr >> 16
                if not member.flag_bits & 0x800:  # macOS and Linux write UTF-8 without saying so.
                    with suppress(UnicodeError):
                        name = name.encode("cp437").decode()
                if name.endswith(("/", "\\")):
                    mode = stat.S_IFDIR
                is_file = stat.S_IFMT(mode) in (0, stat.S_IFREG, stat.S_IFIFO)  # `zip` records a pipe that it read.
                yield name, mode, self._zip_content(archive, member) if is_file else None

    def _zip_content(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
        """zipfile inflates only deflate in bounded steps. 4 KiB of LZMA are at most 30 MB, but of bzip2 gigabytes."""
        size = 4096 if member.compress_type == zipfile.ZIP_LZMA else _CHUNK_BYTES
        if is_bzip2 := member.compress_type == zipfile.ZIP_BZIP2:
            member = copy.copy(member)
            member.compress_type, member.file_size = zipfile.ZIP_STORED, member.compress_size
            del member.CRC  # bzip2 has its own.
        with archive.open(member) as content:
            yield from self._counted(decompressed(content, "bzip2") if is_bzip2 else _blocks(content, size))

    def _tar_members(self, file: _Rationed) -> Generator[_Member, None, None]:
        compression = compression_of(file.peek())
        blocks = self._counted(decompressed(file, compression) if compression else _blocks(file))
        stream: Any = _TarStream(blocks)
        with tarfile.TarFile(fileobj=stream, tarinfo=_TarMember) as archive:
            while member := archive.next():
                stream.limit = archive.offset + _TAR_HEADER_BYTES
                self._expect(archive.offset - member.offset_data - len(stream.unread), 1)
                # A sparse file, such as /var/log/lastlog, may stand for terabytes of zeros.
                is_file = member.isreg() and not member.issparse()
                mode = stat.S_IFDIR if member.isdir() else member.mode & 0o777
                yield member.name, mode, _tar_content(archive, member) if is_file else None
                archive.members.clear()  # type: ignore[attr-defined]
                archive.pax_headers = {}
        # tarfile takes a bad header for the end. And a checksum of the compression is seen only at the very end.
        if len(stream.last) < tarfile.BLOCKSIZE or any(stream.last):
            raise ValueError("it breaks off")
        if any(rest.count(0) < len(rest) for rest in itertools.chain([stream.unread], blocks)):
            raise ValueError("there is more after its end")

    def _expect(self, size: int, entries: int) -> None:
        """What the headers admit to is refused at once."""
        self._check(self._bytes + size, self._entries + entries, self._size)

    def _counted(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._bytes += len(block)
            self._check(self._bytes, self._entries, self._outermost.tell())
            yield block

    def _count_entry(self) -> None:
        self._entries += 1
        self._expect(0, 0)

    def _check(self, size: int, entries: int, packed: int) -> None:
        if entries > MAX_ENTRIES:
            raise _TooMuch(f"it has more than {MAX_ENTRIES:,} files and folders")
        if size > MAX_BYTES:
            raise _TooMuch(f"it holds more than {MAX_BYTES >> 30} GiB")
        if size > FREE_BYTES + MAX_RATIO * packed:
            raise _TooMuch(f"it grows to more than {MAX_RATIO} times its size, as a decompression bomb does")
