"""What a line is: as for `grep -n`, all up to an LF. Only in a text with no LF at all does a CR end one."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

FALSE_ENDS = r"has \r or the like inside lines: number them with search_files or read_file(path).split('\n') only"
_BLOCK_BYTES = 2**13


def line_end(path: str | os.PathLike[str]) -> str:
    if not os.path.isfile(path):  # A pipe can be read only once.
        return "\n"
    has_cr = False
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            if b"\n" in block:
                return "\n"
            has_cr = has_cr or b"\r" in block
    return "\r" if has_cr else "\n"


def open_lines(path: str | os.PathLike[str], encoding: str = "utf-8-sig", errors: str = "replace") -> IO[str]:
    """Its lines end in LF or CRLF."""
    return open(path, encoding=encoding, errors=errors, newline="\n" if line_end(path) == "\n" else None)


def has_false_ends(text: str) -> bool:
    """Whether `splitlines` finds more lines than there are in `text`, which has LFs."""
    return any(sign in text for sign in "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029")


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def with_ends_of(original: str, text: str) -> str:
    """`text`, which has LFs, with each line ending as it does in `original`, or as the one that it replaces."""
    from difflib import SequenceMatcher

    if "\n" not in original and "\r" in original:
        return text.replace("\n", "\r")
    ends = ["\r\n" if line.endswith("\r") else "\n" for line in original.split("\n")[:-1]]
    if len(set(ends)) < 2:
        return text.replace("\n", ends[0]) if ends else text
    old, (*new, unended) = with_lf(original).split("\n")[:-1], text.split("\n")
    # Matching is slow, so it gets only what lies between the first change and the last.
    head = _alike_at_start(old, new)
    tail = _alike_at_start(old[head:][::-1], new[head:][::-1])
    changes = SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail]).get_opcodes()
    kept = ends[:head]
    for _, start, stop, new_start, new_stop in changes:
        kept += [ends[max(0, head + min(start + step, stop - 1))] for step in range(new_stop - new_start)]
    kept += ends[len(ends) - tail :]
    return "".join(line + end for line, end in zip(new, kept, strict=True)) + unended


def _alike_at_start(old: list[str], new: list[str]) -> int:
    shorter = min(len(old), len(new))
    return next((at for at in range(shorter) if old[at] != new[at]), shorter)
