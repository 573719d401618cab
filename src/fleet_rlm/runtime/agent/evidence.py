"""What a turn has edited, and what the commands that it ran afterwards showed."""

import posixpath
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fleet_rlm.runtime.agent.tools.base import Effect
from fleet_rlm.runtime.agent.tools.shell import CHORES, LOOKS, RECORDS, is_only

_SURVEY = "git diff HEAD 2>/dev/null | cksum; git -c core.quotePath=false ls-files --others --exclude-standard"
_READS_BEFORE_CONVERGENCE = 3


@dataclass(frozen=True)
class Execution:
    """A command that ran after the last edit."""

    command: str
    exit_code: int
    script: str | None
    """The file of the agent's own making that it ran."""


class Evidence:
    """Follows a turn's tool calls. `shell` runs a command in the working directory, to ask git what changed."""

    def __init__(self, shell: Callable[[str], Mapping[str, Any]]) -> None:
        self.edits = 0
        self._shell = shell
        self._since_edit: list[Execution] = []
        self._reads = 0
        self._written: set[str] = set()
        self._diff: str | None = None
        self._untracked: set[str] = set()

    def before(self, effect: Effect) -> None:
        """Note how the files stand, ahead of the first tool call that could change them."""
        if effect in ("edit", "execute") and self._diff is None:
            self._diff, self._untracked = self._survey()

    def after(self, effect: Effect, args: Mapping[str, Any], result: Any) -> None:
        """Take note of a tool call that ran. git shows the edits that a command made, as well as the files it added."""
        command = str(args.get("command") or args.get("code") or args)
        if effect in ("edit", "execute"):
            diff, untracked = self._survey()
            self._written |= untracked - self._untracked
            if effect == "edit" and "content" in args and not self._is_tracked(path := str(args.get("path"))):
                self._written.add(path)  # It may be outside the repo, or there may be no repo.
            if effect == "edit" or (diff != self._diff and not is_only(RECORDS, command)):
                self.edits, self._since_edit, self._reads = self.edits + 1, [], 0
            self._diff = diff
        exit_code = result.get("exit_code") if effect == "execute" and isinstance(result, Mapping) else None
        if exit_code == 0 and isinstance(inside := result.get("failed_inside"), Mapping):
            exit_code = next(iter(inside.values()), 0)
        # These prove nothing either way: grep fails when it finds nothing, and ls and rm pass over broken code.
        if isinstance(exit_code, int) and not is_only(CHORES, command):
            self._since_edit.append(Execution(command, exit_code, self._own_script(command)))
            self._reads = 0
        elif effect == "read" or (effect == "execute" and is_only(LOOKS, command)):
            self._reads += 1

    def failure(self) -> Execution | None:
        """A script of the agent's own whose last run failed, or else the last command, if that failed."""
        if not self.edits:
            return None
        latest = {run.script: run for run in self._since_edit if run.script}
        return next((run for run in (*latest.values(), *self._since_edit[-1:]) if run.exit_code), None)

    def has_converged(self) -> bool:
        """Whether an edit has been verified, and the agent has only been reading since."""
        verified = self.edits and self._since_edit and not self.failure()
        return bool(verified) and self._reads >= _READS_BEFORE_CONVERGENCE

    def _survey(self) -> tuple[str, set[str]]:
        diff, *untracked = self._shell(_SURVEY)["stdout"].split("\n")
        return diff, set(filter(None, untracked))

    def _is_tracked(self, path: str) -> bool:
        return bool(self._shell(f"git ls-files --error-unmatch -- {shlex.quote(path)}")["ok"])

    def _own_script(self, command: str) -> str | None:
        names = {posixpath.basename(path) for path in self._written if not path.endswith(".pyc")}
        words = re.findall(r"[^\s'\";|&()<>:/]+", re.sub(r"\d?>+\s*\S+", "", command))
        return next((word for word in words if word in names), None)
