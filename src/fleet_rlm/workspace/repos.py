"""Checking out a repo on the host.

The host fetches and the sandbox gets only the files. So private repos work with the user's own git credentials, no
token ever enters a sandbox, and a sandbox needs neither git nor a network.
"""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.workspace.local_git import call_git

HISTORY_DEPTH = 100

_SSH_USER = r"(?<=ssh://)[\w.-]+@[^@\s]*(?!\S)"  # It is no secret, and the address is wrong without it.
# A pasted password may hold "/" or "@", and the scheme may have been forgotten. Some servers take a token in the query.
_CREDENTIALS = re.compile(rf"(?<=://)(?!{_SSH_USER})\S*@|^(?![A-Za-z]:[\\/])[^/\s:]+:(?!//)\S*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s']*")
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]*://|(?![a-z]:[\\/])[^/\\]+:", re.IGNORECASE)  # Not C:\repo.
# Set when we are run from a git hook; they would aim our commands at the hook's repo.
_REPO_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")

remote_guards: list[Callable[[str], dict[str, str]]] = []
"""A shared server's. Each refuses a URL, or gives the environment that git then has in place of ours."""


def without_credentials(text: str) -> str:
    """A URL, or text that quotes one, without its password and query."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def check_out(url: str, ref: str | None, folder: Path, timeout: float) -> str:
    """Make the empty `folder` a checkout of a branch, tag or commit, and return the commit."""
    git = Git(url, monotonic() + timeout)
    wanted = ref or "HEAD"
    if not re.fullmatch(r"[^\s:+\x00-][^\s:*\x00]*", wanted):
        raise WorkspaceError(f"{wanted!r} is not a branch, tag or commit.")
    local = Path(os.path.expanduser(url))
    if os.path.exists(local) or not _REMOTE.match(url):  # Path.exists would quote a URL that is too long for a path.
        if not os.path.isdir(local):
            raise WorkspaceError(f"The repo {git.shown} was not found: there is no such folder.")
        git.origin = git.run(local, "rev-parse", "--absolute-git-dir")
        if inside := git.run(local, "rev-parse", "--show-prefix"):
            raise WorkspaceError(
                f"{git.shown} is the folder {inside} of a repo. Give the repo's top, or send the folder as context."
            )
        wanted = git.resolve(local, wanted)
    else:
        for guard in remote_guards:
            git.environment = guard(url)
    git.run(folder, "init", "--quiet", "--template=")
    try:
        git.run(folder, "fetch", "--quiet", "--no-tags", f"--depth={HISTORY_DEPTH}", "--update-shallow", "up", wanted)
        commit = git.resolve(folder, "FETCH_HEAD")
    except WorkspaceError:
        if not re.fullmatch(r"[0-9a-fA-F]{4,64}", wanted):
            raise
        # A server hands out neither an abbreviated commit nor, if it is old, one that no branch points at.
        git.run(folder, "fetch", "--quiet", "--tags", "up", "+refs/heads/*:refs/remotes/origin/*")
        commit = git.resolve(folder, wanted)
    git.run(folder, "checkout", "--quiet", "--detach", commit)
    (folder / ".git" / "FETCH_HEAD").unlink()  # It names the URL.
    return commit


class Git:
    """Runs git for one repo, which is the remote `up`, until a deadline."""

    def __init__(self, url: str, deadline: float, settings: Sequence[str] = ("core.autocrlf=false",)) -> None:
        self.origin = url
        self._settings = *settings, "gc.auto=0", "core.longpaths=true", "fetch.unpackLimit=1"
        self.shown = repr(without_credentials(url))
        self._deadline = deadline
        self.environment = {name: value for name, value in os.environ.items() if name not in _REPO_VARIABLES}

    def resolve(self, repo: Path, ref: str) -> str:
        try:
            return self.run(repo, "rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}")
        except WorkspaceError:
            raise WorkspaceError(f"The repo {self.shown} has no branch, tag or commit {ref!r}.") from None

    def run(self, folder: Path, *arguments: str) -> str:
        return os.fsdecode(self.output(folder, *arguments)).strip()

    def answer(self, folder: Path, *arguments: str) -> str:
        """Empty if git has none."""
        try:
            return self.run(folder, *arguments)
        except WorkspaceError:
            return ""

    def names(self, folder: Path, command: str, *arguments: str) -> list[str]:
        return os.fsdecode(self.output(folder, command, "-z", *arguments)).split("\0")[:-1]

    def output(self, folder: Path, *arguments: str, stdin: bytes = b"") -> bytes:
        seconds = self._deadline - monotonic()
        # Git's HTTP helper outlives a fetch that is stopped, and would wait for a silent server for ever.
        patience = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": f"{max(seconds, 0) + 2:.0f}"}
        # The URL may hold a token, so it goes neither on our command line nor into the checkout's settings.
        environment = patience | self.environment | {"FLEET_RLM_ORIGIN": self.origin}
        protocols = "file:git:http:https:ssh" if arguments[0] in ("fetch", "checkout") else ""
        options = ["--config-env=remote.up.url=FLEET_RLM_ORIGIN"]
        for setting in self._settings:
            options += ["-c", setting]
        try:
            git = call_git(folder, [*options, *arguments], environment, stdin, seconds, protocols)
        except subprocess.TimeoutExpired:
            raise WorkspaceError(f"Fetching the repo {self.shown} timed out.") from None
        stderr = git.stderr.decode(errors="replace")
        if "couldn't find remote ref" in stderr:
            raise WorkspaceError(f"The repo {self.shown} has no branch, tag or commit {arguments[-1]!r}.")
        if re.search("could not read (Username|Password)", stderr):
            raise WorkspaceError(
                f"The repo {self.shown} could not be fetched: it needs a login, or does not exist. Give its address "
                "with your password or token, as in https://NAME:TOKEN@host/repo. That part is never saved."
            )
        if git.returncode:
            cause = without_credentials(stderr.strip().split("\n")[0]).removeprefix("fatal: ")
            raise WorkspaceError(f"The repo {self.shown} could not be fetched: {cause}")
        return git.stdout
