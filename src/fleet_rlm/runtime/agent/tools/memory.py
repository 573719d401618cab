"""What the agent keeps: buffers for this sandbox, files on the volume for good, and core memory in its prompt."""

import posixpath
from typing import Any

from fleet_rlm.runtime.agent.tools.base import agent_tool, this_run
from fleet_rlm.runtime.agent.tools.remote import SandboxTools
from fleet_rlm.runtime.core_memory import Block, CoreMemory


class BufferTools(SandboxTools):
    """The tools for named lists, which last as long as the sandbox."""

    @agent_tool()
    def add_buffer(self, name: str, value: Any) -> dict[str, Any]:
        """Append to a named list. Code has the same lists, through add_buffer and get_buffer."""
        self.call_in(self.workspace.interpreter, "add_buffer", name=name, value=value)
        return {"added_to": name}

    @agent_tool("read")
    def get_buffer(self, name: str, offset: int = 0) -> dict[str, Any]:
        """Read a page of a named list."""
        return self.call_in(self.workspace.interpreter, "read_buffer", name=name, offset=offset)

    @agent_tool()
    def clear_buffer(self, name: str | None = None) -> dict[str, Any]:
        """Empty a named list, or all of them."""
        self.call_in(self.workspace.interpreter, "clear_buffer", name=name)
        return {"cleared": "all" if name is None else name}


class VolumeTools(SandboxTools):
    """The tools for notes under `memory/` on the volume."""

    @agent_tool("read")
    def list_memory(self, offset: int = 0) -> dict[str, Any]:
        """List the notes that last from one conversation to the next."""
        return self.call("list_memory", offset=offset)

    @agent_tool("read")
    def read_memory(self, path: str, start_line: int = 1) -> dict[str, Any]:
        """Read a lasting note."""
        return {"path": path} | self.call("read_memory", path=_in_memory(path), start_line=start_line)

    @agent_tool(risky=True)
    def write_memory(self, path: str, content: str) -> dict[str, Any]:
        """Make a lasting note, or replace all of it."""
        self.call("save_to_volume", path=_in_memory(path), content=content)
        return {"path": path, "size_bytes": len(content.encode())}


def _in_memory(path: str) -> str:
    if not (place := posixpath.normpath(posixpath.join("memory", path))).startswith("memory/"):
        raise PermissionError(f"A note's path is relative and stays in memory, such as notes/plan.md; not {path!r}.")
    return place


class CoreMemoryTools:
    """The tools that change core memory. They need no sandbox."""

    def __init__(self, memory: CoreMemory) -> None:
        self._memory = memory

    @agent_tool()
    def core_memory_append(self, block: Block, text: str) -> dict[str, Any]:
        """Add a line to a block of core memory."""
        return self.core_memory_replace(block, f"{dict(self._memory).get(block, '')}\n{text}".strip())

    @agent_tool()
    def core_memory_replace(self, block: Block, text: str) -> dict[str, Any]:
        """Replace all of a block of core memory."""
        self._memory.write(block, text)
        this_run().emit("memory_update", text, block=block)
        return {"block": block, "characters": len(text)}
