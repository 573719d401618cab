"""Bringing the host's files and the web's pages into the sandbox."""

from typing import Any

from fleet_rlm.runtime.agent.tools.base import agent_tool
from fleet_rlm.runtime.agent.tools.remote import SandboxTools
from fleet_rlm.workspace.sources import is_url


class DocumentTools(SandboxTools):
    """The tools that load and list documents."""

    @agent_tool("read", risky=lambda args: is_url(str(args.get("source"))))
    def load_document(self, source: str, alias: str = "") -> dict[str, Any]:
        """Copy a file or folder of the user's machine, or a public URL, into the sandbox. Its alias works as a path."""
        return self._describe(self.workspace.load(source, alias))

    @agent_tool("read")
    def list_documents(self) -> list[dict[str, Any]]:
        """The loaded documents, with their sizes."""
        places = self.workspace.places() if self.workspace.documents else {}
        return [self._describe(alias) for alias in self.workspace.documents if alias in places]

    def _describe(self, alias: str) -> dict[str, Any]:
        place = self.locate_text(alias)
        try:
            size = self.call("measure", path=place)
        except FileNotFoundError:
            size = {"error": "It was removed from the sandbox."}
        return {"alias": alias, "path_in_code": f"../context/{self.name_of(place)}"} | size
