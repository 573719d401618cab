"""The warden's descendants: telling them from other processes, and ending them."""

import contextlib
import errno
import os
import signal
import sys
import time


def _all() -> list[int]:
    if sys.platform == "linux":
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    with os.popen("/bin/ps -axo pid=") as listing:
        return [int(line) for line in listing]


def is_descendant(pid: int) -> bool:
    """Holds for daemons too: the warden is a subreaper, so it adopts every orphan."""
    ancestor = _parent(pid)
    while ancestor not in (0, os.getpid()):
        try:
            ancestor = _parent(ancestor)
        except ProcessLookupError:  # it has just ended, and its children have a new parent
            if ancestor == (ancestor := _parent(pid)):
                return False
    return ancestor != 0


def _parent(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return int(status.read().rpartition(b")")[2].split()[1])
    except FileNotFoundError:
        raise OSError(errno.ESRCH, "no such process") from None


def member_of_group(group: int) -> int:
    for pid in _all():
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group:
                return pid
    raise OSError(errno.ESRCH, "no such group")


def end_descendants(command: int) -> None:
    """Kill the warden's children until it has none: each one that dies leaves its own to the warden."""
    if sys.platform != "linux":
        _end_session(command)
        return
    _kill_if_child(command)  # usually all that there is, and it can die during the search
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for pid in reversed(_all()):
                _kill_if_child(pid)
            time.sleep(0.0005)


def end_child(pid: int) -> None:
    _kill_if_child(pid)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


def _kill_if_child(pid: int) -> None:
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        # This fails for any process but a child, and a child's id cannot be reused until it is reaped.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        os.kill(pid, signal.SIGKILL)
        # Nothing can outrun a signal to its group by forking. Only just after the fork is that group the warden's.
        if (group := os.getpgid(pid)) != os.getpgrp():
            os.killpg(group, signal.SIGKILL)


def _end_session(leader: int) -> None:
    """macOS has no subreapers, so a process that has left the session cannot be traced."""
    for pid in _all():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                os.killpg(os.getpgid(pid), signal.SIGKILL)
