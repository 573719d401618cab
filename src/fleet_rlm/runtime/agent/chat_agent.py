"""A conversation with an agent that works in a sandbox. `docs/agent.md` describes each keyword."""

import copy
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, Self, get_args

import dspy
from dspy.primitives.code_interpreter import CodeInterpreterError

from fleet_rlm.errors import ConfigurationError, SandboxLost, WorkspaceError
from fleet_rlm.forks import tell_of_forks
from fleet_rlm.runs.budget import Budget, BudgetExceeded
from fleet_rlm.runs.cpu import cpu_bound
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.models import MissingModel, choose_models
from fleet_rlm.runs.run import Run
from fleet_rlm.runs.running import Running, T
from fleet_rlm.runtime.agent.catalogue import described
from fleet_rlm.runtime.agent.direct import answer_directly
from fleet_rlm.runtime.agent.loop import Chat, TurnLoop
from fleet_rlm.runtime.agent.state import FORMAT_VERSION, AgentState, History, Mode
from fleet_rlm.runtime.agent.toolbox import Approvals, Policy, Toolbox
from fleet_rlm.runtime.agent.tools import built_in_tools
from fleet_rlm.runtime.agent.transcript import Transcript
from fleet_rlm.runtime.agent.turn import CommandResult, Turn, TurnResult
from fleet_rlm.runtime.answers import stopped_before_a_step
from fleet_rlm.runtime.core_memory import CoreMemory
from fleet_rlm.runtime.pending import NEW_SANDBOX, Pending
from fleet_rlm.runtime.skills.store import Skills
from fleet_rlm.runtime.start import question_inputs, start_run
from fleet_rlm.runtime.workspace import Workspace
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.provider import Provider
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.threads import Cancelled, async_twin
from fleet_rlm.workspace.changes import NAMES_FOR_MODEL, Changes
from fleet_rlm.workspace.merging import Side
from fleet_rlm.workspace.repos import without_credentials
from fleet_rlm.workspace.trees import tree_at

MESSAGE_CHARACTERS = 100_000
_BUSY = "A turn of this conversation is running. Wait for it, or cancel it."


