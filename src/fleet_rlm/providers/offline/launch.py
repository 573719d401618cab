"""Starting a confined process. `jail/` is the other half."""

import compileall
import contextlib
import functools
import marshal
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from signal import NSIG
from subprocess import DEVNULL, PIPE
from time import monotonic
from typing import IO, Any

from fleet_rlm.errors import ConfigurationError, ConfinementError, SandboxError
from fleet_rlm.forks import hold_forks
from fleet_rlm.providers.offline import exposure, fork_server
from fleet_rlm.providers.offline.environments import Environment
from fleet_rlm.providers.offline.jail.plan import Plan
from fleet_rlm.providers.offline.python import Python, host_python

DEFAULT_MEMORY_MIB = 8192
DEFAULT_FILE_SIZE_MIB = 16384
MAX_PROCESSES = 2048 + 32 * (os.cpu_count() or 1)
"""With threads, of which numerical libraries start one for each processor."""
_RETRY_NAMESPACES_SECONDS = 60
# A fork copies the table of pages, so large values are checkpointed faster in large pages. Other C libraries ignore it.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

_JAIL = os.path.join(os.path.dirname(os.path.realpath(__file__)), "jail")
_BOOT = """\
import sys
for name in "_fleet_rlm", "_fleet_rlm_jail":
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__path__ = [sys.argv.pop()]
from _fleet_rlm_jail import warden
warden.main(int(sys.argv.pop()), as_server=sys.argv.pop() == "server")
from _fleet_rlm import supervisor
supervisor.main()
"""
_BOOT_IN_ENVIRONMENT = """\
import os, sys
sys.path[:] = filter(None, sys.path)
sys.modules["_fleet_rlm"] = type(sys)("_fleet_rlm")
sys.modules["_fleet_rlm"].__path__ = [sys.argv.pop()]
from _fleet_rlm import editables, folders, imports, plain_tier, supervisor
folders.STARTED_WITH.update(os.environ)
plain_tier.adapt_if_plain()
if folders.PROJECT_VARIABLE in os.environ:
    imports.call_in_each_python(editables.redirect_editables)
supervisor.main()
"""
_OTHER_PROVIDERS = (
    'Set DAYTONA_API_KEY to use Daytona, or start Docker and, in a clone, run pip install ".[docker]" to use Docker'
)

Stream = int | IO[Any]

_refusals: dict[str, tuple[float, str]] = {}
"""For each Python that got no namespaces: when to try them again, as each try costs a start, and why not."""


class Jailed:
    """A confined command, and everything that it starts."""

    def __init__(self, process: Any, warden: socket.socket) -> None:
        self.process = process
        """The warden, as a `Popen` or a `Forked`. It exits with the command's status, or 128 + its signal."""
        self.isolation = "none"
        self._warden = warden
        self._killing = threading.Lock()

    def signal(self, number: int) -> None:
        """Signal the command, if it still runs. With namespaces, this reaches their first process."""
        if number not in range(NSIG):
            raise ValueError(f"There is no signal {number}")
        with contextlib.suppress(OSError):
            self._warden.send(bytes([number]))

    def kill(self) -> None:
        """End every process, wait for that, and close the pipes. Safe to call twice."""
        with self._killing:
            self.process.terminate()
            self.process.wait()
            self._warden.close()
            for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
                if pipe:
                    with contextlib.suppress(OSError):
                        pipe.close()


def require_supported_system() -> None:
    """Raise `ConfinementError` on a system for which there is no jail."""
    if sys.platform not in ("linux", "darwin"):
        raise ConfinementError(
            f"The offline provider needs Linux or macOS, and this is {sys.platform}. "
            f"{_OTHER_PROVIDERS}, or run under WSL 2."
        )


