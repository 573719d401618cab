"""The host's end of moving values: small ones inside a message, large ones as files."""

import base64
import hashlib
import itertools
import re
import secrets
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from fleet_rlm.driver.values import INLINE_BYTES, Packed, TransferError, pack
from fleet_rlm.sandbox.archives import Entry, OnUnreadable, tar_stream
from fleet_rlm.sandbox.provider import Copying, Sandbox
from fleet_rlm.sandbox.spec import Limits

_FILE = re.compile(r"@[0-9a-f]{32}")
_SAMPLE_BYTES = 256 * 2**10
_WORTH_COMPRESSING_BYTES = 1000
_WRAPPING_DEPTH = 4


@dataclass(eq=False)
class Input:
    """A variable's value as the sandbox has it, with enough to recognise the same value at the next step."""

    fingerprint: list[object]
    wire: str


class Transfer:
    """A value's wire form is one line of text: the value itself, or `@` and the name of a file."""

    def __init__(self, sandbox: Sandbox, limits: Limits, timeout: float, place: Callable[[object], str | None]) -> None:
        """`place` copies a `File` in, and gives its path there."""
        self._place = place
        self._sandbox = sandbox
        self._limits = limits
        self._timeout = timeout
        self._depth = limits.value_depth + _WRAPPING_DEPTH
        self._used_files: deque[str] = deque()

    def write(self, value: object, *, trusted: bool = False) -> str:
        """`trusted` is for our own messages, which the user's limit on values does not concern."""
        return self._send(pack(value, 2**63 if trusted else self._limits.value_bytes, self._depth, self._place))

    def read(self, wire: str, *, max_bytes: int | None = None) -> Any:
        """The value of a wire form that the sandbox sent."""
        if not wire.startswith("@"):
            return Packed.from_line(wire).unpack(self._depth)
        # A character is at most 4 bytes of UTF-8, and at most 12 of JSON.
        max_bytes = max_bytes or 4 * self._limits.value_bytes + INLINE_BYTES
        with self.take(wire, max_bytes) as file:
            return Packed.from_file(file, max_bytes).unpack(self._depth)

    def put(self, chunks: Iterable[bytes], on_progress: Callable[[float], None] | None = None) -> str:
        """Write a file for the driver, with gzip if that pays."""
        name = secrets.token_hex(16)
        chunks = _compressed(chunks) if self._sandbox.remote else chunks
        self._sandbox.put(name, chunks, self._timeout, on_progress=on_progress)
        return f"@{name}"

    def put_files(
        self,
        entries: Iterable[Entry],
        on_unreadable: OnUnreadable | None = None,
        on_read: Callable[[int], object] = lambda size: None,
        on_progress: Callable[[float], None] | None = None,
    ) -> str:
        """Send files for `Driver.unpack`, to any place but the volume: as a folder of copies, or else as an archive."""
        if not isinstance(self._sandbox, Copying):
            return self.put(_counted(tar_stream(entries, on_unreadable), on_read), on_progress)
        name = secrets.token_hex(16)
        self._sandbox.copy(name, entries, self._timeout, on_unreadable, on_read)
        return f"@{name}"

    def take(self, wire: object, max_bytes: int) -> IO[bytes]:
        """Fetch a file that the sandbox names. It is removed there with the next message."""
        if not isinstance(wire, str) or not _FILE.fullmatch(wire):
            raise TransferError("The value is malformed.")
        try:
            return self._sandbox.take(wire[1:], max_bytes, self._timeout)
        finally:
            self._used_files.append(wire)

    def inputs(self, variables: Mapping[str, object], earlier: Mapping[str, Input]) -> dict[str, Input]:
        """Each variable's `Input`: the earlier one if the value is the same, so that it travels only once."""
        inputs = {}
        for name, value in variables.items():
            try:
                packed = pack(value, self._limits.value_bytes, self._limits.value_depth, self._place)
            except TransferError as error:
                raise TransferError(f"Variable {name!r}: {error}") from None
            # Comparing lists tries identity first, so an unchanged string costs nothing whatever its size.
            fingerprint: list[object] = [hashlib.sha256(packed.skeleton.encode()).digest()]
            fingerprint += [(hashlib.sha256(x).digest(),) if type(x) is memoryview else x for x in packed.leaves]
            if name in earlier and earlier[name].fingerprint == fingerprint:
                inputs[name] = earlier[name]
                continue
            inputs[name] = new = Input(fingerprint, self._send(packed))
            if new.wire.startswith("@"):
                # The file stays for as long as any worker could need it again, after a rollback.
                weakref.finalize(new, self._used_files.append, new.wire)
        return inputs

    def removals(self) -> list[str]:
        """Messages that delete the files which are no longer needed, to go along with another message."""
        messages: list[str] = []
        if not self._used_files:
            return messages
        with suppress(IndexError):  # Other threads take from it too.
            while len(messages) < 256:
                messages.append(f"remove - - {self._used_files.popleft()}")
        return messages

    def _send(self, packed: Packed) -> str:
        if packed.size > INLINE_BYTES:
            return self.put(packed.to_chunks())
        line = packed.to_line()
        if not self._sandbox.remote or len(line) < _WORTH_COMPRESSING_BYTES:
            return line
        return min(line, "%" + base64.b64encode(zlib.compress(b"".join(packed.to_chunks()))).decode(), key=len)


def _counted(chunks: Iterable[bytes], on_read: Callable[[int], object]) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk
        on_read(len(chunk))


def _compressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = iter(chunks)
    start = bytearray()
    while len(start) < _SAMPLE_BYTES and (chunk := next(rest, None)) is not None:
        start += chunk
    sample = start[:_SAMPLE_BYTES]
    everything = itertools.chain([bytes(start)], rest)
    if len(zlib.compress(sample, 1)) > 0.8 * len(sample):
        yield from everything
        return
    gzip = zlib.compressobj(1, wbits=31)
    yield from filter(None, map(gzip.compress, everything))
    yield gzip.flush()
