"""Asking one question of every chunk of a file or folder."""

from itertools import islice
from typing import Any

import dspy
from dspy.utils.exceptions import AdapterParseError
from pydantic import BaseModel

from fleet_rlm.driver.agent_tools import PAGE_CHARACTERS, fitting
from fleet_rlm.driver.cells import clip
from fleet_rlm.runs.budget import BudgetExceeded
from fleet_rlm.runs.delegation import CONCURRENCY, concurrently
from fleet_rlm.runs.models import explain
from fleet_rlm.runtime.agent.tools.base import agent_tool, this_run
from fleet_rlm.runtime.agent.tools.remote import SandboxTools

CHUNK_CHARACTERS = 40_000
_ANSWER_CHARACTERS = 4000
_SPARE_CALLS = 2  # The agent's next step, and its wrap-up.
_FAILURES_SHOWN = 8


class AskChunk(dspy.Signature):
    """Answer the question from this part of the files alone. Be brief, and name the file and line."""

    question: str = dspy.InputField()
    chunk: str = dspy.InputField()
    relevant: bool = dspy.OutputField(desc="Whether this part bears on the question")
    answer: str = dspy.OutputField()


class _Chunk(BaseModel):
    number: int
    where: str
    size_bytes: int
    text: str


class MapTools(SandboxTools):
    """The tool that has a model read all of a large input."""

    @agent_tool("read")
    def map_chunks(self, question: str, path: str, start_chunk: int = 1) -> dict[str, Any]:
        """Ask a question of every chunk of a file or folder, one model call each. It says how much it covered."""
        if not question.strip() or start_chunk < 1:
            raise ValueError("Give a question, and a start_chunk of at least 1.")
        meter, place = this_run().meter, self.locate_text(path)
        answers: list[dict[str, Any]] = []
        failures: list[dict[str, Any]] = []
        notes: list[str] = []
        covered = answered = 0
        stopped_by = None
        with self.fresh() as interpreter:
            total = self.call_in(interpreter, "measure", path=place)["size_bytes"]

            def take() -> _Chunk | None:
                reply = self.call_in(interpreter, "next_chunk", path=place, size=CHUNK_CHARACTERS, start=start_chunk)
                notes.append(reply.get("left_out", ""))
                return _Chunk.model_validate(reply) if "text" in reply else None

            chunks = iter(take, None)
            upcoming = next(chunks, None)
            while upcoming and not stopped_by:
                if (room := meter.budget.max_calls - meter.usage.calls - _SPARE_CALLS) < 1:
                    stopped_by = "max_calls"
                    break
                batch = [upcoming, *islice(chunks, min(room, CONCURRENCY) - 1)]
                replies = concurrently(lambda chunk: _ask(question, chunk), batch)
                for chunk, reply in zip(batch, replies, strict=True):
                    where = {"chunk": chunk.number, "where": chunk.where}
                    if isinstance(reply, Exception):
                        failures.append(where | {"error": str(reply)[:200]})
                        stopped_by = reply.limit if isinstance(reply, BudgetExceeded) else stopped_by
                        continue
                    answered, covered = answered + 1, covered + chunk.size_bytes
                    if reply.relevant:
                        answers.append(where | {"answer": clip(reply.answer, _ANSWER_CHARACTERS)})
                upcoming = next(chunks, None)
                if upcoming and all(isinstance(reply, Exception) for reply in replies):
                    stopped_by = stopped_by or "errors"
        complete = covered == total and not any(notes)
        shown = fitting(answers, PAGE_CHARACTERS * 3 // 4)
        if len(shown) < len(answers) or len(failures) > _FAILURES_SHOWN:
            self.call_in(self.workspace.interpreter, "fill_buffer", name="map_chunks", values=answers + failures)
            notes.append(f"All {len(answers)} answers and {len(failures)} failures are in the buffer map_chunks.")
        return {
            "complete": complete,
            "bytes_covered": covered,
            "bytes_total": total,
            "chunks_answered": answered,
            "chunks_failed": len(failures),
            "next_chunk": upcoming and upcoming.number,
            "stopped_by": stopped_by,
            "left_out": " ".join(filter(None, notes)),
            "failures": failures[:_FAILURES_SHOWN],
            "answers": shown,
        }


def _ask(question: str, chunk: _Chunk) -> dspy.Prediction | Exception:
    try:
        reply: dspy.Prediction = this_run().delegate.predict(
            lambda: dspy.Predict(AskChunk)(question=question, chunk=chunk.text)
        )
    except BudgetExceeded as error:
        return error
    except (dspy.LMError, AdapterParseError) as error:
        return explain(error)
    return reply
