"""macOS: the sandbox behind `sandbox-exec`, entered without a second start. Untested; the canary guards it."""

import ctypes
import json
import os

from .plan import Plan

_PROFILE = """(version 1)
(deny default)
(allow process-fork file-read-metadata ipc-posix-sem)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.") (sysctl-name-prefix "kern.os")
    (sysctl-name "kern.version" "kern.hostname" "kern.argmax" "kern.maxfilesperproc" "kern.usrstack64"))
(allow file-read* (literal "/"))
(allow file-read* file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
(allow file-read* file-map-executable process-exec {readable} {writable})
(allow file-write* {writable})
"""


def restrict(plan: Plan) -> None:
    profile = _PROFILE.format(readable=_subpaths(plan.readable), writable=_subpaths(plan.writable))
    problem = ctypes.c_char_p()
    library = ctypes.CDLL("/usr/lib/libSystem.dylib")
    if library.sandbox_init(os.fsencode(profile), ctypes.c_uint64(0), ctypes.byref(problem)):
        raise OSError(os.fsdecode(problem.value or b"the profile was refused"))


def _subpaths(paths: list[str]) -> str:
    return " ".join(f"(subpath {json.dumps(os.path.realpath(path), ensure_ascii=False)})" for path in paths)
