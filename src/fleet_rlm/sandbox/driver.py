"""The host's handle on the driver of one sandbox."""

from typing import Any

from fleet_rlm.errors import SandboxError, SandboxLost, WorkspaceError
from fleet_rlm.sandbox.archives import Entry
from fleet_rlm.sandbox.cell import Cell
from fleet_rlm.sandbox.connection import Connection
from fleet_rlm.sandbox.copies_in import CopiesIn
from fleet_rlm.sandbox.greeting import Greeting
from fleet_rlm.sandbox.provider import Sandbox
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.sandbox.transfer import Transfer
from fleet_rlm.sandbox.worker import Worker

_JOB = '__import__("_fleet_rlm.jobs").jobs.perform(name, arguments)'


class Driver:
    """Gives workers and runs jobs, once the driver has been greeted."""

    greeting: Greeting
    spec: SandboxSpec | None = None
    """What the sandbox was made with, unless it was taken over."""

    def __init__(self, sandbox: Sandbox, connection: Connection, timeout: float) -> None:
        self.timeout = timeout
        self.limits = connection.limits
        self._transfer = Transfer(sandbox, self.limits, timeout, CopiesIn(self._fill).place)
        self.connection = connection
        connection.bind(sandbox)

    @property
    def transfer(self) -> Transfer:
        """Every file and every new worker goes through it, so this is where a forked child is refused."""
        self.connection.check_owner()
        return self._transfer

    def worker(self, name: str | None = None) -> Worker:
        """A handle on a new worker, or on the one of this name."""
        return Worker(self.connection, self.transfer, name)

    def unpack(self, archive: str, place: str, **options: Any) -> None:
        """Put in its place what `transfer.put_files` has sent, or an archive from `transfer.put`."""
        try:
            self.job("unpack", archive=archive, place=place, **options)
        except OSError as error:
            raise WorkspaceError(f"The files could not be unpacked in the sandbox: {error}") from error

    def _fill(self, entries: list[Entry], place: str) -> str:
        self.unpack(self.transfer.put_files(entries), place, clear=True)
        return f"{self.greeting.root}/{place}"

    def job(self, name: str, seconds: float | None = None, /, **arguments: Any) -> Any:
        """Call a function of `driver.jobs` in a process of its own. What it returns is not to be trusted."""
        timeout = seconds or self.timeout
        worker = self.worker()
        try:
            result = worker.run(
                Cell(timeout, self.limits),
                {"code": _JOB, "want_value": True, "want_text": False},
                {"name": name, "arguments": arguments},
                before=(worker.opening(checkpoints=False),),
                exact_value=True,
            )
        finally:
            worker.close()
        match result.value:
            case {"value": value}:
                return value
            case {"errno": int(number), "message": str(message), "path": str() | None as path}:
                raise OSError(number, message, *filter(None, [path]))
            case {"message": str(message)}:
                raise OSError(message)
        cause = (result.error or "its reply is malformed").strip().splitlines()[-1]
        if result.error_kind == "timeout":
            raise SandboxError(f"The sandbox did not finish {name} within {timeout:g} s.")
        raise SandboxError(f"The sandbox failed at {name}: {cause}")

    def close(self, why: str) -> None:
        """End the connection. Later calls raise `SandboxLost` with this reason."""
        self.connection.end(SandboxLost(why))
