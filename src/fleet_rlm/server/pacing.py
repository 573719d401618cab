"""Keeping the event loop answering while many turns want the GIL.

Building an agent or a prompt is tens of milliseconds of pure Python. Doing many at once is no quicker, and the loop
would wait behind them all after each system call. So they go one at a time, and for at most half of the time: the
replies that are streaming need the rest, and would pile up without it.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dspy.utils.callback import BaseCallback

_SWITCH_SECONDS = 0.0005
_LONGEST_REST_SECONDS = 0.25


class _Pace(BaseCallback):
    """A context manager, and a DSPy callback that enters it for each prompt."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._started = self._rested = 0.0

    def __enter__(self, *_: Any, **__: Any) -> None:
        self._lock.acquire()
        time.sleep(max(0, self._rested - time.monotonic()))
        self._started = time.monotonic()

    def __exit__(self, *_: Any, **__: Any) -> None:
        now = time.monotonic()
        self._rested = now + min(now - self._started, _LONGEST_REST_SECONDS)
        self._lock.release()

    on_adapter_format_start, on_adapter_format_end = __enter__, __exit__


PACE = _Pace()


@contextmanager
def quick_switching() -> Iterator[None]:
    """By default, a busy thread keeps the GIL for 5 ms after another has asked for it."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
