"""A ready-made module as a run of its own, outside any conversation."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dspy

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.integrations.observability.runs import start_run
from fleet_rlm.rlm import runlog
from fleet_rlm.rlm.budget import Budget, Meter, Usage
from fleet_rlm.rlm.events import StreamEvent
from fleet_rlm.rlm.models import choose_models
from fleet_rlm.rlm.observed import ObservedRLM, files_at
from fleet_rlm.rlm.run import Run
from fleet_rlm.rlm.running import Running
from fleet_rlm.runtime.agent.workspace import Workspace
from fleet_rlm.runtime.citations import Citation, check_in_sandbox, without_sandbox_paths
from fleet_rlm.runtime.modules.registry import MODULES, ReadyModule
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.session import DaytonaSandboxSession
from fleet_rlm.sandbox.spec import SandboxSpec


@dataclass(frozen=True)
class ModuleResult:
    outputs: dict[str, Any]
    """The signature's output fields, as JSON data. After a limit, one that is not text may be `None`."""
    usage: Usage
    citations: list[Citation] = field(default_factory=list)
    stopped_by: str | None = None

    @property
    def text(self) -> str:
        return json.dumps(self.outputs, ensure_ascii=False)

    def to_dict(self) -> dict[str, Any]:
        citations = [citation.to_dict() for citation in self.citations]
        return vars(self) | {"usage": self.usage.to_dict(), "citations": citations}


def run_module(name: str, /, *, on_event: Callable[[StreamEvent], object] | None = None, **more: Any) -> ModuleResult:
    """Takes what `start_module` does, and waits for the result."""
    return start_module(name, **more).result(on_event)


def start_module(
    name: str,
    /,
    *,
    repo_url: StrPath | None = None,
    repo_ref: str | None = None,
    lm: Any = None,
    sub_lm: Any = None,
    budget: Budget | None = None,
    provider: str = "auto",
    sandbox_spec: SandboxSpec | None = None,
    runs_folder: StrPath | None = None,
    **inputs: Any,
) -> Running[ModuleResult]:
    """`inputs` are the module's own. Here its `paths` are the host's."""
    if name not in MODULES:
        raise ConfigurationError(f"There is no module {name!r}. The modules are {', '.join(MODULES)}.")
    module = MODULES[name]
    if isinstance(paths := inputs.get("paths"), list | tuple):
        inputs["paths"] = list(map(os.fspath, paths))
    inputs = module.check(inputs)
    if module.reads_files != bool(repo_url or inputs.get("paths")):
        raise ConfigurationError(f"{name} {'needs paths or' if module.reads_files else 'takes no'} repo_url.")
    run = Run(
        Meter(budget or Budget()), *choose_models(lm, sub_lm), folder=Path(runs_folder or runlog.default_folder())
    )

    def work() -> ModuleResult:
        if not module.reads_files:
            return ModuleResult(module.outputs(dspy.Predict(module.signature)(**inputs)), run.meter.usage)
        workspace = Workspace(provider=provider, sandbox_spec=sandbox_spec)
        try:
            run.call(lambda: workspace.configure(repo_url, repo_ref, inputs["paths"]), grace=None)
            files = files_at(run.call(workspace.paths, grace=None))
            prediction = ObservedRLM(module.signature, run, workspace.factory())(**inputs | {"paths": files})
            outputs, citations = cited_outputs(module, prediction, workspace.session)
            return ModuleResult(outputs, run.meter.usage, citations, prediction.stopped_by)
        finally:
            workspace.release()

    return start_run(run, work, command="module", request=name, inputs=lambda: {"module": name, "args": inputs})


def cited_outputs(
    module: ReadyModule, prediction: dspy.Prediction, session: DaytonaSandboxSession
) -> tuple[dict[str, Any], list[Citation]]:
    """The outputs with files under the user's names, and their citations, checked."""
    outputs = json.loads(without_sandbox_paths(session, json.dumps(module.outputs(prediction), ensure_ascii=False)))
    return outputs, check_in_sandbox(session, _prose(outputs))


def _prose(value: object) -> str:
    match value:
        case {"path": str(path), "line": int(line)}:
            return f"`{path}:{line}`"
        case Mapping():
            return _prose(list(value.values()))
        case list():
            return "\n".join(map(_prose, value))
    return str(value)
