"""What ends a loop of model calls early, be it an RLM's or a turn's, and the words for that."""

import dspy
from dspy import AdapterParseError

from fleet_rlm.runs.budget import BudgetExceeded
from fleet_rlm.runs.run import Run
from fleet_rlm.runs.vendors import CUT_OFF, Refusal

PARSE_RETRIES = 2
STOPS = (BudgetExceeded, AdapterParseError, Refusal, dspy.ContextWindowExceededError)
"""Once some work is done, these end it with the best answer so far."""


def stop_reason(error: Exception) -> str:
    """The `stopped_by` for one of `STOPS`."""
    if isinstance(error, BudgetExceeded):
        return error.limit
    if isinstance(error, Refusal):
        return "refusal"
    return "unreadable_reply" if isinstance(error, AdapterParseError) else "context_window"


def ask_again(run: Run, error: AdapterParseError) -> str:
    """Warn the user of a reply that is of no use, and return what the model should be told."""
    fault, remedy = "could not be read", "Reply in exactly the output format that is given."
    if error.lm_response == CUT_OFF:
        fault, remedy = "was cut off at the limit on its length", "Write less at a time: do long work in several steps."
    elif not error.lm_response:
        fault = "was empty"
    run.emit("warning", f"The model's reply {fault}. Asking again.", code="unreadable_reply")
    return f"Your last reply {fault}, so nothing was run. {remedy}"


def why_stopped(run: Run, reason: str, error: Exception | None) -> str:
    """A `stopped_by`, as a sentence for the user."""
    if isinstance(error, Refusal):
        return f"The model refused. ({error.message})"
    refusal = run.meter.refusal
    return str(refusal) if refusal and refusal.limit == reason else f"Stopped by {reason}."
