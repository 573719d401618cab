"""Reading a reply whose fields stand among tags that nobody asked for."""

import functools
import re
from typing import Any, NamedTuple

import dspy
from dspy.utils.exceptions import AdapterParseError

# Some chat templates open the tag themselves, so that the reply only closes it.
_LEADING_THOUGHT = re.compile(
    r"\A(?:\s*<(think|thinking)>.*?(?:</\1>|\Z)|.*?^</think(?:ing)?>)", re.DOTALL | re.MULTILINE
)


class _TolerantAdapter(dspy.XMLAdapter):
    def format_field_structure(self, signature: type[dspy.Signature]) -> str:
        texts = _format_texts(signature)
        return texts.structure if texts else super().format_field_structure(signature)

    def user_message_output_requirements(self, signature: type[dspy.Signature]) -> str:
        texts = _format_texts(signature)
        return texts.requirements if texts else super().user_message_output_requirements(signature)

    def parse(self, signature: type[dspy.Signature], completion: str) -> dict[str, Any]:
        try:
            return super().parse(signature, completion)
        except AdapterParseError:
            rest, fields = _LEADING_THOUGHT.sub("", completion), []
            for name in signature.output_fields:
                if field := _element(name, rest):
                    fields.append(field)
                    rest = rest.replace(field, "\n", 1)  # What one field quotes is not another.
                elif name == "plan" and "<plan>" not in rest:
                    fields.append("<plan>(no plan)</plan>")
                else:
                    raise
        return super().parse(signature, "\n\n".join(fields))


class _FormatTexts(NamedTuple):
    structure: str
    requirements: str


def _format_texts(signature: type[dspy.Signature]) -> _FormatTexts | None:
    """DSPy would build each output's JSON schema again for every message of every prompt."""
    outputs: Any = tuple((name, field.annotation) for name, field in signature.output_fields.items())
    # Only classes make a sound key: `Literal["a", "b"]` equals `Literal["b", "a"]`, and reads differently.
    return _texts_for(outputs) if outputs and all(isinstance(kind, type) for _, kind in outputs) else None


@functools.lru_cache(maxsize=64)
def _texts_for(outputs: tuple[tuple[str, type], ...]) -> _FormatTexts:
    fields: dict[str, Any] = {name: (kind, dspy.OutputField()) for name, kind in outputs}
    signature, adapter = dspy.make_signature(fields), dspy.XMLAdapter()
    return _FormatTexts(adapter.format_field_structure(signature), adapter.user_message_output_requirements(signature))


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


def tolerant_adapter() -> Any:
    """The adapter that DSPy would use. Its XML one refuses a whole reply for one stray tag, so that is replaced."""
    chosen = dspy.settings.adapter or dspy.XMLAdapter(use_native_function_calling=True)
    if type(chosen) is not dspy.XMLAdapter:
        return chosen
    adapter = _TolerantAdapter()
    vars(adapter).update(vars(chosen))
    return adapter
