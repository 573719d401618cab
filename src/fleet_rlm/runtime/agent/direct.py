"""The mode `rlm_only`: a turn that goes straight to one RLM."""

import dspy

from fleet_rlm.runtime.agent.state import History
from fleet_rlm.runtime.agent.toolbox import Toolbox
from fleet_rlm.runtime.agent.turn import Turn, TurnResult
from fleet_rlm.runtime.skills.solver import solve
from fleet_rlm.runtime.task import Task


class DirectAnswer(dspy.Signature):
    """Reply to the user's message, from their files. Cite what you found as path:line "a few exact words"."""

    message: str = dspy.InputField()
    conversation: str = dspy.InputField(desc="The earlier turns, as JSON")
    core_memory: str = dspy.InputField(desc="Your lasting notes")
    files: list[str] = dspy.InputField(desc="The paths of the user's files and folders")
    answer: str = dspy.OutputField()


def answer_directly(
    turn: Turn, toolbox: Toolbox, max_iters: int, *, message: str, core_memory: str, conversation: History
) -> TurnResult:
    """It needs the same approval as a call of `rlm_query`, since its RLM runs whatever code it likes."""
    run, workspace = turn.run, turn.workspace
    try:
        toolbox.permit(run, "rlm_query", {"prompt": message})
    except PermissionError:
        return turn.result("The RLM was not allowed to run, so I have no answer.", "not_allowed")
    paths = run.call(workspace.paths, role="wrap_up", grace=None)
    given = {"message": message, "conversation": conversation.model_dump_json(), "core_memory": core_memory}
    task = Task(run, workspace.session, workspace.factory(), DirectAnswer, given, paths, max_iters=max_iters)
    # After other turns, the same words may ask for something else.
    outcome = solve(task, None if conversation.turns else workspace.skills)
    turn.trajectory = outcome.trajectory
    return turn.result(outcome.answer, outcome.stopped_by, message if task.is_explored else None)
