"""A tool for each ready-made module."""

import inspect
from typing import Any

import dspy

from fleet_rlm.runs.delegation import delegate
from fleet_rlm.runs.observed import files_at
from fleet_rlm.runtime.agent.core_memory import CoreMemory
from fleet_rlm.runtime.agent.tools.base import agent_tool, this_run
from fleet_rlm.runtime.agent.tools.delegation import DelegationTools, stopped
from fleet_rlm.runtime.modules import ReadyModule


def module_tool(module: ReadyModule, children: DelegationTools, memory: CoreMemory) -> dspy.Tool:
    @agent_tool("read", delegates=module.reads_files)
    def tool(**arguments: Any) -> dict[str, Any]:
        run, inputs = this_run(), module.check(arguments)
        if "core_memory" in inputs:
            inputs["core_memory"] = str(memory)
        if not module.reads_files:
            return module.outputs(run.delegate.predict(lambda: dspy.Predict(module.signature)(**inputs)))
        task = inputs | {"paths": files_at(children.places(inputs["paths"]))}
        [prediction] = delegate(run, children.workspace.factory(), module.signature, [task])
        if isinstance(prediction, str):
            raise RuntimeError(prediction)
        outputs, citations = children.workspace.cite(module.outputs(prediction), mark_changes=True)
        checked = [{"path": item.path, "line": item.line, "verified": item.verified} for item in citations]
        return stopped(prediction) | outputs | {"citations": checked}

    parameters = [item for item in inspect.signature(module.inputs).parameters.values() if item.name != "core_memory"]
    tool.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    tool.__annotations__ = {item.name: item.annotation for item in parameters}
    return dspy.Tool(tool, module.name, module.description)
