"""Shell commands, waited for or in the background.

The worker can be replaced by an earlier copy of itself, so a background process is not its child, and all that is
known of one is in a folder: `command`, `pid`, `mark`, `log` and `exit_code`.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress

from ..folders import folder
from ..output import bytes_without_redraws, without_redraws
from ..plain_tier import with_hints

TYPE_CHECKING = False
if TYPE_CHECKING:
    from subprocess import Popen
    from typing import Any

_KEPT_BYTES = 16 * 2**20  # of each end of each stream
_TICK_SECONDS = 0.02
_STRAGGLER_SECONDS = 0.1

# Both wait for a line, which says that the shell has its mark. $0 is the shell and $1 the command.
# $2 is the file for the exit code. Output passes through `cat`, because `>/dev/stderr` would truncate a log that the
# command held itself. The traps let both ends outlast a command that is told to stop.
_DETACH = """read _; exec </dev/null
{ trap : TERM; "$0" -c "$1"; echo $? >"$2"; } 2>&1 | { trap '' TERM; exec cat; } &"""
# Stdin closes without a second line only if the worker dies. Then $2 and on kill what is marked, and the group goes.
_TETHER = """read _ || exit; exec 3<&0 </dev/null
({ read _ <&3 || { shift; "$@"; kill -s KILL 0; }; } >/dev/null 2>&1 &); exec "$0" -c "$1" 3<&-"""


class _Finished(dict[str, "Any"]):
    """Code gets the output as it was written. A model that prints all this is spared the redraws."""

    def __repr__(self) -> str:
        return repr({key: without_redraws(value) if isinstance(value, str) else value for key, value in self.items()})


def run(command: str, timeout: float | None = None, *, cwd: str | None = None) -> dict[str, Any]:
    """Run a shell command and return {exit_code, stdout, stderr, ok}. Raises TimeoutError after `timeout` seconds."""
    from subprocess import PIPE, Popen

    from . import descendants

    stdout, stderr = _Capture(), _Capture()
    mark = descendants.new_mark()
    arguments = ["/bin/sh", "-c", _TETHER, shell(), command, sys.executable, "-IS", descendants.__file__, str(mark)]
    with Popen(arguments, cwd=cwd, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True) as process:
        try:
            _mark_and_release(process, mark)
            if not _collect(process, stdout, stderr, float("inf") if timeout is None else timeout):
                out, err = (without_redraws(stream.text())[-2000:] for stream in (stdout, stderr))
                raise TimeoutError(
                    f"The command was killed after {timeout} s. Its stdout ends {out!r}, and its stderr {err!r}"
                )
            assert process.stdin
            with suppress(OSError):
                os.write(process.stdin.fileno(), b"\n")
        except BaseException:
            _signal_group(process.pid, signal.SIGKILL)
            descendants.kill_marked(mark)
            process.wait()
            raise
    code = process.returncode
    errors = with_hints(stderr.text()) if code else stderr.text()
    return _Finished(exit_code=code, stdout=stdout.text(), stderr=errors, ok=code == 0)


def start_background_process(command: str, *, cwd: str | None = None) -> str:
    """Start a shell command that runs on across cells, and return its process_id."""
    import fcntl
    from subprocess import PIPE, Popen

    from . import descendants

    process_id = os.urandom(3).hex()
    home = folder(f"processes/{process_id}")
    _write(home, "command", command)
    with open(f"{home}/log", "ab") as log:
        # Every descendant inherits this lock, so it is free once they have all ended, whoever has their pids by then.
        fcntl.flock(log, fcntl.LOCK_EX)
        launcher = Popen(
            ["/bin/sh", "-c", _DETACH, shell(), command, os.path.abspath(f"{home}/exit_code")],
            cwd=cwd,
            stdin=PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[log.fileno()],
            start_new_session=True,
        )
    with launcher:
        _write(home, "mark", mark := descendants.new_mark())
        _write(home, "pid", launcher.pid)
        _mark_and_release(launcher, mark)
    return process_id


def read_process_logs(process_id: str, max_bytes: int | None = 20_000) -> dict[str, Any]:
    """Return {output, omitted_bytes, running, exit_code}: the last max_bytes of a background process's output."""
    home = _home(process_id)
    running = _is_running(home)  # asked first, so that the output of a process that has ended is complete
    with open(f"{home}/log", "rb") as log:
        size = os.fstat(log.fileno()).st_size
        omitted = log.seek(0 if max_bytes is None else max(0, size - max_bytes))
        data = log.read(max_bytes)
        if max_bytes is not None and bytes_without_redraws(data) != data:  # That leaves room for earlier lines.
            start = log.seek(max(0, omitted - _KEPT_BYTES))
            data = bytes_without_redraws(log.read(omitted - start + len(data)))
            excess = max(0, len(data) - max_bytes)
            omitted, data = start + excess, data[excess:]
    output = data.decode(errors="replace")
    code = "" if running else _read(home, "exit_code")
    return {"output": output, "omitted_bytes": omitted, "running": running, "exit_code": int(code) if code else None}


