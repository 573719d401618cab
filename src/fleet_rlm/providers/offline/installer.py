"""Making a virtual environment with packages in it. This runs on the host, unconfined, as `pip install` would."""

import collections
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from fleet_rlm.errors import ImageError

_LINES_IN_ERROR = 20


def install(
    folder: Path, packages: tuple[str, ...], on_log: Callable[[str], object], deadline: float, lock: int
) -> None:
    """The installer inherits `lock`, so that one which outlives a killed host still keeps other builds away."""
    python = str(folder / "bin" / "python")
    # Both compile the bytecode, which a sandbox cannot write. Neither may link to a cache, which it cannot read.
    if uv := shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", python, "--compile-bytecode", "--link-mode=copy"]
    else:
        installer = [python, "-I", "-u", "-m", "pip", "install", "--compile", "--disable-pip-version-check"]
    on_log(f"Making a virtual environment in {folder}")
    _run([sys.executable, "-I", "-m", "venv", *(["--without-pip"] if uv else []), str(folder)], on_log, deadline, lock)
    if packages:
        _run([*installer, "--", *packages], on_log, deadline, lock)


def _run(argv: list[str], on_log: Callable[[str], object], deadline: float, lock: int) -> None:
    last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_IN_ERROR)
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        pass_fds=[lock],
        start_new_session=True,  # so that compilers and build back ends end with it
    ) as process:

        def kill() -> None:
            if process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(min(deadline - monotonic(), threading.TIMEOUT_MAX), kill)
        try:
            timer.start()
            for line in process.stdout or ():
                last_lines.append(line.rstrip())
                on_log(last_lines[-1])
            process.wait()
        finally:
            timer.cancel()
            kill()
    if process.returncode:
        outcome = "ran out of time" if monotonic() >= deadline else "failed"
        raise ImageError("\n".join([f"The snapshot's build {outcome}.", *last_lines]))
