"""The tools that MCP offers. A class's fields are a tool's arguments, and its docstring is the description."""

import asyncio
import base64
import json
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, cast

from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent, ToolAnnotations
from pydantic import BaseModel, ConfigDict, Field, create_model

from fleet_rlm.driver.cells import clip
from fleet_rlm.driver.helpers import HELPERS
from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.runs.budget import TOTAL_METER
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.running import Running
from fleet_rlm.runtime.agent.state import Mode
from fleet_rlm.runtime.answers import is_no_answer
from fleet_rlm.runtime.ask import start_ask
from fleet_rlm.runtime.modules import MODULES, ReadyModule, start_module
from fleet_rlm.sandbox.results import CellResult
from fleet_rlm.server.access import Access, offered
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.mcp import working_folder
from fleet_rlm.server.mcp.made import Made, made, run_files
from fleet_rlm.server.mcp.paths import expand, without_roots
from fleet_rlm.server.sandboxes import UserSandbox
from fleet_rlm.server.services import Caller
from fleet_rlm.threads import in_thread
from fleet_rlm.workspace.changes import Changes
from fleet_rlm.workspace.citations import state

_TEXT_CHARACTERS = 50_000
_IMAGES = 8
_IMAGE_BYTES = 4 * 2**20
_PROGRESS_SECONDS = 0.5
_WARNINGS = 20
_WARNING_CODES = ("text_left_out", "artifact_lost", "edits_left_out", "edits_set_aside", "edit_conflict")
_PROGRESS_KINDS = ("status", "warning", "rlm_executing", "reasoning_step", "tool_call")
_PATHS = "Files, folders and globs such as src/**/*.py, under the folders that the server offers or relative to them"
_HELPERS = ", ".join(name for name in HELPERS if not name.startswith(("_", "sub_rlm")))  # Those need a model.


@dataclass(frozen=True)
class Call(Caller):
    """One call of a tool. `report` tells the client of its progress."""

    report: Callable[[str], Awaitable[None]]


class Tool(BaseModel):
    """A call's checked arguments."""

    model_config = ConfigDict(extra="forbid")
    hints: ClassVar[ToolAnnotations] = ToolAnnotations(read_only_hint=True)
    """No tool changes the user's files. Those that keep a sandbox or a volume are not read-only all the same."""

    async def run(self, call: Call) -> CallToolResult:
        """Do what the client asked."""
        raise NotImplementedError


class RunPython(Tool):
    __doc__ = f"""Run Python in your own sandbox. Variables and files last from call to call, until it is idle for long.

    Expect no network, and so no pip install. It sees only copies of the `paths` that you have given, each in the
    working folder at its path relative to the offered folder. Give `paths` again to bring them up to date.
    The originals are never changed.

    Gives what the code printed, its last expression, matplotlib figures as images, the files that it saved in
    ARTIFACTS_PATH, and a patch for `git apply` of all edits in the working folder so far.
    Files under MEMORY_ROOT outlast the sandbox.

    These helpers need no import, and help(name) explains each: {_HELPERS}. run("pytest -q") runs a shell command."""

    hints = ToolAnnotations(read_only_hint=False, destructive_hint=True)
    code: str
    paths: list[str] | None = Field(None, description=f"{_PATHS}. Their copies become the list CONTEXT_PATHS")
    timeout: float = Field(300, gt=0, le=3600, description="Seconds")
    reset: bool = Field(False, description="Start in a new sandbox")

    async def run(self, call: Call) -> CallToolResult:
        """Run the cell, after any earlier one of this user."""
        paths = await in_thread(lambda: expand(call, self.paths or ()))
        if self.reset:
            call.services.sandboxes.release(call.identity)
        async with call.services.sandboxes.use(call.identity) as sandbox, sandbox.cell_lock:
            interpreter, output = sandbox.interpreter, deque[str](maxlen=1)
            warnings: list[str] = []
            interpreter.session._edits.warn = lambda message, code: warnings.append(message)
            if self.paths is not None:
                await in_thread(lambda: working_folder.send(interpreter.session, call.config, paths))
            interpreter.execute_timeout = self.timeout
            interpreter.on_event = lambda event: output.append(event.text) if event.kind == "cell_output" else None
            is_new, sandbox.has_run_code = not sandbox.has_run_code, True
            reporting = asyncio.create_task(_report_latest(output, call))
            try:
                cell = await interpreter.arun_cell(self.code)
            finally:
                reporting.cancel()
            return _cell_result(cell, is_new, await in_thread(lambda: _made_by_cell(cell, sandbox, call, warnings)))


