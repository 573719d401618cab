"""The files that a run made, on the host."""

import filecmp
import itertools
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fleet_rlm.errors import ConfigurationError, SandboxError, SandboxLost
from fleet_rlm.hosts import NewFiles, absolute, is_legible
from fleet_rlm.sandbox.artifacts import MAX_FILES, Artifacts
from fleet_rlm.stored import make_private_folder
from fleet_rlm.threads import spawn

MAX_BYTES = 2**30
_LAST_LOOK_SECONDS = 10
_NAMES_SHOWN = 10


class RunFiles:
    """One run's folder, which is made with its first file. Names come from a sandbox, and are not trusted."""

    def __init__(self, folder: Path, emit: Callable[..., object]) -> None:
        self.folder = folder
        self.paths: dict[str, Path] = {}
        self._emit = emit
        self._sizes: dict[str, int] = {}
        self._awaited: dict[object, Artifacts] = {}
        self._new_files = NewFiles()
        self._lock = threading.Lock()

    def place(self, name: str) -> Path:
        """Where the file or folder of this relative name is to be written, before `add`."""
        if not is_legible(name) or "\\" in name or {"", ".", ".."} & set(name.split("/")):
            raise ValueError("its name is not a plain one")
        if why := self._new_files.why_not(self.folder, name):
            raise ValueError(why)
        make_private_folder(self.folder.parent)
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def add(self, name: str) -> Path:
        """List what was written at `place(name)`, and tell the user."""
        path = self.folder / name
        for file in sorted(filter(Path.is_file, [path, *path.rglob("*")])):
            relative, size = file.relative_to(self.folder).as_posix(), file.stat().st_size
            self.paths[relative] = file
            self._emit("status", f"Saved {relative}", code="artifact", name=relative, size_bytes=size)
        return path

    def forget(self, name: str) -> None:
        """Remove the file or folder of this name, if there is one."""
        path = self.folder / name
        with self._lock:
            for relative in [relative for relative, file in self.paths.items() if file.is_relative_to(path)]:
                del self.paths[relative]
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def keep(self, files: Mapping[str, bytes], left: Mapping[str, str] | None = None) -> None:
        """Save these. Those that cannot be, and those `left` for the reasons given, are named in warnings."""
        lost = dict(left or {})
        with self._lock:
            for name, content in files.items():
                sizes = self._sizes | {name: len(content)}
                try:
                    if len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_BYTES:
                        raise ValueError(f"a run keeps at most {MAX_FILES:,} files and {MAX_BYTES // 2**30} GiB")
                    self.place(name).write_bytes(content)
                except (OSError, ValueError) as error:
                    lost[name] = getattr(error, "strerror", None) or str(error)  # Without the host's path.
                else:
                    self._sizes = sizes
                    self.add(name)
        self._warn(lost, "saved")

    def expect(self, maker: object, artifacts: Artifacts) -> None:
        """A cell is about to run. If it does not come to `collect`, then `collect_rest` looks for its files."""
        artifacts.admit(self)
        self._awaited[maker] = artifacts

    def collect(self, maker: object, stamp: str | None = None) -> None:
        """Fetch what is new in the sandbox of an expected cell."""
        try:
            if artifacts := self._awaited.get(maker):
                artifacts.fetch(self, stamp, self.keep)
        except (SandboxError, OSError, ValueError) as error:
            if stamp or not isinstance(error, SandboxLost):  # Otherwise the cell itself has failed with this error.
                self._emit("warning", f"Files in ARTIFACTS_PATH could not be fetched: {error}", code="artifact_lost")
        self._awaited.pop(maker, None)

    def collect_rest(self, *makers: object) -> None:
        """After the stopped cells of these makers, or of all. It goes on in a cancelled run, but not for long."""
        for maker in filter(self._awaited.__contains__, makers or list(self._awaited)):
            if not wait([spawn(partial(self.collect, maker))], _LAST_LOOK_SECONDS).done:
                self._awaited.pop(maker, None)
                self._emit("warning", "The files of a stopped cell took too long to fetch.", code="artifact_lost")

    @contextmanager
    def copied_to(self, out: Path | None) -> Iterator[None]:
        """However the block ends, `paths` are then copies in the user's folder. Nothing that is there is changed."""
        try:
            yield
        finally:
            if out:
                self._copy_to(out)

    def _copy_to(self, out: Path) -> None:
        lost = {}
        for name, path in list(self.paths.items()):
            try:
                self.paths[name] = copy = _copy(path, out, Path(name))
            except OSError as error:
                lost[name] = error.strerror or str(error)
            else:
                if copy != out / name:
                    self._emit(
                        "warning", f"{out / name} exists, so the new one is {copy.name}.", code="artifact_renamed"
                    )
        self._warn(lost, f"copied to {out} from {self.folder}")

    def _warn(self, lost: Mapping[str, str], done: str) -> None:
        by_cause = defaultdict(list)
        for name, cause in lost.items():
            by_cause[cause[:200]].append(name[:300] if is_legible(name) else ascii(name[:300]))
        for cause, names in itertools.islice(by_cause.items(), _NAMES_SHOWN):
            more = f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
            text = f"{', '.join(names[:_NAMES_SHOWN])}{more} could not be {done}: {cause}"
            self._emit("warning", text, code="artifact_lost", name=names[0])


def writable_folder(out: object) -> Path:
    """The `out` of a run. It is made only with the first file, but what would prevent that is refused now."""
    if not out or not isinstance(out, str | os.PathLike):
        raise ConfigurationError(f"out must be the path of a folder, not {out!r:.200}.")
    folder = Path(absolute(out))
    nearest = next(filter(os.path.lexists, (folder, *folder.parents)))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ConfigurationError(f"Files cannot go to {folder}: {nearest} is no folder that you can write to.")
    return folder


def _copy(source: Path, out: Path, name: Path) -> Path:
    if any(part.startswith(".") for part in name.parts):  # A new .env or .git/hooks/x would act on the host.
        raise OSError("hidden files stay in the run's own folder")
    if any((out / parent).is_symlink() for parent in name.parents[:-1]):
        raise OSError("its folder there is a link")
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    target, numbers = out / name, itertools.count(2)
    while True:
        with suppress(FileExistsError), source.open("rb") as old, target.open("xb") as new:
            shutil.copyfileobj(old, new)
            return target
        with suppress(OSError):  # A follow-up or a resumed run makes the earlier files again.
            if not target.is_symlink() and filecmp.cmp(source, target, shallow=False):
                return target
        target = out / name.with_stem(f"{name.stem}-{next(numbers)}")
