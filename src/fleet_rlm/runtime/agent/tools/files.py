"""Reading, searching and changing the sandbox's files."""

from typing import Any

from fleet_rlm.runtime.agent.tools.base import agent_tool
from fleet_rlm.runtime.agent.tools.remote import SandboxTools


class FileTools(SandboxTools):
    """The tools for the sandbox's files. None of them changes the user's own."""

    @agent_tool("read")
    def read_file(
        self, path: str, start_line: int = 1, end_line: int | None = None, encoding: str = "utf-8-sig"
    ) -> dict[str, Any]:
        """Read a page of numbered lines. If the file goes on, next_line says where."""
        place = self.locate_text(path)
        page = self.call("read_lines", path=place, start_line=start_line, end_line=end_line, encoding=encoding)
        return {"path": self.name_of(place)} | page

    @agent_tool("read")
    def list_files(self, path: str = ".", glob: str | list[str] = "", offset: int = 0) -> dict[str, Any]:
        """List a folder or, with a glob such as *.py, the matching files at any depth."""
        page = self.call("list_paths", path=self.locate(path), glob=glob, offset=offset)
        page["paths"] = [self.name_of(place) for place in page["paths"]]
        if path in ("", ".") and (places := self.workspace.beside_tree()):
            page["also_loaded"] = [self.name_of(place) for place in places]
        return page

    @agent_tool("read")
    def search_files(
        self,
        pattern: str,
        path: str | list[str] = "",
        glob: str | list[str] = "*",
        ignore_case: bool = False,
        offset: int = 0,
    ) -> dict[str, Any]:
        """Find the lines that match a regex in files (.gz too) or folders; by default, everywhere."""
        given = [path] if path and isinstance(path, str) else path
        names = given or [".", *map(self.name_of, self.workspace.beside_tree())]
        places = [self.locate_text(name) for name in names]
        page = self.call("search", pattern=pattern, paths=places, glob=glob, ignore_case=ignore_case, offset=offset)
        return page | {"matches": [match | {"path": self.name_of(match["path"])} for match in page["matches"]]}

    @agent_tool("edit")
    def edit_file(self, path: str, old: str, new: str) -> dict[str, Any]:
        """Replace `old`, which must be in the file exactly once, with `new`."""
        if not old:
            raise ValueError("`old` must not be empty. To make a file, use write_file.")
        return {"path": path} | self.call("edit", path=self.locate(path), old=old, new=new)

    @agent_tool("edit")
    def write_file(self, path: str, content: str) -> dict[str, Any]:
        """Make a file, or replace all of it. Those in ../artifacts/ go to the user."""
        return {"path": path} | self.call("write", path=self.locate(path), content=content)
