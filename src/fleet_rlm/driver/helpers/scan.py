"""Reading files for a search: only the lines that may match, for `re` to decide. This is loaded on first use."""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import suppress

from . import files
from .copies import NOTICE
from .formats import compression_of, encoding_of, is_utf8
from .lines import count_lfs, declared_encoding
from .needles import Needles

TYPE_CHECKING = False
if TYPE_CHECKING:
    import re
    from collections.abc import Iterable, Iterator
    from typing import IO, AnyStr

    from .globs import LeftOut
    from .ripgrep import Ripgrep

_BLOCK_BYTES = 2**16
_LARGE_BYTES = 2**16  # A smaller file is read in one go, sooner than `rg` could be told of it.
_BYTES_WORTH_A_PROCESS = 2**23
_FILES_PER_PROCESS = 500


class Scan:
    """Of each path, in their order: the lines that may match, with `context` lines around them, and maybe others."""

    def __init__(self, regex: re.Pattern[str], paths: list[str], context: int, left_out: LeftOut) -> None:
        self._needles, self._paths, self._context, self._left_out = Needles(regex), paths, context, left_out
        self._ripgrep: Ripgrep | None = None
        self._planned = 0

    def __iter__(self) -> Iterator[tuple[str, Iterable[tuple[int, str]]]]:
        for at, path in enumerate(self._paths):
            head = self._ordinary_head(path)
            if head is None:
                yield path, self._lines_in(files.numbered_pieces(path, _next_block, self._left_out))
            elif len(head) < _LARGE_BYTES:
                if (places := self._needles.places(head)) != []:
                    yield path, self._lines_at(places, 1, head)
            else:
                if at >= self._planned:
                    self._plan(at, head)
                yield path, self._of_large_file(path)

    def close(self) -> None:
        if self._ripgrep:
            self._ripgrep.close()
            self._ripgrep = None

    def _ordinary_head(self, path: str) -> bytes | None:
        """The start of a file, unless that needs unpacking, decoding or a note, or CRs may end its lines."""
        try:
            descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            try:
                head = b""
                while len(head) < _LARGE_BYTES and (more := os.read(descriptor, _LARGE_BYTES - len(head))):
                    head += more
            finally:
                os.close(descriptor)
        except OSError:
            return None
        is_small = len(head) < _LARGE_BYTES
        is_ordinary = (
            (b"\n" in head or (is_small and b"\r" not in head))
            and is_utf8(head if is_small else head[: head.rfind(b"\n")], whole=True)
            and not compression_of(head)
            and encoding_of(head, declared_encoding(path)) == "utf-8"
            and not head.startswith(NOTICE.encode())
            and files.has_text(path, head[:1024], defaultdict(set))
        )
        return head if is_ordinary else None

    def _plan(self, start: int, sample: bytes) -> None:
        """Start `rg` on the large files among the next, if it is there and would be faster."""
        self.close()
        self._planned = start + _FILES_PER_PROCESS
        self._needles.prefer_rarest(sample)
        # Bytes that are not UTF-8 are noticed only in the lines that `rg` gives. They can hide no ASCII needle.
        if self._needles.places(sample) is None or not all(map(bytes.isascii, self._needles.texts)):
            return
        sizes = {}
        for path in self._paths[start : self._planned]:
            with suppress(OSError):
                if "\n" not in path and (size := os.path.getsize(path)) >= _LARGE_BYTES and self._ordinary_head(path):
                    sizes[path] = size
        if sizes and sum(sizes.values()) >= _BYTES_WORTH_A_PROCESS:
            from .ripgrep import Ripgrep

            with suppress(OSError):
                self._ripgrep = Ripgrep(self._needles, sizes, self._context)

    def _of_large_file(self, path: str) -> Iterator[tuple[int, str]]:
        """What `rg` does not give is read here."""
        done = 0
        if self._ripgrep and path in self._ripgrep.sizes:
            try:
                for done, line in self._ripgrep.lines(path):
                    self._check_bytes(path, line)
                    yield done, _split(done, line)[0]
                return
            except OSError:
                self.close()
        rest = self._lines_in(self._plain_blocks(path))
        yield from (each for each in rest if each[0] > done) if done else rest

    def _plain_blocks(self, path: str) -> Iterator[tuple[int, bytes]]:
        """As `numbered_pieces`, without its way through text and back."""
        try:
            with open(path, "rb") as file:
                number = 1
                while block := _next_block(file):
                    self._check_bytes(path, block)
                    yield number, block
                    number += count_lfs(block)
        except OSError:
            self._left_out["what cannot be read"].add(path)

    def _check_bytes(self, path: str, data: bytes) -> None:
        if not is_utf8(data, whole=True):
            files.note_bad_bytes(path, self._left_out)

    def _lines_in(self, blocks: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, str]]:
        for first, block in blocks:
            if first == 1:
                self._needles.prefer_rarest(block[:_BLOCK_BYTES])
            places = self._needles.places(block)
            if self._context and places is not None:
                places += [0, len(block) - 1]  # A match in the next block, or the last, has its context here.
            yield from self._lines_at(places, first, block)

    def _lines_at(self, places: list[int] | None, number: int, block: bytes) -> Iterator[tuple[int, str]]:
        """`number` is that of the block's first line."""
        if places is None:
            yield from enumerate(_split(number, block), number)
            return
        done = line_end = 0
        for place in sorted(places):
            if place < line_end:  # Or a very long line would be gone through for each.
                continue
            line_end = block.find(b"\n", place) + 1 or len(block)
            start, end = place + 1, place
            for _ in range(self._context + 1):
                start = block.rfind(b"\n", done, max(0, start - 1)) + 1
                end = block.find(b"\n", end) + 1 or len(block)
                if not start and end == len(block):
                    break
            start = max(start, done)
            number += count_lfs(block[done:start])
            lines = _split(number, block[start:end])
            yield from enumerate(lines, number)
            number, done = number + len(lines), end


def _next_block(file: IO[AnyStr]) -> AnyStr:
    return file.read(_BLOCK_BYTES) + file.readline()


def _split(first: int, data: bytes) -> list[str]:
    text = data.decode("utf-8-sig" if first == 1 else "utf-8", "replace")
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
