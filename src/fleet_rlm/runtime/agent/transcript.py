"""What the model has been sent. It only grows, from step to step and turn to turn, so that vendors' caches hit."""

from difflib import SequenceMatcher
from typing import Any

from fleet_rlm.driver.cells import clip
from fleet_rlm.runtime.agent.state import History

_CARRIED_CHARACTERS = 60_000
"""Beyond this, sending the earlier turns' steps again is taken to cost more than starting from their replies."""
_SHORT_RESULT_CHARACTERS = 500
_KNOWN_CHARACTERS = 300


class Transcript:
    """The steps of the turns since `conversation`. `unsent` is the inputs that the next step has to bring."""

    def __init__(self, conversation: History, reader: object) -> None:
        self.steps: list[dict[str, Any]] = []
        self.unsent: dict[str, Any] = {}
        self._inputs: dict[str, Any] = {}
        self._reader, self._earlier_steps = reader, 0
        self._start = conversation
        self._end: History | None = None

    def goes_on_to(self, conversation: History, reader: object, max_tokens: int | None) -> bool:
        """Whether a turn can add to this. `reader` stands for the model and the tools."""
        if conversation is not self._end or reader != self._reader:
            return False
        # To drop each turn as it is forgotten would miss the cache every time.
        forgotten = conversation.forgotten_turns - self._start.forgotten_turns
        room = min(_CARRIED_CHARACTERS, max_tokens // 4) if max_tokens else _CARRIED_CHARACTERS
        carried = len(repr([self.steps, self.unsent])) - len(repr([self._start, self._inputs["tools"]]))
        return forgotten <= len(conversation.turns) // 4 and carried <= room

    def begin_turn(self, inputs: dict[str, Any], *, has_news: bool) -> None:
        """Only what has changed is said again. With `has_news`, the workspace is, whatever it says."""
        known = {"conversation", "tools"} if self.steps else set()
        known |= {name for name in ("core_memory", "workspace") if self._inputs.get(name) == inputs[name]}
        known -= {"workspace"} if has_news else set()
        self.unsent = {name: value for name, value in inputs.items() if name not in known}
        if self.steps and "workspace" in self.unsent and not has_news:
            self.unsent["workspace"] = _without_known_lines(inputs["workspace"], self._inputs["workspace"])
        self._inputs, self._earlier_steps, self._end = inputs, len(self.steps), None

    @property
    def has_begun(self) -> bool:
        """Whether this turn has taken a step."""
        return len(self.steps) > self._earlier_steps

    def next_inputs(self) -> dict[str, Any]:
        """The tools are listed once, for a model that takes them as text."""
        return {"tools": "As listed above."} | self.unsent

    def add(self, step: dict[str, Any]) -> None:
        """A step, which has brought the unsent inputs."""
        self.steps.append(step)
        self.unsent = {}

    def end_turn(self, conversation: History, reply: str) -> None:
        """If the turn ended in a `submit`, its result becomes what the user really got, and the next can go on."""
        if self._end is not None or not self.has_begun:  # The turn never began here, or took no step.
            return
        for call, result in zip(self.steps[-1]["tool_calls"].tool_calls, _results(self.steps[-1:]), strict=True):
            if call.name == "submit" and not result.is_error:
                written = call.args["assistant_response"]
                result.value += reply.removeprefix(written) if reply.startswith(written) else f" As corrected: {reply}"
                self._end = conversation
                return

    def shorten(self) -> bool:
        """Give up the least that is left: old results, earlier turns' steps, the last results, the oldest turns."""
        if _cut(self.steps[:-1] if self.has_begun else self.steps):
            return True
        if not self._earlier_steps and _cut(self.steps):
            return True
        conversation = self._inputs["conversation"]
        if not self._earlier_steps:
            if not (dropped := (len(conversation.turns) + 1) // 2):
                return False
            forgotten = conversation.forgotten_turns + dropped
            conversation = History(turns=conversation.turns[dropped:], forgotten_turns=forgotten)
        del self.steps[: self._earlier_steps]
        self._start, self._earlier_steps = conversation, 0
        self._inputs["conversation"] = conversation
        (self.steps[0] if self.steps else self.unsent).update(self._inputs)
        return True


def _without_known_lines(text: str, before: str) -> str:
    """A long run of lines that `before` has too, such as the project's guidance, is cut to its start."""
    lines, said = text.split("\n"), []
    for change, _, _, start, end in SequenceMatcher(None, before.split("\n"), lines).get_opcodes():
        part = "\n".join(lines[start:end])
        is_known = change == "equal" and len(part) > _KNOWN_CHARACTERS
        said.append(f"{part[:60]}... [as before]" if is_known else part)
    return "\n".join(filter(None, said))


def _results(steps: list[dict[str, Any]]) -> list[Any]:
    calls: list[Any] = [step["tool_calls"] for step in steps]
    return [result for each in calls for result in each.tool_call_results.tool_call_results]


def _cut(steps: list[dict[str, Any]]) -> bool:
    long = [result for result in _results(steps) if len(str(result.value)) > 2 * _SHORT_RESULT_CHARACTERS]
    for result in long:
        result.value = clip(str(result.value), _SHORT_RESULT_CHARACTERS)
    return bool(long)
