"""Which tools a prompt describes in full. The model reaches the rest through one more tool."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import dspy

from fleet_rlm.runtime.modules import MODULES

OTHER_TOOL = "other_tool"

_ONE_LINE = {"start_background_process", "read_process_logs", "kill_process", "list_documents"}
_ONE_LINE |= {"core_memory_append", "core_memory_replace", "list_memory", "read_memory", "write_memory"}
_ON_DEMAND = {"rlm_query_batched", "map_chunks", "add_buffer", "get_buffer", "clear_buffer", *MODULES}


def offered(tools: Iterable[dspy.Tool]) -> list[dspy.Tool]:
    """Those that most turns need, the user's own, and `other_tool`."""
    by_name = {str(tool.name): tool for tool in tools}
    common = [tool for tool in by_name.values() if not is_seldom_needed(tool)]
    calls = ", ".join(f"{name}({', '.join(tool.args or ())})" for name, tool in by_name.items() if name in _ONE_LINE)
    description = (
        f"Call one of: {calls}. With no name, it describes these and more, for many questions at once, "
        "reading every chunk of a file, summaries, logs, plans and buffers."
    )
    # Some vendors refuse the schema of an object whose keys are not listed.
    args = {"name": {"type": "string", "default": ""}, "arguments": {"type": "string", "default": "{}"}}
    args["arguments"]["description"] = "A JSON object"
    return [*common, common[0].model_copy(update={"name": OTHER_TOOL, "desc": description, "args": args})]


def described(tools: Iterable[dspy.Tool]) -> str:
    """One a line, with the schemas of its arguments."""
    return "\n".join(
        f"{tool.name}: {tool.desc} {json.dumps(tool.args, separators=(',', ':'), default=str)}" for tool in tools
    )


def is_seldom_needed(tool: dspy.Tool) -> bool:
    """Whether `other_tool` stands for it."""
    return tool.name in _ONE_LINE | _ON_DEMAND


def meant(name: str, args: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The call that one of `other_tool` stands for, so that policy, approvals and events see the real one."""
    if name != OTHER_TOOL or not args.get("name"):
        return name, dict(args)
    inner = args.get("arguments") or {}
    try:
        inner = json.loads(inner, strict=False) if isinstance(inner, str) else inner
    except (ValueError, RecursionError):
        return name, dict(args)
    return (str(args["name"]), inner) if isinstance(inner, dict) else (name, dict(args))
