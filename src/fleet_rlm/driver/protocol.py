"""Numbered frames over a byte stream that may repeat, reorder, tear or lose lines. No I/O happens here.

A frame is one ASCII line, since one of Daytona's channels carries nothing else:

    ~<crc32> <epoch> <number> <acknowledged> <message>

Each side numbers its frames from 1 and keeps them until the other acknowledges them. Number 0 carries no message: from
the host it means "send again what I lack", and from the driver "that was all". The epoch names one host's connection,
so that a host that attaches later starts afresh.

A message is `<kind> <worker> <id> <body>`:

    host to driver   hello, open, close, remove, run, stop, reply
    driver to host   ready, out, call, submit, done, moving, crashed, lost
"""

from __future__ import annotations

from binascii import crc32
from collections import deque

MAX_LINE_BYTES = 2**20
_MAX_EARLY_BYTES = 8 * 2**20
# Small enough to fit in a provider's bounded log, so that sending again always makes progress.
_MAX_RESEND_BYTES = 256 * 2**10


class Lines:
    """Puts whole lines together from pieces. An overlong line is dropped."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._overlong = False

    def feed(self, data: bytes) -> list[bytes]:
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and (self._rest or self._overlong):
            lines[0] = b"" if self._overlong else bytes(self._rest) + lines[0]
            self._rest.clear()
            self._overlong = False
        self._rest += rest
        if len(self._rest) > MAX_LINE_BYTES:
            self._rest.clear()
            self._overlong = True
        return [line for line in lines if 0 < len(line) <= MAX_LINE_BYTES]


def parse_frame(line: bytes) -> tuple[bytes, int, int, bytes] | None:
    """A frame's epoch, number, acknowledgement and message, or None for a stray or torn line."""
    content = line[10:]
    if line[:10] != b"~%08x " % crc32(content):
        return None
    try:
        epoch, number, acknowledged, message = content.split(b" ", 3)
        return epoch, int(number), int(acknowledged), message
    except ValueError:
        return None


class Link:
    """One end of a connection. It hands over each of the other end's messages once, in order."""

    def __init__(self, epoch: bytes) -> None:
        self.epoch = epoch
        self.received = 0
        self._sent = 0
        self._unacknowledged: deque[tuple[int, bytes]] = deque()
        self._early: dict[int, bytes] = {}
        self._early_bytes = 0

    @property
    def has_gap(self) -> bool:
        return bool(self._early)

    @property
    def backlog(self) -> int:
        return len(self._unacknowledged)

    def send(self, message: bytes) -> bytes:
        self._sent += 1
        self._unacknowledged.append((self._sent, message))
        return self._frame(self._sent, message)

    def sync(self) -> bytes:
        """The oldest frames that the other end may lack, followed by frame 0."""
        frames = bytearray()
        for number, message in self._unacknowledged:
            if len(frames) > _MAX_RESEND_BYTES:
                break
            frames += self._frame(number, message)
        return bytes(frames) + self._frame(0, b"")

    def accept(self, number: int, acknowledged: int, message: bytes) -> list[bytes]:
        while self._unacknowledged and self._unacknowledged[0][0] <= acknowledged:
            self._unacknowledged.popleft()
        if number == self.received + 1:
            messages = [message]
            while self._early and (following := self._early.pop(number + len(messages), None)) is not None:
                self._early_bytes -= _weight(following)
                messages.append(following)
            self.received += len(messages)
            return messages
        if self.received < number < 2**63 and number not in self._early and self._early_bytes < _MAX_EARLY_BYTES:
            self._early[number] = message
            self._early_bytes += _weight(message)
        return []

    def _frame(self, number: int, message: bytes) -> bytes:
        content = b"%b %d %d %b" % (self.epoch, number, self.received, message)
        # The first newline ends whatever torn or stray text came before.
        return b"\n~%08x %b\n" % (crc32(content), content)


def _weight(message: bytes) -> int:
    return len(message) + 128  # Empty messages take memory too.
