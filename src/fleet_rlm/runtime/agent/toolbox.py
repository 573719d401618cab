"""Calling the agent's tools: shown as events, stopped by a cancel, and only with the approval that they need."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, get_args

import dspy

from fleet_rlm.errors import ConfigurationError, SandboxLost
from fleet_rlm.rlm.run import Run, current_run
from fleet_rlm.runtime.agent.workspace import Workspace
from fleet_rlm.runtime.tools.base import agent_tool, traits_of

Approvals = Literal["risky", "all", "never"]
Policy = Callable[[str, Mapping[str, Any]], bool]


@agent_tool()
def ask_user(question: str) -> str:
    """Ask the user something that only they can know, and wait for the answer."""
    run = current_run()
    assert run
    reply = run.ask_user(question, type="question")
    return reply.answer if reply.approved else f"The question was not answered. {reply.answer}".strip()


class Toolbox:
    def __init__(
        self, tools: Iterable[dspy.Tool], workspace: Workspace, approvals: Approvals, policy: Policy | None
    ) -> None:
        if approvals not in get_args(Approvals):
            raise ConfigurationError(f"approvals must be one of {', '.join(get_args(Approvals))}, not {approvals!r}.")
        self.tools: dict[str, dspy.Tool] = {}
        for tool in (*tools, dspy.Tool(ask_user)):
            if (name := str(tool.name)) in self.tools or name == "submit":
                raise ConfigurationError(f"The agent has a tool named {name} already. Give yours another name.")
            self.tools[name] = tool
        self._workspace, self._approvals, self._policy = workspace, approvals, policy

    def find(self, name: str, among: Iterable[str] | None = None) -> dspy.Tool:
        if name not in (names := list(self.tools if among is None else among)):
            close = difflib.get_close_matches(name[:100], names, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The tools are {', '.join(names)}."
            raise ConfigurationError(f"There is no tool named {name[:100]!r}. {hint}")
        return self.tools[name]

    def call(self, run: Run, name: str, args: Mapping[str, Any], *, by_user: bool = False) -> Any:
        tool = self.find(name)
        with run.node("tool_call").open(name, args=args) as node, dspy.context(allow_tool_async_sync_conversion=True):
            if self._policy and not self._policy(name, args):
                raise PermissionError(f"Policy does not allow this call of {name}, so it was not run.")
            if not by_user:
                self._get_approval(run, tool, args)
            try:
                node.outcome["result"] = result = run.call(lambda: tool(**args))
            except SandboxLost as error:
                self._workspace.release()
                message = f"{error} The next tool starts a new sandbox, without the variables and edits of this one."
                run.emit("warning", message, code="sandbox_lost")
                raise SandboxLost(message) from error
            return result

    def _get_approval(self, run: Run, tool: dspy.Tool, args: Mapping[str, Any]) -> None:
        traits = traits_of(tool)
        if self._approvals == "never" or tool.func is ask_user:
            return
        if traits.is_risky(args) or (self._approvals == "all" and traits.effect != "read"):
            reply = run.ask_user(f"Run {tool.name}?", type="approval", tool=tool.name, args=args)
            if not reply.approved:
                raise PermissionError(
                    f"This call was not approved, so it was not run. Do not work around that. {reply.answer}"
                )
