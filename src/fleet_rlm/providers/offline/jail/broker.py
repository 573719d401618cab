"""The warden's answers to calls that the filter cannot judge, because they name a file or another process.

A process is named in a register, which cannot change while the caller waits, so the kernel is told to go on. A path
lies in memory that another thread could rewrite, so the warden opens the file, checks it, and makes the change itself.
"""

import contextlib
import ctypes
import errno
import os
import struct

from . import libc, processes
from .descriptors import closing
from .syscalls import NUMBERS

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_REQUEST = struct.Struct("QIIiIQ6Q")
_GO_ON = 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_NAMES = {number: name for name, number in NUMBERS.items()}


def answer(listener: int, writable: list[str]) -> None:
    request = ctypes.create_string_buffer(_REQUEST.size)
    with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller has stopped waiting
        libc.call("ioctl", listener, _RECEIVE, request)
        ticket, caller, _, number, _, _, *arguments = _REQUEST.unpack(request.raw)
        name = _NAMES[number]
        error = flags = 0
        try:
            if name in ("chmod", "fchmod", "fchmodat", "utimensat"):
                _change_metadata(caller, name, arguments, writable)
            else:
                _check_target(name, arguments)
                flags = _GO_ON
        except OSError as refusal:
            error = refusal.errno or errno.EPERM
        libc.call("ioctl", listener, _SEND, struct.pack("QqiI", ticket, 0, -error, flags))


def _as_int(register: int) -> int:
    return ctypes.c_int(register).value


def _check_target(name: str, arguments: list[int]) -> None:
    target = _as_int(arguments[1 if name in ("setpriority", "ioprio_set") else 0])
    if target == -1:
        raise PermissionError
    if target == 0:
        return  # the caller's own group, and no group spans the sandbox's edge
    if not processes.is_descendant(target if target > 0 else processes.member_of_group(-target)):
        raise PermissionError


def _change_metadata(caller: int, name: str, arguments: list[int], writable: list[str]) -> None:
    if name == "chmod":
        arguments = [_AT_FDCWD, *arguments]
    elif name == "fchmod":
        arguments = [arguments[0], 0, arguments[1]]
    start, path, value = _as_int(arguments[0]), arguments[1], arguments[2]
    follow = not (name == "utimensat" and arguments[3] & _AT_SYMLINK_NOFOLLOW)

    file = os.open(_as_seen_by(caller, start, path), os.O_PATH | (0 if follow or not path else os.O_NOFOLLOW))
    with closing(file):
        pinned = f"/proc/self/fd/{file}"
        name_of_file = os.readlink(pinned)
        if not f"{name_of_file}/".startswith(tuple(f"{folder}/" for folder in writable)):
            raise PermissionError
        # /proc/self/exe leads out of a namespace, to a file whose name there may look like one of the sandbox's own.
        if os.fstat(file).st_nlink and not os.path.samestat(os.fstat(file), os.lstat(name_of_file)):
            raise PermissionError
        if name == "utimensat":
            times = _read(caller, value, 32).ljust(32, b"\0") if value else None
            libc.call("utimensat", _AT_FDCWD, pinned.encode(), times, 0)
        else:
            os.chmod(pinned, value & 0o1777)  # never set-user-ID


def _as_seen_by(caller: int, start: int, address: int) -> str:
    """A path that leads the warden to the file that the caller means."""
    base = f"/proc/{caller}/cwd" if start == _AT_FDCWD else f"/proc/{caller}/fd/{start}"
    if not address and start != _AT_FDCWD:
        return base
    path = os.fsdecode(_read(caller, address, 4096).partition(b"\0")[0])
    if path.startswith("/proc/self/"):  # how the C library reaches a file without following links
        return path.replace("self", str(caller), 1)
    return os.path.join(base, path)


def _read(caller: int, address: int, size: int) -> bytes:
    with open(f"/proc/{caller}/mem", "rb", buffering=0) as memory:
        try:
            return os.pread(memory.fileno(), size, address)
        except (OSError, OverflowError):
            raise OSError(errno.EFAULT, "bad address") from None
