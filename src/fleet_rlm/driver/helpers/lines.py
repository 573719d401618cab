"""What a line is: as for `grep -n`, all up to an LF. Only in a text with no LF at all does a CR end one."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

FALSE_ENDS = r"has \r or the like inside lines: number them with search_files or read_file(path).split('\n') only"
_BLOCK_BYTES = 2**13


def _has_only_crs(path: str | os.PathLike[str]) -> bool:
    if not os.path.isfile(path):  # A pipe can be read only once.
        return False
    has_cr = False
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            if b"\n" in block:
                return False
            has_cr = has_cr or b"\r" in block
    return has_cr


def open_lines(path: str | os.PathLike[str], encoding: str = "utf-8-sig", errors: str = "replace") -> IO[str]:
    """Its lines end in LF or CRLF."""
    return open(path, encoding=encoding, errors=errors, newline=None if _has_only_crs(path) else "\n")


def has_false_ends(text: str) -> bool:
    """Whether `splitlines` finds more lines than there are in `text`, which has LFs."""
    return any(sign in text for sign in "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029")


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
