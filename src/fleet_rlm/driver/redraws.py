"""Progress bars and counters, which redraw one line with carriage returns."""

from __future__ import annotations

import re

_FEW = 10


def without_redraws(text: str) -> str:
    """Of a line that was redrawn often, keep the last state of each wording, and say how many are left out."""
    if text.count("\r") <= _FEW:
        return text
    return "\n".join(_last_states(line) if line.count("\r") > _FEW else line for line in text.split("\n"))


def bytes_without_redraws(data: bytes | bytearray) -> bytes:
    return without_redraws(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _last_states(line: str) -> str:
    states = list(filter(str.strip, line.split("\r")))
    # A message that the next redraw would cover has other letters than the counter has.
    not_letters = re.compile(r"[\W\d_]+")
    last = sorted({not_letters.sub("", state): index for index, state in enumerate(states)}.values())
    kept = [states[index] for index in (last if len(last) <= _FEW else last[: _FEW // 2] + last[-_FEW // 2 :])]
    if len(kept) == len(states):
        return line
    return "\n".join([f"[... {len(states) - len(kept):,} redraws of a line (\\r) left out ...]", *kept])
