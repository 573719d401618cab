"""`DaytonaInterpreter`: DSPy's `CodeInterpreter`, in a sandbox."""

import asyncio
import contextvars
import dataclasses
import functools
import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar, cast

import dspy
from dspy import CodeInterpreterError
from dspy.utils import BaseCallback

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.forks import finalize_here, tell_of_forks
from fleet_rlm.interpreter.arguments import check_names, check_type, check_workspace, checked_seconds
from fleet_rlm.interpreter.equipment import describe, explain_shortage, with_description
from fleet_rlm.interpreter.factory import InterpreterFactory, instructions
from fleet_rlm.interpreter.runtime import DaytonaSandboxRuntime, check_provider
from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.runs.dspy_private import FLEX_FORWARD, PRELUDE_START, SandboxBundleError, relayed_call
from fleet_rlm.runs.nodes import relay
from fleet_rlm.runs.queries import ModelQueries
from fleet_rlm.runs.replay import tool_result
from fleet_rlm.runs.run import current_run
from fleet_rlm.sandbox.cell import Cell
from fleet_rlm.sandbox.copies import CopiesOut, FileParameters, with_files
from fleet_rlm.sandbox.file import has_file_or_frame
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.handles import Handle
from fleet_rlm.sandbox.phases import Phases
from fleet_rlm.sandbox.provider import Provider
from fleet_rlm.sandbox.results import CellEvent, CellResult, Submission
from fleet_rlm.sandbox.spec import Limits, SandboxSpec
from fleet_rlm.sandbox.tools import call_tool
from fleet_rlm.sandbox.worker import Worker
from fleet_rlm.threads import Turns, async_twin, in_thread, spawn

logger = logging.getLogger(__name__)

_Method = TypeVar("_Method")
# DSPy types this for modules only, though it calls the interpreter hooks for methods with the right names.
with_callbacks = cast(Callable[[_Method], _Method], dspy.utils.with_callbacks)

_DEFAULT_TIMEOUT = 900
_OUR_OWN_CELL = "__import__('_fleet_rlm."


