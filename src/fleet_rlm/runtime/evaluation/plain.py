"""What an RLM is compared with: the same model, with the whole text in its prompt."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dspy

from fleet_rlm.driver.helpers.copies import BINARY_DOCUMENTS
from fleet_rlm.driver.helpers.formats import BadFile, binary_kind, unread_compression
from fleet_rlm.driver.helpers.lines import head_of, open_lines, text_size, with_lf
from fleet_rlm.errors import ConfigurationError, WorkspaceError
from fleet_rlm.runs.budget import TOKENS_PER_BYTE, Budget
from fleet_rlm.runs.dspy_private import model_info
from fleet_rlm.runs.run import Run
from fleet_rlm.runs.running import Running
from fleet_rlm.runtime.ask import AskResult
from fleet_rlm.runtime.output_type import parse_output
from fleet_rlm.runtime.start import question_inputs, start_run
from fleet_rlm.workspace import documents
from fleet_rlm.workspace.selection import name_roots, select


class Plain(dspy.Signature):
    """Answer the question from the text of the files."""

    text: str = dspy.InputField()
    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


class TooLong(WorkspaceError):
    """The model cannot be shown the whole text."""


def context_window(lm: Any) -> int:
    """How many tokens of input the model takes, by DSPy's table."""
    vendor, _, name = getattr(lm, "model", "").partition("/")
    if not (tokens := model_info(vendor, name).get("max_input_tokens")):
        raise ConfigurationError("DSPy does not know this model's context window. Give it with --context-tokens.")
    return int(tokens)


def files_in(paths: Sequence[str]) -> list[tuple[Path, str]]:
    """Each file that `ask` would send for these paths, and its name."""
    return [(path, name) for root in name_roots(paths) for path, name in select(*root) if path.is_file()]


def start_plain(
    question: str, paths: Sequence[str], output: str | None, lm: Any, budget: Budget, window: int
) -> Running[AskResult]:
    """Ask in one model call. The run fails with `TooLong` if the text does not fit `window` tokens."""
    signature = Plain if output is None else Plain.with_updated_fields("answer", parse_output(output))

    def work(run: Run) -> AskResult:
        text = _text(paths, window)
        try:
            answer = dspy.Predict(signature)(text=text, question=question).answer
        except dspy.ContextWindowExceededError:
            raise TooLong("The model's service refused the text as too long.") from None
        # Some servers cut a prompt to fit, and only their count of its tokens shows that.
        read = run.meter.usage.input_tokens // run.meter.usage.calls
        if read >= window or 0 < read < 0.9 * len(text.split()):
            raise TooLong(f"The service read {read:,} tokens, which is a full window or not the whole text.")
        return AskResult(answer, [], [], run.meter.usage, None, run.id, round(run.meter.seconds, 3), [])

    inputs = question_inputs(question, paths, None, None, output)
    return start_run(work, command="plain", request=question, inputs=lambda: inputs, models=(lm, lm), budget=budget)


def _text(paths: Sequence[str], window: int) -> str:
    files = files_in(paths)
    copies = {name: documents.to_text(path) for path, name in files if name.lower().endswith(BINARY_DOCUMENTS)}
    if unread := [name for name, copy in copies.items() if copy is None]:
        raise WorkspaceError(f"{unread[0]} has no text to put in a prompt.")
    size = sum(len(copies.get(name) or "") or _size(path) for path, name in files)
    if (tokens := round(size * TOKENS_PER_BYTE)) > window:
        raise TooLong(f"The text is about {tokens:,} tokens, and the window is {window:,}. It was not sent.")
    return "\n\n".join(f"# {name}\n{copies.get(name) or _read(path)}" for path, name in files)


def _size(path: Path) -> int:
    try:
        return text_size(path)
    except BadFile as error:
        raise WorkspaceError(str(error)) from None


def _read(path: Path) -> str:
    head = head_of(path)
    if kind := unread_compression(str(path), head) or binary_kind(head):
        return f"(Not shown: it is {kind}.)"
    with open_lines(path) as file:
        return with_lf(file.read())
