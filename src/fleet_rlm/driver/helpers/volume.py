"""The volume: storage that outlives the sandbox."""

from __future__ import annotations

import os

from ..folders import STARTED_WITH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

FOLDERS = ("memory", "artifacts", "buffers", "meta")


def save_to_volume(path: str, content: str | bytes) -> str:
    """Write a whole file under MEMORY_ROOT, where it outlives this sandbox, and return its full path."""
    if not isinstance(content, str | bytes | bytearray):
        raise TypeError(f"content must be str or bytes, not {type(content).__name__}; use json.dumps for data")
    target = resolve(path)
    write_whole(target, [content.encode() if isinstance(content, str) else bytes(content)])
    return target


def load_from_volume(path: str, *, binary: bool = False) -> str | bytes:
    """Return the text, or the bytes, of a file under MEMORY_ROOT."""
    with open(resolve(path), "rb") as file:
        data = file.read()
    try:
        return data if binary else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Pass binary=True for its bytes.") from None


def resolve(path: str, *, follow: bool = True) -> str:
    """The real place of a path on the volume. Neither `..` nor a link leads out of it."""
    if not STARTED_WITH.get("FLEET_RLM_VOLUME"):
        raise RuntimeError("This sandbox has no volume. Pass volume_name= to the interpreter.")
    root = os.path.realpath(STARTED_WITH["FLEET_RLM_VOLUME"])
    joined = os.path.join(root, path)
    parent, name = os.path.split(joined.rstrip("/"))
    real = os.path.realpath(joined) if follow or name in (".", "..") else os.path.join(os.path.realpath(parent), name)
    if os.path.commonpath([root, real]) != root:
        raise PermissionError(13, "The path leads out of the volume", path)
    return real


def write_whole(path: str, chunks: Iterable[bytes], mode: int = 0o644) -> None:
    """Readers see the old content or the new. An object store has no rename, but shows a file only once it closes."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    if STARTED_WITH.get("FLEET_RLM_VOLUME_KIND") == "objects" and path.startswith(resolve("") + "/"):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.writelines(chunks)
        return
    staged = os.path.join(folder, f".writing-{os.urandom(8).hex()}")
    nameless = _open_nameless(folder, mode)
    try:
        with open(nameless or os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(chunks)
            if nameless:
                file.flush()
                # The path is absolute, so the descriptor only selects `linkat`, which follows the link.
                os.link(f"/proc/self/fd/{nameless}", staged, src_dir_fd=nameless)
        os.replace(staged, path)
    except BaseException:
        if os.path.exists(staged):
            os.unlink(staged)
        raise


def _open_nameless(folder: str, mode: int) -> int | None:
    """A file that vanishes if its writer is killed, on the file systems that have those."""
    try:
        return os.open(folder, os.O_WRONLY | os.O_TMPFILE, mode)
    except (OSError, AttributeError):
        return None
