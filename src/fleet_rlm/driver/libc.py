"""The two things that the driver needs from the C library. Both are optional, as some Pythons lack ctypes."""

from __future__ import annotations

import sys

_PR_SET_CHILD_SUBREAPER = 36

try:
    import ctypes

    _libc: ctypes.CDLL | None = ctypes.CDLL(None)
except (ImportError, OSError):
    _libc = None


def adopt_orphans() -> bool:
    """Become the parent of every descendant whose own parent dies, where the system can do that."""
    return _libc is not None and sys.platform == "linux" and _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def flush_c_streams() -> None:
    if _libc is not None:
        _libc.fflush(None)
