"""`DaytonaWorkbenchChatAgent`: the chat agent with a repo and context paths, which may change between turns."""

import os
from collections.abc import Sequence
from typing import Any

from fleet_rlm.errors import SandboxLost
from fleet_rlm.rlm.budget import Budget
from fleet_rlm.rlm.run import Run
from fleet_rlm.rlm.running import Running
from fleet_rlm.runtime.agent.chat_agent import RLMReActChatAgent
from fleet_rlm.runtime.agent.state import Mode
from fleet_rlm.runtime.agent.turn import TurnResult
from fleet_rlm.sandbox.files import StrPath


class DaytonaWorkbenchChatAgent(RLMReActChatAgent):
    def __init__(
        self,
        *,
        repo_url: StrPath | None = None,
        repo_ref: str | None = None,
        context_paths: Sequence[StrPath] = (),
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.configure_workspace(repo_url, repo_ref, context_paths)

    def configure_workspace(
        self,
        repo_url: StrPath | None = None,
        repo_ref: str | None = None,
        context_paths: Sequence[StrPath] | None = None,
    ) -> None:
        """`None` keeps what is there, and `""` or `[]` removes it. A new repo or ref replaces the working directory."""
        now = self.workspace
        if context_paths is None:
            now.drop_missing_context()
        url = now.repo_url if repo_url is None else os.fspath(repo_url) or None
        ref = now.repo_ref if repo_ref is None and url == now.repo_url else repo_ref or None
        now.configure(url, ref, now.context_paths if context_paths is None else context_paths)

    def start_turn(
        self,
        message: str,
        *,
        mode: Mode | None = None,
        budget: Budget | None = None,
        watched: bool = True,
        repo_url: StrPath | None = None,
        repo_ref: str | None = None,
        context_paths: Sequence[StrPath] | None = None,
    ) -> Running[TurnResult]:
        def send() -> None:
            self.configure_workspace(repo_url, repo_ref, context_paths)
            if self.workspace.repo_url or self.workspace.context_paths:
                self.workspace.paths()  # A repo that cannot be had should cost no model call.

        def prepare(run: Run) -> None:
            try:
                send()
            except SandboxLost as error:  # It may have expired while the user was away.
                self._toolbox.drop_sandbox(run, error)
                send()

        return self._start_turn(message, mode, budget, watched, prepare)
