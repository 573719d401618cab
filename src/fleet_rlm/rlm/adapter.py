"""Reading a reply whose fields stand among tags that nobody asked for."""

import re
from typing import Any

import dspy
from dspy.utils.exceptions import AdapterParseError

_LEADING_THOUGHT = re.compile(r"\A\s*<(think|thinking)>.*?(?:</\1>|\Z)", re.DOTALL)


class _TolerantAdapter(dspy.XMLAdapter):
    def parse(self, signature: type[dspy.Signature], completion: str) -> dict[str, Any]:
        try:
            return super().parse(signature, completion)
        except AdapterParseError:
            rest, fields = _LEADING_THOUGHT.sub("", completion), []
            for name in signature.output_fields:
                if field := _element(name, rest):
                    fields.append(field)
                    rest = rest.replace(field, "\n", 1)  # What one field quotes is not another.
                elif name == "plan":
                    fields.append("<plan>(no plan)</plan>")
                else:
                    raise
        return super().parse(signature, "\n\n".join(fields))


def _element(name: str, text: str) -> str | None:
    """The first of this name that stands by itself. A block ends at a line's start, so it may quote its own tag."""
    content = r"\r?\n.*?\n[ \t]*|(?!\r?\n).*?"
    found = re.search(rf"(?:^|>)[ \t]*(<{name}>(?:{content})</{name}>)[ \t\r]*(?:$|<)", text, re.DOTALL | re.MULTILINE)
    return found[1] if found else None


def tolerant_adapter() -> Any:
    """The adapter that DSPy would use. Its XML one refuses a whole reply for one stray tag, so that is replaced."""
    chosen = dspy.settings.adapter or dspy.XMLAdapter(use_native_function_calling=True)
    if type(chosen) is not dspy.XMLAdapter:
        return chosen
    adapter = _TolerantAdapter()
    vars(adapter).update(vars(chosen))
    return adapter
