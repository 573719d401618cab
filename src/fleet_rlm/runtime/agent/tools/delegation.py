"""Handing a question about large inputs to child RLMs."""

from collections.abc import Mapping, Sequence
from typing import Any

import dspy

from fleet_rlm.driver.agent_tools import PAGE_CHARACTERS
from fleet_rlm.driver.cells import clip
from fleet_rlm.runs.delegation import run_children
from fleet_rlm.runtime.agent.tools.base import agent_tool, this_run
from fleet_rlm.runtime.agent.tools.remote import SandboxTools
from fleet_rlm.runtime.skills.solver import solve
from fleet_rlm.runtime.skills.store import Skills
from fleet_rlm.runtime.task import Task


class Query(dspy.Signature):
    """Do what the prompt asks, using the files. Submit a complete answer: nothing else is seen.

    Cite path:line "a few exact words from there"."""

    prompt: str = dspy.InputField()
    files: list[str] = dspy.InputField(desc="Files and folders")
    answer: str = dspy.OutputField()


class DelegationTools(SandboxTools):
    """The tools that start child RLMs."""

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
        results = self.run_children(Query, [{"prompt": prompt} for prompt in prompts], paths, self.workspace.skills)
        room = PAGE_CHARACTERS // len(prompts)
        return [
            {"error": result} if isinstance(result, str) else {"answer": clip(result.answer, room)} | stopped(result)
            for result in results
        ]

    def run_children(
        self, signature: Any, inputs: Sequence[Mapping[str, Any]], paths: Sequence[str] | None, skills: Skills | None
    ) -> list[dspy.Prediction | str]:
        """A child RLM on these files for each set of inputs. Where one fails, the reason stands in its place."""
        run, workspace = this_run(), self.workspace
        places = [self.locate(path) for path in paths or ()]
        if places:
            self.call("require", paths=places)  # A wrong name is refused before it costs a delegation.
        else:
            places = workspace.paths() or [workspace.session.workspace_path]

        def child(given: Mapping[str, Any], depth: int) -> dspy.Prediction:
            return solve(Task(run, workspace.session, workspace.factory(), signature, given, places, depth), skills)

        return run_children(run, child, inputs)


def stopped(prediction: dspy.Prediction) -> dict[str, Any]:
    """What a tool's result says of a child that did not finish."""
    reason = prediction.get("stopped_by")
    return {"stopped_by": reason} if reason else {}
