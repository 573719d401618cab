"""A process's output: numbered frames, of which the oldest are dropped."""

import asyncio
import codecs
import time
from collections import deque
from dataclasses import dataclass

_FRAME_OVERHEAD = 64  # So that a flood of tiny frames is bounded too.


@dataclass(frozen=True, slots=True)
class Frame:
    """A piece of stdout or stderr."""

    number: int
    channel: str
    data: bytes
    carried: bytes
    """The start of a character that the channel's previous frame left unfinished."""
    time: float

    def decode(self) -> tuple[str, bytes]:
        """The characters that end in this frame, and the bytes left over."""
        whole = self.carried + self.data
        text, used = codecs.utf_8_decode(whole, "replace", False)
        return text, whole[used:]


class Log:
    """Frames count from 1. A reader's position is the number of the last frame that it has seen."""

    def __init__(self, max_bytes: int) -> None:
        self.last = 0
        self.closed = False
        self._frames: deque[Frame] = deque()
        self._room = max_bytes
        self._carried: dict[str, bytes] = {}
        self._delivered = 0
        self._lose_next = False
        self._changed = asyncio.Event()

    @property
    def dropped(self) -> int:
        """How many frames are gone from the start."""
        return self.last - len(self._frames)

    def append(self, channel: str, data: bytes) -> None:
        """Add a frame, and drop the oldest to make room."""
        self.last += 1
        frame = Frame(self.last, channel, data, self._carried.get(channel, b""), time.time())
        self._carried[channel] = frame.decode()[1]
        self._frames.append(frame)
        self._room -= len(data) + _FRAME_OVERHEAD
        while self._frames and (self._room < 0 or self._lose_next):
            self._drop_oldest()
        self._lose_next = False
        self._changed.set()

    def close(self) -> None:
        """Tell readers that no more will come."""
        self.closed = True
        self._changed.set()

    def read(self, position: int, limit: int) -> list[Frame]:
        """The oldest frames after `position` that are still held."""
        start = max(position - self.dropped, 0)
        frames = [self._frames[index] for index in range(start, len(self._frames))[:limit]]
        if frames:
            self._delivered = max(self._delivered, frames[-1].number)
        return frames

    async def wait(self, position: int) -> None:
        """Wait until there is output after `position`, or there never will be."""
        while self.last <= position and not self.closed:
            self._changed.clear()
            await self._changed.wait()

    def evict(self) -> bool:
        """Drop every frame, and the next too if readers have seen them all. Says whether anything is lost."""
        self._lose_next = self._delivered == self.last and not self.closed
        lost = self._lose_next or bool(self._frames)
        while self._frames:
            self._drop_oldest()
        return lost

    def _drop_oldest(self) -> None:
        self._room += len(self._frames.popleft().data) + _FRAME_OVERHEAD
