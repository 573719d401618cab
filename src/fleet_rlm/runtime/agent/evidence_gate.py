"""An agent that edited files should not say "done" over a failing run."""

from fleet_rlm.driver.cells import clip
from fleet_rlm.runs.run import Run
from fleet_rlm.runtime.agent.evidence import Evidence

_CHALLENGES_PER_TURN = 2


class EvidenceGate:
    """It speaks up at most twice in a turn, and never twice about the same failing run."""

    def __init__(self, run: Run, evidence: Evidence) -> None:
        self.detections = 0
        self._run, self._evidence = run, evidence
        self._challenged: set[object] = set()

    @property
    def challenges(self) -> int:
        """How often the model was told to look again."""
        return len(self._challenged)

    def challenge(self) -> str | None:
        """The message for a model that is about to finish, if it is to get one."""
        if not (failure := self._evidence.failure()):
            return None
        self.detections += 1
        reason = "red_repro_outstanding_after_final_edit" if failure.script else "red_execution_after_final_edit"
        state = (self._evidence.edits, failure.script or failure.command, failure.exit_code)
        is_new = state not in self._challenged and self.challenges < _CHALLENGES_PER_TURN
        injected = is_new and self._run.meter.can_wrap_up()
        command = clip(failure.command, 1000)
        facts = {"reason": reason, "command": command, "exit_code": failure.exit_code}
        self._run.record(name="finalize_evidence_gate.challenge", injected_to_model=injected, **facts)
        if not injected:
            return None
        self._challenged.add(state)
        failed = f"After the last edit, `{command}` failed with exit code {failure.exit_code}"
        self._run.emit(
            "warning", f"{failed}. Asking the model to look again.", code="finalize_evidence_gate_recovery", **facts
        )
        return (
            f"[Finalize evidence check] {failed}, and it has not passed since. That result is binding evidence. "
            "Mend the cause and run it again, or submit a reply that says plainly that it still fails."
        )
