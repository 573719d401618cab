"""What each ready-made module takes and gives. The first line of a docstring describes its tool."""

from typing import Literal

import dspy
from pydantic import BaseModel

from fleet_rlm.runtime.core_memory import Block


# These two have no docstring, as it would go into the schema that the model is shown.
class Record(BaseModel):
    path: str
    line: int
    text: str


class Step(BaseModel):
    path: str
    change: str


class SummarizeLongDocument(dspy.Signature):
    """Summarise files of any length.

    Cover all of them, not only their starts: split them, and use llm_query_batched on the parts."""

    paths: list[str] = dspy.InputField(desc="Files and folders")
    focus: str = dspy.InputField(default="", desc="What matters most to the reader; may be empty")
    summary: str = dspy.OutputField()
    key_points: list[str] = dspy.OutputField()
    left_out: str = dspy.OutputField(desc="What you did not read; empty if you read it all")


class ExtractFromLogs(dspy.Signature):
    """Find and count the log entries that a query describes.

    Look at the format first. Search and count with code, over every line."""

    query: str = dspy.InputField()
    paths: list[str] = dspy.InputField(desc="Files and folders")
    total: int = dspy.OutputField(desc="How many entries match")
    matches: list[Record] = dspy.OutputField(desc="The first 30 at most, each with its line's exact text")
    patterns: list[str] = dspy.OutputField(desc="What the matches have in common")


class GroundedAnswer(dspy.Signature):
    """Answer a question from files alone, with checked citations.

    Cite each claim as path:line "a few exact words from there". If the files do not hold the answer, say so."""

    question: str = dspy.InputField()
    paths: list[str] = dspy.InputField(desc="Files and folders")
    answer: str = dspy.OutputField()
    found: bool = dspy.OutputField(desc="Whether the files hold the answer")


class TriageIncidentLogs(dspy.Signature):
    """Find an incident's severity, likely causes and next steps in logs.

    Find the first failure, and tell it from those that it caused.
    Cite evidence as path:line "a few exact words from there"."""

    paths: list[str] = dspy.InputField(desc="Files and folders")
    symptoms: str = dspy.InputField(default="", desc="What was noticed; may be empty")
    severity: Literal["none", "low", "medium", "high", "critical"] = dspy.OutputField()
    probable_causes: list[str] = dspy.OutputField(desc="The likeliest first, each with its evidence")
    affected_components: list[str] = dspy.OutputField()
    next_steps: list[str] = dspy.OutputField()


class PlanCodeChange(dspy.Signature):
    """Read the code and plan a change to it.

    Find the callers and tests of what would change. Change no file."""

    task: str = dspy.InputField()
    paths: list[str] = dspy.InputField(desc="Files and folders")
    steps: list[Step] = dspy.OutputField(desc="In order")
    checks: list[str] = dspy.OutputField(desc="Commands that would show that it works")
    risks: list[str] = dspy.OutputField()


class ClarificationQuestions(dspy.Signature):
    """Find what to ask before acting on an unclear request.

    Ask only what would change the work and is not known already."""

    request: str = dspy.InputField()
    known: str = dspy.InputField(default="", desc="What is known already")
    questions: list[str] = dspy.OutputField(desc="Three at most; none if the request is clear")
    can_proceed: bool = dspy.OutputField(desc="Whether work can safely start without the answers")
    assumptions: list[str] = dspy.OutputField(desc="What would be assumed without them")


class ProposeCoreMemoryUpdate(dspy.Signature):
    """Propose, but do not make, a change to core memory.

    Keep only what will matter later, and no secret. `human` is about the user, `persona` about the assistant's
    manner, and `scratchpad` about the task."""

    conversation: str = dspy.InputField()
    core_memory: str = dspy.InputField(default="")
    action: Literal["none", "append", "replace"] = dspy.OutputField()
    block: Block = dspy.OutputField()
    text: str = dspy.OutputField(desc="The line to append, or the whole new block")
    reason: str = dspy.OutputField()


class MemoryActionIntent(dspy.Signature):
    """Tell what a request asks to be done with lasting notes, without doing it."""

    request: str = dspy.InputField()
    notes: list[str] = dspy.InputField(default=[], desc="The paths of the notes that exist")
    action: Literal["none", "list", "read", "write"] = dspy.OutputField()
    path: str = dspy.OutputField(desc="The note's relative path; empty if there is none")
    content: str = dspy.OutputField(desc="What to write; empty otherwise")
    needs_confirmation: bool = dspy.OutputField(desc="Whether it is unclear, or would overwrite a note")
