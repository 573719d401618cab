"""A check of a whole sandbox's life that needs no model."""

import re
import secrets
from dataclasses import dataclass, field

from dspy.primitives.code_interpreter import CodeInterpreterError

from fleet_rlm.errors import SandboxError
from fleet_rlm.interpreter.interpreter import DaytonaInterpreter
from fleet_rlm.providers.automatic import provider_name
from fleet_rlm.workspace.repos import without_credentials

_PHASES = ("config", "sandbox_create", "repo_clone", "driver_start", "exec_step_1", "exec_step_2", "cleanup")
_READ_REPO = """
import os
file_count = 0
for folder, folders, files in os.walk(REPO_PATH):
    folders[:] = [name for name in folders if name != ".git"]
    file_count += len(files)
commit = None
if os.path.exists(path := os.path.join(REPO_PATH, ".git", "HEAD")):
    with open(path) as head:
        commit = head.read().strip()
"""
_SUBMIT = "SUBMIT(file_count=file_count, commit=commit, signed=sign(file_count))"


@dataclass
class SmokeReport:
    """What `run_smoke` saw. `termination_phase` is `completed`, or the phase that failed."""

    repo: str
    ref: str | None
    provider: str | None = None
    isolation: str | None = None
    commit: str | None = None
    file_count: int | None = None
    sandbox_id: str | None = None
    termination_phase: str = "completed"
    error_category: str | None = None
    error_message: str | None = None
    phase_timings_ms: dict[str, float] = field(default_factory=dict)


def run_smoke(repo: str, ref: str | None = None, provider: str = "auto", uncommitted: bool = False) -> SmokeReport:
    """Check out a repo in a sandbox, run two cells and a tool call, and delete it. A failure is in the report."""
    secret = secrets.token_hex(8)
    report = SmokeReport(without_credentials(repo), ref)
    interpreter = DaytonaInterpreter(
        provider=provider,
        repo_url=repo,
        repo_ref=ref,
        uncommitted=uncommitted,
        tools={"sign": lambda count: f"{secret}:{count}"},
        allow_unconfined=True,  # Only the two cells above are run.
    )
    phases = interpreter.phases
    try:
        with phases("config"):
            report.provider = provider_name(provider)
        session = interpreter.session
        report.isolation, report.sandbox_id = session.isolation, session.sandbox_id
        with phases("exec_step_1"):
            interpreter.execute(_READ_REPO)
        with phases("exec_step_2"):
            match getattr(interpreter.execute(_SUBMIT), "output", None):
                case {"file_count": int(count), "commit": head, "signed": signed} if (
                    signed == f"{secret}:{count}" and (uncommitted or head == session.commit)  # A tree is on a branch.
                ):
                    report.commit, report.file_count = session.commit, count
                case submitted:
                    raise SandboxError(f"The sandbox submitted the wrong result: {submitted!r:.200}")
        with phases("cleanup"):
            session.delete()  # Unlike `shutdown`, this raises.
    except CodeInterpreterError as error:
        report.termination_phase = phases.failed or "config"
        report.error_category = re.sub(r"(?<!^)(?=[A-Z])", "_", type(error).__name__).lower()
        report.error_message = str(error)
    finally:
        with phases("cleanup"):
            interpreter.shutdown()
    report.phase_timings_ms = {name: phases.timings_ms[name] for name in _PHASES if name in phases.timings_ms}
    return report
