"""`ask`: one question about files or a repo, answered by an RLM, with its citations checked."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dspy
import pydantic
from pydantic_core import to_jsonable_python

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.interpreter.arguments import check_count, check_type, check_workspace
from fleet_rlm.runs.budget import Budget, BudgetExceeded, Usage
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.files import writable_folder
from fleet_rlm.runs.models import choose_models
from fleet_rlm.runs.run import Run
from fleet_rlm.runs.running import Running, with_keywords_of
from fleet_rlm.runtime.answers import shown_paths, stopped_before_a_step
from fleet_rlm.runtime.citing import corrected
from fleet_rlm.runtime.continuing import Continuation, saying_how_to_resume
from fleet_rlm.runtime.output_type import holds_text, parse_output
from fleet_rlm.runtime.skills.solver import solve
from fleet_rlm.runtime.skills.store import Skills
from fleet_rlm.runtime.start import question_inputs, start_run
from fleet_rlm.runtime.task import Task
from fleet_rlm.runtime.workspace import Workspace
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.provider import Provider
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.threads import async_twin
from fleet_rlm.workspace.changes import Changes
from fleet_rlm.workspace.citations import Citation
from fleet_rlm.workspace.inputs import refuse_unreadable

_MAX_ITERS = 20


class Ask(dspy.Signature):
    """Answer the question from the files. They may be far larger than memory, so search them or read them in parts.

    Support each claim with a citation in the answer, written path:line or path:first-last, with the path and line that
    search_files gives. After each, quote a few exact words from there: app.log:12 "No space left". Lines and quotes
    are checked against the files, so cite only what you have seen. If you covered only a part of the files, or they do
    not hold the answer, say so.
    """

    question: str = dspy.InputField()
    files: list[str] = dspy.InputField(desc="The paths of the user's files and folders")
    answer: str = dspy.OutputField()


@dataclass(frozen=True)
class AskResult:
    """The answer of `ask`, with its checked citations, the steps that led to it, and what it cost."""

    answer: Any
    """Text. With `output` it is a dict or of that class, or `None` if the run was stopped before it had one."""
    citations: list[Citation]
    trajectory: list[dict[str, Any]]
    usage: Usage
    stopped_by: str | None
    """Why the answer is only the best so far, if it is."""
    run_id: str
    seconds: float
    replayed_skills: list[str]
    """The skills whose replay gave the answer, or a part of it."""
    files: dict[str, Path] = field(default_factory=dict)
    """Each file that the run made, by its name under `ARTIFACTS_PATH`."""
    changes: Changes = field(default_factory=Changes)
    """What the run changed in its copy of the user's files. `changes.patch()` is for `git apply`."""

    @property
    def text(self) -> str:
        """The answer as text; a typed one as JSON."""
        return self.answer if isinstance(self.answer, str) else json.dumps(self._data, indent=2, ensure_ascii=False)

    @property
    def _data(self) -> Any:
        return json.loads(json.dumps(self.answer, default=to_jsonable_python))

    def to_dict(self) -> dict[str, Any]:
        """As JSON data, which is also the payload of the `final` event."""
        return {
            "run_id": self.run_id,
            "stopped_by": self.stopped_by,
            "usage": self.usage.to_dict(),
            "seconds": self.seconds,
            "replayed_skills": self.replayed_skills,
            "files": shown_paths(self.files),
            "changes": self.changes.summary(),
            "answer": self._data,
            "citations": [citation.to_dict() for citation in self.citations],
            "trajectory": self.trajectory,  # Last, since an event that is too large loses its end.
        }


