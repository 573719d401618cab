"""A ready-made module as a run of its own, outside any conversation."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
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
from fleet_rlm.rlm.running import Running, with_keywords_of
from fleet_rlm.runtime.agent.workspace import Workspace
from fleet_rlm.runtime.citations import Citation, check_in_sandbox, prose, without_sandbox_paths
from fleet_rlm.runtime.modules.registry import MODULES, ReadyModule
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.session import DaytonaSandboxSession
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.sandbox.threads import async_twin


@dataclass(frozen=True)
class ModuleResult:
    outputs: dict[str, Any]
    """The signature's output fields, as JSON data. After a limit, one that is not text may be `None`."""
    citations: list[Citation]
    usage: Usage
    stopped_by: str | None
    run_id: str
    seconds: float

    @property
    def text(self) -> str:
        return json.dumps(self.outputs, ensure_ascii=False)

    def to_dict(self) -> dict[str, Any]:
        citations = [citation.to_dict() for citation in self.citations]
        return vars(self) | {"usage": self.usage.to_dict(), "citations": citations}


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

    def result(outputs: dict[str, Any], citations: list[Citation], stopped_by: str | None) -> ModuleResult:
        return ModuleResult(outputs, citations, run.meter.usage, stopped_by, run.id, round(run.meter.seconds, 3))

    def work() -> ModuleResult:
        if not module.reads_files:
            prediction = run.planner.predict(lambda: dspy.Predict(module.signature)(**inputs))
            return result(module.outputs(prediction), [], None)
        workspace = Workspace(provider=provider, sandbox_spec=sandbox_spec)
        try:
            run.call(lambda: workspace.configure(repo_url, repo_ref, inputs["paths"]), grace=None)
            files = files_at(run.call(workspace.paths, grace=None))
            prediction = ObservedRLM(module.signature, run, workspace.factory())(**inputs | {"paths": files})
            return result(*cited_outputs(module, prediction, workspace.session), prediction.stopped_by)
        finally:
            workspace.release()

    return start_run(run, work, command="module", request=name, inputs=lambda: {"module": name, "args": inputs})


@with_keywords_of(start_module)
def run_module(name: str, /, *, on_event: Callable[[StreamEvent], object] | None = None, **more: Any) -> ModuleResult:
    """Takes what `start_module` does, and waits for the result."""
    return start_module(name, **more).result(on_event)


arun_module = async_twin(run_module)


def cited_outputs(
    module: ReadyModule, prediction: dspy.Prediction, session: DaytonaSandboxSession
) -> tuple[dict[str, Any], list[Citation]]:
    """The outputs with files under the user's names, and their citations, checked."""
    outputs = without_sandbox_paths(session, module.outputs(prediction))
    return outputs, check_in_sandbox(session, prose(outputs))
