"""One pass over an input, for skills: is it the same as another, what does it look like, and which words are in it?"""

from __future__ import annotations

import hashlib
import os

from .citations import files_under

_BLOCK_BYTES = 2**22
_OVERLAP_BYTES = 400
_SAMPLE_BYTES = 16_384
_SAMPLED_FILES = 8


def survey(paths: list[str], words: list[str]) -> dict[str, object]:
    """The digest is of content alone, so a renamed copy is the same input."""
    files = [file for path in paths for file in (files_under([path]) if os.path.isdir(path) else [path])]
    files = sorted(file for file in files if os.path.isfile(file) and "/__pycache__/" not in file)
    missing = {word.encode() for word in words}
    digests = []
    for file in files:
        digest, overlap = hashlib.sha256(), b""
        with open(file, "rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
                seam = overlap + block[:_OVERLAP_BYTES]
                missing = {word for word in missing if word not in block and word not in seam}
                overlap = block[-_OVERLAP_BYTES:]
        digests.append(digest.digest())
    half = _SAMPLED_FILES // 2
    sampled = files[:half] + files[half:][-half:]
    return {
        "digest": hashlib.sha256(b"".join(sorted(digests))).hexdigest(),
        "names": [os.path.basename(file) for file in files[:1000]],
        "samples": [_ends(file) for file in sampled],
        "found": [word for word in words if word.encode() not in missing],
    }


def _ends(path: str) -> list[list[str]]:
    """The first and the last lines of a file."""
    with open(path, "rb") as file:
        head = file.read(_SAMPLE_BYTES)
        file.seek(max(0, os.path.getsize(path) - _SAMPLE_BYTES))
        tail = file.read(_SAMPLE_BYTES)
    first, last = (part.decode("utf-8-sig", "replace").splitlines() for part in (head, tail))
    return [first, last[-20:]] if len(head) < _SAMPLE_BYTES else [first[:-1] or first, last[1:][-20:]]
