"""The program at the far end. It runs the driver, carries its lines and files, and tidies up when stdin closes.

Any Python 3 must be able to parse this file, so that an old one can say that it is too old.
"""

import contextlib
import json
import os
import shutil
import signal
import stat
import struct
import subprocess
import sys
import tempfile
import threading
import time
from queue import SimpleQueue

READY = b"fleet-rlm relay ready\n"
HEADER = struct.Struct("!cII")  # kind, the number of the transfer, size
PART_BYTES = 2**18
LINES, PUT, TAKE, PART, DONE, FAILED = b"L", b"P", b"T", b"p", b"D", b"F"
OLDEST_PYTHON = (3, 10)
_PARTING_SECONDS = 2
_writing = threading.Lock()


def _send(kind: bytes, number: int = 0, body: bytes = b"") -> None:
    with _writing:
        frame = memoryview(HEADER.pack(kind, number, len(body)) + body)
        while frame:
            frame = frame[os.write(1, frame) :]


def _offer(number: int, path: str, max_bytes: int) -> None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > max_bytes:
                raise OSError("it is not a regular file of at most " + str(max_bytes) + " bytes")
            for part in iter(lambda: file.read(PART_BYTES), b""):
                _send(PART, number, part)
        _send(DONE, number)
    except (OSError, ValueError) as error:
        _send(FAILED, number, ascii(str(error)).encode())


def _serve(lines: "SimpleQueue[bytes]", folder: str) -> None:
    paths = {}
    for header in iter(lambda: sys.stdin.buffer.read(HEADER.size), b""):
        kind, number, size = HEADER.unpack(header)
        body = sys.stdin.buffer.read(size)
        try:
            if kind == LINES and body:
                lines.put(body)
            elif kind == TAKE:
                name, max_bytes = json.loads(body)
                threading.Thread(target=_offer, args=(number, folder + name, max_bytes), daemon=True).start()
            elif kind == PUT:
                os.makedirs(folder, exist_ok=True)
                open(folder + body.decode(), "xb").close()
                paths[number] = folder + body.decode()
            elif kind == PART and number in paths:
                with open(os.open(paths[number], os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "wb") as file:
                    file.write(body)
            elif kind == DONE and paths.pop(number, None):
                _send(DONE, number)
            elif kind == FAILED and number in paths:
                os.unlink(paths.pop(number))
        except OSError as error:
            if number in paths:
                with contextlib.suppress(OSError):
                    os.unlink(paths.pop(number))
            _send(FAILED, number, ascii(str(error)).encode())


def _serve_then_stop(driver: "subprocess.Popen[bytes]", folder: str) -> None:
    lines = SimpleQueue[bytes]()
    threading.Thread(target=_carry_in, args=(driver, lines), daemon=True).start()
    try:
        _serve(lines, folder)
        lines.put(b"")  # The driver then ends its workers.
        time.sleep(_PARTING_SECONDS)
    finally:
        driver.kill()


def _carry_in(driver: "subprocess.Popen[bytes]", lines: "SimpleQueue[bytes]") -> None:
    """On a thread of its own, so that a driver that does not read cannot hide the host's end."""
    assert driver.stdin
    with contextlib.suppress(OSError), driver.stdin as stdin:
        for body in iter(lines.get, b""):
            stdin.write(body)
            stdin.flush()


def _carry_out(output: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        for lines in iter(lambda: os.read(output, PART_BYTES), b""):
            _send(LINES, 0, lines)


def _wait_for(driver: "subprocess.Popen[bytes]") -> int:
    """As a container's first process, this adopts all orphans. Unless reaped, they would use up its processes."""
    with contextlib.suppress(ChildProcessError):
        while driver.returncode is None:
            pid, status = os.wait()
            if pid == driver.pid:
                driver.returncode = os.waitstatus_to_exitcode(status)
    return driver.wait()


def main() -> None:
    """Read the bootstrap's arguments and environment from stdin, and serve until the host or the driver is gone."""
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("python3 must be 3.10 or newer, and is " + sys.version.split()[0])
    arguments, env = json.loads(sys.stdin.buffer.readline())
    root = os.path.realpath(tempfile.mkdtemp(prefix="fleet-rlm-"))
    try:
        driver = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=root,
            env={**os.environ, **env, "FLEET_RLM_ROOT": root},
            start_new_session=True,
        )
        assert driver.stdout
        output = driver.stdout.fileno()
        os.read(output, PART_BYTES)  # the bootstrap's sign of life
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: driver.terminate())
        os.write(1, READY)
        threading.Thread(target=_serve_then_stop, args=(driver, root + "/transfer/"), daemon=True).start()
        carrier = threading.Thread(target=_carry_out, args=(output,), daemon=True)
        carrier.start()
        status = _wait_for(driver)
        carrier.join(_PARTING_SECONDS)  # A child of the driver may keep its output open.
    finally:
        shutil.rmtree(root, ignore_errors=True)
    os._exit(status if status >= 0 else 128 - status)  # An ordinary exit would wait for the thread that reads stdin.


if __name__ == "__main__":
    main()
