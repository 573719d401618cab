"""Where Windows and macOS differ from Linux as the host: names of files, their modes, and processes."""

import ntpath
import os
import re
import shutil
import stat
import sys
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import IO

IS_WINDOWS = sys.platform == "win32"

# A colon names a drive or a file's hidden stream, and a last dot or space is dropped.
_FORBIDDEN_BY_WINDOWS = re.compile(
    r'[\x00-\x1f<>:"|?*\\]|[. ](?=/|\Z)'
    r"|(?<![^/])(?:CON|PRN|AUX|NUL|CON(?:IN|OUT)\$|(?:COM|LPT)[1-9¹²³])(?= *(?:[./]|\Z))",
    re.IGNORECASE,
)
_ILLEGIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SHARE_OR_DEVICE = re.compile(r"[\\/](?:[\\/]|\?\?)")


def absolute(path: str | os.PathLike[str]) -> str:
    """A path as the user typed it, in a form that means the same in any working directory. Links are not followed."""
    return os.path.abspath(os.path.expanduser(path))


def is_foreign_share(path: str, roots: Iterable[Path]) -> bool:
    """Whether it names a share or device outside the roots. Ask first: to resolve one, Windows logs in to its host."""
    if not (IS_WINDOWS and _SHARE_OR_DEVICE.match(path)):
        return False
    return not any(map(PureWindowsPath(ntpath.normpath(path)).is_relative_to, map(str, roots)))


def real_path_in(folder: Path, name: str) -> Path:
    """The real path of a name that anyone may have given. Raises `PermissionError` if it leads out of the folder."""
    if is_foreign_share(name, ()) or not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
        raise PermissionError(f"{name} is outside its folder.")
    return path


def is_legible(name: str) -> bool:
    """Whether it has nothing that controls a terminal, breaks the line or reorders it.

    `isprintable` also refuses what ordinary names have: the narrow space in macOS's times, and the joiners of Persian.
    """
    return not _ILLEGIBLE.search(name)


def is_forbidden(name: str) -> bool:
    """Whether this system has no file of this relative name, which has slashes."""
    return allowed_name(name) != name


def allowed_name(name: str) -> str:
    """With `_` for what this system forbids in it."""
    return _FORBIDDEN_BY_WINDOWS.sub("_", name) if IS_WINDOWS else name


class NewFiles:
    """Files that a sandbox or an archive names. On macOS and Windows, two of their names can be one file."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}

    def why_not(self, folder: Path, name: str) -> str | None:
        """Why no file may be written under this relative name."""
        if is_forbidden(name):
            return "Windows forbids its name"
        path = os.path.join(folder, name)
        first = self._first.setdefault(unicodedata.normalize("NFD", path).casefold(), path)
        with suppress(OSError):
            if first != path and os.path.samefile(first, path):
                return "this system takes its name for that of another file"
        return None


def is_executable(mode: int) -> bool:
    """Windows has no such bit. Python makes one up from the suffix, so it would change with the file's name."""
    return bool(mode & stat.S_IXUSR) and not IS_WINDOWS


def is_junction(path: Path) -> bool:
    """Whether it is Windows' other kind of link, which passes for a folder."""
    if sys.platform == "win32":
        return path.lstat().st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT
    return False


def link_target(link: Path) -> str:
    """With slashes, as a sandbox spells it."""
    return os.readlink(link).replace(os.sep, "/")


def link_or_copy(source: str, path: Path) -> None:
    """Windows lets few users make a link. There a folder gets a junction, and a file is copied."""
    try:
        path.symlink_to(source)
    except OSError:
        if sys.platform == "win32":
            import _winapi

            (_winapi.CreateJunction if os.path.isdir(source) else shutil.copyfile)(source, str(path))
        else:
            raise


def remove_folder(folder: str | Path) -> None:
    """As much of it as can be removed. It takes passes, as the children of a git that was stopped go on writing."""
    for _ in range(5):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        if IS_WINDOWS:  # It keeps read-only files, such as git's.
            _make_files_writable(Path(folder))


def _make_files_writable(folder: Path) -> None:
    for path in folder.rglob("*"):
        with suppress(OSError):
            if path.is_file() and not path.is_symlink():
                path.chmod(stat.S_IWRITE)


def open_temporary(path: Path) -> IO[bytes]:
    """A file whose folder is about to be removed. Windows cannot delete an open one, so there it moves out."""
    if sys.platform == "win32":
        moved = path.rename(f"{path.parent}.{path.name}")
        return open(moved, "rb", opener=lambda name, flags: os.open(name, flags | os.O_TEMPORARY))
    return path.open("rb")


def has_ended(pid: int) -> bool:
    """Whether the process is known to be gone."""
    if sys.platform == "win32":  # There, signal 0 is Ctrl-C.
        import _winapi

        try:
            process = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        except OSError as error:
            return not isinstance(error, PermissionError)
        try:
            return _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_OBJECT_0
        finally:
            _winapi.CloseHandle(process)
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
