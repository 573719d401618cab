"""What an RLM's model is told: each thing once, in a conversation that only grows, so that vendors' caches hit."""

import re
from collections.abc import Sequence
from typing import Any

import dspy

from fleet_rlm.driver.cells import clip
from fleet_rlm.runs.budget import TOKENS_PER_BYTE, Budget
from fleet_rlm.runs.dspy_private import REPL_ENTRY_KEY, REPLEntry, model_info, translate_field_type

_METHOD = """\
Work in a Python REPL: each reply is one step, whose output you then see. Look at the data first, take small steps, \
check odd results, and compute exact values rather than retype them. Once you have seen enough, end the run with \
SUBMIT({outputs}). The inputs are the variables {inputs}."""
# Programs that were saved with DSPy's wording hold its account of the interpreter that they had then.
_SAVED_ENVIRONMENT = re.compile(r"(?s)(\nExecution environment:\n.*?)?\nSub-agents \(dspy\):.*?recursive subtasks\.\n")
_SHORTENED = "[Older outputs were shortened to fit your context. Your variables are intact: print what you need again.]"
_EARLIER = "earlier"
_FULL = 0.7
"""The part of a known window at which to shorten. Logs and code take more tokens than their size suggests."""
_CUTS = ((3, 500), (1, 500), (1, 100))
"""In the order tried: how many of the last steps are spared, and how many characters each other output keeps."""
_LAST_CUTS = ((0, 2000), (0, 500))
_CODE_CHARACTERS = 300


def task_instructions(signature: Any, tools: str) -> str:
    """The part of the instructions that is saved with a program, and that an optimiser rewrites."""
    lines = [_METHOD.format(inputs=", ".join(signature.input_fields), outputs=", ".join(signature.output_fields))]
    for name, field in signature.output_fields.items():
        description = field.json_schema_extra["desc"].removeprefix(f"${{{name}}}")
        form = translate_field_type(name, field).partition("# note: ")[2]
        if about := " - ".join(filter(None, [description, form])):
            lines.append(f"- {name}: {about}")
    return "\n\n".join(filter(None, [signature.instructions, "\n".join(lines), tools.strip()]))


def delegation(sub_lm: Any, *, has_dspy: bool) -> str:
    """The one way to delegate that the model is taught."""
    window = window_characters(sub_lm)
    size = f", each up to about {round(window * _FULL, -3):,.0f} characters" if window else ""
    return (
        f"To have text read for its meaning, `llm_query_batched(prompts)` asks a model concurrently{size}; "
        "`llm_query(prompt)` asks once. That model sees only the prompt: a string, or a list of strings and images."
        + " `import dspy` works too."
        * has_dspy
    )


def limits(budget: Budget, queries: int, output_characters: int, depth: int) -> str:
    """Those that the model can plan for, at this depth of child RLMs."""
    shared = [f"{budget.max_calls} model calls"]
    for amount, text in (budget.max_tokens, "{:,} tokens"), (budget.max_cost, "${:g}"), (budget.max_seconds, "{:g} s"):
        if amount:
            shared.append(text.format(amount))
    children = f"{budget.max_delegations if depth < budget.max_depth else 0} child RLMs (sub_rlm)"
    own = f" You may make {queries} queries." if queries < budget.max_calls else ""
    return (
        f"Limits: you see {output_characters:,} characters of a step's output. "
        f"All steps and queries share {', '.join(shared)} and {children}.{own}"
    )


def step_signature(signature: Any, surroundings: Sequence[str]) -> Any:
    """The predictor's signature, with what holds for this call alone, and with inputs that a step may leave out."""
    told = [_SAVED_ENVIRONMENT.sub("", signature.instructions, count=1), *surroundings]
    return (
        signature.with_instructions("\n\n".join(filter(None, told)))
        .with_updated_fields("variables_info", str | None)
        .insert(1, "note", dspy.InputField(desc="What else has happened"), str | None)
    )


