"""The agent's sandbox: made when it is first needed, and made again if it was given back or lost."""

import threading
from collections.abc import Sequence
from typing import Any

from fleet_rlm.integrations.providers.daytona.factory import InterpreterFactory
from fleet_rlm.integrations.providers.daytona.interpreter import DaytonaInterpreter
from fleet_rlm.integrations.providers.daytona.runtime import DaytonaSandboxRuntime
from fleet_rlm.rlm.nodes import relay
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.session import DaytonaSandboxSession
from fleet_rlm.sandbox.spec import SandboxSpec


class Workspace:
    def __init__(
        self,
        *,
        provider: str = "auto",
        timeout: float = 900,
        sandbox_spec: SandboxSpec | None = None,
        volume_name: str | None = None,
        roots: Sequence[StrPath] = (),
    ) -> None:
        self.roots = list(roots)
        """Where on the host the model may load from. The context paths count too."""
        self.repo_url: str | None = None
        self.repo_ref: str | None = None
        self.context_paths: list[str] = []
        self.documents: dict[str, str] = {}
        """Each alias, and the host's path or the URL that it was loaded from."""
        self.volume_name = volume_name
        self.runtime = DaytonaSandboxRuntime(provider=provider, timeout=timeout)
        self._timeout, self._spec = timeout, sandbox_spec
        self._interpreter: DaytonaInterpreter | None = None
        self._session: DaytonaSandboxSession | None = None
        self._lock = threading.RLock()

    @property
    def is_started(self) -> bool:
        return self._session is not None

    @property
    def session(self) -> DaytonaSandboxSession:
        with self._lock:
            if not self._session:
                self._session = self.runtime.create_session(
                    self._spec,
                    repo_url=self.repo_url,
                    repo_ref=self.repo_ref,
                    context_paths=self.context_paths,
                    volume_name=self.volume_name,
                )
            return self._session

    @property
    def interpreter(self) -> DaytonaInterpreter:
        """The one whose variables last from turn to turn."""
        with self._lock:
            self._interpreter = self._interpreter or self.factory()()
            return self._interpreter

    def factory(self) -> InterpreterFactory[DaytonaInterpreter]:
        """Makes fresh interpreters in this sandbox."""
        return DaytonaInterpreter.factory(session=self.session, timeout=self._timeout, on_event=relay)

    def paths(self) -> list[str]:
        """In the sandbox, all that the user has given: the repo, the context and the documents."""
        session = self.session
        return [session.workspace_path] * bool(session.commit) + session.context_paths

    def configure(self, repo_url: str | None, repo_ref: str | None, context_paths: Sequence[StrPath]) -> None:
        """Use this repo and context from now on. If that fails, the earlier ones stay."""
        with self._lock:
            if self._session and repo_url and (repo_url, repo_ref) != (self.repo_url, self.repo_ref):
                self._session.check_out(repo_url, repo_ref)
            self.repo_url, self.repo_ref = repo_url, repo_ref
            if self._session:
                self._session.update_context(context_paths)
            self.context_paths = [str(path) for path in context_paths]

    def describe(self) -> str:
        """For the model's prompt. It starts no sandbox."""
        facts: dict[str, Any] = {"Repo": self.repo_url, "Context": self.context_paths, "Documents": [*self.documents]}
        return "\n".join(f"{name}: {value}" for name, value in facts.items() if value) or "Nothing is loaded."

    def release(self) -> None:
        """Delete the sandbox. What the user gave is sent again to the next one."""
        with self._lock:
            if self._interpreter:
                self._interpreter.shutdown()
            if self._session:
                self._session.discard()
            self._interpreter = self._session = None
