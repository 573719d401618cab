"""A seccomp filter for what Landlock leaves open: sockets, file metadata, other processes and kernel-wide objects.

Calls that need a capability are not named here, as the process has none.
"""

import ctypes
import errno
import os
import struct

from . import landlock, libc
from .syscalls import AUDIT_ARCH, MACHINE, NUMBERS

# A rule is BPF code that ends in a verdict on every path, so rules nest without any jump needing a label.
_instruction = struct.Struct("HBBI").pack
_LOAD, _AND, _JUMP_EQUAL, _JUMP_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06


def _fail(number: int) -> bytes:
    return _instruction(_RETURN, 0, 0, 0x50000 | number)


_ALLOW = _instruction(_RETURN, 0, 0, 0x7FFF0000)
_ASK_WARDEN = _instruction(_RETURN, 0, 0, 0x7FC00000)
_REFUSE = _fail(errno.EPERM)
_ABSENT = _fail(errno.ENOSYS)
_DO_NOTHING = _fail(0)

_REFUSED = (
    *("ptrace", "process_vm_readv", "process_vm_writev", "kcmp", "migrate_pages", "move_pages"),
    *("shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl"),
    *("msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink", "add_key", "request_key", "keyctl"),
    *("unshare", "setns", "bpf", "perf_event_open", "userfaultfd", "syslog"),
    *("inotify_add_watch", "fanotify_init", "utime", "utimes", "futimesat"),
)
_XATTRS = [f"{form}{verb}xattr" for form in ("", "l", "f") for verb in ("get", "set", "list", "remove")]
_SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
_TUNING = ("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler")

# From 424 on, all architectures number alike. Programs have a fallback for calls this new, so all but these few are
# absent: io_uring, clone3, openat2, the x32 ABI and whatever a later kernel adds.
_FIRST_RECENT = _PIDFD_SEND_SIGNAL = 424
# pidfd_open, close_range, faccessat2, epoll_pwait2, Landlock's three, futex_waitv, map_shadow_stack
_RECENT_ALLOWED = (434, 436, 439, 441, 444, 445, 446, 449, 453)

# TCGETS, TCGETS2, TIOCGPGRP, TIOCGWINSZ, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX
_IOCTLS_ALLOWED = (0x5401, 0x802C542A, 0x540F, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)
# Setting up a terminal: not typing into it (TIOCSTI), nor loading another line discipline (TIOCSETD).
_TERMINAL_IOCTLS = (
    *(0x5402, 0x5403, 0x5404, 0x402C542B, 0x402C542C, 0x402C542D),  # TCSETS, TCSETSW, TCSETSF, and each with a 2
    *(0x5409, 0x540A, 0x540B, 0x5411, 0x5414),  # TCSBRK, TCXONC, TCFLSH, TIOCOUTQ, TIOCSWINSZ
    *(0x540E, 0x5410, 0x5422, 0x5429),  # TIOCSCTTY, TIOCSPGRP, TIOCNOTTY, TIOCGSID
    *(0x80045430, 0x40045431, 0x5441),  # TIOCGPTN, TIOCSPTLCK, TIOCGPTPEER
)
# F_SETOWN, F_SETOWN_EX (both aim signals), F_SETLEASE, F_NOTIFY
_FCNTLS_REFUSED = (8, 15, 1024, 1026)
_NEW_NAMESPACES = 0x7E020000
_AF_UNIX, _AF_INET, _AF_INET6 = 1, 2, 10
_SOCK_STREAM, _SOCK_DGRAM, _SOCK_SEQPACKET = 1, 2, 5
_DEFAULT_TCP_AND_UDP = (0, 6, 17)
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8


def install(landlock_abi: int, *, own_machine: bool) -> int | None:
    """Filter this process. Returns the descriptor on which the warden is asked, if there is one.

    On a machine of its own, whose network and terminals are not the host's, it may use those.
    """
    more = _own_machine_rules() if own_machine else {}
    if AUDIT_ARCH is None:
        raise OSError(f"there is no filter for {MACHINE}")
    try:
        return _load(_program(landlock_abi, _ASK_WARDEN, _warden_may_read_memory(), more), _NEW_LISTENER)
    except OSError as error:
        # A process can have one listener, and some containers take it. Without it only Landlock can police signals.
        if error.errno != errno.EBUSY or landlock_abi < landlock.SIGNAL_ABI:
            raise
    _load(_program(landlock_abi, _REFUSE, broker_metadata=False, more=more), 0)
    return None


def _warden_may_read_memory() -> bool:
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as scope:
            return int(scope.read()) < 2
    except OSError:
        return True


