"""A running offline sandbox: the bytes and files that pass between the host and its driver."""

import contextlib
import os
import socket
import stat
import struct
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from fleet_rlm.errors import SandboxError, SandboxLost
from fleet_rlm.providers.offline import launch
from fleet_rlm.providers.offline.copying import copy_entries
from fleet_rlm.providers.offline.environments import Environment
from fleet_rlm.providers.offline.jail.descriptors import open_folder
from fleet_rlm.providers.offline.jail.removal import remove_tree
from fleet_rlm.providers.offline.python import Python
from fleet_rlm.sandbox.archives import Entry, OnUnreadable
from fleet_rlm.sandbox.provider import SandboxRequest

_STDERR_TAIL_BYTES = 2000
# These programs would look the user up in /etc/passwd, which is the host's own business.
_IDENTITY = {
    "bin/whoami": "#!/bin/sh\necho sandbox\n",
    "home/.gitconfig": "[user]\nname = sandbox\nemail = sandbox@localhost\n",
}


class OfflineSandbox:
    """A `Sandbox` in a jail, which is started as this is made."""

    remote = False

    def __init__(
        self,
        record: Path,
        request: SandboxRequest,
        python: Python | Environment,
        volume: Path | None,
        home: Path,
        allow_unconfined: bool,
    ) -> None:
        self.id = record.name
        self._root = record / "root"
        self._receiver = request.receiver
        self._sending = threading.Lock()
        self._ended = threading.Lock()  # taken once, by whichever ends the sandbox first
        self._unsent = b""
        (self._root / "transfer").mkdir(parents=True)
        for name, text in _IDENTITY.items():
            (self._root / name).parent.mkdir()
            (self._root / name).touch(0o700 if name.startswith("bin/") else 0o600)
            (self._root / name).write_text(text)
        # duckdb reads this name. It would otherwise plan for all of the machine's memory, and fail where it can spill.
        env = {"SLURM_MEM_PER_NODE": str(_usable_mib(request.spec.memory_mib)), **request.spec.env}
        if volume:
            env |= {"FLEET_RLM_VOLUME": str(volume), "FLEET_RLM_VOLUME_KIND": "folder"}

        with contextlib.ExitStack() as undo, contextlib.ExitStack() as drivers_ends:
            # Sockets and not pipes: a write can time out, and a blocked thread can be woken.
            self._input, stdin = _socket_pair(undo, drivers_ends)
            self._output, stdout = _socket_pair(undo, drivers_ends)
            patience = divmod(max(int(min(request.outage_seconds, 2**31) * 10**6), 1), 10**6)
            self._input.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", *patience))
            self._stderr = undo.enter_context(tempfile.TemporaryFile(dir=record))
            self._jailed = launch.spawn(
                None,
                folder=self._root,
                env=env,
                writable=[volume] if volume else [],
                hidden=[home],
                python=python,
                memory_mib=request.spec.memory_mib,
                file_size_mib=request.spec.file_size_mib,
                allow_unconfined=allow_unconfined,
                namespaces=True,
                record=record,
                timeout=request.timeout,
                stdin=stdin.fileno(),
                stdout=stdout.fileno(),
                stderr=self._stderr,
            )
            undo.callback(self._jailed.kill)
            self.isolation = self._jailed.isolation
            self._host_pid = os.getpid()
            self._reader = threading.Thread(target=self._read, name="fleet-rlm-offline", daemon=True)
            self._reader.start()
            undo.pop_all()

    def send(self, lines: bytes) -> None:
        try:
            with self._sending:
                self._unsent += lines  # so that what Ctrl-C cuts short goes again with the next lines
                self._input.sendall(self._unsent)
                self._unsent = b""
        except OSError as error:
            self._unsent = b""
            if isinstance(error, BlockingIOError):  # any other means that it is gone, which the reader reports
                self._end("it stopped reading its input")
                self._release()

    def reconnect(self) -> None:
        """A local socket loses nothing, so there is nothing to open afresh."""

    def put(self, name: str, chunks: Iterable[bytes], timeout: float, *, on_progress: object = None) -> None:
        deadline = time.monotonic() + timeout
        try:
            with open(self._open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
                for chunk in chunks:
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it took more than {timeout:g} s")
                    file.write(chunk)
        except OSError as error:
            raise self._transfer_error(f"A file could not be put in the sandbox: {error}") from error

    def copy(
        self,
        name: str,
        entries: Iterable[Entry],
        timeout: float,
        on_unreadable: OnUnreadable | None,
        on_read: Callable[[int], object],
    ) -> None:
        """Code could plant links among the copies, so they are made outside its root, and moved in whole."""
        deadline = time.monotonic() + timeout
        draft = self._root.with_name(name)
        try:
            with (
                _made_folder(draft) as folder,
                contextlib.closing(copy_entries(entries, folder, on_unreadable)) as parts,
            ):
                for size in parts:
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it took more than {timeout:g} s")
                    if self._ended.locked():
                        raise SandboxLost(f"The offline sandbox {self.id} is gone")
                    on_read(size)
            with _made_folder(self._root / "transfer") as folder:
                os.rename(draft, name, dst_dir_fd=folder)
        except OSError as error:
            raise self._transfer_error(f"The files could not be put in the sandbox: {error}") from error
        finally:
            if self._ended.locked():
                self._release()
            with contextlib.suppress(OSError):
                remove_tree(str(draft))

    def take(self, name: str, max_bytes: int, timeout: float) -> IO[bytes]:
        try:
            descriptor = self._open(name, os.O_RDONLY)
        except (OSError, ValueError) as error:
            raise self._transfer_error(f"A file could not be taken from the sandbox: {error}") from error
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_size <= max_bytes:
            return open(descriptor, "rb")
        os.close(descriptor)
        raise SandboxError(f"The sandbox offered {name!r}, which is not a regular file of at most {max_bytes} bytes")

    def delete(self) -> None:
        if os.getpid() != self._host_pid:
            return  # a fork of the host shares these sockets, and must not shut them down
        self._ended.acquire(blocking=False)
        self._release()
        if threading.current_thread() is not self._reader:
            self._reader.join(5)

    def _open(self, name: str, flags: int) -> int:
        """The sandbox may have put a link or a FIFO in the place of the file, or of its folder."""
        if "/" in name:
            raise OSError(f"{name!r} is not a plain name")
        with _made_folder(self._root / "transfer") as folder:
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)

    def _transfer_error(self, message: str) -> SandboxError:
        if self._root.exists() and not self._ended.locked():
            return SandboxError(message)
        return SandboxLost(f"The offline sandbox {self.id} is gone")

    def _read(self) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                while data := self._output.recv(65536):
                    self._receiver.feed(data)
            if not self._ended.locked():  # a wait with a limit polls, which would hold up `delete`
                self._end(f"its driver ended with status {self._jailed.process.wait(2)}")
        except subprocess.TimeoutExpired:
            self._end("its driver closed its output")
        except Exception as error:
            self._end(f"its output could not be handled ({error!r})")
        finally:
            self._release()
            self._output.close()
            self._stderr.close()

    def _end(self, reason: str) -> None:
        if self._ended.acquire(blocking=False):
            start = max(os.fstat(self._stderr.fileno()).st_size - _STDERR_TAIL_BYTES, 0)
            tail = os.pread(self._stderr.fileno(), _STDERR_TAIL_BYTES, start).decode(errors="replace")
            self._receiver.end(SandboxLost(f"The offline sandbox {self.id} is gone: {reason}.\n{tail}".strip()))

    def _release(self) -> None:
        self._jailed.kill()
        for connection in (self._input, self._output):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        with self._sending:
            self._input.close()
            with contextlib.suppress(OSError):  # The warden cannot empty the record while `copy` fills it.
                remove_tree(str(self._root.parent))


def _made_folder(path: Path) -> contextlib.AbstractContextManager[int]:
    with contextlib.suppress(FileExistsError):
        path.mkdir()
    return open_folder(path)


def _usable_mib(limit: int | None) -> int:
    return min(limit or launch.DEFAULT_MEMORY_MIB, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20)


def _socket_pair(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return ours.enter_context(pair[0]), theirs.enter_context(pair[1])
