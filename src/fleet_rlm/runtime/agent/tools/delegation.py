"""Handing a question about large inputs to child RLMs."""

from collections.abc import Sequence
from typing import Any

import dspy

from fleet_rlm.driver.cells import clip
from fleet_rlm.driver.helpers.agent_tools import PAGE_CHARACTERS
from fleet_rlm.runs.delegation import run_children
from fleet_rlm.runtime.agent.tools.base import agent_tool, this_run
from fleet_rlm.runtime.agent.tools.remote import SandboxTools
from fleet_rlm.runtime.skills.solver import solve
from fleet_rlm.runtime.skills.task import Task


class Query(dspy.Signature):
    """Do what the prompt asks, using the files. Cite path:line. Submit a complete answer: nothing else is seen."""

    prompt: str = dspy.InputField()
    files: list[str] = dspy.InputField(desc="Files and folders")
    answer: str = dspy.OutputField()


class DelegationTools(SandboxTools):
    @agent_tool("read", delegates=True)
    def rlm_query(self, prompt: str, paths: list[str] | None = None) -> dict[str, Any]:
        """Have a sub-agent work through files too large to read (by default all) with code. It sees only the prompt."""
        [result] = self.rlm_query_batched([prompt], paths)
        if "error" in result:
            raise RuntimeError(result["error"])
        return result

    @agent_tool("read", delegates=True)
    def rlm_query_batched(self, prompts: list[str], paths: list[str] | None = None) -> list[dict[str, Any]]:
        """Several rlm_query at once, with the answers in order."""
        if not prompts or not all(prompt.strip() for prompt in prompts):
            raise ValueError("Give at least one prompt, and none that is empty.")
        run, workspace, places, room = this_run(), self.workspace, self.places(paths), PAGE_CHARACTERS // len(prompts)

        def child(prompt: str, depth: int) -> dspy.Prediction:
            task = Task(run, workspace.session, workspace.factory(), Query, prompt, places, depth=depth)
            return solve(task, workspace.skills)

        return [
            {"error": result} if isinstance(result, str) else {"answer": clip(result.answer, room)} | stopped(result)
            for result in run_children(run, child, prompts)
        ]

    def places(self, paths: Sequence[str] | None) -> list[str]:
        """Where these are in the sandbox. A wrong name is refused before it costs a delegation."""
        places = [self.locate(path) for path in paths or ()]
        if places:
            self.call("require", paths=places)
        return places or self.workspace.paths() or [self.workspace.session.workspace_path]


def stopped(prediction: dspy.Prediction) -> dict[str, Any]:
    return {"stopped_by": reason} if (reason := prediction.get("stopped_by")) else {}
