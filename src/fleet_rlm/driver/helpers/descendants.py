"""Finding all that a command started, even what has left its process group, its session and its parent.

A command is marked by its soft limit on file locks. Linux has ignored that limit since 2.4, every descendant inherits
it, and it can be read where confinement hides a process's parent and environment. Elsewhere nothing is found.

Run as a script, this kills what bears the mark in its argument.
"""

import os
import resource
import signal
import sys
from contextlib import suppress

_RLIMIT_LOCKS = 10


def new_mark() -> int:
    return 2**48 + int.from_bytes(os.urandom(6), "big")


def put_mark(pid: int, mark: int) -> None:
    """On a process that has not started any other yet."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            resource.prlimit(pid, _RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def marked(mark: int) -> set[int]:
    found: set[int] = set()
    if sys.platform == "linux":
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark:
                    found.add(pid)
    return found


def kill_marked(mark: int) -> None:
    """Until a search finds no new one: a process can fork between being found and being killed."""
    seen = {os.getpid()}
    while found := marked(mark) - seen:
        for pid in found:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        seen |= found


if __name__ == "__main__":
    kill_marked(int(sys.argv[1]))
