"""The system calls that `os` does not offer."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38


def call(function: str, *arguments: object) -> int:
    """Call a C function that returns -1 and sets `errno` when it fails."""
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result: int = getattr(_libc, function)(*words)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def drop_privileges() -> None:
    """Give up every capability for good: not even root gets one back by running a program."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    version_3_of_this_process = (ctypes.c_uint32 * 2)(0x20080522, 0)
    call("capset", version_3_of_this_process, bytes(24))
