"""Keeping the event loop answering while many turns want the GIL.

Building an agent or a prompt is tens of milliseconds of pure Python. Doing many at once is no quicker, and the loop
would wait behind them all after each system call. So they go one at a time, and each waits for a lull, or the
replies that are streaming would pile up.
"""

import gc
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dspy.utils.callback import BaseCallback

_SWITCH_SECONDS = 0.0005
_YOUNG_OBJECTS = 10_000
_LULL_SECONDS = 0.01
_LONGEST_WAIT_SECONDS = 0.25


class _Pace(BaseCallback):
    """A context manager, and a DSPy callback that enters it for each prompt."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self, *_: Any, **__: Any) -> None:
        self._lock.acquire()
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while time.monotonic() < deadline:
            used = time.process_time()
            time.sleep(_LULL_SECONDS)
            if time.process_time() - used < _LULL_SECONDS / 4:
                break

    def __exit__(self, *_: Any, **__: Any) -> None:
        self._lock.release()

    on_adapter_format_start, on_adapter_format_end = __enter__, __exit__


PACE = _Pace()


@contextmanager
def short_pauses() -> Iterator[None]:
    """By default a busy thread keeps the GIL for 5 ms, and under load a full collection stops all every few seconds."""
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)
