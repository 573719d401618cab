"""One sandbox, from its creation to its deletion."""

import atexit
import json
import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.forks import tell_of_forks
from fleet_rlm.interpreter.arguments import check_count
from fleet_rlm.sandbox.archives import everything_in
from fleet_rlm.sandbox.artifacts import Artifacts
from fleet_rlm.sandbox.driver import Driver
from fleet_rlm.sandbox.files import Files, StrPath
from fleet_rlm.sandbox.handles import Handle
from fleet_rlm.sandbox.phases import Phases
from fleet_rlm.sandbox.provider import Sandbox, detachable
from fleet_rlm.stored import refuse_newer, temporary_folder
from fleet_rlm.threads import Closing, async_twin, spawn
from fleet_rlm.workspace.changes import Changes
from fleet_rlm.workspace.context import Context
from fleet_rlm.workspace.edits import Edits, Source, checkout_source
from fleet_rlm.workspace.pipes import with_pipes_read
from fleet_rlm.workspace.repos import check_out
from fleet_rlm.workspace.selection import name_roots, with_tree
from fleet_rlm.workspace.trees import check_uncommitted, copy_history, left_behind, tree_at

logger = logging.getLogger(__name__)

VOLUME_FORMAT_VERSION = 1
_RETRY_SECONDS = 600

_live: set["DaytonaSandboxSession"] = set()


