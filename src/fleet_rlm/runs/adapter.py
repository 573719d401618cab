"""Reading a reply whose fields stand among tags that nobody asked for, and building prompts cheaply."""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import dspy
from dspy.utils.exceptions import AdapterParseError

from fleet_rlm.runs.cpu import cpu_bound

# Some chat templates open the tag themselves, so that the reply only closes it.
_LEADING_THOUGHT = re.compile(
    r"\A(?:\s*<(think|thinking)>.*?(?:</\1>|\Z)|.*?^</think(?:ing)?>)", re.DOTALL | re.MULTILINE
)
# DSPy refuses an empty plan, which would waste the code beside it.
_EMPTY_PLAN = re.compile(r"<plan>\s*</plan>")
_NO_PLAN = "<plan>(no plan)</plan>"


# Without DSPy's callbacks. It puts them around our methods too, where they run outside the lock.
_format = inspect.unwrap(dspy.XMLAdapter.format)
_parse: Callable[..., dict[str, Any]] = inspect.unwrap(dspy.XMLAdapter.parse)


class _TolerantAdapter(dspy.XMLAdapter):
    has_own_types = False

    def __call__(
        self, lm: Any, lm_kwargs: Any, signature: type[dspy.Signature], demos: Any, inputs: Any
    ) -> list[dict[str, Any]]:
        return super().__call__(lm, lm_kwargs, self._reused(signature), demos, inputs)

    def format(self, signature: type[dspy.Signature], demos: Any, inputs: Any) -> Any:
        with self._computing():
            return _format(self, self._reused(signature), demos, inputs)

    def format_system_message(self, signature: type[dspy.Signature]) -> str:
        if not _is_rlm_step(signature):
            return super().format_system_message(signature)
        outputs: Any = signature.output_fields
        fields = [f"- {name}: {field.json_schema_extra['desc']}" for name, field in outputs.items()]
        return "\n".join([signature.instructions, "<iteration> counts your steps. Your reply's fields:", *fields])

    def format_user_message_content(
        self, signature: Any, inputs: dict[str, Any], prefix: str = "", suffix: str = "", main_request: bool = False
    ) -> str:
        if _is_rlm_step(signature) and "variables_info" not in inputs:
            main_request = False  # The format came with the previews, and each reply since has shown it.
        return super().format_user_message_content(signature, inputs, prefix, suffix, main_request)

    def format_field_structure(self, signature: type[dspy.Signature]) -> str:
        return self._output_format(dspy.XMLAdapter.format_field_structure, signature)

    def user_message_output_requirements(self, signature: type[dspy.Signature]) -> str:
        return self._output_format(dspy.XMLAdapter.user_message_output_requirements, signature)

    def _output_format(self, describe: Callable[..., str], signature: Any) -> str:
        """DSPy would build each output's JSON schema again for every message of every prompt."""
        outputs = tuple((name, field.annotation) for name, field in signature.output_fields.items())
        # Only classes make a sound key: `Literal["a", "b"]` equals `Literal["b", "a"]`, and reads differently.
        if outputs and all(isinstance(kind, type) for _, kind in outputs):
            return _described(describe, outputs)
        return describe(self, signature)

    def parse(self, signature: type[dspy.Signature], completion: str) -> dict[str, Any]:
        with self._computing():
            return self._read(signature, completion)

    def _computing(self) -> AbstractContextManager[object]:
        return cpu_bound() if self.has_own_types else nullcontext()

    def _reused(self, signature: type[dspy.Signature]) -> type[dspy.Signature]:
        return _reused(signature) if self.has_own_types else signature

    def _read(self, signature: type[dspy.Signature], completion: str) -> dict[str, Any]:
        try:
            return _parse(self, signature, completion)
        except AdapterParseError:
            rest, fields = _LEADING_THOUGHT.sub("", completion), []
            for name in signature.output_fields:
                if found := _element(name, rest):
                    fields.append(_NO_PLAN if _EMPTY_PLAN.fullmatch(found) else found)
                    rest = rest.replace(found, "\n", 1)  # What one field quotes is not another.
                elif name == "plan" and "<plan>" not in rest:
                    fields.append(_NO_PLAN)
                else:
                    raise
        return _parse(self, signature, "\n\n".join(fields))


def _is_rlm_step(signature: type[dspy.Signature]) -> bool:
    return {"note", "variables_info", "iteration"} <= signature.input_fields.keys()


@dataclass(frozen=True)
class _Content:
    """A signature, compared by what it says: each agent has its own, and an optimizer may edit that in place."""

    description: tuple[object, ...]
    signature: Any = field(compare=False)


def _reused(signature: Any) -> type[dspy.Signature]:
    """An equal signature whose `delete` remembers. DSPy would build several classes for every prompt."""
    fields = ((name, each.annotation, repr(each)) for name, each in signature.fields.items())
    return _remembering(_Content((signature.instructions, *fields), signature))


@functools.lru_cache(maxsize=64)
def _remembering(content: _Content) -> type[dspy.Signature]:
    with cpu_bound():
        twin = content.signature.with_instructions(content.signature.instructions)
    delete = twin.delete
    twin.delete = functools.cache(lambda name: _reused(delete(name)))
    return cast(type[dspy.Signature], twin)


@functools.lru_cache(maxsize=128)
def _described(describe: Callable[..., str], outputs: tuple[tuple[str, type], ...]) -> str:
    fields: dict[str, Any] = {name: (kind, dspy.OutputField()) for name, kind in outputs}
    return describe(dspy.XMLAdapter(), dspy.make_signature(fields))


def _element(name: str, text: str) -> str | None:
    """The first of this name that starts a line or follows a tag. It may quote its own tag, if it closes that too."""
    opening = re.search(rf"(?:^|>)[ \t]*(<{name}>)", text, re.MULTILINE)
    if not opening:
        return None
    start, depth = opening.start(1), 0
    for tag in re.compile(rf"<(/?){name}>").finditer(text, start):
        depth += -1 if tag[1] else 1
        if not depth:
            rest = text[tag.end() :]
            closes_again = rest.count(f"</{name}>") > rest.count(f"<{name}>")  # Then this end was only quoted.
            return None if closes_again else text[start : tag.end()]
    return None


def tolerant_adapter(*, has_own_types: bool = False) -> Any:
    """The adapter that DSPy would use. Its XML one refuses a whole reply for one stray tag, so that is replaced.

    `has_own_types` says that no field brings a user's code, so that prompts can be built and read one at a time.
    """
    chosen = dspy.settings.adapter or dspy.XMLAdapter(use_native_function_calling=True)
    if type(chosen) is not dspy.XMLAdapter:
        return chosen
    adapter = _TolerantAdapter()
    vars(adapter).update(vars(chosen), has_own_types=has_own_types)
    return adapter