class _WithRepo(Tool):
    repo_url: str | None = Field(None, description="A git URL, or a repo under the folders that the server offers")
    repo_ref: str | None = Field(None, description="Its branch, tag or commit")

    def repo(self, access: Access) -> dict[str, Any]:
        return {"repo_url": self.repo_url and access.repo(self.repo_url), "repo_ref": self.repo_ref}

    def files(self, access: Access, paths: list[str]) -> list[Path]:
        if not (paths or self.repo_url):
            raise ConfigurationError(f"There is nothing to read: give paths or repo_url. {offered(access.config)}")
        return expand(access, paths)


class Ask(_WithRepo):
    """Answer a question about files or a repo of any size. The answer cites path:line, and each citation is checked.

    A citation's `state` is "quote found", "line exists" (its words were not checked) or "wrong".
    Its `host_path` is the file. Give `paths` or `repo_url`. Edits are made to copies, and come back as a patch."""

    question: str
    paths: list[str] = Field([], description=_PATHS)
    output: str | None = Field(None, description="Fields for a typed answer, such as `count: int, names: list[str]`")
    encoding: str | None = Field(None, description="What the files of `paths` are in, if not UTF-8, such as cp1252")

    async def run(self, call: Call) -> CallToolResult:
        """Run `ask` to its end."""

        def start() -> Running[Any]:
            paths, options = self.files(call, self.paths), self.repo(call) | call.run_options()
            return start_ask(
                self.question, *paths, output=self.output, encoding=self.encoding, skills=call.skills, **options
            )

        return await _run(start, call)


class ChatTurn(_WithRepo):
    """Send a message to an agent that works in a sandbox and remembers the conversation.

    Nobody can approve its actions here, so those that need approval are denied.
    Its edits are made to a copy, and come back as one patch for the whole conversation."""

    hints = ToolAnnotations(read_only_hint=False, destructive_hint=True)
    message: str
    session_id: str | None = Field(None, description="From an earlier result. Leave it out to start a conversation")
    execution_mode: Mode | None = None

    async def run(self, call: Call) -> CallToolResult:
        """Follow a turn to its end. Cancelling the call cancels the turn."""
        _check_total()
        service, user = call.services.conversations, call.identity
        options: dict[str, Any] = {"mode": self.execution_mode, "repo_url": self.repo_url, "repo_ref": self.repo_ref}
        starting = asyncio.create_task(service.start_turn(user, self.message, self.session_id, **options))
        denied = []

        async def events(session_id: str, turn_id: str) -> AsyncIterator[StreamEvent]:
            async for event in service.follow(user, session_id, turn_id):
                if event.kind == "hitl_request":
                    denied.append(event.text)
                    with suppress(ApiError):  # It was answered on the page.
                        await service.resolve_hitl(user, session_id, event.id, False, "")
                yield event

        try:
            turn = await asyncio.shield(starting)
            last, warnings = await _follow(events(turn.session_id, turn.id), call)
        except asyncio.CancelledError:
            with suppress(ApiError):  # A turn goes on without its reader, even one that has not started yet.
                if not (turn := await starting).has_ended:
                    await service.cancel(user, turn.session_id)
            raise
        changes = await service.changes(user, turn.session_id)
        return await in_thread(
            lambda: _run_result(call, last, warnings, changes, session_id=turn.session_id, denied=denied)
        )


class _Module(Tool):
    module: ClassVar[ReadyModule]

    async def run(self, call: Call) -> CallToolResult:
        def start() -> Running[Any]:
            inputs = self.model_dump()
            if isinstance(self, _WithRepo):
                inputs |= self.repo(call) | {"paths": self.files(call, inputs["paths"])}
            return start_module(self.module.name, **inputs, **call.run_options())

        return await _run(start, call)


def _module_tool(module: ReadyModule) -> type[Tool]:
    bases: Any = (_Module, module.inputs, _WithRepo) if module.reads_files else (_Module, module.inputs)
    tool = cast(type[_Module], create_model(module.name, __base__=bases, __doc__=module.description))
    tool.module = module
    return tool


TOOLS: dict[str, type[Tool]] = {"run_python": RunPython, "ask": Ask, "chat_turn": ChatTurn}
TOOLS |= {name: _module_tool(module) for name, module in MODULES.items()}


def text_result(text: str, *more: ContentBlock, **fields: Any) -> CallToolResult:
    """A result that starts with this text."""
    return CallToolResult(content=[TextContent(text=text.encode(errors="replace").decode()), *more], **fields)


async def _run(start: Callable[[], Running[Any]], call: Call) -> CallToolResult:
    _check_total()
    async with await in_thread(call.hiding_folders()(start)) as running:
        last, warnings = await _follow(aiter(running), call)
        result = await in_thread(running.result) if last.kind == "final" else None
        return await in_thread(lambda: _run_result(call, last, warnings, getattr(result, "changes", Changes())))


