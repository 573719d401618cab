"""Keeping the sandbox's copy of `context_paths` up to date."""

import logging
import os
import tempfile
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from fleet_rlm.driver.helpers.copies import NOTICE, SPARE_SUFFIX
from fleet_rlm.sandbox.archives import Entry
from fleet_rlm.sandbox.driver import Driver
from fleet_rlm.sandbox.progress import progress_bar
from fleet_rlm.workspace import documents
from fleet_rlm.workspace.edits import Edits
from fleet_rlm.workspace.originals import Originals, is_users, state_of
from fleet_rlm.workspace.selection import select
from fleet_rlm.workspace.trees import select_tree
from fleet_rlm.workspace.unpacking import Unpacked, unpack_archives

logger = logging.getLogger(__name__)

_WORTH_A_BAR_BYTES = 4 * 2**20
_HEADER_BYTES = 1024
_MAX_NAME_BYTES = 255


class Context:
    """Remembers what one sandbox was sent, so that only changes travel."""

    def __init__(self, driver: Driver, edits: Edits) -> None:
        self.names: list[str] = []
        self.tree: Entry | None = None
        """The root whose name is a link to the workspace, so that its files land there."""
        self.parts: list[Entry] | None = None
        """If given, these are sent and not the roots, which have them under their names."""
        self.unpacked: list[Unpacked] = []
        self.stamps: list[tuple[str, tuple[int, ...]]] = []
        """Each of the user's files, with its size and the time when it was last written."""
        self._driver, self._edits = driver, edits
        self._originals = Originals()
        self._sent: dict[str, tuple[int, ...]] = {}

    def drop_tree(self) -> None:
        """Forget the tree, as the workspace is about to be replaced."""
        if tree := self.tree:
            self._edits.set_aside([f"context/{tree[1]}"])
            with suppress(OSError):
                self._driver.job("remove", place="context", path=tree[1], recursive=True)
            self._sent = {name: state for name, state in self._sent.items() if not f"{name}/".startswith(f"{tree[1]}/")}
            self.tree = None

    def sync(self, roots: list[Entry]) -> int:
        """Send what has changed, all at once, and remove what has gone. Returns how many entries were sent."""
        parts, tree = (roots, self.tree) if self.parts is None else (self.parts, None)
        selected = (entry for part in parts for entry in (select_tree if part == tree else select)(*part, _warn))
        paths = {name: str(path) for path, name in selected}  # A Path takes far more memory.
        given = list(paths)
        self.unpacked = unpack_archives(parts)
        paths |= {name: str(path) for archive in self.unpacked for path, name in (*archive, *archive.notes)}
        # A document goes again when its copy's name changes, as when a file of that name has come or gone.
        states = {name: (*state_of(path), len(_copy_name(name, paths) or "")) for name, path in paths.items()}
        if self.tree:  # A folder that becomes the tree, or stops being it, has to go again.
            states |= {name: (*states[name], 1) for name in given if f"{name}/".startswith(f"{self.tree[1]}/")}
        self.stamps = [(name, states[name][:2]) for name in given]
        changed = [name for name, state in states.items() if self._sent.get(name) != state]
        # What has changed goes too, as a file may have become a folder. A folder's state never changes.
        stale = [name for name, state in self._sent.items() if states.get(name) != state]
        stale += [copy for name in stale if (copy := _copy_name(name, self._sent)) and copy not in paths]

        def skip(entry: Entry, error: OSError) -> None:
            _warn(entry[0], error.strerror)
            states.pop(entry[1], None)

        sources = {f"context/{name}": self._originals.source(path, name) for path, name in roots if is_users(path)}
        tracked = {root: source.tree for root, source in self._edits.sources.items() if root.startswith("context/")}
        archive = None
        with ExitStack() as stack:
            if changed or stale or (self.names and not self._sent):
                size = sum(states[name][0] + _HEADER_BYTES for name in changed)
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fleet-rlm-text-"))
                show = stack.enter_context(progress_bar(size, in_bytes=True, show=size > _WORTH_A_BAR_BYTES))
                entries = _with_text_copies(changed, paths, Path(folder, "text"))
                done = 0

                def count(more: int) -> None:
                    nonlocal done
                    done += more
                    show("Packing files", done)

                archive = self._driver.transfer.put_files(
                    entries, skip, count, lambda part: show("Sending files", part * size)
                )
                show("Unpacking files", size)
                stack.enter_context(self._edits.lock)
                self._edits.save()
            self._edits.set_aside(
                root for root in tracked if root not in sources or sources[root].tree != tracked[root]
            )
            try:
                if archive:
                    # With no record of what is there, as after attaching or a failure just here, start afresh.
                    known, self._sent = self._sent, {}
                    link = {"to_workspace": self.tree[1]} if self.tree else {}
                    self._driver.unpack(archive, "context", stale=stale, clear=not known, **link)
                    self._originals.note(states, paths)
                self._sent, self.names = states, [name for _, name in roots]
                self._edits.sent(sources, _by_root(tracked.keys() & self._edits.sources.keys(), stale + changed))
            except BaseException:  # The user's files may have replaced edits, which the next time puts back.
                self._edits.set_aside(tracked)
                raise
        return len(changed)


def _by_root(roots: Iterable[str], names: list[str]) -> dict[str, list[str]]:
    starts = {root: root.removeprefix("context/") + "/" for root in roots}
    paths = {root: [n[len(start) :] for n in names if f"{n}/".startswith(start)] for root, start in starts.items()}
    return {root: found for root, found in paths.items() if found}


def _warn(path: Path, why: str | None) -> None:
    logger.warning("%s was left out: %s.", path, why)


def _copy_name(name: str, taken: Container[str]) -> str | None:
    if not name.lower().endswith(documents.SUFFIXES):
        return None
    copy = documents.copy_name(name, taken)
    return copy if len(os.fsencode(os.path.basename(copy))) <= _MAX_NAME_BYTES else None


def _with_text_copies(names: list[str], paths: dict[str, str], scratch: Path) -> Iterator[Entry]:
    for name in names:
        path = Path(paths[name])
        yield path, name
        if not (copy := _copy_name(name, paths)) or copy in paths or not os.path.isfile(path):
            continue
        # A link may point at a file that is kept back, such as .env.
        text = None if os.path.islink(path) else documents.to_text(path)
        if not text and copy.endswith(SPARE_SUFFIX):
            text = f"{NOTICE}all of the document, whose text could not be read.]\n"
        if text:
            scratch.write_text(text, encoding="utf-8", errors="replace")
            yield scratch, copy
