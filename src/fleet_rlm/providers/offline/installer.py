"""Making a virtual environment with packages in it. This runs on the host, unconfined, as `pip install` would."""

import collections
import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

from fleet_rlm.errors import ImageError
from fleet_rlm.providers.offline.python import python_in
from fleet_rlm.threads import cancellable

_LINES_IN_ERROR = 20
# Even with --only-binary, pip builds a URL that a wheel's metadata names. It cannot if it can start no program.
_PIP_THAT_RUNS_NOTHING = """\
import runpy, sys
def refuse(event, arguments):
    if event == "subprocess.Popen":
        raise PermissionError("only wheels can be installed for a local project")
sys.addaudithook(refuse)
runpy.run_module("pip", run_name="__main__")
"""


def install(
    folder: Path, packages: tuple[str, ...], on_log: Callable[[str], object], deadline: float, lock: int
) -> None:
    """The installer inherits `lock`, so that one which outlives a killed host still keeps other builds away."""
    run = functools.partial(_run, on_log=on_log, deadline=deadline, lock=lock)
    installer = _make_environment(folder, run, on_log, wheels_only=False)
    if packages:
        run([*installer, "--", *packages])


def install_apart(
    folder: Path,
    attempts: Sequence[tuple[Sequence[str], Sequence[str]]],
    on_log: Callable[[str], object],
    deadline: float,
    lock: int,
    *,
    wheels_only: bool,
) -> None:
    """Install the first of these pairs of packages and constraints that can be, running none of their wheels' code.

    Installers run the environment's Python, and so its `.pth` files: packages go elsewhere, and are moved in last.
    """
    run = functools.partial(_run, on_log=on_log, deadline=deadline, lock=lock, cwd=folder.parent)
    # uv would obey the settings of a project that is not trusted, even one that the data folder merely lies in.
    installer = _make_environment(folder, run, on_log, wheels_only=wheels_only, uv_options=["--project=/"])
    staged, constraints = folder / "staged", folder / "constraints.txt"
    for number, (packages, pins) in enumerate(attempts, 1):
        constraints.write_text("".join(f"{pin}\n" for pin in pins))
        try:
            if packages:
                # By a relative name, as uv splits this option at spaces.
                pinned = [f"--constraint={constraints.relative_to(folder.parent)}"] if pins else []
                run([*installer, f"--target={staged}", *pinned, "--", *packages])
            break
        except ImageError:
            if number == len(attempts) or monotonic() >= deadline:
                raise
            shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(exist_ok=True)
    for pip in (folder / "bin").glob("pip*"):
        pip.unlink()
    for command in (staged / "bin").glob("*"):
        # Python starts before the jail does, and reads such files as pyvenv.cfg and python._pth beside itself.
        steers_python = re.fullmatch(r"python[\d.]*|.*\.(cfg|_pth|txt)", command.name, re.IGNORECASE)
        if command.is_file() and not steers_python and not os.path.lexists(folder / "bin" / command.name):
            command.rename(folder / "bin" / command.name)
    shutil.rmtree(site_packages := python_in(folder).site_packages[0])
    staged.rename(site_packages)


def _make_environment(
    folder: Path,
    run: Callable[[list[str]], None],
    on_log: Callable[[str], object],
    *,
    wheels_only: bool,
    uv_options: Sequence[str] = (),
) -> list[str]:
    """Gives the command that installs there."""
    python, uv = str(folder / "bin" / "python"), shutil.which("uv")
    on_log(f"Making a virtual environment in {folder}")
    run([sys.executable, "-I", "-m", "venv", *(["--without-pip"] if uv else []), str(folder)])
    only = ["--only-binary=:all:"] if wheels_only else []
    # Both compile the bytecode, which a sandbox cannot write. Neither may link to a cache, which it cannot read.
    if uv:
        return [uv, "pip", "install", "--python", python, "--compile-bytecode", "--link-mode=copy", *only, *uv_options]
    pip = ["-c", _PIP_THAT_RUNS_NOTHING] if wheels_only else ["-m", "pip"]
    return [python, "-I", "-u", *pip, "install", "--compile", "--disable-pip-version-check", *only]


def _run(argv: list[str], on_log: Callable[[str], object], deadline: float, lock: int, cwd: Path | None = None) -> None:
    last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_IN_ERROR)
    with subprocess.Popen(
        argv,
        cwd=cwd,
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
            with cancellable(kill):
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
