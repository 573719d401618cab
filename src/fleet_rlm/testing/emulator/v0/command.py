"""A command in a session, with the ways of the real daemon's shell pipes."""

import asyncio
import re
import shlex
import uuid

from fleet_rlm.testing.emulator.cloud import Cloud, Sandbox
from fleet_rlm.testing.emulator.process import Process
from fleet_rlm.testing.emulator.refusal import Refusal

_PREFIXES = {"stdout": b"\1\1\1", "stderr": b"\2\2\2"}
_ATOMIC_WRITE_BYTES = 4096
_OUR_PATH = re.compile(r"\b(FLEET_RLM_\w+)=(/[\w./-]*)")


class Command:
    """It starts once the command `after` has ended."""

    def __init__(self, cloud: Cloud, sandbox: Sandbox, text: str, *, echo: bool, after: "Command | None") -> None:
        self.id = str(uuid.uuid4())
        self.text = text
        self.exit_code: int | None = None
        self.exit_was_seen = False
        self.log = bytearray()
        """Whole lines, each behind its stream's prefix. It is never trimmed."""
        self.changed = asyncio.Event()
        self._echo = echo
        self._process: Process | None = None
        self._held = dict.fromkeys(_PREFIXES, b"")
        self.running = asyncio.create_task(self._run(cloud, sandbox, after))
        self.running.add_done_callback(lambda _: self.changed.set())

    async def write(self, data: bytes) -> None:
        """Send a line of input, in pieces."""
        if self.exit_was_seen:
            raise Refusal("GONE", "command has already completed")
        data += b"" if data.endswith(b"\n") else b"\n"
        if self._process is None:
            raise Refusal("INTERNAL", "failed to open input pipe: no such file or directory")
        if self._echo:
            self._append("stdout", data)
        for start in range(0, len(data), _ATOMIC_WRITE_BYTES):
            try:
                self._process.write(data[start : start + _ATOMIC_WRITE_BYTES])
            except Refusal as ended:
                raise Refusal("INTERNAL", f"failed to write to input pipe: {ended}") from None
            await asyncio.sleep(0)  # Other writes get in between.

    def unmarked_log(self) -> bytes:
        """The log without its streams' prefixes."""
        return re.sub(b"|".join(_PREFIXES.values()), b"", self.log)

    async def kill(self) -> None:
        """End the command, if it has started."""
        if self._process:
            await self._process.kill()

    async def _run(self, cloud: Cloud, sandbox: Sandbox, after: "Command | None") -> None:
        if after:
            await asyncio.wait([after.running])
        script = _OUR_PATH.sub(lambda m: f"{m[1]}={shlex.quote(sandbox.environment({m[1]: m[2]})[m[1]])}", self.text)
        argv = ["/bin/sh", "-c", script if sandbox.source.has_python else f"PATH=/nonexistent; {script}"]
        try:
            process = self._process = await cloud.start_process(
                sandbox, argv, name=None, env={}, cwd=None, open_stdin=True, timeout=None
            )
        except Refusal as refusal:
            self._append("stderr", f"{refusal}\n".encode())
            self.exit_code = 126
            return
        position = 0
        while not (process.log.closed and position == process.log.last):
            await process.log.wait(position)
            frames, position = process.log.read(position, process.log.last), process.log.last
            for frame in frames:
                self._append(frame.channel, frame.data)
        for channel in _PREFIXES:
            self._append(channel, b"\n" if self._held[channel] else b"")
        if not self.text.startswith("exec "):  # That replaces the shell which would record the exit.
            self.exit_code = process.returncode

    def _append(self, channel: str, data: bytes) -> None:
        *lines, self._held[channel] = (self._held[channel] + data.replace(b"\0", b"")).split(b"\n")
        if lines and channel == "stderr" and len(self._held["stdout"]) > _ATOMIC_WRITE_BYTES:
            self.log += _PREFIXES["stdout"] + self._held["stdout"]  # A long line is torn.
            self._held["stdout"] = b""
        for line in lines:
            self.log += _PREFIXES[channel] + line + b"\n"
        self.changed.set()
