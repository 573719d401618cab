"""Why pydantic refused a value, in words for people."""

from collections.abc import Mapping
from typing import Any

_REASONS = {
    "bool_parsing": "expected true or false",
    "finite_number": "expected a number",
    "float_parsing": "expected a number, such as 300 or 2.5",
    "greater_than": "expected a number above {gt:,g}",
    "greater_than_equal": "expected {ge:,g} or more",
    "int_parsing": "expected a whole number, such as 8,000",
    "less_than_equal": "expected {le:,g} or less",
    "literal_error": "expected {expected}",
    "string_pattern_mismatch": "it has characters that are not allowed here",
    "string_too_long": "it may have {max_length:,} characters at most",
    "string_too_short": "it is empty, or too short",
}


def reason(problem: Mapping[str, Any]) -> str:
    """For one of a `ValidationError`'s `errors()`. It never quotes the value, which may be a key."""
    if template := _REASONS.get(problem["type"]):
        return template.format_map(problem.get("ctx", {}))
    return str(problem["msg"]).removeprefix("Value error, ")
