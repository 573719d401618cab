"""An offline sandbox without namespaces has no `/proc`, `/tmp`, sockets, terminals or user entry.

Libraries that can do without are told to, and all else says what to do instead.
"""

from __future__ import annotations

import os
import sys

from .folders import folder
from .imports import call_in_each_python, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_NO_PROCESSES = (
    "This sandbox cannot list or inspect processes. Keep the Popen, or the id from start_background_process(), "
    "of what you start; resource.getrusage() gives memory and CPU time."
)
_NO_USERS = "This sandbox has no list of users. Use getpass.getuser() and pathlib.Path.home()."
_NO_SOCKETS = (
    "This sandbox has no sockets, not even on 127.0.0.1. Call a web app through its test client. In multiprocessing, "
    "use Pool, Queue, Value or Array, and not Manager or forkserver."
)
_SEARCHED_CHARS = 20_000
_REFUSED = "Permission denied|Operation not permitted"
# Each hint, and what an error must hold to get it. Native libraries tell of these only in words.
_HINTS = {
    _NO_PROCESSES: (rf"psutil\.AccessDenied|({_REFUSED}): '/proc/",),
    _NO_USERS: (r"KeyError: .get(pw|gr)\w+\(\)",),
    "This sandbox cannot use /tmp. Use the workspace, tempfile or $TMPDIR.": (
        r"""(?<!File )["' ](/var)?/tmp(?!/fleet-rlm-offline-)["'/](?![^\n]*", line \d)""",
        f"{_REFUSED}|unable to open",
    ),
    _NO_SOCKETS: (
        r"socket|urlopen|Connect\w*Error|multiprocessing/managers",
        r"Operation not permitted|name resolution|managers\.py.*in start",
    ),
    "This sandbox has no terminals. Use subprocess with pipes.": (
        r"(open|fork)pty\(|pty\.py",
        f"{_REFUSED}|out of pty devices",
    ),
}
# The real ones find nothing, and some do not say why.
_PROCESS_PROGRAMS = ("ps", "pgrep", "pkill", "pidof", "killall", "top")

_is_plain = False


def adapt_if_plain() -> None:
    global _is_plain
    try:
        os.close(os.open("/proc/self/stat", os.O_RDONLY))
    except OSError as error:
        _is_plain = isinstance(error, PermissionError)
    if not _is_plain:
        return
    # With this and SLURM_MEM_PER_NODE, duckdb does not open /proc/self/cgroup.
    os.environ.setdefault("SLURM_CPUS_ON_NODE", str(len(os.sched_getaffinity(0))))
    programs = folder("bin")
    for name in _PROCESS_PROGRAMS:
        _write(f"{programs}/{name}", f"#!/bin/sh\necho '{name}: {_NO_PROCESSES}' >&2\nexit 3\n")
    call_in_each_python(adapt_libraries)
    adapt_libraries()


def _write(path: str, text: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700), "wb") as file:
        file.write(os.fsencode(text))


def adapt_libraries() -> None:
    """Also runs in each Python that a cell starts, such as joblib's workers."""
    import pwd

    def replace(name: str, **values: object) -> None:
        when_imported(name, lambda module: vars(module).update(values))

    replace("threadpoolctl", _HAS_PROCFS=False)
    for loky in ("loky", "joblib.externals.loky"):
        replace(f"{loky}.process_executor", _USE_PSUTIL=False, kill_process_tree=_kill_worker)
    # These would give nothing and no error: no match in `process_iter`, no user, a server with no socket.
    replace("psutil", pids=_refuse_processes)
    pwd.getpwall = _refuse_users
    when_imported("asyncio.base_events", lambda module: setattr(module.BaseEventLoop, "create_server", _refuse_server))


def _kill_worker(process: Any) -> None:
    if process.is_alive():
        os.kill(process.pid, 9)
    process.join()


def _refuse_processes() -> NoReturn:
    raise sys.modules["psutil"].AccessDenied(msg=_NO_PROCESSES)


def _refuse_users() -> NoReturn:
    raise PermissionError(_NO_USERS)


async def _refuse_server(*_: object, **__: object) -> NoReturn:
    raise PermissionError(_NO_SOCKETS)


def with_hints(error: str) -> str:
    """A traceback, or a failed command's stderr, and what to do about it."""
    if not _is_plain:
        return error
    import re

    end = error[-_SEARCHED_CHARS:]
    hints = [hint for hint, signs in _HINTS.items() if hint not in end and all(re.search(sign, end) for sign in signs)]
    return "\n".join([error.rstrip(), *hints]) if hints else error
