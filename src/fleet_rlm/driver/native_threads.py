"""Which libraries have threads of their own in this process. A fork lacks them, and most would wait for them for ever.

Thread names say too little, and some sandboxes cannot read them. So this reads the C library's record of each thread
for the function that it was started with, and asks whose that is. A thread that cannot be traced counts as unknown.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from contextlib import suppress

# These start new threads in a fork. NumPy's, SciPy's and pandas' threads are OpenBLAS's and Arrow's.
# DuckDB only seems harmless: on an old connection, reading Parquet hangs and `close` crashes.
_HARMLESS = ("libopenblas", "libscipy_openblas", "libarrow")
_UNKNOWN = "an unknown library"
_GET_ROBUST_LIST = {"x86_64": 274, "aarch64": 100}
_RECORD_WORDS = 160

_libraries: dict[int, str] = {}


def libraries_that_need_threads() -> list[str]:
    global _libraries
    tasks = os.listdir("/proc/self/task") if sys.platform == "linux" else []
    if len(tasks) < 2:
        return []
    pythons = {thread.native_id for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    native = set(map(int, tasks)) - pythons - {os.getpid()}
    _libraries = {task: _libraries[task] if task in _libraries else _library_of(task) for task in native}
    return sorted({name.split(".")[0] for name in _libraries.values() if name and not name.startswith(_HARMLESS)})


def _library_of(task: int) -> str:
    """The name of its file. Empty for Python itself, and for a thread that has ended."""
    with suppress(Exception):
        import ctypes

        for _ in range(50):  # A thread that is starting or ending has no record.
            if record := _record_of(task):
                break
            time.sleep(0.002)
        function, argument = _read_words(record + _start_offset(), 2)
        file = _file_at(function)
        if file.startswith(("libstdc++", "libc++")):  # The argument of a `std::thread` begins with its maker's vtable.
            file = _file_at(_read_words(argument, 1)[0])
        python = _file_at(ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value or 0)
        return "" if file == python != _UNKNOWN else file
    return _UNKNOWN if os.path.exists(f"/proc/self/task/{task}") else ""


def _record_of(task: int) -> int:
    """An address within glibc's record of the thread: the one that it gave to the kernel for its robust mutexes."""
    import ctypes

    head, size = ctypes.c_size_t(), ctypes.c_size_t()
    if ctypes.CDLL(None).syscall(_GET_ROBUST_LIST[os.uname().machine], task, ctypes.byref(head), ctypes.byref(size)):
        raise OSError("The thread has ended, or the kernel does not say.")
    return head.value


@functools.cache
def _start_offset() -> int:
    """From there to the start function and its argument. No header gives it, so look in a thread that we start."""
    import ctypes

    libc, thread, argument = ctypes.CDLL(None), ctypes.c_size_t(), 0x5EED
    libc.pthread_self.restype = ctypes.c_size_t
    start = [ctypes.cast(libc.getpid, ctypes.c_void_p).value, argument]
    into_record: int = _record_of(0) - libc.pthread_self()
    if libc.pthread_create(ctypes.byref(thread), None, libc.getpid, ctypes.c_size_t(argument)):
        raise OSError("No thread could be started.")
    try:
        words = _read_words(thread.value + into_record, _RECORD_WORDS)
    finally:
        libc.pthread_join(thread, None)
    return 8 * next(index for index in range(len(words)) if words[index : index + 2] == start)


def _read_words(address: int, count: int) -> list[int]:
    """Through a pipe, so that a bad address is an error and not a crash."""
    import ctypes

    reader, writer = os.pipe()
    try:
        if ctypes.CDLL(None).write(writer, ctypes.c_size_t(address), ctypes.c_size_t(8 * count)) <= 0:
            raise OSError("That memory cannot be read.")
        return list(memoryview(os.read(reader, 8 * count)).cast("Q"))
    finally:
        os.close(reader)
        os.close(writer)


def _file_at(address: int) -> str:
    import ctypes

    info = (ctypes.c_char_p * 4)()  # `Dl_info`, which begins with the path
    found = ctypes.CDLL(None).dladdr(ctypes.c_size_t(address), info)
    return os.path.basename(os.fsdecode(info[0])) if found and info[0] else _UNKNOWN
