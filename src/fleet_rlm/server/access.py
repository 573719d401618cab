"""What belongs to a user, and what on this machine a user may name. `path`, `repo` and `made_by` block."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.interpreter.runtime import has_volumes
from fleet_rlm.runs.runlog import RunLog
from fleet_rlm.runtime.skills.store import Skills
from fleet_rlm.server.auth import Identity
from fleet_rlm.server.config import MCPRuntimeConfig
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.public_git import public_environment
from fleet_rlm.threads import assigned
from fleet_rlm.workspace.citations import SHARED_ROOTS
from fleet_rlm.workspace.sources import permitted

_FILE_URL = re.compile(r"^file:(//(localhost)?)?", re.IGNORECASE)
_REMOTE = re.compile(r"(?![A-Za-z]:[\\/])[^/\\]+:")  # Not C:\repo.


def offered(config: MCPRuntimeConfig) -> str:
    """The roots, as a sentence that a model may be shown. On a shared server it leaves out where they are."""
    roots = [f"{root.name} (as .)" if config.is_shared else str(root) for root in config.roots]
    return f"Folders offered: {', '.join(roots) or 'none, as it was started without --root'}."


@dataclass(frozen=True)
class Access:
    """One user, on a server with this configuration."""

    config: MCPRuntimeConfig
    identity: Identity

    @property
    def key(self) -> str:
        """A hash, as names may hold any character and a file system may ignore case."""
        return hashlib.sha256(json.dumps([self.identity.tenant, self.identity.user]).encode()).hexdigest()[:32]

    @property
    def folder(self) -> Path:
        """The user's own part of the data folder."""
        return self.config.home / "users" / self.key

    @property
    def runs_folder(self) -> Path:
        """The owner's runs go where `fleet-rlm runs` looks."""
        return (self.folder if self.config.is_shared else self.config.home) / "runs"

    @property
    def skills(self) -> Skills | None:
        """The user's own, if the server learns skills."""
        return Skills(self.folder / "skills", "server") if self.config.skills else None

    @property
    def volume_name(self) -> str | None:
        """The volume that each of the user's sandboxes has, if the provider has volumes."""
        return f"user-{self.key}" if has_volumes(self.config.provider) else None

    def run_log(self, run_id: str) -> RunLog:
        """That of one of the user's runs."""
        return RunLog(self.runs_folder, run_id)

    def made_by(self, run_id: str) -> dict[str, Path]:
        """The files in a run's folder, by their names there. A run that failed has made files too."""
        folder = self.run_log(run_id).artifacts
        return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}

    def run_options(self) -> dict[str, Any]:
        """The keywords that every run of this user has, be it a turn, `ask` or a module."""
        names = "lm", "sub_lm", "budget", "provider", "sandbox_spec"
        return {name: getattr(self.config, name) for name in names} | {"runs_folder": self.runs_folder}

    @contextmanager
    def hiding_folders(self) -> Iterator[None]:
        """Start runs and make agents in this block, so that a shared server's citations do not show its folders."""
        with assigned(SHARED_ROOTS, self.config.roots if self.config.is_shared else None):
            yield

    def path(self, path: str) -> Path:
        """The real path of a file or folder under the offered roots."""
        try:
            return permitted(path, self.config.roots)
        except FileNotFoundError:
            raise ApiError(404, "not_found", f"There is no {path} in the folders that the server offers.") from None
        except (OSError, ValueError):
            start = "ask whoever runs the server to start it" if self.config.is_shared else "start the server"
            advice = f"To add one, {start} with --root DIR. Their .env files and .git stay private."
            message = f"{path} is not offered. {offered(self.config)} {advice}"
            raise ApiError(403, "forbidden_path", message) from None

    def repo(self, url: str) -> str:
        """The repo to fetch for what the user named."""
        if _FILE_URL.match(url):
            return str(self.path(url2pathname(_FILE_URL.sub("", url))))
        if not _REMOTE.match(url) or os.path.exists(url):
            return str(self.path(url))
        if self.config.is_shared:
            try:
                public_environment(url)
            except WorkspaceError as error:
                raise ApiError(403, "forbidden_repo", str(error)) from None
        return url
