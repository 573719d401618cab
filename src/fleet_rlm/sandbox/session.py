"""One sandbox, from its creation to its deletion."""

import atexit
import logging
import os
import tempfile
import threading
from pathlib import Path
from time import monotonic
from typing import Any, Self

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.sandbox.archives import everything_in, tar_stream
from fleet_rlm.sandbox.connection import Connection
from fleet_rlm.sandbox.driver import Driver, Greeting
from fleet_rlm.sandbox.phases import Phases
from fleet_rlm.sandbox.provider import Provider, Sandbox
from fleet_rlm.sandbox.repos import check_out
from fleet_rlm.sandbox.spec import Limits, SandboxSpec
from fleet_rlm.sandbox.threads import in_thread

logger = logging.getLogger(__name__)

_live: set["DaytonaSandboxSession"] = set()


class DaytonaSandboxSession:
    """One sandbox, on any provider."""

    greeting: Greeting

    def __init__(self, provider: str, sandbox: Sandbox, driver: Driver, phases: Phases, timeout: float) -> None:
        self.provider = provider
        self.sandbox_id = sandbox.id
        self.isolation = sandbox.isolation
        self.phase_timings_ms = phases.timings_ms
        self.commit: str | None = None
        self.driver = driver
        self._sandbox = sandbox
        self._phases = phases
        self._timeout = timeout
        self._users = 1
        self._lock = threading.Lock()
        _live.add(self)

    @classmethod
    def create(
        cls,
        provider: Provider,
        spec: SandboxSpec,
        limits: Limits,
        timeout: float,
        phases: Phases,
        *,
        repo_url: str | None = None,
        repo_ref: str | None = None,
    ) -> Self:
        deadline = monotonic() + timeout
        connection = Connection(limits)
        with phases("sandbox_create"):
            sandbox = provider.create(spec, connection, timeout=timeout, outage_seconds=limits.outage_seconds)
            session = cls(provider.name, sandbox, Driver(sandbox, connection, limits, timeout), phases, timeout)
        try:
            archive = repo_url and session._upload_repo(repo_url, repo_ref, deadline)
            with phases("driver_start"):
                session.greeting = session.driver.greet(deadline)
            if archive:
                with phases("repo_clone"):
                    session._unpack(archive, "workspace", deadline)
        except BaseException:
            with phases("cleanup"):
                session.discard()
            raise
        return session

    @property
    def workspace_path(self) -> str:
        return f"{self.greeting.root}/workspace"

    @property
    def constants(self) -> dict[str, Any]:
        """The paths that code sees as globals."""
        return {"REPO_PATH": self.workspace_path if self.commit else None}

    def delete(self) -> None:
        """Destroy the sandbox and all that is in it. Safe to call twice."""
        self.driver.close("The sandbox was deleted.")
        if self in _live:
            try:
                self._sandbox.delete()
            finally:
                _live.discard(self)

    async def adelete(self) -> None:
        await in_thread(self.delete, to_the_end=True)

    def discard(self) -> None:
        """Delete the sandbox without raising, so that a finished result or an earlier error is not lost."""
        try:
            self.delete()
        except Exception as error:
            logger.warning("%s", error)

    def share(self) -> None:
        with self._lock:
            self._users += 1

    def release(self) -> bool:
        """Give up one share. True for the last, whose holder is to delete the sandbox."""
        with self._lock:
            self._users -= 1
            return self._users == 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.discard, to_the_end=True)

    def _upload_repo(self, url: str, ref: str | None, deadline: float) -> str:
        with self._phases("repo_clone"), tempfile.TemporaryDirectory(prefix="fleet-rlm-repo-") as folder:
            self.commit = check_out(url, ref, Path(folder), deadline - monotonic())
            return self.driver.transfer.put(tar_stream(everything_in(Path(folder))))

    def _unpack(self, archive: str, place: str, deadline: float) -> None:
        try:
            self.driver.job("unpack", deadline - monotonic(), archive=archive, place=place)
        except OSError as error:
            raise WorkspaceError(f"The files could not be unpacked in the sandbox: {error}") from error


@atexit.register
def _delete_live_sandboxes() -> None:
    for session in list(_live):
        session.discard()


os.register_at_fork(after_in_child=_live.clear)  # They stay the parent's.