def kill_process(process_id: str, grace_seconds: float = 2) -> dict[str, Any]:
    """Stop a background process and its children (SIGTERM, then SIGKILL). Returns what read_process_logs does."""
    from . import descendants

    home = _home(process_id)
    group, mark = int(_read(home, "pid")), int(_read(home, "mark"))

    def wait(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (_is_running(home) or descendants.marked(mark)) and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)

    if was_running := _is_running(home):  # Otherwise the group's number may be another's by now.
        _signal_group(group, signal.SIGTERM)
    for pid in descendants.marked(mark):
        with suppress(OSError):
            if not was_running or os.getpgid(pid) != group:
                os.kill(pid, signal.SIGTERM)
    wait(grace_seconds)
    if _is_running(home):
        _signal_group(group, signal.SIGKILL)
    descendants.kill_marked(mark)
    wait(1)
    if was_running and not _read(home, "exit_code"):
        _write(home, "exit_code", 128 + signal.SIGKILL)
    return read_process_logs(process_id)


def _mark_and_release(process: Popen[bytes], mark: int) -> None:
    from .descendants import put_mark

    assert process.stdin
    put_mark(process.pid, mark)
    os.write(process.stdin.fileno(), b"\n")


class _Capture:
    """The start and the end of a stream, however long it grows."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._omitted = 0

    def add(self, data: bytes) -> None:
        room = _KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(0, len(self._tail) - _KEPT_BYTES)
        del self._tail[:excess]
        self._omitted += excess

    def text(self) -> str:
        gap = b"\n[%d bytes left out; redirect the output to a file to keep it all]\n" % self._omitted
        return (gap if self._omitted else b"").join([self._head, self._tail]).decode(errors="replace")


def _collect(process: Popen[bytes], stdout: _Capture, stderr: _Capture, timeout: float) -> bool:
    """Read until the command ends, not until EOF, which a child left behind may hold off. False on a time-out."""
    import selectors
    from subprocess import TimeoutExpired

    assert process.stdout and process.stderr
    deadline = time.monotonic() + timeout
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ, stdout)
        selector.register(process.stderr, selectors.EVENT_READ, stderr)
        while selector.get_map():
            if process.returncode is None and process.poll() is not None:
                deadline = time.monotonic() + _STRAGGLER_SECONDS
            last_round = time.monotonic() > deadline
            for key, _ in selector.select(_TICK_SECONDS):
                if data := os.read(key.fd, 2**20):
                    key.data.add(data)
                else:
                    selector.unregister(key.fd)
            if last_round:
                break
    try:
        process.wait(None if timeout == float("inf") else max(0, deadline - time.monotonic()))
    except TimeoutExpired:
        return False
    return True


def shell() -> str:
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)


def _home(process_id: str) -> str:
    root = folder("processes")
    started = {name: _read(f"{root}/{name}", "command") for name in os.listdir(root) if _read(f"{root}/{name}", "pid")}
    if process_id not in started:
        raise LookupError(f"There is no background process {process_id!r}. Those started so far: {started}")
    return f"{root}/{process_id}"


def _is_running(home: str) -> bool:
    import fcntl

    with open(f"{home}/log", "rb") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _read(home: str, name: str) -> str:
    try:
        with open(f"{home}/{name}", encoding="utf-8") as file:
            return file.read()
    except FileNotFoundError:
        return ""


def _write(home: str, name: str, value: object) -> None:
    with open(f"{home}/{name}", "w", encoding="utf-8") as file:
        file.write(str(value))
