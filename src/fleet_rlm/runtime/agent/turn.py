"""One turn: what it works with, and what it gives."""

from dataclasses import dataclass, field, replace
from typing import Any

from fleet_rlm.errors import SandboxError
from fleet_rlm.runs.budget import BudgetExceeded, Usage
from fleet_rlm.runs.run import Run
from fleet_rlm.runtime.agent.evidence import Evidence
from fleet_rlm.runtime.agent.evidence_gate import EvidenceGate
from fleet_rlm.runtime.citing import corrected
from fleet_rlm.runtime.workspace import Workspace
from fleet_rlm.workspace.changes import Changes
from fleet_rlm.workspace.citations import Citation, unchecked


@dataclass(frozen=True)
class TurnResult:
    """The reply of a turn, with its checked citations and what it cost."""

    reply: str
    citations: list[Citation]
    trajectory: list[dict[str, Any]] = field(repr=False)
    """Each tool call: `reasoning`, `tool`, `args` and `output`. In `rlm_only`, DSPy's steps."""
    usage: Usage
    stopped_by: str | None
    delegations: int
    fallbacks: int
    """Calls that the planner took over from a failing delegate."""
    gate_detections: int
    gate_challenges: int
    artifacts: list[str]
    replayed_skills: list[str]
    run_id: str
    seconds: float
    changes: Changes = field(default_factory=Changes)
    """What this turn changed in the sandbox's copy of the user's files."""

    @property
    def text(self) -> str:
        """The reply, under the name that every run's result has."""
        return self.reply

    def to_dict(self) -> dict[str, Any]:
        """As JSON data, without the reply and the trajectory, which the events have."""
        fields = {name: value for name, value in vars(self).items() if name not in ("reply", "trajectory")}
        fields["changes"] = self.changes.summary()
        return fields | {"citations": [item.to_dict() for item in self.citations], "usage": self.usage.to_dict()}


@dataclass(frozen=True)
class CommandResult:
    """What a tool gave when the user called it."""

    text: str
    """The tool's name."""
    value: Any

    def to_dict(self) -> dict[str, Any]:
        """The payload of the `final` event."""
        return {"result": self.value}


class Turn:
    """What a turn gathers while it runs."""

    def __init__(self, run: Run, workspace: Workspace, *, streams: bool, has_gate: bool, converges: bool) -> None:
        self.run, self.streams, self.converges = run, streams, converges
        self.evidence = Evidence(self._shell) if has_gate or converges else None
        self.gate = EvidenceGate(run, self.evidence) if has_gate and self.evidence else None
        self.trajectory: list[dict[str, Any]] = []
        self.draft: str | None = None
        """A reply that the gate challenged. It stands if no other comes."""
        self.workspace = workspace

    @property
    def changes(self) -> Changes:
        """Those that it has made so far."""
        return self.workspace.pending.of_run(self.run)

    def result(self, reply: str, stopped_by: str | None, message: str | None = None) -> TurnResult:
        """End with this reply, and check its citations. If the model wrote it, for a `message`, it may correct them."""
        self.run.files.collect_rest()
        self.workspace.pending.report(self.run)
        reply, citations = self._cite(reply.encode(errors="replace").decode(), message)
        return TurnResult(
            reply=reply,
            citations=citations,
            trajectory=self.trajectory,
            usage=self.run.meter.usage,
            stopped_by=stopped_by,
            delegations=self.run.meter.delegations,
            fallbacks=self.run.meter.fallbacks,
            gate_detections=self.gate.detections if self.gate else 0,
            gate_challenges=self.gate.challenges if self.gate else 0,
            artifacts=list(self.run.files.paths),
            replayed_skills=self.run.replayed_skills,
            run_id=self.run.id,
            seconds=round(self.run.meter.seconds, 3),
            changes=self.changes,
        )

    def _shell(self, command: str) -> dict[str, Any]:
        return self.run.call(lambda: self.workspace.session.run(command))

    def _cite(self, reply: str, message: str | None) -> tuple[str, list[Citation]]:
        workspace, found = self.workspace, unchecked(reply)
        has_files = workspace.documents or workspace.context_paths or workspace.repo_url
        if not (workspace.is_started or (found and has_files)):
            return reply, found

        def cite(text: str) -> tuple[str, list[Citation]]:
            text = text.encode(errors="replace").decode()
            return self.run.call(lambda: workspace.cite(text, mark_changes=True), role="wrap_up")

        try:
            first = cite(reply)
        except (SandboxError, BudgetExceeded, OSError) as error:  # The reply is worth more than its check.
            problem = f"It could not be checked: {error}"
            return reply, [replace(citation, problem=problem, quote_found=None) for citation in found]
        return corrected(self.run, message, first, cite) if message else first
