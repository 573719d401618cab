"""Running the host's git on the host's own files. Never point it at a `.git` that came from a sandbox."""

import os
import subprocess
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.forks import hold_forks

_NO_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
_OPTIONS = ["-c", "core.fsmonitor=false", "-c", f"core.attributesFile={os.devnull}"]


def run_git(
    folder: Path, *arguments: str, stdin: bytes = b"", as_user: bool = False, fine: Container[int] = (0,)
) -> subprocess.CompletedProcess[bytes]:
    """The user's settings count only `as_user`. An exit code that is not `fine` is an error."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or (as_user and name.startswith("GIT_CONFIG"))
    }
    # An archive can bring a .git whose settings run a program to fetch a missing object.
    environment |= {"LC_ALL": "C", "GIT_ALLOW_PROTOCOL": ""} | ({} if as_user else _NO_SETTINGS)
    command, pipe = ["git", *_OPTIONS, *arguments], subprocess.PIPE
    try:
        with hold_forks():
            git = subprocess.Popen(command, cwd=folder, env=environment, stdin=pipe, stdout=pipe, stderr=pipe)
    except FileNotFoundError:
        raise WorkspaceError("Patches and merges need git on this machine, and it is not installed.") from None
    with git:
        stdout, stderr = git.communicate(stdin)
    if git.returncode not in fine:
        raise WorkspaceError(f"git failed in {folder}: {stderr.decode(errors='replace').strip()}")
    return subprocess.CompletedProcess(command, git.returncode, stdout, stderr)


@contextmanager
def scratch_repo() -> Iterator[Path]:
    """An empty bare repo, in which git finds no settings of any other."""
    with TemporaryDirectory(prefix="fleet-rlm-git-") as folder:
        run_git(Path(folder), "init", "--quiet", "--bare", "--template=")
        yield Path(folder)
