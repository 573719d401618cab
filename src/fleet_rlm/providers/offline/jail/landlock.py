"""Landlock: which files a process may open, and from ABI 6 which processes it may signal."""

import os
import stat
import struct

from . import libc
from .descriptors import closing
from .plan import Plan

TRUNCATE_ABI = 3
SIGNAL_ABI = 6

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_REMOVE_FILE, _MAKE_CHAR, _MAKE_REG, _MAKE_BLOCK = 1 << 5, 1 << 6, 1 << 8, 1 << 11
_TRUNCATE, _IOCTL = 1 << 14, 1 << 15
_USE_FILE = _READ_FILE | _WRITE_FILE | _TRUNCATE
_RIGHTS_IN_ABI = {1: 13, 2: 14, 3: 15, 4: 15}  # 16 in later ones

_GRANTED_TO_ALL = {
    "/dev/null": _USE_FILE,
    "/dev/zero": _USE_FILE,
    "/dev/full": _USE_FILE,
    # multiprocessing keeps its locks here. It is not listable, so that the host's names must be guessed.
    "/dev/shm": _USE_FILE | _MAKE_REG | _REMOVE_FILE,
}


def abi() -> int:
    """The kernel's version of Landlock, or 0."""
    try:
        return libc.call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict(plan: Plan, version: int) -> None:
    if not version:
        raise OSError("the kernel has no Landlock, or it is switched off")
    known = (1 << _RIGHTS_IN_ABI.get(version, 16)) - 1
    tcp = 0b11 if version >= 4 and not plan.namespaces else 0
    signals_and_abstract_sockets = 0b11 if version >= SIGNAL_ABI else 0
    handled = struct.pack("QQQ", known, tcp, signals_and_abstract_sockets)
    grants = {
        **dict.fromkeys(plan.listable, _READ_DIR),
        **dict.fromkeys(plan.readable, _EXECUTE | _READ_FILE | _READ_DIR),
        **_GRANTED_TO_ALL,
        **({"/dev/tty": _USE_FILE | _IOCTL} if plan.namespaces else {}),
        **dict.fromkeys(plan.writable, ~(_MAKE_CHAR | _MAKE_BLOCK)),
    }
    with closing(libc.call("syscall", _CREATE_RULESET, handled, len(handled), 0)) as ruleset:
        for path, rights in grants.items():
            _grant(ruleset, path, rights & known)
        libc.call("syscall", _RESTRICT_SELF, ruleset, 0)


def _grant(ruleset: int, path: str, rights: int) -> None:
    try:
        target = os.open(path, os.O_PATH)
    except OSError:
        return  # not on this machine, or out of the user's own reach
    with closing(target):
        if not stat.S_ISDIR(os.fstat(target).st_mode):
            rights &= _EXECUTE | _USE_FILE | _IOCTL
        libc.call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, target), 0)
