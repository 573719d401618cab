"""The unconfined parent of a confined command. However the command or the host ends, it leaves nothing behind.

The host sends a plan over a socket and gets one report back. Each later byte from it is a signal for the command.
"""

import _socket
import contextlib
import marshal
import os
import select
import signal
import struct
import sys
import time

from . import broker, libc, namespaces, processes
from .canary import Canary
from .confinement import Confinement
from .plan import STOP_FIFO, Plan
from .removal import remove_tree

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_CHECK_SIGNALS = {signal.SIGCHLD, signal.SIGALRM}
_KILLED = 128 + signal.SIGKILL


def main(host: int, *, as_server: bool) -> None:
    """Returns only in the confined process, and only when that is to run the driver."""
    if as_server:
        from .fork_server import serve

        host = serve(host)
    with open(host, "rb", closefd=False) as stream:
        plan = Plan(**marshal.load(stream))
    # Signals wait until there is a loop to act on them.
    signal.pthread_sigmask(signal.SIG_SETMASK, _STOP_SIGNALS | _CHECK_SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    hosts_canary = canary = Canary(plan.canary)
    if plan.namespaces:
        host = _become_first_process(plan, host, hosts_canary)
        plan, canary = _as_seen_inside(plan), Canary("/.canary")
    _become_command(plan, _fork_under_watch(plan, host, canary), canary, hosts_canary)


def _fork_under_watch(plan: Plan, host: int, canary: Canary) -> int:
    """Returns only in the child, with a socket for its report. The parent is its warden until both end."""
    if sys.platform == "linux":
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    ours, theirs = _socket.socketpair()
    child = os.fork()
    if child == 0:
        os.close(host)
        ours.close()
        canary.let_go()
        os.setsid()  # so that it has no terminal, and can never share a process group with the warden
        if sys.platform == "linux":
            libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
        return theirs.detach()

    status = _KILLED
    try:
        theirs.close()
        if not plan.host_pid:  # Inside the namespaces, code could put its own modules in a Python that lies in /tmp.
            sys.meta_path.clear()
        if sys.platform == "linux":
            libc.drop_privileges()
        status = _watch(plan, child, host, ours, canary)
    finally:
        if plan.host_pid and plan.namespaces:  # When a namespace's first process ends, the kernel ends the rest.
            processes.end_child(child)
        elif plan.host_pid:
            processes.end_descendants(child)
        if plan.record:
            remove_tree(plan.record)
    os._exit(status)


def _become_first_process(plan: Plan, host: int, canary: Canary) -> int:
    """Returns in the new namespaces, with a socket to the warden that stays outside them."""
    try:
        canary.listen()
        namespaces.enter()
        host = _fork_under_watch(plan, host, canary)
        namespaces.furnish(plan)
    except OSError as error:
        canary.remove()
        os.write(host, marshal.dumps(([], [str(error)])))
        os._exit(1)
    return host


def _as_seen_inside(plan: Plan) -> Plan:
    readable, writable = [*plan.readable, *namespaces.OWN_READABLE], [*plan.writable, *namespaces.OWN_WRITABLE]
    return Plan(**vars(plan) | {"readable": readable, "writable": writable, "host_pid": 0, "record": None})


def _become_command(plan: Plan, report_to: int, canary: Canary, hosts_canary: Canary) -> None:
    if sys.platform == "linux":
        libc.drop_privileges()
    confinement, warden = Confinement(plan, canary, hosts_canary), _socket.socket(fileno=report_to)
    report = marshal.dumps((confinement.layers, confinement.problems))
    if confinement.listener is None:
        warden.send(report)
    else:
        warden.sendmsg([report], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", confinement.listener))])
        os.close(confinement.listener)
    warden.close()
    if confinement.problems and not plan.allow_unconfined:
        os._exit(1)

    _settle_in(plan)
    if plan.argv is not None:
        _execute(plan.argv)


def _settle_in(plan: Plan) -> None:
    """Done only once confined: the folder may hold links from an earlier command, and `env` may hold LD_PRELOAD."""
    for folder in ("home", "tmp"):
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.join(plan.writable[0], folder), 0o700)
    if plan.python_link:
        with contextlib.suppress(FileExistsError):
            os.makedirs(os.path.dirname(plan.python_link), exist_ok=True)
            os.symlink(plan.executable, plan.python_link)
    os.chdir(plan.cwd)
    os.environ.clear()
    os.environ.update(plan.env)
    time.tzset()
    sys.path += plan.site_packages
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a host in the background hands it down ignored
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _execute(argv: list[str]) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        os.write(2, os.fsencode(f"{argv[0]}: {'command not found' if missing else error.strerror}\n"))
        os._exit(127 if missing else 126)


def _watch(plan: Plan, command: int, host: int, reports: _socket.socket, canary: Canary) -> int:
    """Serve the command until it is time to end, and return the status to exit with."""
    signals = _signal_pipe(outlives_its_parent=bool(plan.host_pid))
    try:
        # A set-up can hang, as on a dead mount.
        while reports.fileno() not in select.select([reports.fileno(), signals], [], [])[0]:
            if os.getppid() != plan.host_pid or not _STOP_SIGNALS.isdisjoint(os.read(signals, 4096)):
                return _KILLED
        report, rights, _, _ = reports.recvmsg(65536, _socket.CMSG_SPACE(4))
    finally:
        reports.close()
        canary.remove()
    if plan.namespaces and (not report or marshal.loads(report)[1]):
        plan.record = None  # The host tries again in the same folders, without namespaces.
    listener = struct.unpack("i", rights[0][2])[0] if rights else None
    stop = None
    if plan.record:
        os.mkfifo(f"{plan.record}/{STOP_FIFO}", 0o600)
        stop = os.open(f"{plan.record}/{STOP_FIFO}", os.O_RDWR)
    os.close(0)
    os.close(1)
    if not report:
        return 1
    with contextlib.suppress(ConnectionError):
        os.write(host, report)

    poll = select.poll()
    for descriptor in (host, signals, listener, stop):
        if descriptor is not None:
            poll.register(descriptor, select.POLLIN)
    # Not the end of the host's socket: a child that the host has forked would hold that open.
    while os.getppid() == plan.host_pid:
        if (status := _reap(command)) is not None:
            return status
        for descriptor, events in poll.poll():
            if events & select.POLLHUP:
                poll.unregister(descriptor)
            elif descriptor == listener:
                broker.answer(descriptor, plan.writable)
            elif descriptor == host:
                for number in os.read(host, 256):
                    os.kill(command, number)
            elif descriptor == stop or not _STOP_SIGNALS.isdisjoint(os.read(signals, 4096)):
                return _KILLED
    return _KILLED


def _signal_pipe(*, outlives_its_parent: bool) -> int:
    """A descriptor that yields signal numbers, with a SIGALRM whenever the host may have died."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in _STOP_SIGNALS | _CHECK_SIGNALS:
        signal.signal(number, lambda *_: None)
    if sys.platform != "linux":
        signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    elif outlives_its_parent:
        libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGALRM)  # also sent when only the thread that started us ends
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return signals


def _reap(command: int) -> int | None:
    """Collect the children that have ended. If the command is one, return its status as a shell would."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return None
        if pid == command:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
