"""Where the only output is a record, `SUBMIT(count=3)` stands for `SUBMIT(answer={"count": 3})`."""

from typing import Any

from dspy.primitives.code_interpreter import FinalOutput
from typing_extensions import is_typeddict


def parts_of(signature: Any) -> set[str]:
    """The fields of the signature's only output, if that is a `TypedDict` or a Pydantic class."""
    kind, *others = (field.annotation for field in signature.output_fields.values())
    if others:
        return set()
    if is_typeddict(kind):
        return set(kind.__annotations__)
    return {each for name, field in getattr(kind, "model_fields", {}).items() for each in (name, field.alias or name)}


def gathered(signature: Any, result: Any) -> Any:
    """A cell's result, with what it submitted under the output's name."""
    if not (isinstance(result, FinalOutput) and isinstance(given := result.output, dict)):
        return result
    if not (parts := parts_of(signature)):
        return result
    [name] = signature.output_fields
    for key in given.keys() & {name} or given.keys() & {"output"}:  # The sandbox's name for a positional value.
        whole = given[key]
        if key not in parts or (len(given) == 1 and isinstance(whole, dict) and whole.keys() & parts):
            return FinalOutput({name: whole})
    return FinalOutput({name: given}) if parts & given.keys() else result
