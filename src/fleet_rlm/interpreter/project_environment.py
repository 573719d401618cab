"""Which Python a sandbox has for the user's project: its own `.venv`, where that can be used unasked.

That may have come with a clone or an archive. Nothing of it runs on the host, and it starts only once confined.
"""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

from fleet_rlm.driver.folders import PROJECT_VARIABLE
from fleet_rlm.errors import ConfigurationError, WorkspaceError
from fleet_rlm.hosts import absolute
from fleet_rlm.providers.offline.environments import environment_at
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.provider import Provider
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.workspace.local_git import run_git


class ProjectEnvironment(NamedTuple):
    """The spec to start with, and a line that tells the user of it, or of how to get the project's dependencies."""

    spec: SandboxSpec
    note: str


def project_environment(
    spec: SandboxSpec, provider: Provider, repo_url: StrPath | None, uncommitted: bool
) -> ProjectEnvironment:
    """For a sandbox whose working directory will be this repo. What the spec names wins."""
    given = spec.python or spec.snapshot or spec.image or ", ".join(spec.packages)
    note = f"Environment: {given}" if given else ""
    if not repo_url or not os.path.isdir(os.path.expanduser(repo_url)):
        return ProjectEnvironment(spec, note)
    project = Path(absolute(repo_url))
    venv = project / ".venv"
    if not given:
        if not os.path.lexists(venv):
            note = _how_to_install(project)
        elif problem := _why_not(venv, provider):
            note = f"{_shown(venv)} is not used: {problem}. {_how_to_install(project)}"
        elif uncommitted:
            spec, note = spec.model_copy(update={"python": str(venv)}), f"Environment: {_shown(venv)}"
        else:
            note = f"To have the project's dependencies, give --python {shlex.quote(_shown(venv))}"
    if spec.python:
        names = f"{project}\n{os.path.realpath(project)}"
        spec = spec.model_copy(update={"env": spec.env | {PROJECT_VARIABLE: names}})
    return ProjectEnvironment(spec, note)


def _why_not(venv: Path, provider: Provider) -> str | None:
    if provider.name != "offline":
        return "it is on this machine, and the sandbox is not"
    if getattr(provider, "allow_unconfined", False):
        return "the sandbox is allowed to run unconfined"
    if venv.is_symlink():
        return "it is a link"
    try:
        interpreter = Path(os.path.realpath(environment_at(str(venv)).executable))
        if any(folder.samefile(venv.parent) for folder in interpreter.parents):
            return "its interpreter lies inside the project"
        return "git tracks it" if _is_tracked(venv) else None
    except ConfigurationError as error:
        return str(error).partition("cannot be used: ")[2].rstrip(".")
    except (OSError, WorkspaceError):
        return "git cannot tell whether it is tracked"


def _is_tracked(venv: Path) -> bool:
    """Under any name that this file system takes for the same, and as a submodule too."""
    project = venv.parent.resolve()
    if not any(os.path.lexists(folder / ".git") for folder in (project, *project.parents)):
        return False
    listed = run_git(project, "ls-files", "-z", as_user=True).stdout
    tops = {project / os.fsdecode(path.partition(b"/")[0]) for path in listed.split(b"\0") if path}
    return any(
        top.name.lower() == venv.name or (top.exists() and os.path.samestat(top.lstat(), venv.lstat())) for top in tops
    )


def _how_to_install(project: Path) -> str:
    if any((project / name).is_file() for name in ("pyproject.toml", "setup.py")):
        return f"To install the project, give --package {shlex.quote(_shown(project))} (needed only if imports fail)."
    if (project / "requirements.txt").is_file() or os.path.lexists(project / ".venv"):
        return "To install the project's dependencies, give --package NAME for each."
    return ""


def _shown(path: Path) -> str:
    """As `--package` tells a path from a requirement."""
    here = Path.cwd()
    return os.path.join(".", path.relative_to(here)).removesuffix("/.") if path.is_relative_to(here) else str(path)