class DaytonaSandboxSession(Files, Closing):
    """One sandbox, on any provider. `DaytonaSandboxRuntime` makes it. File methods work on its workspace."""

    def __init__(self, provider: str, sandbox: Sandbox, driver: Driver, phases: Phases) -> None:
        super().__init__(driver, "workspace")
        self.provider = provider
        self.sandbox_id = sandbox.id
        self.isolation = sandbox.isolation
        self.phase_timings_ms = phases.timings_ms
        self.commit: str | None = None
        self.working_tree: Path | None = None
        """The user's folder that the workspace is a copy of, with `uncommitted`."""
        self.volume_path: str | None = None
        self.on_released: Callable[[DaytonaSandboxSession], None] = DaytonaSandboxSession.discard
        """What the last interpreter to leave does with it."""
        self._artifacts = Artifacts(driver)
        self._given: Sequence[StrPath] = ()
        self._project: Path | None = None
        """The host's own copy of the workspace: the working tree, or a checkout that lasts."""
        self._first_run = ""
        self._was_resumed = self._has_tree = self._is_leaving = False
        self._sandbox = sandbox
        self._edits = Edits(driver)
        self._context = Context(driver, self._edits)
        self._remove_checkout: Callable[[], object] = lambda: None
        self._users = 1
        self._lock = threading.Lock()
        self._syncing = threading.Lock()
        _live.add(self)
        tell_of_forks(self)

    @property
    def workspace_path(self) -> str:
        """The working directory of cells and commands, as the sandbox sees it."""
        return f"{self.driver.greeting.root}/workspace"

    @property
    def context_paths(self) -> list[str]:
        """Where the user's files and folders are in the sandbox."""
        return [f"{self.driver.greeting.root}/context/{name}" for name in self._context.names]

    @property
    def tree_path(self) -> str | None:
        """The place among the context that leads to the workspace, if that is a copy of `tree`."""
        return f"{self.driver.greeting.root}/context/{self._context.tree[1]}" if self._context.tree else None

    @property
    def constants(self) -> dict[str, Any]:
        """The paths that code sees as globals."""
        return {
            "REPO_PATH": self.workspace_path if self.commit or self._has_tree else None,
            "CONTEXT_PATHS": self.context_paths,
            "MEMORY_ROOT": self.volume_path,
            "ARTIFACTS_PATH": f"{self.driver.greeting.root}/artifacts",
        }

    @property
    def volume(self) -> Files:
        """The file methods, on the volume."""
        if not self.volume_path:
            raise ConfigurationError("This sandbox has no volume. Pass volume_name when it is made.")
        return Files(self.driver, "volume")

    def run(self, command: str, timeout: float | None = None, *, cwd: str | None = None) -> dict[str, Any]:
        """Run a shell command in the workspace. Returns `exit_code`, `stdout`, `stderr` and `ok`."""
        timeout = timeout or self.driver.timeout
        match self.driver.job("run", timeout + 5, command=command, timeout=timeout, cwd=cwd):
            case {"exit_code": int(code), "stdout": str(stdout), "stderr": str(stderr)}:
                return {"exit_code": code, "stdout": stdout, "stderr": stderr, "ok": code == 0}
        raise SandboxError("The sandbox's reply about a command is malformed.")

    def check_out(self, repo_url: StrPath, repo_ref: str | None = None, *, uncommitted: bool = False) -> None:
        """Replace the workspace with a checkout. If the repo cannot be fetched, the workspace stays as it is."""
        if uncommitted:
            check_uncommitted(repo_url, repo_ref)
            self.adopt_tree(tree_at(repo_url))
            self.update_context([path for path in self._given if os.path.exists(path)])
            return
        url = os.fspath(repo_url)
        folder, remove = temporary_folder(self, "fleet-rlm-repo-")
        try:
            commit = check_out(url, repo_ref, folder, self.driver.timeout)
            self.adopt_checkout(folder, commit, checkout_source(folder, url, repo_ref))
        except BaseException:
            remove()
            raise
        self._remove_checkout = remove
        if not repo_ref and (note := left_behind(repo_url)):
            logger.warning("%s", note)

    def adopt_checkout(self, folder: Path, commit: str | None, source: Source | None = None) -> None:
        """Replace the workspace with a copy of a checkout on the host. With a `source`, changes to it are followed."""
        archive = self.driver.transfer.put_files(everything_in(folder))
        self._edits.save()
        self._edits.set_aside(["workspace"])
        self._remove_checkout()
        self._context.drop_tree()
        self.driver.unpack(archive, "workspace", clear=True)
        self.commit, self.working_tree, self._project = commit, None, folder if source else None
        self._has_tree = False
        self._edits.sent({"workspace": source} if source else {}, {})

    def adopt_tree(self, tree: Path) -> None:
        """Replace the workspace with the history of the user's folder. Its files follow with `update_context`."""
        folder, remove = temporary_folder(self, "fleet-rlm-repo-")
        try:
            self.adopt_checkout(folder, copy_history(tree, folder, self.driver.timeout))
        finally:
            remove()
        self.working_tree = self._project = tree
        self._has_tree = True

    def update_context(self, paths: Sequence[StrPath]) -> int:
        """Make these the `CONTEXT_PATHS`, as they are now. Returns how many files and folders had to be sent."""
        paths = with_pipes_read(paths)
        with self._syncing:
            roots = with_tree(paths, self.working_tree)
            self._context.tree = next((root for root in roots if root[0] == self.working_tree), None)
            sent = self._context.sync(roots)
            del self._context.names[len(name_roots(paths)) :]
            self._given = paths
            return sent

    def changes(self) -> Changes:
        """How the repo and the context differ from what was sent, whoever changed them."""
        if (self.commit or self._has_tree or self._context.names) and self._was_resumed and not self._edits.sources:
            raise ConfigurationError("A resumed session does not know what was first sent to it, so it has no diff.")
        return self._edits.look()

    def diff(self) -> bytes:
        """`changes` as one exact patch, for `git apply`."""
        return self.changes().patch()

    def prepare_volume(self) -> None:
        """Make the volume's folders, and refuse one that a newer version has written."""
        try:
            path, stamp = self.driver.job("prepare_volume", stamp=json.dumps({"version": VOLUME_FORMAT_VERSION}) + "\n")
        except (OSError, TypeError, ValueError) as error:
            raise SandboxError(f"The volume cannot be used: {error}") from error
        stored = None
        with suppress(TypeError, ValueError, RecursionError):  # Code can write there, so damage is no reason to refuse.
            stored = json.loads(stamp)
        refuse_newer(stored, VOLUME_FORMAT_VERSION, "The volume")
        self.volume_path = str(path)

    def detach(self, keep_seconds: int = 3600, *, worker: str | None = None) -> str:
        """Let go of the sandbox, which lasts this much longer. Returns the handle to resume it with."""
        check_count("keep_seconds", keep_seconds)
        self.driver.connection.check()
        handle = Handle(
            provider=self.provider,
            address=detachable(self._sandbox, self.provider).detach(keep_seconds),
            limits=self.driver.limits.model_dump(),
            commit=self.commit,
            has_tree=self._has_tree,
            context=self._context.names,
            volume_path=self.volume_path,
            worker=worker,
        )
        _live.discard(self)
        self._let_go("The sandbox was detached.")
        return handle.model_dump_json()

    def recall(self, handle: Handle) -> None:
        """Take back what the session knew when it was detached."""
        self.commit, self.volume_path, self._context.names = handle.commit, handle.volume_path, handle.context
        self._was_resumed, self._has_tree = True, handle.has_tree

    def abandon(self) -> None:
        """Leave the sandbox for another attempt to resume it."""
        _live.discard(self)
        self.driver.close("The sandbox was detached.")
        with suppress(SandboxError):
            detachable(self._sandbox, self.provider).detach(_RETRY_SECONDS)

    def delete(self) -> None:
        """Destroy the sandbox and all that is in it, apart from the volume. Safe to call twice."""
        self._let_go()
        if self in _live:
            try:
                self._sandbox.delete()
            finally:
                _live.discard(self)

    def discard(self) -> None:
        """Delete the sandbox without raising, so that a finished result or an earlier error is not lost."""
        try:
            self.delete()
        except Exception as error:
            logger.warning("%s", error)

    arun = async_twin(run)
    acheck_out = async_twin(check_out)
    aupdate_context = async_twin(update_context)
    achanges = async_twin(changes)
    adiff = async_twin(diff)
    adetach = async_twin(detach, to_the_end=True)
    adelete = async_twin(delete, to_the_end=True)

    def share(self) -> None:
        """Count one more user, which must call `release`."""
        with self._lock:
            self._users += 1

    def release(self) -> bool:
        """Give up one share. True for the last, whose holder is to delete the sandbox."""
        with self._lock:
            self._users -= 1
            return self._users == 0

    def _let_go(self, why: str = "The sandbox was deleted.") -> None:
        self.driver.close(why)
        self._context.unpacked = []
        self._remove_checkout()

    def _spare_the_caller(self) -> None:
        """Delete it in the background once released, unless that can fail, or its processes can write to a volume."""
        if self.provider == "offline" and not self.volume_path and self.on_released is DaytonaSandboxSession.discard:
            self.on_released = DaytonaSandboxSession._discard_soon

    def _discard_soon(self) -> None:
        self._let_go()  # If this process ends first, the warden deletes the sandbox, but not the host's own copies.
        self._is_leaving = True
        try:
            spawn(self.discard)
        except RuntimeError:  # There are no more threads, as at exit.
            self.discard()

    def _leave_to_parent(self) -> None:
        _live.discard(self)
        self._lock, self._syncing = threading.Lock(), threading.Lock()
        self._edits.lock = threading.RLock()

    def _on_exit(self) -> None:
        self.discard()


@atexit.register
def _delete_live_sandboxes() -> None:
    for session in list(_live):
        session.discard()


def finish_deletions() -> None:
    """Wait for those that go on in the background."""
    for session in list(_live):
        if session._is_leaving:
            session.discard()


def fingerprint(session: DaytonaSandboxSession, run_id: str) -> str:
    """The same for two sandboxes if they were given the same repo, files and environment variables."""
    if session._first_run not in ("", run_id):  # It has what other runs did, so a replay could do that twice.
        return run_id
    spec = session.driver.spec
    return repr([session.commit, session._context.stamps, sorted(spec.env.items()) if spec else []])
