"""What a file's text is, however it is compressed or encoded, and what a line is.

As for `grep -n`, a line is all up to an LF. Only in a text with no LF at all does a CR end one.
"""

from __future__ import annotations

import io
import os
from contextlib import suppress

from ..folders import STARTED_WITH
from .copies import is_text_copy
from .formats import BadFile, compression_of, encoding_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

FALSE_ENDS = r"has \r or the like inside lines: number them with search_files or read_file(path).split('\n') only"
ENCODING_VARIABLE = "FLEET_RLM_ENCODING"
_BLOCK_BYTES = 2**13


def declared_encoding(path: str | os.PathLike[str]) -> str | None:
    """In a sandbox, what the user said that their files are in. Those that were made here are UTF-8."""
    if not (encoding := STARTED_WITH.get(ENCODING_VARIABLE)):
        return None
    real = os.path.realpath(path)
    return encoding if is_context(real) and not is_text_copy(real) else None


def is_context(path: str) -> bool:
    """Whether it lies among the user's own files. The workspace does when a link there leads to it."""
    root = os.path.realpath(STARTED_WITH.get("FLEET_RLM_ROOT", ""))
    context, workspace, real = f"{root}/context", f"{root}/workspace", os.path.realpath(path)
    if real.startswith(workspace + "/") and os.path.isdir(context):
        return any(os.path.realpath(f"{context}/{name}") == workspace for name in os.listdir(context))
    return real.startswith(context + "/")


def is_plain(path: str | os.PathLike[str], encoding: str | None = None) -> bool:
    """Whether the bytes on disk are the text, as UTF-8. They may yet be binary, or start with UTF-8's own mark."""
    if not os.path.isfile(path):  # A pipe can be read only once.
        return True
    with open(path, "rb", buffering=0) as file:
        head = file.read(10)
    return not compression_of(head) and encoding_of(head, encoding or declared_encoding(path)) == "utf-8"


def open_utf8(path: str | os.PathLike[str], encoding: str | None = None) -> IO[bytes]:
    """Any file's text, as UTF-8. Use it in a `with`: if reading ended at a fault, closing raises `BadFile`."""
    if is_plain(path, encoding):
        return open(path, "rb")
    from .unpacking import Utf8Stream

    return io.BufferedReader(Utf8Stream(os.fspath(path), encoding or declared_encoding(path)))


def head_of(path: str | os.PathLike[str], size: int = 1024, encoding: str | None = None) -> bytes:
    """The start of what `open_utf8` gives, or as much as there is before a fault."""
    head = b""
    with suppress(BadFile), open_utf8(path, encoding) as file:
        head = file.read(size)
    return head


def text_size(path: str | os.PathLike[str]) -> int:
    """How many bytes `open_utf8` gives."""
    if is_plain(path):
        return os.path.getsize(path)
    with open_utf8(path) as file:
        return sum(map(len, iter(lambda: file.read(_BLOCK_BYTES), b"")))


def _has_only_crs(path: str | os.PathLike[str], encoding: str | None) -> bool:
    if not os.path.isfile(path):
        return False
    has_cr = False
    with suppress(BadFile), open_utf8(path, encoding) as file:  # The reader will come to a fault.
        while block := file.read(_BLOCK_BYTES):
            if b"\n" in block:
                has_cr = False
                break
            has_cr = has_cr or b"\r" in block
    return has_cr


def open_lines(
    path: str | os.PathLike[str], utf8: str = "utf-8-sig", errors: str = "replace", *, encoding: str | None = None
) -> IO[str]:
    """`open_utf8` as text, whose lines end in LF or CRLF. With "utf-8" for `utf8`, a byte-order mark stays."""
    newline = None if _has_only_crs(path, encoding) else "\n"
    return io.TextIOWrapper(open_utf8(path, encoding), utf8, errors, newline)


def count_lfs(data: bytes) -> int:
    return len(data) - len(data.replace(b"\n", b""))  # It leaps to each, so it is four times as fast as `count`.


def has_false_ends(text: str) -> bool:
    """Whether `splitlines` finds more lines than there are in `text`, which has LFs."""
    return any(sign in text for sign in "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029")


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