class DaytonaInterpreter:
    """Runs Python in a sandbox that keeps its variables, on any provider.

    Building one needs no credentials and does no I/O. The sandbox is made by `start`, `with` or the first cell, and
    deleted by `shutdown`. Each method that waits has an async twin, such as `aexecute`.

    Args:
        provider: Where it runs: a name such as `daytona` or `offline`, or a `Provider`. `auto` follows the settings.
        timeout: Seconds for the start, and for each file that is moved.
        execute_timeout: Seconds for a cell, tool calls included. By default, `timeout`.
        tools: Host functions, sync or async, that code can call by these names. They are copied to `self.tools`.
        output_fields: The fields that `SUBMIT` takes, each a dict with a `name`. `dspy.RLM` sets them.
        callbacks: DSPy callbacks, which are told of the start, each cell and tool call, and the shutdown.
        repo_url: A git repo, by URL or path, to check out as the workspace.
        repo_ref: The branch, tag or commit of `repo_url`.
        uncommitted: Copy the folder `repo_url` as it is now, with its history, in place of a commit.
        context_paths: Files and folders to copy in. Code finds them in `CONTEXT_PATHS`.
        volume_name: Storage that outlives the sandbox. Code finds it at `MEMORY_ROOT`.
        sandbox_spec: A `SandboxSpec`: the image, size, environment and network.
        session: An existing sandbox to run in, with fresh variables. It has its own workspace, volume, spec and limits.
        limits: A `Limits`: bounds on output, values, tool calls and outages.
        sub_lm: The model behind `llm_query`, unless DSPy has installed its own. By default, DSPy's model.
        max_llm_calls: How many calls of `sub_lm` code may make. Inside `ask` or a turn, that budget counts instead.
        checkpoints: Keep a copy of the variables between cells, to go back to if one crashes or cannot be stopped.
        on_event: Called with a `CellEvent` for each cell's start, output, tool calls and end. Its errors are logged.
        allow_unconfined: Run offline even on a machine where nothing can confine the code.
    """

    execution_instructions = instructions(cell_seconds=_DEFAULT_TIMEOUT)

    def __init__(
        self,
        *,
        provider: str | Provider = "auto",
        timeout: float = _DEFAULT_TIMEOUT,
        execute_timeout: float | None = None,
        tools: Mapping[str, Callable[..., Any]] | None = None,
        output_fields: list[dict[str, Any]] | None = None,
        callbacks: list[BaseCallback] | None = None,
        repo_url: StrPath | None = None,
        repo_ref: str | None = None,
        uncommitted: bool = False,
        context_paths: Sequence[StrPath] | None = None,
        volume_name: str | None = None,
        sandbox_spec: SandboxSpec | None = None,
        session: DaytonaSandboxSession | None = None,
        limits: Limits | None = None,
        sub_lm: Callable[..., Any] | None = None,
        max_llm_calls: int = 50,
        checkpoints: bool = True,
        on_event: Callable[[CellEvent], object] | None = None,
        allow_unconfined: bool = False,
    ) -> None:
        check_provider(provider)
        check_workspace(repo_url, repo_ref, context_paths or (), volume_name, uncommitted)
        if session and (repo_url or context_paths or volume_name or sandbox_spec or limits):
            raise ConfigurationError("A session has its own workspace, volume, spec and limits. Give it or them.")
        check_type("tools", tools, Mapping, "a dict of names and functions")
        check_type("sandbox_spec", sandbox_spec, SandboxSpec, "a SandboxSpec")
        check_type("limits", limits, Limits, "a Limits")
        check_type("sub_lm", sub_lm, Callable, "a model, such as dspy.LM(name)")
        check_type("on_event", on_event, Callable, "a function")
        self.tools = dict(tools or {})
        self.output_fields = output_fields
        self.callbacks = list(callbacks or [])
        self.on_event = on_event
        self.timeout = checked_seconds("timeout", timeout)
        self.execute_timeout = checked_seconds(
            "execute_timeout", timeout if execute_timeout is None else execute_timeout
        )
        self.phases = Phases()
        self.execution_instructions = instructions(
            cell_seconds=self.execute_timeout,
            checkpoints=checkpoints,
            repo=bool(repo_url or (session and session.commit)),
            context=bool(context_paths or (session and session.context_paths)),
            volume=bool(volume_name or (session and session.volume_path)),
        )
        self._on_described: Callable[[str], None] | None = None
        if session:
            self._describe(session)
        self.provider = provider if isinstance(provider, str) else provider.name
        self._limits = session.driver.limits if session else limits or Limits()
        self._shared_session = session
        self._runtime = DaytonaSandboxRuntime(provider=provider, timeout=timeout, allow_unconfined=allow_unconfined)
        self._create_session = functools.partial(
            self._runtime.create_session,
            sandbox_spec,
            repo_url=repo_url,
            repo_ref=repo_ref,
            uncommitted=uncommitted,
            context_paths=context_paths or (),
            volume_name=volume_name,
            limits=self._limits,
            phases=self.phases,
        )
        self._checkpoints = checkpoints
        self._queries = ModelQueries(sub_lm, max_llm_calls)
        self._file_parameters = FileParameters()
        self._lifecycle = threading.RLock()
        self._turns = Turns()
        self._running: tuple[DaytonaSandboxSession, Worker] | None = None
        self._cell: Cell | None = None
        self._closed = False
        tell_of_forks(self)
        check_names("Tool", self.tools)

    @classmethod
    def factory(cls, **keywords: Any) -> InterpreterFactory[Self]:
        """What `dspy.RLM` and `dspy.Flex` take as `interpreter_factory`."""
        return InterpreterFactory(cls, keywords)

    @property
    def session(self) -> DaytonaSandboxSession:
        """The sandbox, started if need be."""
        return self._started()[0]

    @with_callbacks
    def start(self) -> None:
        """Make the sandbox. `execute` does this when it has to."""
        with self._lifecycle:
            self._check_open()
            if self._running:
                self._running[0].driver.connection.check_owner()
                return
            if session := self._shared_session:
                session.share()
            else:
                session = self._create_session()
            worker = session.driver.worker()
            self._adopt(session, worker)
            session.driver.connection.send(worker.opening(checkpoints=self._checkpoints))

    @with_callbacks
    def execute(self, code: str, variables: Mapping[str, Any] | None = None) -> Any:
        """Run a cell. Returns its text, or a `Submission` if it called `SUBMIT`."""
        # Flex parses its last cell's value as JSON, so that must come back whole and with no output mixed in.
        for_flex = isinstance(code, str) and FLEX_FORWARD in code
        result = self._run(code, variables, {"want_value": for_flex}, exact_value=for_flex)
        if result.submitted is not None:
            return Submission(result.submitted)
        result.raise_for_error()
        return result.value if for_flex else result.text

    def run_cell(self, code: str, variables: Mapping[str, Any] | None = None) -> CellResult:
        """Run a cell, and return all that it did. An error in the cell is part of the result."""
        return self._run(code, variables, {"want_value": True, "want_media": True})

    def interrupt(self) -> None:
        """Stop the running cell, if there is one. Its `execute` raises `ExecutionInterrupted`."""
        if cell := self._cell:
            cell.stop()

    def fork(self) -> Self:
        """A second interpreter in the same sandbox, with a copy of this one's variables. They share files.

        In the copy, files that were open for writing are closed or read-only, unless they only append. SQLite
        connections in a write transaction are closed.
        """
        copy = type(self)(
            timeout=self.timeout,
            execute_timeout=self.execute_timeout,
            tools=self.tools,
            output_fields=self.output_fields,
            callbacks=self.callbacks,
            checkpoints=self._checkpoints,
            on_event=self.on_event,
        )
        copy._queries, copy.execution_instructions = self._queries, self.execution_instructions
        with self._turn(cell := Cell(self.timeout, self._limits)) as (session, worker):
            forked = worker.fork(cell)
            session.share()
            copy._adopt(session, forked)
        return copy

    def detach(self, keep_seconds: int = 3600) -> str:
        """Let go of a Daytona sandbox, which lasts this much longer. Returns the handle for `attach`."""
        with self._turn(None) as (session, worker), self._lifecycle:
            handle = session.detach(keep_seconds, worker=worker.name)
            self.shutdown()
        return handle

    @classmethod
    def attach(cls, handle: str, **keywords: Any) -> Self:
        """The detached interpreter, with its variables. Tools and observers are not part of it: pass them again.

        The sandbox stays as it was made. Keywords that ask for other limits, or for what it lacks, are refused.
        """
        interpreter, known = cls(**keywords), Handle.parse(handle)
        if not known.worker:
            raise ConfigurationError("This is a session's handle. Pass it to DaytonaSandboxRuntime.resume_session.")
        _check_attach(known, keywords)
        session = interpreter._runtime.resume_session(handle)
        interpreter._adopt(session, session.driver.worker(known.worker))
        return interpreter

    @with_callbacks
    def shutdown(self) -> None:
        """Delete the sandbox. It never raises, and is safe to call twice."""
        self._closed = True
        if run := current_run():
            run.files.collect_rest(id(self))
        with self._lifecycle:
            if running := self._running:
                self._running = None
                self._forgotten.detach()
                _release(*running)

    def provide_dspy(self) -> None:
        """Tell DSPy, as it asks before each run, whether code in the sandbox can import the same version of it."""
        found = self.session.driver.greeting.dspy
        if not self._shared_session:
            self.session._spare_the_caller()  # DSPy shuts it down before it returns the run's answer.
        if found != dspy.__version__:
            has = f"dspy {found[:20]}" if found else "no dspy"
            raise SandboxBundleError(
                f"The sandbox has {has}; sub-agents, dspy.Flex and inputs such as images need dspy {dspy.__version__} "
                f"in it. Name an image or snapshot that has it in SandboxSpec, or, if {self.provider} has snapshots, "
                f"run `fleet-rlm snapshot build --provider {self.provider}` once."
            )

    @with_callbacks
    def invoke_tool(self, tool_name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Serve the sandbox's call of a host tool. It has this name for DSPy's callbacks, and is not for direct use."""
        tool_name, kwargs, encode = relayed_call(tool_name, kwargs, self.tools) or (tool_name, kwargs, None)
        tool = self.tools.get(tool_name) or self._queries.helper(tool_name, self._children)
        if tool is None:
            raise NameError(f"There is no tool named {tool_name!r}.")
        self._emit("tool_call", tool_name, args=args, kwargs=kwargs)
        _waited_on_by.set((*_waited_on_by.get(), self._cell))

        def call() -> Any:
            types = self._file_parameters.of(tool_name, tool)
            result = call_tool(tool, *with_files(tool, types, args, kwargs, self._copies_out))
            return encode(result) if encode and not has_file_or_frame(result) else result  # DSPy makes text of those.

        try:
            result = tool_result(tool_name, args, kwargs, call)
        except Exception as error:
            self._emit("tool_result", tool_name, error=error)
            raise
        self._emit("tool_result", tool_name, result=result)
        return result

    astart = async_twin(start)
    aexecute = async_twin(execute)
    arun_cell = async_twin(run_cell)
    ainterrupt = async_twin(interrupt)
    afork = async_twin(fork)
    adetach = async_twin(detach, to_the_end=True)
    ashutdown = async_twin(shutdown, to_the_end=True)

    @classmethod
    async def aattach(cls, handle: str, **keywords: Any) -> Self:
        """As `attach`, without blocking the event loop."""
        return await in_thread(lambda: cls.attach(handle, **keywords), to_the_end=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        try:
            await self.astart()
        except BaseException:
            await self.ashutdown()  # A cancellation can arrive just as the start succeeds.
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.ashutdown()

    def _adopt(self, session: DaytonaSandboxSession, worker: Worker) -> None:
        self.provider, self._limits = session.provider, session.driver.limits
        self._describe(session)
        self._running = session, worker
        # On a thread, as the collector may run on the very loop that deleting waits for.
        self._forgotten = finalize_here(self, lambda: spawn(lambda: _release(session, worker)))
        self._forgotten.atexit = False

    def _describe(self, session: DaytonaSandboxSession) -> None:
        description = describe(session)
        self.execution_instructions = with_description(self.execution_instructions, description)
        if self._on_described:
            self._on_described(description)

    def _leave_to_parent(self) -> None:
        self._lifecycle, self._turns, self._cell = threading.RLock(), Turns(), None

    def _children(self) -> InterpreterFactory[Self]:
        return self.factory(
            session=self.session, execute_timeout=self.execute_timeout, checkpoints=self._checkpoints, on_event=relay
        )

    def _copies_out(self) -> CopiesOut:
        session, worker = self._started()
        return CopiesOut(session.driver, worker.name)

    def _check_open(self) -> None:
        if self._closed:
            raise CodeInterpreterError("This interpreter has been shut down. Make a new one.")

    def _started(self) -> tuple[DaytonaSandboxSession, Worker]:
        while not (running := self._running):
            self.start()
        running[0].driver.connection.check_owner()
        return running

    @contextmanager
    def _turn(self, cell: Cell | None) -> Iterator[tuple[DaytonaSandboxSession, Worker]]:
        if running := self._cell:
            self._refuse_to_deadlock(running)
        with self._turns:
            self._cell = cell
            waiting = _waited_on_by.set((*_waited_on_by.get(), cell))
            try:
                yield self._started()
            finally:
                _waited_on_by.reset(waiting)
                self._cell = None

    def _refuse_to_deadlock(self, running: Cell) -> None:
        if running in _waited_on_by.get():
            raise CodeInterpreterError("A tool or on_event cannot run a cell in the interpreter waiting for it.")
        blocks_its_loop = running.tools and running.tools.loop and running.tools.loop is asyncio._get_running_loop()
        if blocks_its_loop and any(map(inspect.iscoroutinefunction, self.tools.values())):
            raise CodeInterpreterError("This would block the loop that the running cell's tools need. Use aexecute.")

    def _run(
        self, code: str, variables: Mapping[str, Any] | None, wants: dict[str, bool], *, exact_value: bool = False
    ) -> CellResult:
        if not isinstance(code, str) or not isinstance(variables or {}, Mapping):
            raise ConfigurationError("code must be a string, and variables a dict.")
        check_names("Variable", variables or ())
        check_names("Tool", self.tools)
        request: dict[str, Any] = {"code": code, **wants}
        if code.startswith(PRELUDE_START):  # Run apart, so that line numbers are those of the model's own code.
            request["prelude"], _, request["code"] = code.partition("\n")
        fields = [field["name"] for field in self.output_fields or ()]
        setup = {"tools": list(self.tools), "helpers": list(self._queries.NAMES), "fields": fields}
        # The worker keeps the cell, and must not keep a forgotten interpreter alive through it.
        this = weakref.proxy(self)
        cell = Cell(
            self.execute_timeout,
            self._limits,
            lambda *call: this.invoke_tool(*call),
            self.on_event and (lambda stream, text: this._emit("cell_output", text, stream=stream)),
        )
        with self._turn(cell) as (session, worker):
            self._emit("cell_start", request["code"])
            result = None
            if run := current_run():
                request["for_run"] = True
                session._first_run = session._first_run or run.id
                run.files.expect(id(self), session._artifacts)
            try:
                settings = {"setup": setup, "constants": session.constants}
                result = worker.run(cell, request, variables, settings, exact_value=exact_value)
                if run:
                    run.files.collect(id(self), cell.artifacts_stamp)
                if not code.startswith(_OUR_OWN_CELL):
                    result = _with_shortage_explained(result, session, request["code"])
                return result
            finally:
                self._emit("cell_end", result=result)

    def _emit(self, kind: Any, text: str = "", **payload: Any) -> None:
        if self.on_event:
            try:
                self.on_event(CellEvent(kind, text, payload))
            except Exception:
                logger.warning("on_event failed", exc_info=True)


_waited_on_by: contextvars.ContextVar[tuple[Cell | None, ...]] = contextvars.ContextVar("waited_on_by", default=())


def _with_shortage_explained(result: CellResult, session: DaytonaSandboxSession, code: str) -> CellResult:
    output = f"{result.stdout}\n{result.stderr}\n{result.value_text}"
    note = explain_shortage(session, code, output, result.error or "")
    stderr = "\n".join(filter(None, [result.stderr.removesuffix("\n"), note]))
    return dataclasses.replace(result, stderr=stderr) if note else result


def _release(session: DaytonaSandboxSession, worker: Worker) -> None:
    if session.driver.connection.is_inherited:
        return
    last = session.release()
    worker.close(end_process=not last)
    if last:
        session.on_released(session)


def _check_attach(known: Handle, keywords: Mapping[str, Any]) -> None:
    """A program may pass the keywords that made the sandbox, so only what the handle contradicts is refused."""
    is_met = {
        "limits": keywords.get("limits") == Limits(**known.limits),
        "repo_url": known.commit,
        "context_paths": known.context,
        "volume_name": known.volume_path,
        "session": False,
    }
    for name, met in is_met.items():
        if keywords.get(name) and not met:
            raise ConfigurationError(f"attach cannot apply {name}: a sandbox keeps what it was made with.")
    if keywords.get("sandbox_spec"):
        logger.warning("attach does not apply sandbox_spec: a sandbox keeps what it was made with.")
