"""Running the host's git on the host's own files. Never point it at a `.git` that came from a sandbox."""

import os
import subprocess
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.forks import hold_forks
from fleet_rlm.threads import cancellable

_NO_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
# An archive can bring a .git whose settings name programs: hooks, a monitor, or one that fetches a missing object.
_NO_PROGRAMS = ["-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor="]
_DEFAULTS = {"LC_ALL": "C", "GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"}


def call_git(
    folder: Path,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    stdin: bytes,
    timeout: float | None = None,
    protocols: str = "",
) -> subprocess.CompletedProcess[bytes]:
    """Every git on the host starts here. A command that reads a working tree's content also runs the repo's filters."""
    command, pipe = ["git", *_NO_PROGRAMS, *arguments], subprocess.PIPE
    environment = {**environment, **_DEFAULTS, "GIT_ALLOW_PROTOCOL": protocols}
    with TemporaryFile() as errors:  # Git's helpers for HTTP and SSH outlive it, and would hold a pipe open.
        try:
            with hold_forks():
                git = subprocess.Popen(command, cwd=folder, env=environment, stdin=pipe, stdout=pipe, stderr=errors)
        except FileNotFoundError:
            raise WorkspaceError("A repo, patch or merge needs git on this machine, and it is not installed.") from None
        with git, cancellable(git.terminate) if timeout else nullcontext():
            try:
                stdout, _ = git.communicate(stdin, timeout)
            finally:
                git.kill()
        errors.seek(0)
        return subprocess.CompletedProcess(command, git.returncode, stdout, errors.read())


def run_git(
    folder: Path, *arguments: str, stdin: bytes = b"", as_user: bool = False, fine: Container[int] = (0,)
) -> subprocess.CompletedProcess[bytes]:
    """The user's settings count only `as_user`. An exit code that is not `fine` is an error."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or (as_user and name.startswith("GIT_CONFIG"))
    }
    environment |= {} if as_user else _NO_SETTINGS
    git = call_git(folder, ["-c", f"core.attributesFile={os.devnull}", *arguments], environment, stdin)
    if git.returncode not in fine:
        raise WorkspaceError(f"git failed in {folder}: {git.stderr.decode(errors='replace').strip()}")
    return git


@contextmanager
def scratch_repo() -> Iterator[Path]:
    """An empty bare repo, in which git finds no settings of any other."""
    with TemporaryDirectory(prefix="fleet-rlm-git-") as folder:
        run_git(Path(folder), "init", "--quiet", "--bare", "--template=")
        yield Path(folder)