class RLMReActChatAgent(dspy.Module):
    """One conversation. Its sandbox starts with the first tool that needs it."""

    def __init__(
        self,
        *,
        lm: Any = None,
        sub_lm: Any = None,
        mode: Mode = "auto",
        budget: Budget | None = None,
        max_iters: int = 20,
        max_history_turns: int = 20,
        extra_tools: Sequence[Callable[..., Any]] = (),
        approvals: Approvals = "risky",
        approval_seconds: float = 300,
        policy: Policy | None = None,
        finalize_evidence_gate: bool = False,
        post_write_convergence: bool = False,
        roots: Sequence[StrPath] = (),
        provider: str | Provider = "auto",
        timeout: float = 900,
        sandbox_spec: SandboxSpec | None = None,
        volume_name: str | None = None,
        runs_folder: StrPath | None = None,
        skills: Skills | None = None,
        encoding: str | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if max_iters < 1 or max_history_turns < 0:
            raise ConfigurationError("max_iters must be at least 1, and max_history_turns at least 0.")
        self.lm, self.sub_lm = lm, sub_lm
        self.mode = _checked(mode)
        self.budget = budget or Budget()
        self.conversation = History(turns=[], forgotten_turns=0)
        self._transcript = Transcript(self.conversation, None)
        self._names_known: set[str] = set()
        """Those of the files that were loaded when the last turn ended."""
        self.memory = CoreMemory()
        self.why_cancelled = "The user cancelled this turn."
        """What the model later reads of a cancelled turn. A program that is being stopped says so here."""
        self.workspace = Workspace(
            provider=provider,
            timeout=timeout,
            sandbox_spec=sandbox_spec,
            volume_name=volume_name,
            roots=roots,
            skills=skills,
            encoding=encoding,
        )
        self._extra_tools = tuple(tool if isinstance(tool, dspy.Tool) else dspy.Tool(tool) for tool in extra_tools)
        self._approvals, self._policy = approvals, policy
        self._max_history_turns = max_history_turns
        self._approval_seconds = approval_seconds
        self._has_gate, self._converges = finalize_evidence_gate, post_write_convergence
        self._runs_folder = runs_folder
        self._equip(max_iters)

    def _equip(self, max_iters: int) -> None:
        """Make all that is bound to this agent's workspace and memory."""
        with cpu_bound():
            tools = [*built_in_tools(self.workspace, self.memory), *self._extra_tools]
            self._toolbox = Toolbox(tools, self.workspace, self._approvals, self._policy)
            self.loop = TurnLoop(self._toolbox, max_iters, delegates=True)
            self.tools_only_loop = TurnLoop(self._toolbox, max_iters, delegates=False)
        self._busy = threading.Lock()
        self._runs: weakref.WeakValueDictionary[str, Running[Any]] = weakref.WeakValueDictionary()
        tell_of_forks(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The conversation so far and the tuned prompts, with a memory and a sandbox of its own."""
        twin = memo[id(self)] = copy.copy(self)
        twin.memory, twin.workspace = self.memory.model_copy(), self.workspace.unstarted_copy()
        twin._extra_tools = tuple(_rebound(tool, self, twin) for tool in self._extra_tools)
        twin._equip(self.loop.max_iters)
        twin.callbacks = [*self.callbacks]
        for name in "memory", "workspace", "lm", "sub_lm", "_policy":
            memo[id(getattr(self, name))] = getattr(twin, name)
        for name, part in vars(self).items():
            if isinstance(part, TurnLoop):
                getattr(twin, name).react = copy.deepcopy(part.react, memo)
            elif getattr(twin, name) is part:
                try:
                    setattr(twin, name, copy.deepcopy(part, tried := dict(memo)))
                    memo |= tried  # A failure would have left half-made copies there.
                except Exception:  # As in DSPy, a subclass's lock or client is shared.
                    setattr(twin, name, part.deepcopy() if hasattr(part, "deepcopy") else part)
        return twin

    @property
    def tools(self) -> dict[str, dspy.Tool]:
        """Each tool by its name, the built-in ones and the user's."""
        return dict(self._toolbox.tools)

    def forward(self, message: str, **options: Any) -> dspy.Prediction:
        """`chat_turn`, with the fields of its result as a prediction."""
        return dspy.Prediction(**vars(self.chat_turn(message, **options)))

    def chat_turn(
        self, message: str, *, on_event: Callable[[StreamEvent], object] | None = None, **options: Any
    ) -> TurnResult:
        """Run a turn to its end. Without `on_event` nobody can approve, so what needs approval is denied."""
        return self.start_turn(message, watched=bool(on_event), **options).result(on_event)

    def iter_chat_turn_stream(self, message: str, **options: Any) -> Iterator[StreamEvent]:
        """The events of a turn. Closing the iterator early cancels the turn."""
        with self.start_turn(message, **options) as running:
            yield from running

    async def aiter_chat_turn_stream(self, message: str, **options: Any) -> AsyncIterator[StreamEvent]:
        """The events of a turn, for `async for`. Closing the iterator early cancels the turn."""
        async with self.start_turn(message, **options) as running:
            async for event in running:
                yield event

    def start_turn(
        self, message: str, *, mode: Mode | None = None, budget: Budget | None = None, watched: bool = True
    ) -> Running[TurnResult]:
        """Start a turn that goes on whether or not its events are read."""
        return self._start_turn(message, mode, budget, watched, lambda run: None)

    def execute_command(self, name: str, args: Mapping[str, Any] | None = None) -> Any:
        """Call a tool as the user, with no model to choose it and no approval."""
        return self.start_command(name, args).result().value

    def start_command(self, name: str, args: Mapping[str, Any] | None = None) -> Running[CommandResult]:
        """Start `execute_command` as a run, whose events can be followed. A turn may be running meanwhile."""
        self._toolbox.find(name)
        try:
            models = choose_models(self.lm, self.sub_lm)
        except ConfigurationError as error:  # Most tools need no model.
            models = MissingModel(error), MissingModel(error)

        def work(run: Run) -> CommandResult:
            return CommandResult(name, self._toolbox.call(run, name, args or {}, by_user=True))

        asked = {"tool": name, "args": args}
        return self._start(work, command="tool", request=name, inputs=lambda: asked, models=models, budget=self.budget)

    def resolve_hitl(self, request_id: str, approved: bool, answer: str = "") -> bool:
        """Answer the `hitl_request` event with this id. False if it is not waiting."""
        return any(running.resolve(request_id, approved, answer) for running in self._running())

    def cancel(self) -> None:
        """Stop the running turn and commands, from any thread."""
        for running in self._running():
            running.cancel()

    def changes(self) -> Changes:
        """All that has changed in the sandbox's copy of the user's files since the start or the last apply."""
        return self.workspace.changes()

    def apply_changes(self, prefer: Side | None = None) -> Changes:
        """Merge `changes` into the user's files, and return them. After a `MergeConflict` no file has changed.

        `prefer` settles each conflict for the `"user"` or the `"agent"`; all else is merged as usual. That side wins
        the conflicting lines, or the whole file if it is binary, a link, new or deleted.
        """
        if prefer not in (None, *get_args(Side)):
            raise ConfigurationError(f'prefer must be "user" or "agent", not {prefer!r}.')
        with self._between_turns():
            return self.workspace.apply_changes(prefer)

    def undo_changes(self) -> Changes:
        """Take back, in the sandbox, the edits of the last turn or command that made any. Returns those edits."""
        with self._between_turns():
            return self.workspace.undo_changes()

    def discard_changes(self) -> Changes:
        """Drop `changes`, and return them."""
        with self._between_turns():
            return self.workspace.discard_changes()

    def export_state(self) -> dict[str, Any]:
        """The conversation with its unapplied changes, as JSON data for `import_state`. It has no variables."""
        workspace = self.workspace
        return AgentState(
            version=FORMAT_VERSION,
            history=self.conversation,
            core_memory=self.memory,
            mode=self.mode,
            documents=workspace.documents,
            repo_url=workspace.repo_url and without_credentials(workspace.repo_url),
            repo_ref=workspace.repo_ref,
            uncommitted=workspace.uncommitted,
            context_paths=workspace.context_paths,
            changes=workspace.pending.to_stored(),
        ).to_stored()

    def import_state(self, state: Mapping[str, Any]) -> None:
        """Take up a conversation in place of this one. Damaged state is refused, and changes nothing."""
        read = AgentState.read(state)
        try:
            pending = Pending(read.changes)
        except WorkspaceError as error:
            raise ConfigurationError(f"The conversation's state is damaged. {error}") from None
        if read.history.turns:
            pending.tell(NEW_SANDBOX)
        with self._stopped() as workspace:
            workspace.pending = pending
            self.conversation, self.mode = read.history, read.mode
            for block, text in read.core_memory:
                setattr(self.memory, block, text)
            workspace.documents, workspace.context_paths = read.documents, read.context_paths
            workspace.repo_url, workspace.repo_ref = read.repo_url, read.repo_ref
            workspace.uncommitted = read.uncommitted
            self._names_known = self._names_loaded() if read.history.turns else set()

    def reset(self) -> None:
        """Forget the turns, the documents, the scratchpad, and the sandbox with its edits. What is loaded stays."""
        with self._stopped() as workspace:
            self.conversation = History(turns=[], forgotten_turns=0)
            workspace.documents, self.memory.scratchpad = {}, ""
            workspace.pending, self._names_known = Pending(), set()

    def shutdown(self) -> None:
        """Cancel what runs, and give the sandbox back. A later turn starts a new one."""
        with self._stopped():
            pass

    aforward = async_twin(forward)
    achat_turn = async_twin(chat_turn)
    aexecute_command = async_twin(execute_command)
    achanges = async_twin(changes)
    aapply_changes = async_twin(apply_changes, to_the_end=True)
    aundo_changes = async_twin(undo_changes, to_the_end=True)
    adiscard_changes = async_twin(discard_changes, to_the_end=True)
    areset = async_twin(reset, to_the_end=True)
    ashutdown = async_twin(shutdown, to_the_end=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.ashutdown()

    @contextmanager
    def _stopped(self) -> Iterator[Workspace]:
        """With no sandbox, and no turn until the block ends."""
        self.cancel()
        while not self._busy.acquire(timeout=0.1):
            self.cancel()  # Another thread may have been just starting a turn.
        try:
            self.workspace.release()
            yield self.workspace
        finally:
            self._busy.release()

    @contextmanager
    def _between_turns(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise CodeInterpreterError(_BUSY)
        try:
            yield
        finally:
            self._busy.release()

    def _start(self, work: Callable[[Run], T], **options: Any) -> Running[T]:
        running = start_run(work, runs_folder=self._runs_folder, **options)
        self._runs[running.id] = running
        return running

    def _names_loaded(self) -> set[str]:
        return {*map(os.path.basename, self.workspace.context_paths), *self.workspace.documents}

    def _tell_of_removed_files(self) -> None:
        """Earlier turns stay in the model's prompt, and still name them."""
        known, self._names_known = self._names_known, self._names_loaded()
        if gone := sorted(known - self._names_known):
            self.workspace.pending.tell(f"No longer loaded, and gone from the sandbox: {', '.join(gone)}")

    def _leave_to_parent(self) -> None:
        self._busy, self._runs = threading.Lock(), weakref.WeakValueDictionary()

    def _running(self) -> list[Running[Any]]:
        alive = (reference() for reference in self._runs.valuerefs())
        return [running for running in alive if running]

    def _start_turn(
        self, message: str, mode: Mode | None, budget: Budget | None, watched: bool, prepare: Callable[[Run], object]
    ) -> Running[TurnResult]:
        if not isinstance(message, str) or not message.strip():
            raise ConfigurationError("The message is empty.")
        if len(message) > MESSAGE_CHARACTERS:
            raise ConfigurationError(f"The message is over {MESSAGE_CHARACTERS:,} characters. Load it as a file.")
        message = message.encode(errors="replace").decode()
        mode, budget = _checked(mode or self.mode), budget or self.budget
        if mode == "tools_only":  # Code could start a child RLM too.
            budget = budget.model_copy(update={"max_depth": 0})
        models = choose_models(self.lm, self.sub_lm)

        reader = (mode, getattr(models[0], "model", None))

        def remember(reply: str, turn: Turn | None = None) -> str:
            edited = f"\n\n(In this turn, {turn.changes.summary(NAMES_FOR_MODEL)})" if turn and turn.changes else ""
            self.conversation = earlier.adding(message, reply + edited, self._max_history_turns)
            return reply + edited

        def work(run: Run) -> TurnResult:
            turn = Turn(run, self.workspace, streams=watched, has_gate=self._has_gate, converges=self._converges)
            try:
                if not self._transcript.goes_on_to(earlier, reader, budget.max_tokens):
                    self._transcript = Transcript(earlier, reader)
                result = self._answer(turn, message, earlier, mode, prepare)
                remembered = remember(result.reply, turn)
                self._transcript.end_turn(self.conversation, remembered)
                return result
            except Cancelled:
                self.workspace.pending.report(run)
                remember(f"({self.why_cancelled} What it had done stays done.)", turn)
                raise
            except Exception as error:
                if isinstance(error, SandboxLost):
                    self.workspace.release()
                self.workspace.pending.report(run)
                used = ", ".join(dict.fromkeys(step.get("tool", "code") for step in turn.trajectory))
                remember(
                    f"(This turn failed after it had used {used or 'no tool'}. What it had done stays done.)", turn
                )
                raise
            finally:
                self._tell_of_removed_files()
                self._busy.release()

        def asked() -> dict[str, Any]:
            given = self.workspace
            paths = [*given.context_paths, *filter(os.path.exists, given.documents.values())]
            return question_inputs(message, paths, given.repo_url, given.repo_ref)

        if not self._busy.acquire(blocking=False):
            raise CodeInterpreterError(_BUSY)
        earlier = self.conversation
        try:
            remember("(This turn was cut off before it could reply.)")  # For state that is saved while it runs.
            return self._start(
                work,
                command="chat",
                request=message,
                inputs=asked,
                models=models,
                budget=budget,
                reply_seconds=self._approval_seconds if watched else 0,
            )
        except Exception:
            self.conversation = earlier
            self._busy.release()
            raise

    def _answer(
        self, turn: Turn, message: str, earlier: History, mode: Mode, prepare: Callable[[Run], object]
    ) -> TurnResult:
        inputs: dict[str, Any] = {
            "message": message,
            "core_memory": str(self.memory),
            "conversation": earlier,
        }
        try:
            turn.run.call(lambda: prepare(turn.run), role="wrap_up", grace=None)
            self._tell_of_removed_files()
            if mode == "rlm_only":
                with self.workspace.pending.telling() as notes:
                    inputs["core_memory"] = "\n".join([inputs["core_memory"], *notes])
                    return answer_directly(turn, self._toolbox, self.loop.max_iters, **inputs)
        except BudgetExceeded as error:
            return turn.result(stopped_before_a_step(turn.run, Chat, error).assistant_response, error.limit)
        loop = self.loop if mode == "auto" else self.tools_only_loop
        with self.workspace.pending.telling() as notes:
            inputs["workspace"] = "\n".join([self.workspace.describe(), *notes])
            self._transcript.begin_turn(inputs | {"tools": described(loop.offered)}, has_news=bool(notes))
            outcome = loop(turn=turn, transcript=self._transcript)
        return turn.result(outcome.assistant_response, outcome.stopped_by, message)


class DaytonaWorkbenchChatAgent(RLMReActChatAgent):
    """The agent with a repo and context paths, which may change between turns."""

    def __init__(
        self,
        *,
        repo_url: StrPath | None = None,
        repo_ref: str | None = None,
        uncommitted: bool = False,
        context_paths: Sequence[StrPath] = (),
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.configure_workspace(repo_url, repo_ref, context_paths, uncommitted=uncommitted)

    def configure_workspace(
        self,
        repo_url: StrPath | None = None,
        repo_ref: str | None = None,
        context_paths: Sequence[StrPath] | None = None,
        *,
        uncommitted: bool | None = None,
    ) -> None:
        """`None` keeps what is there, and `""` or `[]` removes it. A new repo or ref replaces the working directory."""
        now = self.workspace
        if context_paths is None:
            now.drop_missing_context()
        url = now.repo_url if repo_url is None else os.fspath(repo_url) or None
        ref = now.repo_ref if repo_ref is None and url == now.repo_url else repo_ref or None
        if uncommitted is None:
            uncommitted = bool(url and not ref and now.tree and now.tree == tree_at(url))
        now.configure(url, ref, now.context_paths if context_paths is None else context_paths, uncommitted)

    def start_turn(
        self,
        message: str,
        *,
        mode: Mode | None = None,
        budget: Budget | None = None,
        watched: bool = True,
        repo_url: StrPath | None = None,
        repo_ref: str | None = None,
        uncommitted: bool | None = None,
        context_paths: Sequence[StrPath] | None = None,
    ) -> Running[TurnResult]:
        """Start a turn, which first changes the repo and context as `configure_workspace` does."""

        def send() -> None:
            self.configure_workspace(repo_url, repo_ref, context_paths, uncommitted=uncommitted)
            if self.workspace.repo_url or self.workspace.context_paths:
                self.workspace.paths()  # A repo that cannot be had should cost no model call.

        def prepare(run: Run) -> None:
            try:
                send()
            except SandboxLost as error:  # It may have expired while the user was away.
                self._toolbox.drop_sandbox(run, error)
                send()

        return self._start_turn(message, mode, budget, watched, prepare)


def _rebound(tool: dspy.Tool, original: object, twin: object) -> dspy.Tool:
    """A subclass may give its own methods as tools."""
    if isinstance(tool.func, MethodType) and tool.func.__self__ is original:
        return tool.model_copy(update={"func": MethodType(tool.func.__func__, twin)})
    return tool


def _checked(mode: Mode) -> Mode:
    if mode not in get_args(Mode):
        raise ConfigurationError(f"mode must be one of {', '.join(get_args(Mode))}, not {mode!r}.")
    return mode
