"""Writing changes to the host's files, all of them or none."""

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import mkdtemp

from fleet_rlm.errors import MergeConflict, WorkspaceError
from fleet_rlm.hosts import remove_folder
from fleet_rlm.workspace.changes import Change, Changes, Version, printable

_STAGE = ".fleet-rlm-apply-"


def place(change: Change) -> tuple[Path, str]:
    """The folder on the host that the change must stay in, and its path there."""
    host = change.tree.host
    assert host
    return (host, change.path) if change.path else (host.parent, host.name)


def files_in(folder: Path) -> Iterator[Path]:
    """All but the folders, at any depth. No link is followed."""
    for path in folder.iterdir():
        yield from files_in(path) if is_folder(path) else [path]


def is_folder(path: Path) -> bool:
    """A real one, not a link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def refuse_if_cut_off(root: Path) -> None:
    """After a killed apply, a file that was moved aside would look like one that the user has deleted."""
    if old := next(root.glob(f"{_STAGE}*/*.old"), None):
        raise WorkspaceError(
            f"An earlier apply was cut off. Your files as they were before it are in {old.parent}, where paths.txt "
            "says which is which. Move back any that you now lack, delete that folder, and apply again."
        )


def write_all(changes: Changes) -> None:
    """Each `before` is what the host has now. Old files are only moved aside, so going back needs no free space."""
    stages: dict[Path, Path] = {}
    # Deletions come first, as they make room for a folder in place of a file, or the reverse.
    ordered = sorted(changes, key=lambda change: change.after is not None)
    deleted = {change.before: Path(*place(change)) for change in changes if not change.after}
    undo, drafts = ExitStack(), []
    try:
        for number, change in enumerate(ordered):
            root, path = place(change)
            if root not in stages:
                stages[root] = Path(mkdtemp(prefix=_STAGE, dir=root))
                (stages[root] / ".gitignore").write_bytes(b"*\n")
                names = "".join(f"{index}.old {printable(place(each)[1])}\n" for index, each in enumerate(ordered))
                (stages[root] / "paths.txt").write_bytes(names.encode(errors="replace"))
            drafts.append(stages[root] / str(number))
            if change.after:
                _draft(drafts[-1], change.after, root / path if change.before else deleted.get(change.after))
        for change, draft in zip(ordered, drafts, strict=True):
            _swap(change, draft, undo)
    except BaseException as error:
        _go_back(undo, stages.values())
        if isinstance(error, OSError):
            raise MergeConflict({printable(change.name): f"it could not be written: {error.strerror}"}) from error
        raise
    _remove(stages.values())
    for change in changes:
        if not change.after:
            _remove_emptied_folders(*place(change))


def _go_back(undo: ExitStack, stages: Collection[Path]) -> None:
    try:
        undo.close()
    except OSError as error:
        kept = ", ".join(map(str, stages))
        raise WorkspaceError(
            f"Applying failed, and so did going back: {error}. The old files are in {kept}."
        ) from error
    if not any(any(stage.glob("*.old")) for stage in stages):  # One stays if the user has just saved in its place.
        _remove(stages)


def _remove(stages: Collection[Path]) -> None:
    for stage in stages:
        remove_folder(stage)


def _draft(draft: Path, version: Version, old: Path | None) -> None:
    """It gets the owner and permissions of the `old` file, which it replaces or is renamed from."""
    if version.mode == "link":
        draft.symlink_to(os.fsdecode(version.content).replace("/", os.sep))
        return
    with open(draft, "xb") as file:
        file.write(version.content)
        file.flush()
        os.fsync(file.fileno())
    made = draft.stat()
    model = old.stat() if old and not old.is_symlink() else made
    if (model.st_uid, model.st_gid) != (made.st_uid, made.st_gid):
        with suppress(PermissionError):
            shutil.chown(draft, model.st_uid, model.st_gid)
    permissions = model.st_mode & 0o777
    if bool(permissions & stat.S_IXUSR) != (version.mode == "executable"):
        readers_run = (permissions & 0o444) >> 2
        permissions = permissions | readers_run if version.mode == "executable" else permissions & ~0o111
    draft.chmod(permissions)


def _swap(change: Change, draft: Path, undo: ExitStack) -> None:
    """It looks again, as the user may have just saved, and as only the file system knows which names are the same."""
    root, path = place(change)
    target, aside = root / path, draft.with_suffix(".old")
    if Path(os.path.realpath(target.parent)) != target.parent:
        raise MergeConflict({printable(change.name): "it lies behind a link"})
    if change.before or is_folder(target):
        _move(target, aside, undo)
    if Version.read(aside) != change.before or os.path.lexists(target) or (is_folder(aside) and any(files_in(aside))):
        raise MergeConflict({printable(change.name): "it has just changed, or another file has the same name here"})
    if change.after:
        for folder in reversed(target.parents):
            if not folder.exists():
                undo.callback(_remove_if_empty, folder)
                folder.mkdir()
        _move(draft, target, undo)


def _move(source: Path, target: Path, undo: ExitStack) -> None:
    def move_back() -> None:
        if not os.path.lexists(source):
            target.rename(source)

    undo.callback(move_back)  # First, as Ctrl-C can come between any two lines.
    source.rename(target)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _remove_emptied_folders(root: Path, path: str) -> None:
    for folder in Path(path).parents[:-1]:
        if Path(os.path.realpath(root / folder)) == root / folder:
            _remove_if_empty(root / folder)
