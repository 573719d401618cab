"""The first exchange with a driver: the host sends the limits, and the driver describes its sandbox."""

import json
import re
from dataclasses import dataclass
from queue import SimpleQueue

from fleet_rlm.errors import SandboxError
from fleet_rlm.sandbox.connection import Connection
from fleet_rlm.threads import cancellable


@dataclass(frozen=True)
class Greeting:
    """What the driver says of its sandbox."""

    python: str
    dspy: str
    root: str
    packages: frozenset[str] | None = None
    """The names of those installed. A driver that an earlier version started does not say."""


class Greeter:
    """Listens from before the sandbox is made, since its provider may send the hello along with the driver."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._hello = f"hello - - {connection.limits.model_dump_json()}"
        self._taken = b""
        self._greetings: SimpleQueue[Greeting | None] = SimpleQueue()
        connection.listen("-", self)

    def take_hello(self) -> bytes:
        """The line, for a provider that will deliver it. Each try at a start gets the same."""
        self._taken = self._taken or self._connection.frame(self._hello)
        return self._taken

    def greet(self, deadline: float) -> Greeting:
        """Wait until the driver is ready."""
        if not self._taken:
            self._connection.send(self._hello)
        self._connection.check()
        with cancellable(lambda: self._greetings.put(None)):
            greeting = self._connection.wait(self._greetings, deadline)
        self._connection.check()
        assert greeting
        return greeting

    def on_message(self, kind: str, id: str, body: str) -> None:
        """Read the greeting, which is the driver's only message of its own."""
        self._connection.forget("-")
        if kind != "ready" or body.count("[") + body.count("{") > 50:
            raise ValueError("its first message is not a greeting")
        match json.loads(body):
            case {"python": str(python), "dspy": str(dspy), "root": str(root), **rest}:
                self._greetings.put(Greeting(python, dspy, root, _names(rest.get("packages"))))
            case _:
                raise ValueError("its greeting is malformed")

    def on_end(self, error: SandboxError) -> None:
        """Wake `greet`."""
        self._greetings.put(None)


def _names(packages: object) -> frozenset[str] | None:
    if not isinstance(packages, str):
        return None
    names = re.sub(r"[_.]", "-", packages[:100_000].lower()).split()
    return frozenset(name for name in names if re.fullmatch(r"[a-z0-9-]{1,60}", name))
