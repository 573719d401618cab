"""Calling `driver.agent_tools` in the sandbox, and turning the model's names into its paths and back."""

import json
from typing import Any

from pydantic import BaseModel, JsonValue, ValidationError

from fleet_rlm.driver.helpers.copies import UNPACKED, text_copy
from fleet_rlm.errors import SandboxError
from fleet_rlm.interpreter.interpreter import DaytonaInterpreter
from fleet_rlm.runtime.workspace import Workspace
from fleet_rlm.workspace.documents import SUFFIXES

_ERRORS = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError, OSError, LookupError, ValueError)


class _Reply(BaseModel):
    value: JsonValue = None
    notes: str = ""
    kinds: list[str] = []
    message: str = ""


class SandboxTools:
    """The base of the tools that work in the sandbox."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def fresh(self, seconds: float | None = None) -> DaytonaInterpreter:
        """One that neither waits for the lasting interpreter nor minds what a cell did to that."""
        session, timeout = self.workspace.session, self.workspace.timeout
        return DaytonaInterpreter(session=session, timeout=timeout, execute_timeout=seconds, checkpoints=False)

    def call(self, function: str, /, **arguments: Any) -> dict[str, Any]:
        """`call_in` a fresh interpreter."""
        with self.fresh() as interpreter:
            return self.call_in(interpreter, function, **arguments)

    def call_in(self, interpreter: DaytonaInterpreter, function: str, /, **arguments: Any) -> dict[str, Any]:
        """It reads and sets no variable. The reply is a cell's text, and so is bounded."""
        if arguments.get("offset", 0) < 0:
            raise ValueError("offset must not be negative.")
        request = json.dumps([function, arguments])
        text = interpreter.execute(f"__import__('_fleet_rlm.agent_tools').agent_tools.perform({request!r})")
        try:
            reply = _Reply.model_validate_json(str(text).rpartition("\n")[2])
        except ValidationError:
            raise SandboxError(f"The sandbox's reply to {function} is malformed.") from None
        if reply.kinds:
            kind = next((kind for kind in _ERRORS if kind.__name__ in reply.kinds), ValueError)
            raise kind(self._shortened(reply.message))
        self.workspace.warn_of_unread_text(self._shortened(reply.notes))
        result = reply.value if isinstance(reply.value, dict) else {"value": reply.value}
        return result | ({"left_out": self._shortened(reply.notes)} if reply.notes else {})

    def locate(self, path: str) -> str:
        """An alias or a name of the context comes before a file of the working directory, which is then `./name`."""
        for name, place in self.workspace.places().items():
            if f"{path}/".startswith(f"{name}/"):
                return (place + path.removeprefix(name)).rstrip("/")
        return path or "."

    def locate_text(self, path: str) -> str:
        """A document's text copy, if it has one. HTML that is named as a file is read as it is, to be edited."""
        place = self.locate(path)
        is_source = place.lower().endswith((".html", ".htm")) and path not in self.workspace.documents
        has_copies = place.startswith(self._context) or self.workspace.tree
        if place.lower().endswith(SUFFIXES) and has_copies and not is_source:
            return text_copy(place, self._exists) or place
        return place

    def _exists(self, place: str) -> bool:
        try:
            self.workspace.session.read_head(place, 0)
        except OSError:
            return False
        return True

    def name_of(self, place: str) -> str:
        """What the model can pass back to mean this path."""
        name = place.removeprefix(self._context + UNPACKED).removeprefix(self._context)
        return f"./{name}" if name == place and self.locate(place) != place else name

    def _shortened(self, text: str) -> str:
        return text.replace(self._context + UNPACKED, "").replace(self._context, "")

    @property
    def _context(self) -> str:
        return f"{self.workspace.session.driver.greeting.root}/context/"
