"""A machine of the sandbox's own: its user, processes, loopback, `/tmp`, `/dev` and `/proc`."""

import _socket
import contextlib
import os
import resource
import struct

from . import libc, mounts
from .confinement import set_limit
from .plan import Plan
from .syscalls import NUMBERS

USER_ID = 1000

_NEW_MOUNTS, _NEW_HOSTNAME, _NEW_IPC = 0x20000, 0x4000000, 0x8000000
_NEW_USER, _NEW_PIDS, _NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_DETACH = 2
_RESERVED_PIDS = 300

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx"}
# The rest of /proc is about the host, and some of it is open to root even with no capability.
_OPEN_IN_PROC = {"1", "self", "thread-self", "mounts", "net"}
_OPEN_IN_PROC |= {"cpuinfo", "filesystems", "loadavg", "meminfo", "stat", "uptime", "version", "vmstat"}
_ETC = {
    "passwd": f"sandbox:x:{USER_ID}:{USER_ID}::{{home}}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "group": f"sandbox:x:{USER_ID}:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
}
OWN_READABLE = ("/proc", *(f"/etc/{name}" for name in _ETC))
OWN_WRITABLE = ("/tmp", "/dev/shm", "/dev/pts")


def enter() -> None:
    """This process gets every capability over what it makes from now on, and its next child is process 1."""
    user, group = os.geteuid(), os.getegid()
    libc.call("unshare", _NEW_USER | _NEW_PIDS)
    _write("/proc/self/setgroups", "deny")
    _write("/proc/self/uid_map", f"{USER_ID} {user} 1")
    _write("/proc/self/gid_map", f"{USER_ID} {group} 1")


def bounds_processes(as_root: bool) -> bool:
    """Root is exempt from RLIMIT_NPROC, which from Linux 5.14 counts in each namespace. From 6.14, so does pid_max."""
    major, minor, *_ = os.uname().release.partition("-")[0].split(".")
    return (int(major), int(minor)) >= ((6, 14) if as_root else (5, 14))


def furnish(plan: Plan) -> None:
    """Called in process 1. Afterwards the host's own mounts, network and processes are out of sight."""
    libc.call("unshare", _NEW_MOUNTS | _NEW_NETWORK | _NEW_IPC | _NEW_HOSTNAME)
    _socket.sethostname("sandbox")
    with contextlib.closing(_socket.socket()) as any_socket:
        libc.call("ioctl", any_socket.fileno(), _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))

    root, folder = mounts.NewRoot(), plan.writable[0]
    os.mkdir(root / "/etc")
    for name, text in _ETC.items():
        _write(root / f"/etc/{name}", text.format(home=f"{folder}/home"))
    _make_dev(root, plan)
    _make_proc(root, plan)
    os.makedirs(f"{folder}/tmp", 0o700, exist_ok=True)
    root.bind(f"{folder}/tmp", "/tmp", writable=True)
    root.show(plan.readable, [*plan.listable, *plan.by_name], own=("/dev", "/proc", "/tmp"))
    for path in plan.writable:  # Under the host's names, by which programs on the host find them too.
        root.bind(path, path, writable=True)

    os.chdir(root / "/")
    libc.call("syscall", NUMBERS["pivot_root"], b".", b".")
    libc.call("umount2", b".", _DETACH)
    os.chdir("/")


def _make_dev(root: mounts.NewRoot, plan: Plan) -> None:
    root.mount("tmpfs", "/dev/shm", f"size={plan.memory_bytes}")
    root.mount("devpts", "/dev/pts", "newinstance,ptmxmode=0666,max=256")
    for name in _DEVICES:
        root.bind(f"/dev/{name}", f"/dev/{name}")
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, root / f"/dev/{name}")


def _make_proc(root: mounts.NewRoot, plan: Plan) -> None:
    root.mount("proc", "/proc")
    if bounds_processes(plan.as_root):
        set_limit(resource.RLIMIT_NPROC, plan.processes)
        if plan.as_root:  # On an older kernel this would set the host's.
            _write(root / "/proc/sys/kernel/pid_max", str(_RESERVED_PIDS + plan.processes))
    os.mkdir(empty := root / "/.empty")
    for entry in list(os.scandir(root / "/proc")):
        if entry.name not in _OPEN_IN_PROC:
            mounts.cover(entry.path, empty if entry.is_dir() else "/dev/null")


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())
