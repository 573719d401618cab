"""A confined process, watched from the event loop with no thread of its own."""

import asyncio
import contextlib
import os
import secrets
import subprocess
import time
from collections.abc import Callable
from typing import IO

from fleet_rlm.providers.offline.launch import Jailed
from fleet_rlm.testing.emulator.log import Log
from fleet_rlm.testing.emulator.refusal import Refusal

_PIPE_BYTES = 2**16


class Process:
    """A command in a sandbox, with its log."""

    def __init__(self, jailed: Jailed, name: str | None, log: Log, frame_bytes: Callable[[], int | None]) -> None:
        self.id = f"prc_{secrets.token_hex(8)}"
        self.name = name
        self.created_at = time.time()
        self.log = log
        self.returncode: int | None = None
        """As a shell gives it: 128 + the signal, if one ended the process."""
        self.timed_out = False
        self.options: dict[str, object] = {}
        """Those of its request that the API reports back."""
        self._jailed = jailed
        self._frame_bytes = frame_bytes
        self._loop = asyncio.get_running_loop()
        self._stdin: asyncio.WriteTransport | None = None
        self._ended = asyncio.Event()

    async def watch(self, timeout: float | None) -> None:
        """Start to collect output, and kill the process after `timeout` seconds."""
        if stdin := self._jailed.process.stdin:
            self._stdin, _ = await self._loop.connect_write_pipe(asyncio.Protocol, stdin)
        self._watcher = asyncio.create_task(self._watch(timeout))

    def write(self, data: bytes, *, eof: bool = False) -> None:
        """Send input, and with `eof` close it."""
        self._require_running()
        if self._stdin is None or self._stdin.is_closing():
            raise Refusal("STDIN_CLOSED", "the process's stdin is closed")
        self._stdin.write(data)
        if eof:
            self._stdin.close()

    def signal(self, number: int) -> None:
        """Send a signal to a process that still runs."""
        self._require_running()
        self._jailed.signal(number)

    async def wait(self, timeout: float | None = None) -> None:
        """Wait until it has ended, or for `timeout` seconds."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), timeout)

    async def kill(self) -> None:
        """End the process and all that it started."""
        self._jailed.process.terminate()
        await self.wait()

    def _require_running(self) -> None:
        if self.returncode is not None:
            raise Refusal("PROCESS_TERMINAL", "the process has ended")

    async def _watch(self, timeout: float | None) -> None:
        popen = self._jailed.process
        assert popen.stdout and popen.stderr
        pipes = {"stdout": popen.stdout, "stderr": popen.stderr}
        for channel, pipe in pipes.items():
            os.set_blocking(pipe.fileno(), False)
            self._loop.add_reader(pipe, self._collect, channel, pipe)
        try:
            await asyncio.wait_for(_exit_of(popen), timeout)
        except TimeoutError:
            self.timed_out = True
            popen.terminate()
            await _exit_of(popen)
        for channel, pipe in pipes.items():
            self._collect(channel, pipe, 16 * _PIPE_BYTES)  # The most that a pipe can hold.
            self._loop.remove_reader(pipe)
        if self._stdin and (not self._stdin.is_closing() or self._stdin.get_write_buffer_size()):
            self._stdin.abort()
        self._jailed.kill()  # All has ended, so this only closes descriptors.
        self.returncode = popen.returncode
        self.log.close()
        self._ended.set()

    def _collect(self, channel: str, pipe: IO[bytes], limit: int = _PIPE_BYTES) -> None:
        try:
            data = os.read(pipe.fileno(), limit)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(pipe)
        size = self._frame_bytes() or _PIPE_BYTES
        for start in range(0, len(data), size):
            self.log.append(channel, data[start : start + size])


async def _exit_of(popen: "subprocess.Popen[bytes]") -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(AttributeError, OSError), contextlib.ExitStack() as stack:
        descriptor = os.pidfd_open(popen.pid)
        stack.callback(os.close, descriptor)
        exited = asyncio.Event()
        loop.add_reader(descriptor, exited.set)
        stack.callback(loop.remove_reader, descriptor)
        if popen.poll() is None:
            await exited.wait()
    while popen.poll() is None:  # noqa: ASYNC110 - only Linux has a descriptor to wait on
        await asyncio.sleep(0.01)