def start_ask(
    question: str | None = None,
    *paths: StrPath,
    repo_url: StrPath | None = None,
    repo_ref: str | None = None,
    uncommitted: bool = False,
    output: str | type[pydantic.BaseModel] | None = None,
    budget: Budget | None = None,
    max_iters: int = _MAX_ITERS,
    lm: Any = None,
    sub_lm: Any = None,
    provider: str | Provider = "auto",
    sandbox_spec: SandboxSpec | None = None,
    volume_name: str | None = None,
    runs_folder: StrPath | None = None,
    skills: Skills | None = None,
    instructions: str | None = None,
    encoding: str | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    interpreter_factory: Callable[[], Any] | None = None,
    out: StrPath | None = None,
    record: bool | None = None,
    follow: str | None = None,
    resume: str | None = None,
) -> Running[AskResult]:
    """Start `ask` on a thread of its own. A bad argument or setting raises here, before anything is made."""
    past = Continuation("ask", runs_folder, record=record, follow=follow, resume=resume)
    question, output, earlier = past.same("question", question), past.same("output", output), past.earlier
    if not (paths or repo_url):
        paths, repo_url = tuple(past.paths()), earlier.get("repo_url")
        uncommitted = uncommitted or earlier.get("uncommitted", False)
        repo_ref, encoding = (
            repo_ref or earlier.get("repo_ref"),
            encoding or (earlier.get("encoding") if paths else None),
        )
    if not interpreter_factory:
        provider = earlier.get("provider") or provider if provider == "auto" else provider
        if earlier.get("sandbox_spec"):
            before = SandboxSpec(**earlier["sandbox_spec"])
            sandbox_spec = sandbox_spec or before
            if isinstance(sandbox_spec, SandboxSpec) and sandbox_spec.network is None:  # It is never opened unasked.
                sandbox_spec = sandbox_spec.model_copy(update={"network": before.network})
        volume_name = volume_name or earlier.get("volume_name")
    instructions, max_iters = instructions or earlier.get("instructions"), past.max_iters(max_iters, _MAX_ITERS)
    if not isinstance(question, str) or not question.strip():
        raise ConfigurationError("The question must be text that is not empty.")
    check_count("max_iters", max_iters)
    for path in paths:
        if not path or not isinstance(path, str | os.PathLike):
            raise ConfigurationError(
                f"Each path must be a file or folder, as an argument of its own, not {path!r:.200}."
            )
    check_type("skills", skills, Skills, "a Skills")
    check_type("instructions", instructions, str, "text")
    check_type("budget", budget, Budget, "a Budget")
    check_type("sandbox_spec", sandbox_spec, SandboxSpec, "a SandboxSpec")
    check_type("tools", tools, list | tuple, "a list of functions")
    for tool in tools:
        check_type("Each tool", tool, Callable, "a function")
    check_type("interpreter_factory", interpreter_factory, Callable, "a SandboxPool or DaytonaInterpreter.factory()")
    if interpreter_factory and (provider != "auto" or sandbox_spec or volume_name or encoding):
        raise ConfigurationError(
            "interpreter_factory makes the sandbox, so provider, sandbox_spec, volume_name and encoding cannot apply."
        )
    check_workspace(repo_url, repo_ref, paths, volume_name, uncommitted)
    refuse_unreadable(paths)
    if encoding and not paths:
        raise ConfigurationError("encoding is that of the paths. For a repo's files, give its folder as a path.")
    answer_type = str if output is None else parse_output(output)
    signature: Any = Ask.with_updated_fields("answer", answer_type)
    told = instructions or signature.instructions
    if not holds_text(answer_type):
        told = told.replace(signature.instructions.partition("\n\n")[2], "").strip()
    signature = signature.with_instructions(told)
    models = choose_models(lm, sub_lm)
    out_folder = None if out is None else writable_folder(out)
    workspace = Workspace(
        provider=provider,
        sandbox_spec=sandbox_spec,
        volume_name=volume_name,
        encoding=encoding,
        start_code="starting",
        lender=interpreter_factory,
    )
    if not interpreter_factory:
        _ = workspace.runtime.provider  # A bad provider is a bad setting too.
    asked = question_inputs(question, paths, repo_url, repo_ref, output if isinstance(output, str) else None)
    unstorable = {
        "output": isinstance(output, type),
        "interpreter_factory": interpreter_factory,
        "provider": not isinstance(provider, str),
    }
    needs = [name for name, is_given in unstorable.items() if is_given]
    needs += [
        f"the tool {getattr(tool, 'name', None) or getattr(tool, '__name__', type(tool).__name__)}" for tool in tools
    ]
    past.require(needs)
    budget = past.budget(budget)
    request = asked | {
        "needs": needs,
        "budget": budget.model_dump(exclude_unset=True),
        "max_iters": max_iters,
        "provider": None if interpreter_factory or "provider" in needs else workspace.runtime.provider.name,
        "sandbox_spec": sandbox_spec and sandbox_spec.model_dump(mode="json", exclude_unset=True, exclude={"env"}),
        "volume_name": volume_name,
        "instructions": instructions,
        "encoding": encoding,
        "uncommitted": uncommitted,
    }

    def work(run: Run) -> AskResult:
        with past.running(run, request, paths) as sources:
            result = answer_from(run, sources)
            past.answered(result.text, result.stopped_by)
            return result

    def answer_from(run: Run, sources: Sequence[StrPath]) -> AskResult:
        with run.files.copied_to(out_folder), workspace:
            try:
                files = workspace.open(run, repo_url, repo_ref, sources, uncommitted)
                session, factory, given = workspace.session, workspace.factory(), {"question": question}
                task = Task(
                    run,
                    session,
                    factory,
                    signature,
                    given,
                    files,
                    max_iters=max_iters,
                    instructions=instructions,
                    tools=tools,
                )
                prediction = solve(task, None if earlier else skills)  # A skill knows nothing of earlier steps.
                for step in prediction.trajectory:
                    workspace.warn_of_unread_text(str(step.get("output", "")))
                answer, citations = workspace.cite(prediction.answer)
                if task.is_explored:
                    answer, citations = corrected(run, question, (answer, citations), workspace.cite, answer_type)
                if isinstance(output, str) and answer is not None:  # A correction has its dates as text.
                    answer = pydantic.TypeAdapter(answer_type).validate_python(answer)
            except BudgetExceeded as error:
                prediction = stopped_before_a_step(run, signature, error)
                answer, citations = prediction.answer, []
            workspace.pending.report(run)
        usage, seconds = run.meter.usage, round(run.meter.seconds, 3)
        steps, stopped_by, made = prediction.trajectory, prediction.stopped_by, dict(run.files.paths)
        skills_used, changes = run.replayed_skills, workspace.pending.of_run(run)
        return AskResult(answer, citations, steps, usage, stopped_by, run.id, seconds, skills_used, made, changes)

    past.claim()
    return start_run(
        work, command="ask", request=question, inputs=asked.copy, models=models, budget=budget, runs_folder=runs_folder
    )


@with_keywords_of(start_ask)
def ask(
    question: str | None = None,
    *paths: StrPath,
    on_event: Callable[[StreamEvent], object] | None = None,
    **options: Any,
) -> AskResult:
    """Answer a question about files, folders or a repo. `docs/ask.md` describes each keyword.

    Above 170 MiB of input, memory defaults to 512 MiB plus three times the input: at least 8 GiB offline, and at most
    8 GiB on `daytona-v0`. The disk there is 2 GiB plus twice the input, up to 10 GiB. On `daytona` both grow on demand.
    """
    check_type("on_event", on_event, Callable, "a function")
    running = start_ask(question, *paths, **options)
    with saying_how_to_resume(running.id, options.get("runs_folder"), "ask(resume={!r})"):
        return running.result(on_event)


aask = async_twin(ask)
