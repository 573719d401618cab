"""Picking the reply out of a model's output while that is still being written."""

import json
import re
from collections.abc import Callable

_START = re.compile(r'(?<!\\)"assistant_response"\s*:\s*"')
_UNIT = r"\\u[0-9a-f]{4}"
# Stops before the closing quote, an unfinished escape, or the first half of a surrogate pair.
_WHOLE_CHARACTERS = re.compile(rf'(?:[^"\\]|\\["\\/bfnrt]|(?i:(?=\\ud[89ab]){_UNIT}{_UNIT}|(?!\\ud[89ab]){_UNIT}))+')
_LOOK_BACK = 100


class ReplyStream:
    """Takes the output piece by piece, and passes on the text of `submit`'s argument."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._unread = ""
        self._in_reply = False

    def __call__(self, piece: str) -> None:
        self._unread += piece
        if not self._in_reply:
            start = _START.search(self._unread)
            self._in_reply, self._unread = bool(start), self._unread[start.end() if start else -_LOOK_BACK :]
        if self._in_reply and (ready := _WHOLE_CHARACTERS.match(self._unread)):
            self._unread = self._unread[ready.end() :]
            self._on_text(json.loads(f'"{ready[0]}"', strict=False))
