"""One pass over an input, for skills: is it the same as another, what does it look like, and which words are in it?"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress

from .folders import files_under
from .helpers.formats import BadFile
from .helpers.lines import is_plain, open_utf8

_BLOCK_BYTES = 2**16
_OVERLAP_BYTES = 400
_SAMPLE_BYTES = 16_384
_SAMPLED_FILES = 8
_MARKS = {"BOM": b"\xef\xbb\xbf", "CRLF": b"\r\n"}


def survey(paths: list[str], words: list[str]) -> dict[str, object]:
    """The digest is of content alone, so a renamed copy is the same input."""
    files = [file for path in paths for file in files_under(path)]
    files = sorted(file for file in files if os.path.isfile(file) and "/__pycache__/" not in file)
    missing = {word.encode() for word in words}
    digests, sizes = [], dict.fromkeys(files, 0)
    for file in files:
        digest, overlap = hashlib.sha256(), b""
        with suppress(BadFile), open_utf8(file) as stream:
            while block := stream.read(_BLOCK_BYTES):
                sizes[file] += len(block)
                digest.update(block)
                seam = overlap + block[:_OVERLAP_BYTES]
                missing = {word for word in missing if word not in block and word not in seam}
                overlap = block[-_OVERLAP_BYTES:]
        digests.append(digest.digest())
    half = _SAMPLED_FILES // 2
    sampled = files[:half] + files[half:][-half:]
    samples = [_windows(file, sizes[file]) for file in sampled]
    marks = [name for name, mark in _MARKS.items() if any(mark in head for head, _, _ in samples)]
    marks += ["compression or another encoding"] * (not all(map(is_plain, sampled)))  # Code may use a bare open().
    return {
        "digest": hashlib.sha256(b"".join(sorted(digests))).hexdigest(),
        "names": [os.path.basename(file) for file in files[:1000]],
        "samples": [_lines(*windows) for windows in samples],
        "inputs": len(paths),
        "marks": marks,
        "found": [word for word in words if word.encode() not in missing],
    }


def _windows(path: str, size: int) -> list[bytes]:
    """The start, the middle and the end of a file."""
    last = max(0, size - _SAMPLE_BYTES)
    return [_window(path, at) for at in (0, last // 2, last)]


def _window(path: str, at: int) -> bytes:
    window = b""
    with suppress(BadFile), open_utf8(path) as file:
        if file.seekable():
            file.seek(at)
        else:
            for start in range(0, at, _BLOCK_BYTES):
                file.read(min(_BLOCK_BYTES, at - start))
        window = file.read(_SAMPLE_BYTES)
    return window


def _lines(*windows: bytes) -> list[list[str]]:
    """Without those that a window cuts in two."""
    first, middle, last = (window.decode("utf-8-sig", "replace").splitlines() for window in windows)
    if len(windows[0]) < _SAMPLE_BYTES:
        return [first, last[-20:]]
    return [first[:-1] or first, middle[1:-1], last[1:][-20:]]
