"""The changes that wait for the user, which outlast any one sandbox and process."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from fleet_rlm.errors import MergeConflict, SandboxError, SandboxLost
from fleet_rlm.runs.budget import BudgetExceeded
from fleet_rlm.runs.run import Run, warn_user
from fleet_rlm.threads import Cancelled, spawn
from fleet_rlm.workspace.applying import apply
from fleet_rlm.workspace.changes import Changes, Tree
from fleet_rlm.workspace.edits import Edits
from fleet_rlm.workspace.stored_changes import dump_changes, load_changes

NEW_SANDBOX = (
    "The sandbox of the earlier turns has gone. Edits to the user's files are back. Variables, processes, installed "
    "packages, git commits, ignored files and files elsewhere did not come back."
)
_LAST_LOOK_SECONDS = 3
_MOST_NOTES = 10
_EVENT_CHARACTERS = 16_000


class StoredChanges(BaseModel):
    """As in the agent's state. Each value is a stored `Changes`, under its origin: a real path, or `repo@ref`."""

    model_config = ConfigDict(extra="forbid")

    unapplied: dict[str, dict[str, Any]]
    applied: dict[str, dict[str, Any]]
    last: dict[str, Any]
    notes: list[str]


class Pending:
    """While there is a sandbox, its `Edits` has the changes."""

    def __init__(self, stored: StoredChanges | None = None) -> None:
        self.edits: Edits | None = None
        self.last = load_changes(stored.last) if stored else Changes()
        """Those of the last turn or command that made any."""
        self.notes = [*stored.notes] if stored else []
        """What the model has yet to be told."""
        self._kept = _read(stored.unapplied) if stored else {}
        self._applied = _read(stored.applied) if stored else {}
        """What was applied to a repo, and so may be missing from its next checkout."""
        self._of_run: weakref.WeakKeyDictionary[Run, Changes] = weakref.WeakKeyDictionary()

    def to_stored(self) -> StoredChanges | None:
        """`None` if there is nothing to keep."""
        unapplied, applied = _write(self.by_origin()), _write(self._applied)
        notes = [note for note in self.notes if note != NEW_SANDBOX]
        if not (unapplied or applied or self.last or notes):
            return None
        return StoredChanges(unapplied=unapplied, applied=applied, last=dump_changes(self.last), notes=notes)

    def by_origin(self) -> dict[str, Changes]:
        """Those that are set aside too. It waits for nothing."""
        return edits.by_origin() if (edits := self.edits) else self._kept

    def of(self, origins: Iterable[str]) -> Changes:
        """Those of these origins, as of the last look."""
        known = self.by_origin()
        return Changes(change for origin in origins for change in known.get(origin, ()))

    def of_run(self, run: Run) -> Changes:
        """What `report` has found for it."""
        return self._of_run.get(run, Changes())

    def attach(self, edits: Edits) -> None:
        """Each change goes into this new sandbox as its origin is sent."""
        edits.aside, edits.warn = self.by_origin(), self.warn
        self.edits = edits

    def detach(self) -> None:
        """The sandbox is going."""
        if self.edits:
            self._kept, self.edits = self.by_origin(), None
            self.tell(NEW_SANDBOX)

    def forget(self, origins: Iterable[str]) -> None:
        """Their changes have been applied, or are not wanted."""
        origins = set(origins)
        if edits := self.edits:
            edits.aside = {origin: changes for origin, changes in edits.aside.items() if origin not in origins}
        self._kept = {origin: changes for origin, changes in self._kept.items() if origin not in origins}

    def note_applied(self, origin: str, changes: Changes, checkout: Path | None) -> None:
        """A checkout is of a commit, so it does not get what is applied by itself."""
        self._applied = self._applied | {origin: Changes([*self.applied_to(origin), *changes])}
        if checkout:
            self._apply_in(checkout, changes)

    def applied_to(self, origin: str) -> Changes:
        """What a checkout of this repo has beyond its commit."""
        return self._applied.get(origin, Changes())

    def catch_up(self, origin: str, checkout: Path) -> None:
        """Give a new checkout what was applied earlier, unless the user has committed it."""
        if applied := self.applied_to(origin):
            self._applied = self._applied | {origin: applied if self._apply_in(checkout, applied) else Changes()}

    def report(self, run: Run) -> None:
        """Look for new changes, and show them as the run's. Even one that is being stopped has a moment for that."""
        if not (edits := self.edits) or not edits.sources:
            return
        looking = spawn(edits.news)
        try:
            run.wait(looking, None, "wrap_up")
        except (Cancelled, BudgetExceeded):
            if not wait([looking], _LAST_LOOK_SECONDS).done:
                return
        try:
            news = looking.result()
        except SandboxLost:  # Its next use finds that out.
            return
        except (SandboxError, OSError) as error:
            self.warn(f"The latest changes in the sandbox could not be saved. {error}", "edits_left_out")
            return
        if news:
            self.last = self._of_run[run] = Changes([*self.of_run(run), *news])
            shown = Changes(list(news)[:20]).diff()
            cut = "\n[The rest is not shown.]\n" * (len(shown) > _EVENT_CHARACTERS or len(news) > 20)
            run.emit(
                "status", news.summary(), code="edited", diff=shown[:_EVENT_CHARACTERS] + cut, paths=news.paths[:100]
            )

    def tell(self, note: str) -> None:
        """For the model's next turn."""
        self.notes = [*(other for other in self.notes if other != note), note][-_MOST_NOTES:]

    @contextmanager
    def telling(self) -> Iterator[list[str]]:
        """The notes, which count as told if the block ends well."""
        yield (told := self.notes)
        self.notes = [note for note in self.notes if note not in told]

    def warn(self, message: str, code: str) -> None:
        """Tell both the user and the model."""
        self.tell(message)
        warn_user(message, code)

    def _apply_in(self, checkout: Path, changes: Changes) -> Changes:
        try:
            return apply(Changes(replace(change, tree=Tree("", checkout.resolve())) for change in changes))
        except MergeConflict:
            self.warn("The sandbox has the repo's commit, without what was applied to the repo.", "edit_conflict")
            return Changes()


def _read(stored: Mapping[str, Mapping[str, Any]]) -> dict[str, Changes]:
    return {origin: load_changes(changes) for origin, changes in stored.items()}


def _write(by_origin: Mapping[str, Changes]) -> dict[str, dict[str, Any]]:
    return {origin: dump_changes(changes) for origin, changes in by_origin.items() if changes}
