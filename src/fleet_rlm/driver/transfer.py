"""The sandbox's end of moving values: small ones inside a message, large ones as a file named `@<name>`.

A remote host may compress a small one, as `%<base64>`.
"""

from __future__ import annotations

import os
from binascii import a2b_base64
from contextlib import suppress
from io import BytesIO

from .folders import folder
from .values import INLINE_BYTES, Packed, pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Transfer:
    def __init__(self, max_bytes: int, max_depth: int) -> None:
        self._max_bytes = max_bytes
        self.max_depth = max_depth + 4  # Messages wrap the user's values.

    def write(self, value: object, *, trusted: bool = False) -> str:
        """`trusted` is for our own messages, which the user's limit on values does not concern."""
        packed = pack(value, 2**63 if trusted else self._max_bytes, self.max_depth)
        if packed.size <= INLINE_BYTES:
            return packed.to_line()
        name = os.urandom(16).hex()
        with open(os.path.join(folder("transfer"), name), "wb") as file:
            file.writelines(packed.to_chunks())
        return f"@{name}"

    def read(self, wire: str) -> Any:
        """A value that is sent for one use."""
        try:
            return self.load(wire).unpack(self.max_depth)
        finally:
            discard(wire)

    def load(self, wire: str) -> Packed:
        if wire.startswith("%"):
            import zlib

            return Packed.from_file(BytesIO(zlib.decompress(a2b_base64(wire[1:]))), 2**63)
        if not wire.startswith("@"):
            return Packed.from_line(wire)
        with open(os.path.join(folder("transfer"), wire[1:]), "rb") as file:
            if file.peek(1)[:1] != b"\x1f":
                return Packed.from_file(file, 2**63)
            import gzip

            with gzip.open(file) as expanded:
                return Packed.from_file(expanded, 2**63)  # type: ignore[arg-type]


def discard(wire: str) -> None:
    if wire.startswith("@"):
        with suppress(OSError):
            os.unlink(os.path.join(folder("transfer"), wire[1:]))
