"""`SandboxPool`: a factory that has sandboxes ready, and deletes used ones in the background."""

import asyncio
import atexit
import contextlib
import logging
import math
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any, Self

import dspy

from fleet_rlm.errors import ConfigurationError, QuotaError
from fleet_rlm.forks import at_worker_exit, tell_of_forks
from fleet_rlm.interpreter.arguments import check_count
from fleet_rlm.interpreter.equipment import describe, with_description
from fleet_rlm.interpreter.interpreter import DaytonaInterpreter
from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.threads import async_twin, spawn, wait_on
from fleet_rlm.workspace import documents
from fleet_rlm.workspace.pipes import with_context_read
from fleet_rlm.workspace.selection import name_roots, select

logger = logging.getLogger(__name__)

_OF_THE_SANDBOX = ("repo_url", "repo_ref", "uncommitted", "context_paths", "volume_name", "sandbox_spec", "limits")
_FIRST_CELL_SECONDS = 0.01  # Making a replacement should not slow the first cell of the run that needed it.
_pools: "weakref.WeakSet[SandboxPool]" = weakref.WeakSet()


class _Pooled(DaytonaInterpreter):
    def invoke_tool(self, tool_name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        # A setting and not a context variable, since only settings reach the threads of `dspy.Parallel`.
        with dspy.context(pooled_callers=(self, *dspy.settings.get("pooled_callers", ()))):
            return super().invoke_tool(tool_name, args, kwargs)


_Pooled.__name__ = DaytonaInterpreter.__name__  # DSPy's warnings and errors name the class.


class SandboxPool:
    """An `interpreter_factory` whose interpreters have started already. No sandbox serves two runs.

    `size` are kept ready, until `idle_seconds` pass without a run. At most `max_sandboxes` exist at once. Other
    keywords are those of `DaytonaInterpreter`.
    """

    def __init__(
        self, size: int = 2, *, max_sandboxes: int | None = None, idle_seconds: float = 300, **keywords: Any
    ) -> None:
        if not isinstance(size, int) or size < 0:
            raise ConfigurationError(f"size must be a whole number, 0 or more, not {size!r}.")
        if max_sandboxes is not None:
            check_count("max_sandboxes", max_sandboxes)
        if not isinstance(idle_seconds, int | float) or not idle_seconds > 0:
            raise ConfigurationError(f"idle_seconds must be a positive number, not {idle_seconds!r}.")
        if "session" in keywords:
            raise ConfigurationError("A pool makes its own sandboxes, so it takes no session.")
        keywords = with_context_read(keywords)
        example = DaytonaInterpreter(**keywords)
        self.execution_instructions = example.execution_instructions
        self._arguments = {"size": size, "max_sandboxes": max_sandboxes, "idle_seconds": idle_seconds, **keywords}
        self._size, self._limit, self._idle_seconds = size, max_sandboxes or math.inf, idle_seconds
        self._keywords, self._timeout = keywords, example.timeout
        self._id = secrets.token_hex(16)
        self._closed = False
        if size:
            _import_for_warming(example, keywords.get("context_paths") or ())
        self._empty()
        _pools.add(self)
        tell_of_forks(self)
        with self._changed:
            self._note_use()

    def __call__(self) -> DaytonaInterpreter:
        """A started interpreter. At the limit this waits, unless one of the pool's own runs is waiting for it."""
        at_worker_exit(_close_pools)
        interpreter = self._take()
        self.execution_instructions = with_description(self.execution_instructions, describe(interpreter.session))
        if not self._sessions.get(interpreter.session):
            self._sessions[interpreter.session] = asyncio._get_running_loop()
        return interpreter

    @property
    def ready(self) -> int:
        """How many sandboxes are waiting for a run."""
        return len(self._ready)

    def close(self) -> None:
        """Delete the sandboxes that are not in use, and wait for that. The others go when their runs end."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not (self._warming or self._deleting or self._keeper_runs))

    aclose = async_twin(close, to_the_end=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self._id, self._arguments)

    def _empty(self) -> None:
        self._changed = threading.Condition()
        self._ready: deque[DaytonaInterpreter] = deque()
        # With each, the event loop on which it was taken, if any.
        self._sessions: dict[DaytonaSandboxSession, asyncio.AbstractEventLoop | None] = {}
        self._live = self._warming = self._deleting = 0
        self._keeper_runs = False

    _leave_to_parent = _empty

    def _note_use(self) -> None:
        self._used_at, self._failing = monotonic(), False
        self._changed.notify_all()
        if self._size and not (self._keeper_runs or self._closed):
            self._keeper_runs = True
            threading.Thread(target=self._keep, name="fleet-rlm-pool", daemon=True).start()

    def _take(self) -> DaytonaInterpreter:
        while True:
            with self._changed:
                self._note_use()
                interpreter = self._claim()
            if interpreter is None:
                return self._start()
            if not interpreter.session.driver.connection.error:
                break
            interpreter.shutdown()
        try:
            if (paths := self._keywords.get("context_paths") or ()) or interpreter.session.working_tree:
                interpreter.session.update_context(paths)  # They may have changed while it waited.
        except BaseException:
            interpreter.shutdown()
            raise
        return interpreter

    def _claim(self) -> DaytonaInterpreter | None:
        """An interpreter, or None with room reserved for a new sandbox."""
        deadline = monotonic() + self._timeout
        while not self._closed:
            if self._ready:
                return self._ready.popleft()
            if self._live < self._limit:
                self._live += 1
                return None
            for caller in dspy.settings.get("pooled_callers", ()):
                session = caller._running and caller._running[0]
                if session in self._sessions:  # It is part of that run, so it may share that sandbox.
                    session.driver.connection.check()
                    own = {name: value for name, value in self._keywords.items() if name not in _OF_THE_SANDBOX}
                    return _Pooled(session=session, **own)
            loop = asyncio._get_running_loop()
            if loop and list(self._sessions.values()).count(loop) >= self._limit:
                raise QuotaError(
                    f"Runs on this event loop hold all {self._limit} sandboxes of the pool, and waiting would block "
                    "them. Use fleet_rlm.RLM or arun_batch, or let fewer run at once."
                )
            if not wait_on(self._changed, deadline - monotonic()):
                raise QuotaError(f"All {self._limit} sandboxes of the pool were busy for {self._timeout:g} s.")
        raise ConfigurationError("This pool has been closed. Make a new one.")

    def _start(self) -> DaytonaInterpreter:
        """Use the room that has been reserved."""
        try:
            interpreter = _Pooled(**self._keywords)
            session = interpreter.session
        except BaseException:
            with self._changed:
                self._live -= 1
                self._changed.notify_all()
            raise
        self._sessions[session] = None
        session.on_released = self._retire
        return interpreter

    def _retire(self, session: DaytonaSandboxSession) -> None:
        def delete() -> None:
            session.discard()
            with self._changed:
                self._live -= 1
                self._deleting -= 1
                self._changed.notify_all()

        with self._changed:
            self._sessions.pop(session, None)
            self._deleting += 1
        if self._closed:
            delete()
        else:
            spawn(delete)

    def _keep(self) -> None:
        with self._changed:
            while not self._closed and (idle := monotonic() - self._used_at) < self._idle_seconds:
                if len(self._ready) + self._warming >= self._size or self._live >= self._limit or self._failing:
                    self._changed.wait(min(self._idle_seconds - idle, threading.TIMEOUT_MAX))
                    self._changed.wait_for(lambda: self._closed, _FIRST_CELL_SECONDS)
                else:
                    self._live += 1
                    self._warming += 1
                    spawn(self._warm)
            self._changed.wait_for(lambda: not self._warming)
            while self._ready:
                self._ready.popleft().shutdown()
            self._keeper_runs = False
            self._changed.notify_all()

    def _warm(self) -> None:
        try:
            self._ready.append(self._start())
        except Exception:
            self._failing = True  # The next run makes its own sandbox, and so gets the error.
            logger.debug("A sandbox could not be made ahead of need", exc_info=True)
        finally:
            with self._changed:
                self._warming -= 1
                self._changed.notify_all()


def _import_for_warming(example: DaytonaInterpreter, context_paths: Sequence[StrPath]) -> None:
    """On the caller's thread: a child that is forked during another thread's import waits for it for ever."""
    with contextlib.suppress(Exception):  # The first run meets the same error, and raises it.
        _ = example._runtime.provider
        names = (name for root in name_roots(context_paths) for _, name in select(*root))
        if any(name.lower().endswith(documents.SUFFIXES) for name in names):
            documents.load_converter()


def _unpickle(kind: type[SandboxPool], id: str, arguments: dict[str, Any]) -> SandboxPool:
    """A worker process is sent the pool with every task, and must not warm a new one for each."""
    pool = next((pool for pool in list(_pools) if pool._id == id and not pool._closed), None) or kind(**arguments)
    pool._id = id
    return pool


@atexit.register
def _close_pools() -> None:
    for pool in list(_pools):
        pool.close()
