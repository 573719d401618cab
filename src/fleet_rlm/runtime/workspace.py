"""The user's files and the sandbox that has copies of them, for `ask`, modules and the agent alike."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fleet_rlm.driver.helpers.copies import ARCHIVES, UNPACKED
from fleet_rlm.errors import SandboxError, SandboxLost
from fleet_rlm.interpreter import equipment
from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.runs.run import warn_user
from fleet_rlm.runtime.mirror import Mirror
from fleet_rlm.workspace.applying import apply
from fleet_rlm.workspace.changes import NAMES_FOR_MODEL, Changes
from fleet_rlm.workspace.citations import Citation, marked_where_changed, prose, under_roots, without_sandbox_paths
from fleet_rlm.workspace.edits import repo_origin
from fleet_rlm.workspace.merging import Side
from fleet_rlm.workspace.pipes import is_spooled
from fleet_rlm.workspace.repos import without_credentials
from fleet_rlm.workspace.trees import guidance, is_repo


class Workspace(Mirror):
    """A `Mirror` with what is read from it: the model's description of it, citations, and changes to review."""

    def describe(self) -> str:
        """For the model's prompt. It starts no sandbox."""
        lines = []
        if tree := self.tree:
            history = ", with its git history and branch as of the sandbox's start" * is_repo(tree)
            lines.append(f"The working directory is a copy of the user's folder {tree.name}{history}.")
        elif self.repo_url:
            name = without_credentials(self.repo_url).rstrip("/").rpartition("/")[2]
            at = f" at {self.repo_ref}" if self.repo_ref else ""
            lines.append(f"The working directory is a git checkout of {name}{at}.")
        named = {
            "Context": [name for name in self._context_names() if not tree or name != tree.name],
            "Documents": list(self.documents),
        }
        lines += [f"{label}: {', '.join(names)}" for label, names in named.items() if names]
        if any(named.values()):
            lines.append("Tools take these names as paths. Code finds them in CONTEXT_PATHS, commands in ../context/.")
        if changes := self.pending.of(self._loaded()):
            lines.append(f"Your edits so far, which the user has yet to apply: {changes.summary(NAMES_FOR_MODEL)}")
        if folder := tree or (self._checkout and self._checkout.folder):
            lines += filter(None, [guidance(folder)])
        proven = [skill.recipe.question[:300] for skill in self.skills.trusted()[-10:]] if self.skills else []
        if proven:
            lines.append(f"rlm_query answers these prompts, word for word, at no cost: {proven}")
        sandbox = equipment.describe(session) if (session := self._session) else equipment.BEFORE_START
        return "\n".join([*(lines or ["Nothing is loaded."]), sandbox])

    def warn_of_unread_text(self, output: str) -> None:
        """Pass on to the user what the helpers' notes in `output` say of encodings and compression."""
        for warning in self._text_warnings.in_notes(output):
            warn_user(warning, "text_left_out")

    def cite(self, answer: Any, *, mark_changes: bool = False) -> tuple[Any, list[Citation]]:
        """Text or JSON data with files under the user's names, and its citations, checked against the user's files."""
        session, text = self.session, prose(answer)
        root = session.driver.greeting.root
        # The files of a folder that is the only input go by their paths in it.
        only = session.context_paths if len(session.context_paths) == 1 and not session.commit else []
        only = [path for path in only if not path.lower().endswith(ARCHIVES)]
        if session.tree_path:  # The host knows the tree's files by that name.
            only, text = [session.tree_path], text.replace(f"{session.workspace_path}/", f"{session.tree_path}/")
        roots = [f"{folder}/" for folder in (session.workspace_path, *only)]
        roots += [f"{root}/context/{UNPACKED}", f"{root}/context/"]
        citations = self._originals().check(text, root, roots, self._origins(session))
        if self._shared_roots is not None:
            citations = [under_roots(each, self._shared_roots) for each in citations]
        if citations and mark_changes:
            citations = marked_where_changed(session.driver, text, roots, citations)
        return without_sandbox_paths([*roots, f"{root}/artifacts/"], answer), citations

    def changes(self) -> Changes:
        """All that has changed in the repo, the context and the documents, and is not applied. It starts no sandbox."""
        if edits := self.pending.edits:
            with suppress(SandboxLost):
                edits.save()
        return self.pending.of(self._loaded())

    def apply_changes(self, prefer: Side | None = None, choose: Callable[[Changes], Changes] = Changes) -> Changes:
        """Merge them into the user's files, all or none, and return them. `choose` may leave whole trees out."""
        with self._lock:
            changes = choose(self.changes())
            apply(changes, prefer)
            if to_checkout := Changes(change for change in changes if not change.tree.name):
                origin = repo_origin(self.repo_url or "", self.repo_ref)
                self.pending.note_applied(origin, to_checkout, self._checkout and self._checkout.folder)
                self._inputs = None
            self._drop(changes, "The user has applied")
            if changes and prefer == "user":
                self.pending.tell("Where your edits conflicted with the user's, the user kept their own.")
            return changes

    def discard_changes(self) -> Changes:
        """Make the sandbox's files as the user has them. Returns what was dropped."""
        with self._lock:
            self._drop(changes := self.changes(), "The user has discarded")
            self.pending.last = Changes()
            return changes

    def undo_changes(self) -> Changes:
        """Take back the last changes, in the sandbox. Returns them."""
        with self._lock:
            if last := self.pending.last:
                try:
                    self.session._edits.undo(last)
                except SandboxLost:
                    self.release()
                    self.session._edits.undo(last)
                self.pending.last = Changes()
                self.pending.tell(f"The user has undone your last edits ({last.summary(NAMES_FOR_MODEL)}).")
            return last

    def _drop(self, changes: Changes, what_happened: str) -> None:
        if not changes:
            return
        trees = {change.tree for change in changes}
        origins = [origin for origin in self._loaded() if all(each.tree in trees for each in self.pending.of([origin]))]
        self.pending.tell(f"{what_happened} your earlier edits ({changes.summary(NAMES_FOR_MODEL)}).")
        try:
            if session := self._session:
                session._edits.revert(changes)
                self._sync(session)
        except SandboxError:  # The next one starts from the user's files.
            self.release()
        self.pending.forget(origins)

    def _origins(self, session: DaytonaSandboxSession) -> dict[str, str]:
        """The user's own path for each place in the sandbox that came from one."""
        named = dict(zip(self._context_names(), filter(os.path.exists, self.context_paths), strict=False))
        named |= {path.name: source for (_, source), path in self._stand_ins.items() if path in self._sent_documents}
        starts = [f"{session.driver.greeting.root}/context/{folder}" for folder in ("", UNPACKED)]
        own = {name: path for name, path in named.items() if not is_spooled(path)}
        origins = {start + name: path for name, path in own.items() for start in starts}
        origins[session.tree_path or session.workspace_path] = self.repo_url or ""
        return {place: path for place, path in origins.items() if os.path.exists(path)}