def _check_total() -> None:
    """Before a sandbox is paid for."""
    if (total := TOTAL_METER.get()) and (limit := total.full_limit()):
        option = f"--max-total-{limit.removeprefix('max_')}"
        message = f"The server has no room for more model calls in all. Restart it, or raise {option}."
        if limit == "max_cost" and total.usage.cost is None:
            message = "The model's price is not known, so a cost cannot be kept. Start the server with --max-tokens."
        raise ApiError(429, "budget_spent", f"{message} run_python needs no model, and still works.")


async def _follow(events: AsyncIterator[StreamEvent], call: Call) -> tuple[StreamEvent, list[str]]:
    """The last event, and the warnings of what was not searched or kept: few clients show progress to their model."""
    warnings: list[str] = []
    async for event in events:
        if event.kind == "warning" and event.payload.get("code") in _WARNING_CODES and len(warnings) < _WARNINGS:
            warnings.append(event.text)
        if event.kind in _PROGRESS_KINDS and event.text:
            await call.report(event.text)
    return event, warnings


def _run_result(call: Call, last: StreamEvent, warnings: list[str], changes: Changes, **more: Any) -> CallToolResult:
    run_id = last.id.rpartition(".")[0]
    work = made(call, run_id, call.made_by(run_id), changes)
    data: dict[str, Any] = {"run_id": run_id} | last.payload | more | work.data
    if warnings:
        data["warnings"] = warnings
    answers = data["outputs"].values() if "outputs" in data else [data.get("answer", data.get("reply"))]
    if is_unanswered := bool(data.get("stopped_by")) and all(map(is_no_answer, answers)):
        data["code"] = "no_answer"
    if cited := data.get("citations"):  # An event that was too large ends in a note.
        data["citations"] = [each | {"state": state(each)} if _is_citation(each) else each for each in cited]
    data.pop("trajectory", None)  # It is long, and the saved run has it.
    # Many clients show a model only the text, so the rest is text too.
    rest = {name: value for name, value in data.items() if name not in ("answer", "reply", "outputs")}
    details = TextContent(text=json.dumps(rest, ensure_ascii=False))
    has_failed = last.kind != "final"
    text = without_roots(call.config, last.text) if has_failed else last.text
    return text_result(text, details, *work.blocks, structured_content=data, is_error=has_failed or is_unanswered)


def _is_citation(item: object) -> bool:
    return isinstance(item, dict) and "verified" in item


async def _report_latest(output: deque[str], call: Call) -> None:
    """Only the latest, so that a cell that prints without end costs no memory."""
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        if output:
            await call.report(output.pop())


def _made_by_cell(cell: CellResult, sandbox: UserSandbox, call: Call, warnings: list[str]) -> Made:
    (files := run_files(call, sandbox.files_id, warnings)).keep(cell.artifacts)
    try:
        changes = working_folder.changes(sandbox.interpreter.session)
    except (SandboxError, OSError) as error:  # The cell's output is still worth having.
        changes = Changes()
        warnings.append(without_roots(call.config, f"There is no patch: {error}"))
    work = made(call, sandbox.files_id, files.paths, changes)
    return Made(work.data | {"warnings": warnings[:_WARNINGS]}, work.blocks) if warnings else work


def _cell_result(cell: CellResult, is_new: bool, work: Made) -> CallToolResult:
    text = clip(cell.text + ("" if cell.submitted is None else f"\nSUBMIT: {cell.submitted!r}"), _TEXT_CHARACTERS)
    saved = [content for name, content in cell.artifacts.items() if name.endswith(".png")]
    pngs = cell.figures or saved  # A figure that was saved and left open would be shown twice.
    shown = [png for png in pngs if len(png) <= _IMAGE_BYTES][:_IMAGES]
    more: list[ContentBlock] = [
        ImageContent(data=base64.b64encode(png).decode(), mime_type="image/png") for png in shown
    ]
    if len(shown) < len(pngs):
        more.append(TextContent(text=f"[{len(pngs) - len(shown)} images were left out: too many or too large.]"))
    if work.data:
        more += [TextContent(text=json.dumps(work.data, ensure_ascii=False)), *work.blocks]
    if is_new:
        more.append(TextContent(text="[This ran in a new sandbox, without the variables of any earlier call.]"))
    # Some clients show a model only the structured content, if there is any.
    data = {"output": text.encode(errors="replace").decode(), "new_sandbox": is_new} | work.data if work.data else None
    return text_result(text or "(no output)", *more, structured_content=data, is_error=cell.error is not None)
