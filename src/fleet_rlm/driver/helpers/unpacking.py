"""The text of a file that is compressed or not UTF-8, as a stream of UTF-8, in flat memory."""

from __future__ import annotations

import codecs
import io
import os
from contextlib import suppress

from .formats import BadFile, compression_of, encoding_of, has_signature

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Iterator
    from typing import IO, Any

_BLOCK_BYTES = 2**16
_ESTIMATE_BYTES = 2**19
_RATIO = 200  # Logs shrink 5 to 50 times.
_SUSPECT_BYTES = 2**24
_BOMB_BYTES = 2**28
_LINE_BYTES = 2**25
_XZ_MEMORY_BYTES = 2**28  # `xz -9` needs 65 MiB.
_IF_SOUND = "If it is sound, unpack it first"

# What cannot be decoded becomes a byte that UTF-8 never has, so that readers tell of it as in any other file.
codecs.register_error("fleet-rlm", lambda error: ("\udcff", error.end))


class Utf8Stream(io.RawIOBase):
    """It ends at a fault, and raises that when it is closed, so that no buffer above it loses the last good lines."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self._path, self._blocks = path, _text(path, encoding)
        self._rest = memoryview(b"")
        self._fault: str | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            self._rest = self._rest or memoryview(next(filter(None, self._blocks), b""))
        except BadFile as fault:
            self._fault = fault.strerror  # Its traceback would keep the reader's text in memory.
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def close(self) -> None:
        super().close()
        self._blocks.close()
        fault, self._fault = self._fault, None
        if fault:
            raise BadFile(fault, self._path)


def _text(path: str, encoding: str | None) -> Generator[bytes, None, None]:
    with open(path, "rb") as file:
        if compression := compression_of(file.peek(10)):
            yield from _in_short_lines(_as_utf8(_unless_bomb(path, file, compression), encoding))
        else:
            yield from _as_utf8(iter(lambda: file.read(_BLOCK_BYTES), b""), encoding)


def _as_utf8(blocks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    head = next(filter(None, blocks), b"")
    if (encoding := encoding_of(head, encoding)) == "utf-8" or has_signature(head):
        yield head
        yield from blocks
        return
    decode = codecs.getincrementaldecoder(encoding)("fleet-rlm").decode
    yield decode(head).removeprefix("\ufeff").encode(errors="surrogateescape")
    for block in blocks:
        yield decode(block).encode(errors="surrogateescape")
    yield decode(b"", True).encode(errors="surrogateescape")


def _in_short_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Readers hold a whole line."""
    length, end = 0, b"\r"
    for block in blocks:
        end = b"\n" if b"\n" in block else end
        length = len(block) - block.rfind(end) if end in block else length + len(block)
        if length > _LINE_BYTES:
            raise BadFile(f"It has a line of over {_LINE_BYTES >> 20} MiB, as a decompression bomb does. {_IF_SOUND}")
        yield block


def _unless_bomb(path: str, file: IO[bytes], compression: str) -> Iterator[bytes]:
    has_looked_ahead = False
    for block, excess in _with_excess(file, compression):
        # Unpacking alone is much faster than what readers do with the text, and keeps none of it.
        if excess > _SUSPECT_BYTES and not has_looked_ahead:
            has_looked_ahead = True
            if _is_bomb(path, compression):
                raise BadFile(f"It unpacks to over {_RATIO} times its size, as a decompression bomb does. {_IF_SOUND}")
        yield block


def _is_bomb(path: str, compression: str) -> bool:
    try:
        with open(path, "rb") as file:
            return any(excess > _BOMB_BYTES for _, excess in _with_excess(file, compression))
    except BadFile:  # The reader will come to that.
        return False


def _with_excess(file: IO[bytes], compression: str) -> Iterator[tuple[bytes, int]]:
    """Each block, and how far the text has outgrown the ratio. A stretch that shrinks little earns no credit."""
    excess = position = 0
    for block in decompressed(file, compression):
        excess = max(0, excess - _RATIO * (file.tell() - position)) + len(block)
        position = file.tell()
        yield block, excess


def estimated_size(path: str, compression: str) -> float:
    """Of all that it unpacks to, by how much its start does."""
    size = position = 0
    with open(path, "rb") as file, suppress(BadFile):
        for block in decompressed(file, compression, 512):
            # Input is taken only when all before it has been unpacked.
            if size > _SUSPECT_BYTES or (size > _ESTIMATE_BYTES and file.tell() > position):
                return size * os.path.getsize(path) / position
            size, position = size + len(block), file.tell()
    return size


def decompressed(file: IO[bytes], compression: str, step: int = _BLOCK_BYTES) -> Iterator[bytes]:
    """Not `bz2.open` or `lzma.open`, which take a corrupt second stream for the end of the file."""
    data = b""
    while data := data or file.read(step):
        if not (data := data.lstrip(b"\0")):  # Padding
            continue
        stream, corruption = _decompressor(compression)
        while not stream.eof:
            try:
                block = stream.decompress(data, _BLOCK_BYTES)
            except corruption as error:
                raise BadFile(f"Its {compression} data is corrupt ({error}). Get another copy") from None
            yield block
            data = getattr(stream, "unconsumed_tail", b"")
            if not (block or data or stream.eof or (data := file.read(step))):
                raise BadFile(f"Its {compression} data is truncated, so its end is missing. Get another copy")
        data = stream.unused_data


def _decompressor(compression: str) -> tuple[Any, type[Exception]]:
    try:
        if compression == "gzip":
            import zlib

            return zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error
        if compression == "bzip2":
            import bz2

            return bz2.BZ2Decompressor(), OSError
        import lzma

        return lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY_BYTES), lzma.LZMAError
    except ImportError:
        raise BadFile(f"This Python was built without {compression}. Unpack it first") from None
