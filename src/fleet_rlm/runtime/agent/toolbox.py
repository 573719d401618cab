"""Calling the agent's tools: shown as events, stopped by a cancel, and only with the approval that they need."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, get_args

import dspy

from fleet_rlm.errors import ConfigurationError, SandboxLost
from fleet_rlm.runs.run import Run
from fleet_rlm.runtime.agent.catalogue import OTHER_TOOL
from fleet_rlm.runtime.agent.tools.base import Guard, Traits, agent_tool, guard, marks_of, this_run, traits_of
from fleet_rlm.runtime.workspace import Workspace

Approvals = Literal["risky", "all", "never"]
Policy = Callable[[str, Mapping[str, Any]], bool]


@agent_tool()
def ask_user(question: str) -> str:
    """Ask the user something that only they can know, and wait for the answer."""
    reply = this_run().ask_user(question, type="question")
    return (
        reply.answer if reply.approved else f"The question was not answered. {reply.answer or 'The user skipped it.'}"
    )


def _get_approval(run: Run, name: str, args: Mapping[str, Any]) -> None:
    reply = run.ask_user(f"Run {name}?", type="approval", tool=name, args=args)
    if not reply.approved:
        why = reply.answer or "The user denied it."
        raise PermissionError(f"This call was not approved, so it was not run. Do not work around that. {why}")


def _may_change(traits: Traits) -> bool:
    return traits.effect != "read" or traits.delegates  # An RLM runs whatever code it likes.


class Toolbox:
    """One agent's tools, with `ask_user` added, and the rules for calling them."""

    def __init__(
        self, tools: Iterable[dspy.Tool], workspace: Workspace, approvals: Approvals, policy: Policy | None
    ) -> None:
        if approvals not in get_args(Approvals):
            raise ConfigurationError(f"approvals must be one of {', '.join(get_args(Approvals))}, not {approvals!r}.")
        self.tools: dict[str, dspy.Tool] = {}
        for tool in (*tools, dspy.Tool(ask_user)):
            name = str(tool.name)
            if name in self.tools or name in ("submit", OTHER_TOOL):
                raise ConfigurationError(f"The agent has a tool named {name} already. Give yours another name.")
            self.tools[name] = tool
        self._workspace, self._approvals, self._policy = workspace, approvals, policy

    def find(self, name: str, among: Iterable[str] | None = None) -> dspy.Tool:
        """The tool of this name. If there is none, the error suggests one."""
        names = list(self.tools if among is None else among)
        if name not in names:
            close = difflib.get_close_matches(name[:100], names, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The tools are {', '.join(names)}."
            raise ConfigurationError(f"There is no tool named {name[:100]!r}. {hint}")
        return self.tools[name]

    def call(self, run: Run, name: str, args: Mapping[str, Any], *, by_user: bool = False) -> Any:
        """Run a tool as a step of the run, if it is permitted. A call `by_user` needs no approval."""
        tool = self.find(name)
        with run.node("tool_call").open(name, args=args) as node, dspy.context(allow_tool_async_sync_conversion=True):
            token = guard.set(self.permit(run, name, args, by_user=by_user))
            try:
                node.outcome["result"] = result = run.call(lambda: tool(**args))
            except SandboxLost as error:
                raise SandboxLost(self.drop_sandbox(run, error)) from error
            finally:
                guard.reset(token)
                if _may_change(traits_of(tool)):
                    self._workspace.pending.report(run)
            return result

    def permit(self, run: Run, name: str, args: Mapping[str, Any], *, by_user: bool = False) -> Guard | None:
        """Raise `PermissionError` if the policy or the user is against this call. Returns its guard, if any."""
        tool = self.find(name)
        traits = traits_of(tool)
        if self._policy and not self._policy(name, args):
            raise PermissionError(f"Policy does not allow this call of {name}, so it was not run.")
        if by_user or self._approvals == "never" or tool.func is ask_user:
            return None
        marks = list(marks_of(tool, args))
        if any(mark.is_risky(its_args) for mark, its_args in marks) or (
            self._approvals == "all" and _may_change(traits)
        ):
            _get_approval(run, name, args)
            return None

        def ask_if_risky(inner: Traits, inner_name: str, inner_args: Mapping[str, Any]) -> None:
            if all(inner is not mark for mark, _ in marks) and inner.is_risky(inner_args):
                _get_approval(run, inner_name, inner_args)

        return ask_if_risky

    def drop_sandbox(self, run: Run, error: SandboxLost) -> str:
        """Returns what the user is told."""
        self._workspace.release()
        message = f"{str(error).rstrip('.')}. A new sandbox takes its place, with its edits but not its variables."
        run.emit("warning", message, code="sandbox_lost")
        return message
