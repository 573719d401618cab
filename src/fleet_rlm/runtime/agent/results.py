"""A tool's result as text: JSON for the trajectory, and what the model is shown."""

import json
from contextlib import suppress
from typing import Any

from fleet_rlm.driver.cells import clip
from fleet_rlm.driver.helpers.hits import Hit

RESULT_CHARACTERS = 20_000
_TEXT_FIELDS = {
    "read_file": ("text",),
    "run_python": ("output",),
    "run_command": ("stdout", "stderr"),
    "read_process_logs": ("output",),
}


def as_text(result: object) -> str:
    """Text as it is and anything else as JSON, cut to size."""
    text = result if isinstance(result, str) else _as_json(result)
    return clip(text, RESULT_CHARACTERS).encode(errors="replace").decode()


def for_model(tool: str, result: Any) -> str:
    """Code and output are not escaped, since `edit_file` needs them copied exactly."""
    if isinstance(result, dict) and tool == "search_files":
        return as_text(_as_lines(**result))
    if isinstance(result, dict) and (fields := _TEXT_FIELDS.get(tool)):
        facts = {name: value for name, value in result.items() if name not in fields}
        texts = [f"{name}:\n{result[name]}" for name in fields if result.get(name)]
        return as_text("\n".join([_as_json(facts), *(texts or ["(empty)"])]))
    return as_text(result)


def _as_lines(matches: list[dict[str, Any]], **rest: object) -> str:
    lines = [repr(Hit(match)) for match in matches] or ["No line matches."]
    return "\n".join([*lines, *(f"[{name}: {value}]" for name, value in rest.items() if value)])


def _as_json(result: object) -> str:
    with suppress(TypeError, ValueError):  # A key that JSON lacks, or a cycle.
        return json.dumps(result, ensure_ascii=False, default=str)
    return repr(result)