def _rules(landlock_abi: int, ask: bytes, broker_metadata: bool) -> dict[str, bytes]:
    # A datagram socket can send to any address, even when it is one of a pair.
    connected_only = _if(1, (_SOCK_STREAM, _SOCK_SEQPACKET), _ALLOW, _REFUSE, mask=0xF)
    # Path.touch() takes a success here to mean that the file exists.
    ignore_times = _if(1, (0,), _DO_NOTHING, _if(2, (0,), _REFUSE, _DO_NOTHING))
    rules = {
        **dict.fromkeys((*_REFUSED, "socket", "bind", "connect"), _REFUSE),
        **dict.fromkeys(_XATTRS, _fail(errno.ENOTSUP)),
        **dict.fromkeys(("chown", "lchown", "fchown", "fchownat"), _DO_NOTHING),
        **dict.fromkeys(("chmod", "fchmod", "fchmodat"), ask if broker_metadata else _DO_NOTHING),
        "utimensat": ask if broker_metadata else ignore_times,
        **dict.fromkeys(_TUNING, _if(0, (0,), _ALLOW, ask)),
        # Their first argument could choose every process of a group or a user.
        "setpriority": _if(0, (0,), _if(1, (0,), _ALLOW, ask), _REFUSE),
        "ioprio_set": _if(0, (1,), _if(1, (0,), _ALLOW, ask), _REFUSE),
        "socketpair": _if(0, (_AF_UNIX,), connected_only, _REFUSE),
        "clone": _if(0, (0,), _ALLOW, _REFUSE, mask=_NEW_NAMESPACES),
        "ioctl": _if(1, _IOCTLS_ALLOWED, _ALLOW, _fail(errno.ENOTTY)),
        "fcntl": _if(1, _FCNTLS_REFUSED, _REFUSE, _ALLOW),
    }
    if landlock_abi < landlock.SIGNAL_ABI:
        rules.update(dict.fromkeys(_SIGNALS, ask))
    if landlock_abi < landlock.TRUNCATE_ABI:
        # O_TRUNC empties a file even in the two access modes that do not ask to write.
        unchecked = (os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | os.O_ACCMODE)
        rules["open"] = _if(1, unchecked, _REFUSE, _ALLOW, mask=os.O_TRUNC | os.O_ACCMODE)
        rules["openat"] = _if(2, unchecked, _REFUSE, _ALLOW, mask=os.O_TRUNC | os.O_ACCMODE)
        rules["truncate"] = _REFUSE
    return rules


def _own_machine_rules() -> dict[str, bytes]:
    # Other families stay closed: some, such as vsock, know no namespaces, and the rest is kernel code to attack.
    tcp_or_udp = _if(1, (_SOCK_STREAM, _SOCK_DGRAM), _if(2, _DEFAULT_TCP_AND_UDP, _ALLOW, _REFUSE), _REFUSE, mask=0xF)
    return {
        "socket": _if(0, (_AF_UNIX,), _ALLOW, _if(0, (_AF_INET, _AF_INET6), tcp_or_udp, _REFUSE)),
        "socketpair": _if(0, (_AF_UNIX,), _ALLOW, _REFUSE),
        "bind": _ALLOW,
        "connect": _ALLOW,
        "ioctl": _if(1, _IOCTLS_ALLOWED + _TERMINAL_IOCTLS, _ALLOW, _fail(errno.ENOTTY)),
    }


def _program(landlock_abi: int, ask: bytes, broker_metadata: bool, more: dict[str, bytes]) -> bytes:
    numbers_by_rule: dict[bytes, list[int]] = {_ALLOW: [*_RECENT_ALLOWED]}
    if landlock_abi >= landlock.SIGNAL_ABI:
        numbers_by_rule[_ALLOW].append(_PIDFD_SEND_SIGNAL)
    for name, rule in (_rules(landlock_abi, ask, broker_metadata) | more).items():
        if name in NUMBERS:
            numbers_by_rule.setdefault(rule, []).append(NUMBERS[name])
    return b"".join(
        [
            _instruction(_LOAD, 0, 0, 4) + _instruction(_JUMP_EQUAL, 1, 0, AUDIT_ARCH) + _ABSENT,
            _instruction(_LOAD, 0, 0, 0),
            *(_among(tuple(numbers), rule) for rule, numbers in numbers_by_rule.items()),
            _instruction(_JUMP_AT_LEAST, 0, 1, _FIRST_RECENT) + _ABSENT + _ALLOW,
        ]
    )


def _among(values: tuple[int, ...], then: bytes) -> bytes:
    """Run `then` if the loaded word is one of the values; otherwise go on after it."""
    *others, last = values
    tests = [_instruction(_JUMP_EQUAL, len(others) - index, 0, value) for index, value in enumerate(others)]
    return b"".join([*tests, _instruction(_JUMP_EQUAL, 0, len(then) // 8, last), then])


def _if(argument: int, values: tuple[int, ...], then: bytes, otherwise: bytes, mask: int = 0xFFFFFFFF) -> bytes:
    """Branch on the low half of an argument, which is all that the kernel reads of an `int`."""
    load = _instruction(_LOAD, 0, 0, 16 + 8 * argument) + _instruction(_AND, 0, 0, mask)
    return load + _among(values, then) + otherwise


def _load(program: bytes, flags: int) -> int:
    address = ctypes.cast(ctypes.c_char_p(program), ctypes.c_void_p).value
    header = struct.pack("HP", len(program) // 8, address)
    return libc.call("syscall", NUMBERS["seccomp"], _SET_MODE_FILTER, flags, header)
