"""A sandbox on Daytona, on any line of its SDK: start-up, lease, files, handing over and deletion."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Set
from pathlib import Path
from typing import IO, Any, NoReturn, Self, TypeVar

from fleet_rlm.errors import ImageError, SandboxError, SandboxLost
from fleet_rlm.hosts import open_temporary
from fleet_rlm.providers.daytona.channel import Reader, Writer
from fleet_rlm.providers.daytona.machine import VOLUME_PATH, Machine
from fleet_rlm.providers.daytona.retries import Patience, account_patience
from fleet_rlm.providers.shipping import NoAnswer, Shipment, packed_driver, unusable_python
from fleet_rlm.sandbox.provider import Receiver
from fleet_rlm.threads import shared_loop, wait_for

ROOT = "/tmp/fleet-rlm"
DELETE_SECONDS = 20
_LAUNCHES_AT_ONCE = 16
"""Hundreds at once would keep the shared loop so busy that requests time out, and their retries make that worse."""

T = TypeVar("T")

_log = logging.getLogger(__name__)


class DaytonaSandbox:
    """A `Sandbox` on a `Machine`. Its methods block, and its work runs on the shared loop."""

    isolation = "daytona"
    remote = True

    def __init__(self, machine: Machine[Any], receiver: Receiver, outage_seconds: float) -> None:
        self.id = machine.id
        self._machine = machine
        self._receiver = receiver
        self._lease_seconds = machine.spec.lease_seconds
        self._patience = Patience(outage_seconds)
        self._reader = Reader(machine, self._patience, receiver)
        self._writer = Writer(machine, self._patience, self._spawn_vital)
        self._loop = shared_loop()
        self._owner_pid = os.getpid()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._setting_lease = asyncio.Lock()  # so that a late renewal cannot shorten what `detach` has set
        self._started = False
        self._detached = False
        self._ended: BaseException | None = None
        self._deletion: asyncio.Task[None] | None = None

    def start(self, patience: Patience, hello: bytes) -> Self:
        """Make the machine and run the bootstrap on it, or leave nothing behind."""
        try:
            self._run(self._start(patience, hello))
        except BaseException:
            try:
                self.delete()
            except SandboxError as error:  # raising it would hide why the start failed
                _log.warning("%s", error)
            raise
        return self

    def attach(self, patience: Patience) -> Self:
        """In place of `start`, for a machine whose driver already runs. A failure deletes nothing."""
        self._run(self._attach(patience))
        return self

    def detach(self, keep_seconds: int) -> dict[str, Any]:
        """If this fails, the sandbox is still ours."""
        return self._run(self._detach(keep_seconds))

    def send(self, lines: bytes) -> None:
        self._loop.call_soon_threadsafe(self._writer.add, lines)

    def reconnect(self) -> None:
        self._loop.call_soon_threadsafe(self._reader.reopen)

    def put(
        self, name: str, chunks: Iterable[bytes], timeout: float, *, on_progress: Callable[[float], None] | None = None
    ) -> None:
        """`on_progress` takes the fraction uploaded, which a retry sets back. It runs on the shared loop."""
        # A file can be sent again after a failure; the chunks come only once.
        with tempfile.TemporaryDirectory(prefix="fleet-rlm-", ignore_cleanup_errors=True) as folder:
            with (spool := Path(folder, "file")).open("wb") as file:
                file.writelines(chunks)
                size = max(file.tell(), 1)

            async def upload(note_progress: Callable[[], None]) -> None:
                def report(sent: int) -> None:
                    note_progress()
                    if on_progress:
                        on_progress(min(sent / size, 1))

                await self._machine.upload(spool, f"{ROOT}/transfer/{name}", report)

            self._run(self._transfer(upload, timeout))

    def take(self, name: str, max_bytes: int, timeout: float) -> IO[bytes]:
        with tempfile.TemporaryDirectory(prefix="fleet-rlm-") as folder:
            path, copy = f"{ROOT}/transfer/{name}", Path(folder, "file")
            self._run(self._transfer(lambda progress: self._machine.download(path, copy, max_bytes, progress), timeout))
            return open_temporary(copy)

    def delete(self) -> None:
        if os.getpid() == self._owner_pid and not self._detached:  # a forked child leaves its parent's sandbox alone
            wait_for(self._delete_once())

    async def _start(self, patience: Patience, hello: bytes) -> None:
        async with contextlib.AsyncExitStack() as turn:
            driver = await self._launch(patience, turn)
            await self._ship(driver.stdin + hello, min(patience.remaining, patience.outage_seconds))
        self._started = True

    async def _launch(self, patience: Patience, turn: contextlib.AsyncExitStack) -> Shipment:
        phase = "creating the sandbox and preparing its image"
        try:
            async with asyncio.timeout(patience.remaining):
                await self._machine.join()
                packing = self._spawn(asyncio.to_thread(packed_driver))  # while Daytona makes the sandbox
                await self._machine.create(patience)
                self.id = self._machine.id
                self._spawn_vital(self._keep_lease())
                phase = "waiting for the sandbox to boot"
                await self._machine.wait_until_started(patience)
                phase = "starting python3"
                await turn.enter_async_context(_launches(self._loop))
                self._spawn(self._open_second_connection())
                environment = {"FLEET_RLM_ROOT": ROOT}
                if self._machine.volume_kind:
                    environment |= {"FLEET_RLM_VOLUME": VOLUME_PATH, "FLEET_RLM_VOLUME_KIND": self._machine.volume_kind}
                driver = await packing
                await patience.retry(lambda: self._machine.launch(driver.argv, environment))
                return driver
        except TimeoutError:
            raise _timed_out(phase) from None

    async def _attach(self, patience: Patience) -> None:
        try:
            with contextlib.ExitStack() as undo:
                undo.callback(self._machine.leave)
                async with asyncio.timeout(patience.remaining):
                    await self._machine.join()
                    await self._machine.attach(patience)
                undo.pop_all()
        except TimeoutError:
            raise _timed_out("attaching to the sandbox") from None
        except SandboxLost as error:
            raise SandboxLost(f"Sandbox {self.id} has expired or was deleted, and its variables with it.") from error
        self._started = True
        self._reader.alive.set()
        self._spawn_vital(self._keep_lease())
        self._spawn_vital(self._reader.follow())

    async def _detach(self, keep_seconds: int) -> dict[str, Any]:
        async with self._setting_lease:
            patience = account_patience(60, self._patience.outage_seconds)
            address = await patience.retry(lambda: self._machine.detach(keep_seconds))
            self._machine.leave()
            self._detached = True
            self._end(SandboxLost("The sandbox was detached."))
        return address

    async def _open_second_connection(self) -> None:
        """The stream will keep one, and writes need another. Opening it now saves a handshake later."""
        with contextlib.suppress(SandboxError):
            await self._machine.touch()

    async def _ship(self, lines: bytes, seconds: float) -> None:
        """Send the driver while the stream opens. Waiting for both keeps later lines from overtaking it."""
        # The write gets the open connection, so the driver loads during any handshake that the stream needs.
        sending = self._spawn_vital(self._writer.write(lines))
        self._spawn_vital(self._reader.follow())
        try:
            async with asyncio.timeout(seconds):
                while not self._reader.alive.is_set():
                    try:
                        async with asyncio.timeout(self._patience.request_seconds):
                            await self._reader.alive.wait()
                    except TimeoutError:
                        self._reader.reopen()  # it may be the stream that is silent
                await asyncio.shield(sending)
        except TimeoutError:
            if failure := self._reader.failure or self._writer.failure:
                raise _as_lost(failure) from failure
            if self._reader.alive.is_set():
                raise _timed_out("sending the driver") from None
            raise unusable_python(f"it never answered in {seconds:.3g} s{self._reader.last_words}", NoAnswer) from None

    async def _keep_lease(self) -> NoReturn:
        patience = Patience(outage_seconds=self._lease_seconds)

        async def renew() -> None:
            async with self._setting_lease:
                await self._machine.renew_lease()

        while True:
            await asyncio.sleep(self._lease_seconds / 4)
            try:
                await patience.retry(renew)
            except SandboxLost:
                raise
            except SandboxError as error:
                _log.warning("The lease of sandbox %s was not renewed, and will be tried again: %s", self.id, error)

    async def _transfer(self, move: Callable[[Callable[[], None]], Awaitable[None]], timeout: float) -> None:
        patience = Patience(self._patience.outage_seconds, time.monotonic() + timeout)

        async def until_stalled() -> None:
            async with asyncio.timeout(patience.request_seconds) as stall:

                def note_progress() -> None:
                    if not stall.expired():
                        stall.reschedule(self._loop.time() + patience.request_seconds)

                await move(note_progress)

        try:
            async with asyncio.timeout(timeout):
                await patience.retry(until_stalled, limited=False)
        except TimeoutError:
            raise SandboxError(f"Moving a file to or from the sandbox took more than {timeout:.3g} s.") from None

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for work that stops, with the cause, if the sandbox ends first."""

        async def tracked() -> T:
            return await self._spawn(work)

        try:
            return wait_for(tracked())
        except concurrent.futures.CancelledError:
            assert self._ended
            raise self._ended from self._ended.__cause__

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._ended:
            task.cancel()
        return task

    def _spawn_vital(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run work whose failure is the end of the sandbox."""
        task = self._spawn(work)
        task.add_done_callback(self._check_vital)
        return task

    def _check_vital(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() or not (error := task.exception()) or self._ended:
            return
        if self._started or not isinstance(error, ImageError):
            error = _as_lost(error)
        self._end(error)
        if self._started:
            self._receiver.end(error)

    def _end(self, reason: BaseException, *, sparing: Set[object] = frozenset()) -> None:
        self._ended = self._ended or reason
        for task in self._tasks - sparing - {asyncio.current_task()}:
            task.cancel()

    async def _delete_once(self) -> None:
        self._deletion = self._deletion or asyncio.create_task(self._delete())
        if not self._deletion.done():
            await asyncio.shield(self._deletion)

    async def _delete(self) -> None:
        # Writes go on meanwhile: cancelling one would close a connection that the next sandbox can use.
        self._end(deleted := SandboxLost("The sandbox has been deleted."), sparing=self._writer.under_way)
        if cancelled := self._tasks - self._writer.under_way:
            await asyncio.wait(cancelled, timeout=1)
        try:
            async with asyncio.timeout(DELETE_SECONDS):
                outage_seconds = min(self._patience.outage_seconds, DELETE_SECONDS)  # leaves time to retry a hang
                await self._machine.delete(account_patience(DELETE_SECONDS, outage_seconds))
        except (SandboxError, TimeoutError) as error:
            cause = str(error) or "no answer"
            raise SandboxError(
                f"Sandbox {self._machine.id or '(never confirmed)'} could not be deleted ({cause}). "
                f"Daytona deletes it within {self._lease_seconds} s, when its lease ends."
            ) from error
        finally:
            self._end(deleted)


@functools.cache
def _launches(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """For each loop, since a forked process has a new one."""
    return asyncio.Semaphore(_LAUNCHES_AT_ONCE)


def _timed_out(phase: str) -> SandboxError:
    return SandboxError(f"Start-up on Daytona timed out while {phase}.")


def _as_lost(error: BaseException) -> SandboxLost:
    if isinstance(error, SandboxLost):
        return error
    lost = SandboxLost(f"The sandbox is gone. {error}")
    lost.__cause__ = error
    return lost
