"""One output stream of a worker, within its limit. Progress bars, which redraw a line with CRs, are thinned out."""

from __future__ import annotations

import codecs
import re

_PIECE_CHARS = 64 * 2**10
_FEW_REDRAWS = 10


class Output:
    """Passes on the first half of the limit as it comes, and the last half when the cell ends."""

    def __init__(self, limit: int) -> None:
        self._half = self._room = (limit + 1) // 2
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = bytearray()
        self._tail = bytearray()
        self._cut = 0
        self._redrawn = 0

    @property
    def waiting(self) -> bool:
        return bool(self._head)

    def add(self, data: bytes) -> None:
        self._head += data[: self._room]
        self._tail += data[self._room :]
        self._room = max(0, self._room - len(data))
        self._redrawn += len(data) if b"\r" in data else 0
        if len(self._tail) > self._half and self._redrawn > self._half // 4:  # Redraws go before real lines do.
            self._tail[:], self._redrawn = bytes_without_redraws(self._tail), 0
        if (excess := len(self._tail) - self._half) > 0:
            del self._tail[:excess]
            self._cut += excess

    def take(self, *, last: bool) -> list[str]:
        """The text that can be sent now, in pieces that fit a frame. `last` ends the cell."""
        if not self._head and self._room == self._half:
            return []
        text = self._decoder.decode(self._head)
        self._head.clear()
        if last:
            if self._cut:
                self._drop_split_characters()
                text += f"\n[... {self._cut:,} bytes of output cut ...]\n"
            text += self._decoder.decode(self._tail, final=True)
            self._tail.clear()
            self._room, self._cut, self._redrawn = self._half, 0, 0
        return [text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS)]

    def _drop_split_characters(self) -> None:
        self._cut += len(self._decoder.getstate()[0])
        self._decoder.reset()
        for _ in range(3):
            if self._tail and self._tail[0] & 0xC0 == 0x80:
                del self._tail[0]
                self._cut += 1


def without_redraws(text: str) -> str:
    """Of a line that was redrawn often, keep the last state of each wording, and say how many are left out."""
    if text.count("\r") <= _FEW_REDRAWS:
        return text
    return "\n".join(_last_states(line) if line.count("\r") > _FEW_REDRAWS else line for line in text.split("\n"))


def bytes_without_redraws(data: bytes | bytearray) -> bytes:
    return without_redraws(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _last_states(line: str) -> str:
    states = list(filter(str.strip, line.split("\r")))
    # A message that the next redraw would cover has other letters than the counter has.
    not_letters = re.compile(r"[\W\d_]+")
    last = sorted({not_letters.sub("", state): index for index, state in enumerate(states)}.values())
    if len(last) > _FEW_REDRAWS:
        last = last[: _FEW_REDRAWS // 2] + last[-_FEW_REDRAWS // 2 :]
    kept = [states[index] for index in last]
    if len(kept) == len(states):
        return line
    return "\n".join([f"[... {len(states) - len(kept):,} redraws of a line (\\r) left out ...]", *kept])