def window_characters(lm: Any) -> float | None:
    """About how much text the model takes, if DSPy's table has it."""
    vendor, _, name = str(getattr(lm, "model", "")).partition("/")
    tokens = name and model_info(vendor, name).get("max_input_tokens")
    return tokens / TOKENS_PER_BYTE if tokens else None


def add_earlier_step(history: dspy.History, entry: REPLEntry) -> None:
    """Have later prompts show a step of an earlier question."""
    history.messages.append({"iteration": _EARLIER, REPL_ENTRY_KEY: entry})


def add_note(history: dspy.History, text: str) -> None:
    """Have later prompts say this before the next step. It is kept as a step, so that DSPy can read the history."""
    add_earlier_step(history, REPLEntry(code="", output=text))


def said_once(history: dspy.History, variables_info: list[str], iteration: str) -> dict[str, Any]:
    """A step's inputs. DSPy's history has the previews in each step; here they stand where they are new."""
    messages: list[dict[str, Any]] = []
    notes: list[str] = []
    shown = None
    for message in [*history.messages, {"variables_info": variables_info, "iteration": iteration}]:
        entry = _entry(message)
        if entry and not entry.code and message.get("iteration") == _EARLIER:
            notes.append(entry.output)
            continue
        message = dict(message)
        previews, said = message.pop("variables_info", None), {}
        if notes:
            said["note"], notes = "\n".join(notes), []
        if previews is not None and (previews != shown or str(message.get("iteration")).startswith("1/")):
            shown = previews
            said["variables_info"] = previews if isinstance(previews, str) else "\n\n".join(previews)
        messages.append(said | message)
    return {"history": dspy.History(messages=messages[:-1]), **messages[-1]}


class Window:
    """Keeps one call's history within the model's context. It cuts deep and seldom, as each cut costs the cache."""

    def __init__(self, lm: Any, fixed_characters: int) -> None:
        self._room, self._fixed = window_characters(lm), fixed_characters

    def make_room(self, history: dspy.History, *, was_refused: bool = False) -> bool:
        """Shorten old steps if the prompt nears the window, or the vendor has refused it. False if nothing was cut."""
        before = self._size(history)
        if was_refused:
            self._room = before
        if not self._room or before < self._room * _FULL:
            return False
        for spared, characters in _CUTS:
            if self._size(history) > self._room * _FULL / 2:
                _cut(history, spared, characters)
        for spared, characters in _LAST_CUTS if was_refused else ():
            if self._size(history) == before:
                _cut(history, spared, characters)
        if self._size(history) == before:
            return False
        if not any(entry.output == _SHORTENED for entry in filter(None, map(_entry, history.messages))):
            add_note(history, _SHORTENED)
        return True

    def _size(self, history: dspy.History) -> int:
        return self._fixed + sum(map(_length, filter(None, map(_entry, history.messages))))


def _entry(message: dict[str, Any]) -> REPLEntry | None:
    return entry if isinstance(entry := message.get(REPL_ENTRY_KEY), REPLEntry) else None


def _length(entry: REPLEntry) -> int:
    return len(entry.reasoning) + len(entry.code) + len(entry.format_output(entry.output, entry.max_output_chars))


def _cut(history: dspy.History, spared: int, characters: int) -> None:
    steps = [(message, entry) for message in history.messages if (entry := _entry(message)) and entry.code]
    for message, entry in steps[: max(0, len(steps) - spared)]:
        if characters >= entry.max_output_chars:
            continue
        changes: dict[str, Any] = {"max_output_chars": characters}
        if characters < _CODE_CHARACTERS:
            changes |= {"reasoning": clip(entry.reasoning, characters), "code": clip(entry.code, _CODE_CHARACTERS)}
        if _length(shorter := entry.model_copy(update=changes)) < _length(entry):
            message[REPL_ENTRY_KEY] = shorter
