"""The files of a sandbox's workspace or volume, from the host."""

import logging
import os
from codecs import BOM_UTF8
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.sandbox.archives import everything_in, tar_stream, unpack_safely
from fleet_rlm.sandbox.driver import Driver
from fleet_rlm.threads import async_twin

logger = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class FileEntry:
    """One file, folder or link of a listing."""

    path: str
    kind: Literal["file", "folder", "link"]
    size_bytes: int


@dataclass(frozen=True)
class FileTree:
    """A listing of a folder and those below it, sorted by path."""

    entries: list[FileEntry]
    truncated: bool
    """Whether `max_depth` or `max_entries` left anything out."""


@dataclass(frozen=True)
class FileHead:
    """The start of a file, and the size of all of it."""

    content: bytes
    size_bytes: int

    @property
    def truncated(self) -> bool:
        """Whether the file goes on after `content`."""
        return len(self.content) < self.size_bytes


class Files:
    """Relative paths start at the root. Failures are the `OSError`s that a local file would give."""

    def __init__(self, driver: Driver, place: Literal["workspace", "volume"]) -> None:
        self.driver = driver
        self._place = place

    def read_file(self, path: str, encoding: str = "utf-8-sig") -> str:
        """A whole file, as text. By default it is UTF-8, and a byte-order mark is left out."""
        try:
            return self.read_bytes(path).decode(encoding)
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not {encoding} text. Pass its encoding, or use read_bytes.") from None

    def read_bytes(self, path: str) -> bytes:
        """A whole file, of at most `Limits.value_bytes`."""
        head = self.read_head(path)
        if head.size_bytes > (limit := self.driver.limits.value_bytes):
            raise SandboxError(f"{path} is larger than {limit:,} bytes (Limits.value_bytes). Use download.")
        return self.read_head(path, limit).content if head.truncated else head.content

    def read_head(self, path: str, max_bytes: int = 2**20) -> FileHead:
        """The start of a file, and its whole size."""
        _check_not_negative(max_bytes=max_bytes)
        return FileHead(*self._read(path, max_bytes))

    def write_file(self, path: str, content: str | bytes) -> None:
        """Write a whole file, making its folders. Text keeps the file's byte-order mark, which `read_file` hides."""
        if not isinstance(content, str | bytes | bytearray):  # An object store would empty the file before it failed.
            raise TypeError(f"content must be str or bytes, not {type(content).__name__}.")
        if isinstance(content, str):
            content = content.encode()
            with suppress(OSError):
                if self.read_head(path, len(BOM_UTF8)).content == BOM_UTF8:
                    content = BOM_UTF8 + content.removeprefix(BOM_UTF8)
        self._job("write", path, content=content)

    def list_files(self, path: str = ".") -> list[FileEntry]:
        """All that is directly in a folder."""
        return self.tree(path, max_depth=1, max_entries=2**31).entries

    def tree(self, path: str = ".", max_depth: int = 8, max_entries: int = 2000) -> FileTree:
        """All that is in a folder and below it, within these bounds."""
        _check_not_negative(max_depth=max_depth, max_entries=max_entries)
        match self._job("tree", path, max_depth=max_depth, max_entries=max_entries):
            case list(entries), bool(truncated):
                return FileTree(sorted(map(_entry, entries), key=lambda entry: entry.path.split("/")), truncated)
        raise _malformed()

    def remove(self, path: str, *, recursive: bool = False) -> None:
        """Delete a file. With `recursive`, a folder and all that it holds."""
        self._job("remove", path, recursive=recursive)

    def upload(self, local_path: StrPath, path: str) -> None:
        """Copy a file, or a folder with all that it holds, to `path`. A volume gets no links, with a warning."""
        source = Path(local_path).expanduser().resolve(strict=True)
        entries = [(source, ".")]
        for inside, name in everything_in(source):
            if self._place == "volume" and inside.is_symlink():  # An object store would stop half way.
                logger.warning("%s was left out: a volume holds no links.", inside)
            else:
                entries.append((inside, name))
        self._job("unpack", path, archive=self.driver.transfer.put(tar_stream(entries)))

    def download(self, path: str, local_path: StrPath) -> None:
        """Copy a file or a folder to `local_path`. Links and `.git` are left out, with a warning."""
        with self.driver.transfer.take(self._job("export", path), self.driver.limits.download_bytes) as archive:
            unpack_safely(archive, Path(local_path).expanduser())

    aread_file = async_twin(read_file)
    aread_bytes = async_twin(read_bytes)
    aread_head = async_twin(read_head)
    awrite_file = async_twin(write_file)
    alist_files = async_twin(list_files)
    atree = async_twin(tree)
    aremove = async_twin(remove)
    aupload = async_twin(upload)
    adownload = async_twin(download)

    def _read(self, path: str, max_bytes: int, start: int = 0) -> tuple[bytes, int]:
        """A part of a file, and its whole size. A sandbox that an earlier release started knows no `start`."""
        match self._job("read", path, max_bytes=max_bytes, **{"start": start} if start else {}):
            case bytes(content), int(size):
                return content[:max_bytes], size
        raise _malformed()

    def _job(self, name: str, path: str, **arguments: Any) -> Any:
        return self.driver.job(name, place=self._place, path=os.fspath(path), **arguments)


def _check_not_negative(**limits: int) -> None:
    for name, limit in limits.items():
        if limit < 0:
            raise ConfigurationError(f"{name} must not be negative, but is {limit}.")


def _entry(row: object) -> FileEntry:
    match row:
        case str(path), "file" | "folder" | "link" as kind, int(size):
            return FileEntry(path, kind, size)
    raise _malformed()


def _malformed() -> SandboxError:
    return SandboxError("The sandbox's reply about a file is malformed.")