def spawn(
    argv: list[str] | None,
    *,
    folder: Path,
    env: Mapping[str, str],
    cwd: Path | None = None,
    writable: Sequence[Path] = (),
    hidden: Sequence[Path] = (),
    python: Python | Environment | None = None,
    site_packages: Sequence[Path] | None = None,
    memory_mib: int | None = None,
    file_size_mib: int | None = None,
    allow_unconfined: bool = False,
    namespaces: bool = False,
    record: Path | None = None,
    timeout: float = 60,
    stdin: Stream = PIPE,
    stdout: Stream = PIPE,
    stderr: Stream = PIPE,
) -> Jailed:
    """Run `argv`, or the driver if that is None, able to write only in `folder` and `writable`.

    Returns once the process has proved that it is confined. `hidden` folders are unreadable even inside a system
    folder. `record` is a folder out of its reach, which lasts as long as it does: a byte written to the FIFO
    `STOP_FIFO` there lets any of the user's processes end it. With `namespaces` it gets a machine of its own, if this
    one allows that; `folder` must then be new.
    """
    require_supported_system()
    _check_environment(env)
    _cache_bytecode()
    root = os.path.realpath(folder)
    python = python or host_python()
    warden = python.executable
    if isinstance(python, Environment):  # The warden is not confined, so it is never this Python.
        warden, argv = sys.executable, argv or [python.executable, "-c", _BOOT_IN_ENVIRONMENT, exposure.DRIVER]
    if site_packages is not None:
        python = python._replace(site_packages=tuple(map(os.path.realpath, site_packages)))
    readable, listable = exposure.readable_paths(python, hidden)
    # A path inside the folder needs no grant, and an earlier command could have made it a link to anywhere.
    shared = [os.path.realpath(path) for path in writable if not path.is_relative_to(folder)]
    make_plan = functools.partial(
        Plan,
        as_root=os.getuid() == 0,
        cwd=os.path.abspath(cwd or root),
        writable=[root, *shared],
        python_link=exposure.python_link(python, root),
        argv=None if argv is None else [*map(os.fspath, argv)],
        readable=readable,
        listable=listable,
        by_name=exposure.paths_by_name(python),
        executable=python.executable,
        site_packages=[*python.site_packages],
        memory_bytes=(memory_mib or DEFAULT_MEMORY_MIB) * 2**20,
        file_size_bytes=(file_size_mib or DEFAULT_FILE_SIZE_MIB) * 2**20,
        processes=MAX_PROCESSES,
        canary=os.path.join(tempfile.gettempdir(), f"fleet-rlm-canary-{os.urandom(8).hex()}"),
        host_pid=os.getpid(),
        record=os.path.abspath(record) if record else None,
    )

    def start(*, own_machine: bool) -> Jailed:
        clean = exposure.clean_environment(python, root, "/tmp" if own_machine else f"{root}/tmp")
        plan = make_plan(
            namespaces=own_machine,
            env={**clean, **env, **({"FLEET_RLM_ROOT": root} if namespaces else {})},
            allow_unconfined=allow_unconfined and not own_machine,
        )
        try:
            return _launch(warden, plan, timeout, stdin, stdout, stderr)
        except TimeoutError:
            raise SandboxError(f"The offline sandbox did not start within {timeout:g} s") from None
        except (OSError, EOFError) as error:
            raise SandboxError(f"The offline sandbox failed to start with {python.executable}: {error}") from error

    return (
        _in_best_tier(start, python.executable) if namespaces and sys.platform == "linux" else start(own_machine=False)
    )


def _in_best_tier(start: Callable[..., Jailed], executable: str) -> Jailed:
    retry_at, why = _refusals.get(executable, (0, ""))
    if monotonic() > retry_at:
        try:
            return start(own_machine=True)
        except _NoNamespaces as error:
            retry_at, why = monotonic() + _RETRY_NAMESPACES_SECONDS, str(error)
    jailed = start(own_machine=False)
    _refusals[executable] = retry_at, why
    return jailed


def why_no_namespaces() -> str:
    """What kept the last sandbox that was refused namespaces from them."""
    return max(_refusals.values(), default=(0, ""))[1]


class _NoNamespaces(Exception):
    """They are refused, or half work."""


def _launch(executable: str, plan: Plan, timeout: float, stdin: Stream, stdout: Stream, stderr: Stream) -> Jailed:
    environment = exposure.startup_environment() | _HUGE_PAGES

    def execute(role: str, host: socket.socket, *streams: Stream) -> subprocess.Popen[bytes]:
        host.setblocking(True)  # whatever socket.setdefaulttimeout says
        return subprocess.Popen(
            [executable, "-I", "-S", "-X", "utf8", "-c", _BOOT, role, str(host.fileno()), _JAIL, exposure.DRIVER],
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            cwd="/",
            env=environment,
            pass_fds=[host.fileno()],
            start_new_session=True,  # Ctrl-C in the host's terminal is for the host to act on
        )

    def ask_for_a_copy(host: socket.socket) -> bool:
        descriptors = [stream if isinstance(stream, int) else stream.fileno() for stream in (stdin, stdout, stderr)]
        if sys.platform != "linux" or plan.argv is not None or min(descriptors) < 0:
            return False
        host.setblocking(True)
        kind = executable, _BOOT, environment, os.geteuid(), os.getegid()
        return fork_server.SERVER.request(
            kind, lambda requests: execute("server", requests, DEVNULL, DEVNULL, DEVNULL), [*descriptors, host.fileno()]
        )

    ours, theirs = socket.socketpair()
    with contextlib.ExitStack() as undo:
        undo.enter_context(ours).settimeout(timeout)
        with hold_forks(), theirs:
            process = None if ask_for_a_copy(theirs) else execute("warden", theirs, stdin, stdout, stderr)
        jailed = Jailed(process or fork_server.forked(ours), ours)
        undo.callback(jailed.kill)
        ours.sendall(marshal.dumps(vars(plan)))
        # The report is written, and the socket closed to the command, before any user code runs.
        report = ours.recv(65536)
        layers, problems = marshal.loads(report) if report or not plan.namespaces else ([], ["the set-up crashed"])
        if problems and plan.namespaces:
            raise _NoNamespaces("; ".join(problems))
        if problems and not plan.allow_unconfined:
            raise ConfinementError(
                f"This machine cannot confine an offline sandbox ({'; '.join(problems)}). {_OTHER_PROVIDERS}, "
                "or accept the risk with allow_unconfined=True or FLEET_RLM_ALLOW_UNCONFINED=1."
            )
        jailed.isolation = "+".join(layers) or "none"
        undo.pop_all()
    return jailed


def _check_environment(env: Mapping[str, str]) -> None:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ConfigurationError(f"Bad environment value {name!r}: a name has no '=', and neither part has a NUL")


@functools.cache
def _cache_bytecode() -> None:
    """A confined process cannot write the driver's bytecode, so each would compile it anew."""
    if os.access(exposure.DRIVER, os.W_OK):
        compileall.compile_dir(exposure.DRIVER, quiet=2, optimize=0)
