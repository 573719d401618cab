"""What comes back from a cell."""

import html
import json
from base64 import b64encode
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from dspy.primitives.code_interpreter import CodeExecutionError, FinalOutput

from fleet_rlm.driver.output import without_redraws
from fleet_rlm.driver.values import Packed, pack
from fleet_rlm.errors import ExecutionCrashed, ExecutionInterrupted, ExecutionTimeout
from fleet_rlm.stored import refuse_newer

ErrorKind = Literal["exception", "syntax", "timeout", "interrupt", "crash"]

_ERRORS: dict[str, type[Exception]] = {
    "exception": CodeExecutionError,
    "syntax": SyntaxError,
    "timeout": ExecutionTimeout,
    "interrupt": ExecutionInterrupted,
    "crash": ExecutionCrashed,
}
FORMAT_VERSION = 1
_MAX_DEPTH = 300


class Submission(FinalOutput):
    """What a cell passed to `SUBMIT`. Fields read as attributes, and `.output` is the dict of all of them."""

    output: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        submitted = vars(self).get("output", {})
        if name not in submitted or name.startswith("__"):  # The sandbox must not define how copying or pickling works.
            raise AttributeError(f"No field {name!r} was submitted. Submitted: {', '.join(submitted) or 'nothing'}.")
        return submitted[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.output]

    def __repr__(self) -> str:
        return f"Submission({self.output!r})"

    def to_json(self) -> str:
        """As text for `from_json`, which keeps types that JSON lacks, such as dates and bytes."""
        return _to_json(self.output)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The submission that `to_json` wrote. Nothing in the text is run."""
        return cls(_from_json(text))


@dataclass(frozen=True)
class CellResult:
    """Everything that one cell did."""

    stdout: str = ""
    stderr: str = ""
    value: Any = None
    """The last expression's value; its `repr`, if it cannot leave the sandbox."""
    value_text: str = ""
    error: str | None = None
    error_kind: ErrorKind | None = None
    submitted: dict[str, Any] | None = None
    figures: list[bytes] = field(default_factory=list, repr=False)
    """Each matplotlib figure that was open at the end, as PNG."""
    artifacts: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The files that the cell wrote under `ARTIFACTS_PATH`, by their relative paths."""
    seconds: float = 0.0

    @property
    def text(self) -> str:
        """What a model is shown: stdout, stderr, and then the value or the error, without most redraws of a line."""
        text = ""
        for part in filter(None, (self.stdout, self.stderr, self.error or self.value_text)):
            text += part if not text or text.endswith("\n") else f"\n{part}"
        return without_redraws(text)

    def _repr_html_(self) -> str:
        """How Jupyter shows it. What came from the sandbox stays text."""
        notes = [f"SUBMIT: {self.submitted!r}"] if self.submitted is not None else []
        notes += [f"Artifact: {name} ({len(content):,} bytes)" for name, content in self.artifacts.items()]
        texts = [f"<pre>{html.escape(text)}</pre>" for text in (self.text, "\n".join(notes)) if text]
        images = [f'<img alt="Figure" src="data:image/png;base64,{b64encode(png).decode()}">' for png in self.figures]
        return "".join(texts + images)

    def raise_for_error(self) -> None:
        """If the cell failed, raise what `execute` would have."""
        if self.error_kind:
            raise _ERRORS[self.error_kind](self.text)

    def to_json(self) -> str:
        """As text for `from_json`, with the figures and artifacts."""
        return _to_json({item.name: getattr(self, item.name) for item in fields(self)})

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The result that `to_json` wrote. Nothing in the text is run."""
        return cls(**_from_json(text))


@dataclass(frozen=True)
class CellEvent:
    """What `on_event` receives.

    | kind          | text        | payload                      |
    |---------------|-------------|------------------------------|
    | `cell_start`  | the code    |                              |
    | `cell_output` | the output  | `stream`                     |
    | `tool_call`   | tool's name | `args`, `kwargs`             |
    | `tool_result` | tool's name | `result` or `error`          |
    | `cell_end`    |             | `result`, None if it raised  |
    """

    kind: Literal["cell_start", "cell_output", "tool_call", "tool_result", "cell_end"]
    text: str = ""
    payload: dict[str, Any] = field(default_factory=dict)


def _to_json(value: object) -> str:
    skeleton, _, leaves = pack(value, 2**63, _MAX_DEPTH).to_line().partition("\t")
    return f'{{"version":{FORMAT_VERSION},"value":{skeleton},"leaves":{leaves or "[]"}}}'


def _from_json(text: str) -> Any:
    stored = json.loads(text)
    refuse_newer(stored, FORMAT_VERSION, "This result")
    if not isinstance(stored, dict) or stored.get("version") != FORMAT_VERSION:
        raise ValueError("This is not a result from to_json().")
    return Packed.from_line(f"{json.dumps(stored['value'])}\t{json.dumps(stored['leaves'])}").unpack(_MAX_DEPTH)
