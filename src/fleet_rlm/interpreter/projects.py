"""Building a local project in an offline sandbox. What comes out is kept in the user's data folder:

projects/<digest of its path>/
    installed.tar   the project, laid out as installed. Only sandboxes open it
    project.json    written last: what it was built from, and what it needs
    lock            held while it is built
"""

import functools
import hashlib
import os
import shlex
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from packaging.utils import canonicalize_name
from pydantic import BaseModel, ValidationError

from fleet_rlm.config.providers import OfflineSettings
from fleet_rlm.errors import ConfigurationError, ConfinementError, ImageError
from fleet_rlm.interpreter.building import BUILD_SECONDS, Progress, ensure_snapshot, printable
from fleet_rlm.interpreter.requirements import from_an_index, parse
from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.providers.offline.provider import OfflineProvider
from fleet_rlm.sandbox.archives import Entry, tar_stream
from fleet_rlm.sandbox.provider import Provider
from fleet_rlm.sandbox.snapshots import SnapshotRecipe, content_name
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.stored import make_private_folder, try_lock, write_whole
from fleet_rlm.threads import current_scope
from fleet_rlm.workspace.selection import select

OpenSession = Callable[[Provider, SandboxSpec], DaytonaSandboxSession]

_BUILDER = Path(__file__).with_name("project_builder.py")
_ROUNDS = 3
"""A project names its back end, the back end names what else it needs, and then it builds."""
_LINES_IN_ERROR = 20
# The copy has no .git from which to tell a version.
_BUILD_ENV = {"SETUPTOOLS_SCM_PRETEND_VERSION": "0+local", "PDM_BUILD_SCM_VERSION": "0+local"}


class _Report(BaseModel):
    """From `project_builder`. With no name, it has built nothing, and wants its `build_requires` first."""

    build_requires: list[str]
    name: str = ""
    requires: list[str] = []
    pure: bool = True


class Project(_Report):
    """A local project that has been built."""

    version: Literal[1] = 1
    source: str
    state: str

    def install_in(self, session: DaytonaSandboxSession) -> None:
        with open(_folder_for(self.source) / "installed.tar", "rb") as file:
            archive = session.driver.transfer.put(iter(functools.partial(file.read, 2**20), b""))
        session.driver.unpack(archive, "projects")


def built(path: Path, open_session: OpenSession, progress: Progress) -> Project:
    """The project as it is on disk now: the last build, unless a file has changed."""
    source = path.resolve()
    is_wheel = source.suffix == ".whl" and source.is_file()
    if not (is_wheel or (source / "pyproject.toml").is_file() or (source / "setup.py").is_file()):
        raise ConfigurationError(f"{path} is neither a wheel nor a folder with a pyproject.toml or a setup.py.")
    folder = _folder_for(str(source))
    entries = [entry for entry in select(source, "source") if "__pycache__" not in entry[1].split("/")]
    state = _state(entries)
    if (last := _last_build(folder)) and last.state == state:
        return last
    progress.step(f"Building {printable(source.name)} in an offline sandbox")
    try:
        with _locked(folder):
            if (last := _last_build(folder)) and last.state == state:
                return last
            report = _build(source, entries, last, open_session, progress)
            report.name = canonicalize_name(report.name)
            project = Project(**dict(report), source=str(source), state=state)
            write_whole(folder / "project.json", project.model_dump_json().encode())
            return project
    except ConfinementError as error:
        raise ConfinementError(f"{source} is only ever built confined, which this machine cannot do.") from error
    except OSError as error:
        raise ImageError(f"{source} could not be built: {error}") from error


def _build(
    source: Path, entries: list[Entry], last: Project | None, open_session: OpenSession, progress: Progress
) -> _Report:
    offline = OfflineProvider(home=OfflineSettings.load().home, allow_unconfined=False)
    tools: list[str] = []
    for _ in range(_ROUNDS):
        snapshot = None
        if tools:
            wheels = tuple(from_an_index(requirement, source) for requirement in parse(tools, source))
            snapshot = f"{content_name(wheels, sys.version)}-build"
            ensure_snapshot(offline, SnapshotRecipe(snapshot, wheels, wheels_only=True), wheels, progress)
        with open_session(offline, SandboxSpec(snapshot=snapshot, env=_BUILD_ENV)) as session:
            session.driver.unpack(session.driver.transfer.put(tar_stream(entries)), "workspace")
            report = _run_builder(session, source, tools)
            if report.name:
                if last:
                    dropped = set(last.build_requires) - set(tools)
                    _say_changes(source, {*last.requires, *dropped}, set(report.requires), progress)
                session.download("installed.tar", _folder_for(str(source)) / "installed.tar")
                return report.model_copy(update={"build_requires": tools})
        if last:
            _say_changes(source, set(), set(report.build_requires) - {*last.build_requires, *tools}, progress)
        tools = report.build_requires
    raise ImageError(f"{source} could not be built: its back end keeps asking for more packages.")


def _run_builder(session: DaytonaSandboxSession, source: Path, tools: list[str]) -> _Report:
    session.write_file("builder.py", _BUILDER.read_bytes())
    result = session.run(shlex.join(["python", "-I", "builder.py", *tools]) + " 2>&1", BUILD_SECONDS)
    if result["ok"]:
        with suppress(ValidationError, OSError):
            return _Report.model_validate_json(session.read_head("report.json").content)
    log = map(printable, result["stdout"].splitlines()[-_LINES_IN_ERROR:])
    how = "It is built with no network, and without .git, .env* and what git ignores."
    raise ImageError("\n".join([f"{source} could not be built. {how}", *log]))


def _say_changes(source: Path, before: set[str], now: set[str], progress: Progress) -> None:
    changes = [
        f"{verb} {', '.join(map(printable, sorted(requirements)))}"
        for verb, requirements in (("now needs", now - before), ("no longer needs", before - now))
        if requirements
    ]
    if changes:
        progress.warn(f"Since its last build, {printable(source.name)} {', and '.join(changes)}.")


def _state(entries: list[Entry]) -> str:
    """A folder's own times are left out: they change with files that are not copied."""
    digest = hashlib.sha256(sys.version.encode())
    for path, name in entries:
        with suppress(FileNotFoundError):
            status = path.lstat()
            stamp = () if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            digest.update(ascii((name, stamp)).encode())
    return digest.hexdigest()


def _folder_for(source: str) -> Path:
    return OfflineSettings.load().home / "projects" / hashlib.sha256(os.fsencode(source)).hexdigest()[:16]


def _last_build(folder: Path) -> Project | None:
    """None also if it is damaged or has another format, as it can be built again."""
    with suppress(OSError, ValidationError):
        if (folder / "installed.tar").exists():
            return Project.model_validate_json((folder / "project.json").read_bytes())
    return None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    make_private_folder(folder.parent)
    make_private_folder(folder)
    while not (lock := try_lock(folder / "lock")):
        current_scope().check()
        time.sleep(0.1)
    try:
        yield
    finally:
        lock.release()
