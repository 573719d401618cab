"""A tool for each ready-made module."""

import functools
import inspect
from typing import Any

import dspy

from fleet_rlm.runtime.agent.tools.base import agent_tool, calling, this_run
from fleet_rlm.runtime.agent.tools.delegation import DelegationTools, stopped
from fleet_rlm.runtime.core_memory import CoreMemory
from fleet_rlm.runtime.modules import ReadyModule


def module_tool(module: ReadyModule, children: DelegationTools, memory: CoreMemory) -> dspy.Tool:
    """A module that reads files runs as a child RLM. Any other is one call of the delegate."""

    @agent_tool("read", delegates=module.reads_files)
    def tool(**arguments: Any) -> dict[str, Any]:
        run, inputs = this_run(), module.check(arguments)
        if "core_memory" in inputs:
            inputs["core_memory"] = str(memory)
        if not module.reads_files:
            return module.outputs(run.delegate.predict(lambda: dspy.Predict(module.signature)(**inputs)))
        [prediction] = children.run_children(module.signature, [inputs], inputs["paths"], skills=None)
        if isinstance(prediction, str):
            raise RuntimeError(prediction)
        outputs, citations = children.workspace.cite(module.outputs(prediction), mark_changes=True)
        checked = [
            {"path": item.path, "line": item.line, "verified": item.verified}
            | ({"problem": item.problem} if item.quote_found is False else {})
            for item in citations
        ]
        return {**stopped(prediction), **outputs, "citations": checked}

    described = _described(module)
    return calling(functools.update_wrapper(tool, described.func), described)


@functools.cache
def _described(module: ReadyModule) -> dspy.Tool:
    def tool() -> None:
        """It only carries the signature."""

    parameters = [item for item in inspect.signature(module.inputs).parameters.values() if item.name != "core_memory"]
    tool.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    tool.__annotations__ = {item.name: item.annotation for item in parameters}
    return dspy.Tool(tool, module.name, module.description)
