"""Building agents and prompts on one thread at a time.

Under the GIL, many at once are no quicker, and an event loop waits behind them all after each system call.
"""

import threading
from contextlib import AbstractContextManager

from fleet_rlm.forks import in_forked_child

_lock = threading.RLock()


def cpu_bound() -> AbstractContextManager[object]:
    """Wraps pure computing: never a wait, a model call, or a user's callback, tool or validator."""
    return _lock


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


in_forked_child(_forget_lock)
