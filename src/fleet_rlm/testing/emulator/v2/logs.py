"""A process's log on the wire: as pages, and as Server-Sent Events."""

import base64

from daytona.v2._gen import toolbox
from pydantic import BaseModel

from fleet_rlm.testing.emulator.log import Frame, Log
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2.wire import encode
from fleet_rlm.testing.emulator.wire import Json

_FRAMES_PER_PAGE = 1000
_FRAMES_PER_WRITE = 16


def cursor(position: int) -> str:
    """A position in a log, as the client sees it."""
    return f"cur_{position:x}"


def head(log: Log) -> Json:
    """The fields that say whether the log's start is gone."""
    if not log.dropped:
        return {"truncatedHead": False}
    return {"truncatedHead": True, "firstAvailableCursor": cursor(log.dropped)}


def event(name: str, model: type[BaseModel], body: Json) -> bytes:
    """One Server-Sent Event."""
    return f"event: {name}\nid: {body['cursor']}\ndata: {encode(model, body)}\n\n".encode()


class Reader:
    """One client's way through a log."""

    def __init__(self, log: Log, after: str | None, encoding: str) -> None:
        if encoding not in ("text", "base64"):
            raise Refusal("BAD_REQUEST", f"unknown encoding {encoding!r}")
        self._log = log
        self._encoding = encoding
        self._resumed = bool(after)
        try:
            self.position = int(after.removeprefix("cur_"), 16) if after else 0
        except ValueError:
            self.position = -1
        if not 0 <= self.position <= log.last or (after and after != cursor(self.position)):
            raise Refusal("INVALID_CURSOR", f"invalid cursor {after!r}")

    @property
    def at_end(self) -> bool:
        """Whether all is read, and no more will come."""
        return self._log.closed and self.position == self._log.last

    def page(self, limit: int = 0) -> Json:
        """The next frames, as one reply."""
        if self._resumed and self.position < self._log.dropped:
            raise Refusal("CURSOR_EXPIRED", "the cursor has expired", firstAvailableCursor=cursor(self._log.dropped))
        frames = self._take(min(limit or _FRAMES_PER_PAGE, _FRAMES_PER_PAGE))
        return {"frames": frames, "nextCursor": cursor(self.position), "eof": self.at_end, **head(self._log)}

    def events(self) -> bytes:
        """The next few frames, after a warning if some were dropped unread."""
        events = []
        if self.position < self._log.dropped:
            gap = {"cursor": cursor(self.position), "firstAvailableCursor": cursor(self._log.dropped)}
            events.append(event("warning", toolbox.ProcessWarningEventDto, {"message": "output was evicted", **gap}))
        events += [event("log", toolbox.LogFrameDto, frame) for frame in self._take(_FRAMES_PER_WRITE)]
        return b"".join(events)

    def _take(self, limit: int) -> list[Json]:
        frames = self._log.read(self.position, limit)
        self.position = frames[-1].number if frames else self._log.last
        return [self._describe(frame) for frame in frames]

    def _describe(self, frame: Frame) -> Json:
        return {
            "channel": frame.channel,
            "cursor": cursor(frame.number),
            "data": frame.decode()[0] if self._encoding == "text" else base64.b64encode(frame.data).decode(),
            "timestamp": int(frame.time * 1000),
        }
