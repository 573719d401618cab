"""A ready-made module as a run of its own, outside any conversation."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dspy

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runs.budget import Budget, BudgetExceeded, Usage
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.models import choose_models
from fleet_rlm.runs.run import Run
from fleet_rlm.runs.running import Running, with_keywords_of
from fleet_rlm.runtime.answers import is_no_answer, shown_paths, stopped_before_a_step
from fleet_rlm.runtime.citing import corrected
from fleet_rlm.runtime.modules.registry import MODULES
from fleet_rlm.runtime.start import start_run
from fleet_rlm.runtime.task import Task
from fleet_rlm.runtime.workspace import Workspace
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.provider import Provider
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.threads import async_twin
from fleet_rlm.workspace.citations import Citation


@dataclass(frozen=True)
class ModuleResult:
    """The outputs of a ready-made module, with their checked citations and what they cost."""

    outputs: dict[str, Any]
    """The signature's output fields, as JSON data. After a limit, one that is not text may be `None`."""
    citations: list[Citation]
    usage: Usage
    stopped_by: str | None
    run_id: str
    seconds: float
    files: dict[str, Path] = field(default_factory=dict)
    """Each file that the run made, by its name."""

    @property
    def text(self) -> str:
        """The outputs as JSON."""
        return json.dumps(self.outputs, ensure_ascii=False)

    def to_dict(self) -> dict[str, Any]:
        """As JSON data, which is also the payload of the `final` event."""
        citations = [citation.to_dict() for citation in self.citations]
        return vars(self) | {"usage": self.usage.to_dict(), "citations": citations, "files": shown_paths(self.files)}


def start_module(
    name: str,
    /,
    *,
    repo_url: StrPath | None = None,
    repo_ref: str | None = None,
    uncommitted: bool = False,
    lm: Any = None,
    sub_lm: Any = None,
    budget: Budget | None = None,
    provider: str | Provider = "auto",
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
    models = choose_models(lm, sub_lm)
    workspace = Workspace(provider=provider, sandbox_spec=sandbox_spec)

    def work(run: Run) -> ModuleResult:
        citations: list[Citation] = []
        with workspace:
            try:
                if module.reads_files:
                    files = workspace.open(run, repo_url, repo_ref, inputs["paths"], uncommitted)
                    task = Task(run, workspace.session, workspace.factory(), module.signature, inputs, files)
                    prediction = task.explore()
                else:
                    prediction = run.planner.predict(lambda: dspy.Predict(module.signature)(**inputs))
            except BudgetExceeded as error:
                prediction = stopped_before_a_step(run, module.signature, error)
            outputs = module.outputs(prediction)
            if workspace.is_started:
                outputs, citations = workspace.cite(outputs)
                if not any(map(is_no_answer, outputs.values())):
                    request = f"{module.description} {[value for key, value in inputs.items() if key != 'paths']}"
                    outputs, citations = corrected(run, request, (outputs, citations), workspace.cite, module.result)
        seconds = round(run.meter.seconds, 3)
        stopped_by, made = prediction.get("stopped_by"), dict(run.files.paths)
        return ModuleResult(outputs, citations, run.meter.usage, stopped_by, run.id, seconds, made)

    asked = {"module": name, "args": inputs}
    return start_run(
        work,
        command="module",
        request=name,
        inputs=lambda: asked,
        models=models,
        budget=budget,
        runs_folder=runs_folder,
    )


@with_keywords_of(start_module)
def run_module(name: str, /, *, on_event: Callable[[StreamEvent], object] | None = None, **more: Any) -> ModuleResult:
    """Takes what `start_module` does, and waits for the result."""
    return start_module(name, **more).result(on_event)


arun_module = async_twin(run_module)
