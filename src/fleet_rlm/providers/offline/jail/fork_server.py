"""A clean process that has imported the warden and the driver, and makes a copy of itself for each sandbox.

It was started by exec, and never sees a plan, a secret or user code.
"""

import _socket
import os
import signal
import struct

from . import libc
from .syscalls import NUMBERS

_AS_SIBLING = 0x8000 | signal.SIGCHLD
_DESCRIPTORS = struct.Struct("4i")
# The driver loads the last two on first use, which nearly every run makes.
_DRIVER_MODULES = ("supervisor", "reloading", "media")


def serve(requests: int) -> int:
    """Returns only in a copy, with its socket to the host. The server ends when the host's end closes."""
    for name in _DRIVER_MODULES:
        __import__(f"_fleet_rlm.{name}")
    server = _socket.socket(fileno=requests)
    while rights := server.recvmsg(1, _socket.CMSG_SPACE(_DESCRIPTORS.size))[1]:
        *streams, host = _DESCRIPTORS.unpack(rights[0][2])
        # A sibling, and so the host's own child: the host can wait for it, and it notices the host's death.
        is_copy = libc.call("syscall", NUMBERS["clone"], _AS_SIBLING, 0, 0, 0, 0) == 0
        for number, stream in enumerate(streams):
            if is_copy:
                os.dup2(stream, number)
            os.close(stream)
        if is_copy:
            server.close()
            os.setsid()
            os.write(host, struct.pack("i", os.getpid()))
            return int(host)
        os.close(host)
    os._exit(0)
