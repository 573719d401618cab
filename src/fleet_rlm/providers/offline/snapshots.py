"""Offline, a snapshot is a virtual environment. Its scripts name their own path, so it is built in place:

<name>/snapshot.json   written last: with it, the snapshot is ready
.<name>.lock           held while it is built or deleted
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from fleet_rlm.errors import ConfigurationError, ImageError
from fleet_rlm.providers.offline.installer import install, install_apart
from fleet_rlm.providers.offline.jail.removal import remove_tree
from fleet_rlm.providers.offline.python import Python, host_python, python_in
from fleet_rlm.providers.offline.shelf import Shelf
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe, content_name, default_recipe

_METADATA = "snapshot.json"
_VERSION = 1


class Snapshots(Shelf):
    """The snapshots in the user's data folder."""

    def python_for(self, name: str | None) -> Python:
        """With no name: the default snapshot's if that is ready, or else the host's."""
        if not name:
            # Naming the default reads package metadata, which is slow.
            return (os.path.isdir(self.folder) and self._ready(default_recipe().name)) or host_python()
        if python := self._ready(name):
            return python
        raise ImageError(
            f"No offline snapshot named {name!r} is ready. Make it with `fleet-rlm snapshot build`, "
            "or see those that exist with `fleet-rlm snapshot list`."
        )

    def find(self, name: str) -> SnapshotInfo | None:
        if name not in self:
            return None
        if self._ready(name):
            return SnapshotInfo(name, "ready")
        try:
            with self._locked(name, deadline=0):
                return SnapshotInfo(name, "ready" if self._ready(name) else "failed")
        except ImageError:
            return SnapshotInfo(name, "building")

    def build(self, recipe: SnapshotRecipe, on_log: Callable[[str], object], timeout: float) -> SnapshotInfo:
        _check(recipe)
        deadline = time.monotonic() + timeout
        with self._locked(recipe.name, deadline) as lock:
            if not self._ready(recipe.name):
                folder = self.folder / recipe.name
                remove_tree(str(folder))
                with contextlib.ExitStack() as undo:
                    undo.callback(remove_tree, str(folder))
                    python = self._install(recipe, folder, on_log, deadline, lock)
                    metadata = {"version": _VERSION, "python": python._asdict()}
                    (folder / _METADATA).write_text(json.dumps(metadata))
                    undo.pop_all()
        return SnapshotInfo(recipe.name, "ready")

    def recipe_adding(self, packages: tuple[str, ...], *, wheels_only: bool) -> SnapshotRecipe:
        from fleet_rlm.providers.offline import layers  # slow to import

        name = content_name(packages, layers.fingerprint(self.python_for(None)))
        return SnapshotRecipe(name, packages, wheels_only=wheels_only, layered=True)

    def _install(
        self, recipe: SnapshotRecipe, folder: Path, on_log: Callable[[str], object], deadline: float, lock: int
    ) -> Python:
        from fleet_rlm.providers.offline import layers

        if recipe.layered:
            base = self.python_for(None)
            attempts = [layers.beyond(base, recipe.packages), (recipe.packages, ())]
            install_apart(folder, attempts, on_log, deadline, lock, wheels_only=recipe.wheels_only)
            return layers.link(python_in(folder), base)
        if recipe.wheels_only:
            install_apart(folder, [(recipe.packages, ())], on_log, deadline, lock, wheels_only=True)
        else:
            install(folder, recipe.packages, on_log, deadline, lock)
        return python_in(folder)

    def delete(self, name: str) -> None:
        if name not in self:
            raise ImageError(f"There is no snapshot {name!r}.")
        with self._locked(name, deadline=0):
            (self.folder / name / _METADATA).unlink(missing_ok=True)
            remove_tree(str(self.folder / name))

    def _ready(self, name: str) -> Python | None:
        """None also if it has another format, has been moved, or has lost the Python that made it."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            metadata = json.loads((self.folder / name / _METADATA).read_bytes()) if name in self else {}
            if metadata["version"] == _VERSION:
                python = Python(**metadata["python"])
                if os.path.samefile(python.prefix, self.folder / name) and os.path.exists(python.executable):
                    return python._replace(site_packages=tuple(python.site_packages))
        return None

    @contextlib.contextmanager
    def _locked(self, name: str, deadline: float) -> Iterator[int]:
        """Gives the lock's descriptor."""
        path, descriptors = self.place_for(name).with_name(f".{name}.lock"), list[int]()
        lock = filelock.FileLock(path, preserve_lock_file=True, on_acquired=descriptors.append)
        try:
            held = lock.acquire(timeout=max(deadline - time.monotonic(), 0))
        except filelock.Timeout:
            raise ImageError(f"Another build of the snapshot {name!r} is still running.") from None
        with held:
            yield descriptors[0]


def _check(recipe: SnapshotRecipe) -> None:
    if recipe.base_image:
        raise ConfigurationError(
            "The offline provider cannot honour base_image: its snapshots are virtual environments of this machine's "
            "Python. Leave it out, or use Daytona."
        )
    for package in recipe.packages:
        if package.strip()[:1] in ("", "-") or "\0" in package:
            raise ConfigurationError(f"A package is a requirement or a path, and never an option: not {package!r}.")
