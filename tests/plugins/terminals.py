"""The real `fleet` on a terminal, and a model for it."""

import os
import pty
import select
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from fleet_rlm.testing import ScriptedServer

FLEET = str(Path(sys.executable).with_name("fleet"))


@pytest.fixture
def serve(monkeypatch):
    def start(*replies):
        server = servers.enter_context(ScriptedServer(replies))
        for name, value in (
            {"FLEET_RLM_PROVIDER": os.environ.get("FLEET_RLM_PROVIDER", "offline")} | server.environment
        ).items():
            monkeypatch.setenv(name, value)
        return server

    with ExitStack() as servers:
        yield start


class Terminal:
    """`fleet` on a pty that is its controlling terminal, so that Ctrl-C is a real signal."""

    def __init__(self, *arguments, cwd=None):
        self.keys, screen = pty.openpty()
        take_over = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "COLUMNS": "100", "LINES": "40"}
        command = [sys.executable, "-c", take_over, FLEET, *arguments]
        self.process = subprocess.Popen(command, stdin=screen, env=environment, cwd=cwd)
        os.close(screen)
        self.seen, self._position = b"", 0

    def wait_for(self, text):
        while (found := self.seen.find(text.encode(), self._position)) < 0:
            assert select.select([self.keys], [], [], 60)[0], self.seen
            self.seen += os.read(self.keys, 65536)
        self._position = found + len(text)

    def type(self, keys):
        """Once a prompt is reading, which it shows by turning on bracketed paste."""
        self.wait_for("\x1b[?2004h")
        os.write(self.keys, keys.encode())

    def close(self):
        self.process.terminate()
        with suppress(OSError):
            while os.read(self.keys, 65536):
                pass
        self.process.wait()
        os.close(self.keys)


@pytest.fixture
def terminal(tmp_path):
    """It starts outside any repo, where a bare `fleet` would first offer to load that."""
    with ExitStack() as stack:
        yield lambda *arguments, cwd=tmp_path: stack.enter_context(closing(Terminal(*arguments, cwd=cwd)))
