"""Keeping a sandbox's copies of the user's files in step with what the user has given.

The sandbox is made when it is first needed, and made again if it was given back or lost.
"""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from fleet_rlm.driver.helpers.lines import ENCODING_VARIABLE
from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.forks import tell_of_forks
from fleet_rlm.hosts import absolute, remove_folder
from fleet_rlm.interpreter.arguments import check_workspace
from fleet_rlm.interpreter.factory import InterpreterFactory
from fleet_rlm.interpreter.interpreter import DaytonaInterpreter
from fleet_rlm.interpreter.project_environment import ProjectEnvironment, project_environment
from fleet_rlm.interpreter.runtime import DaytonaSandboxRuntime
from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.providers.sizing import sized
from fleet_rlm.runs.nodes import relay
from fleet_rlm.runs.run import Run, current_run, warn_user
from fleet_rlm.runtime.pending import Pending
from fleet_rlm.runtime.skills.store import Skills
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.provider import Provider
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.stored import temporary_folder
from fleet_rlm.workspace import sources
from fleet_rlm.workspace.changes import Changes
from fleet_rlm.workspace.citations import SHARED_ROOTS
from fleet_rlm.workspace.edits import Source, checkout_source, repo_origin
from fleet_rlm.workspace.encodings import TextWarnings, check_encoding
from fleet_rlm.workspace.inputs import Inputs
from fleet_rlm.workspace.pipes import with_pipes_read
from fleet_rlm.workspace.repos import check_out
from fleet_rlm.workspace.selection import name_roots
from fleet_rlm.workspace.trees import left_behind, tree_at


class _Checkout(NamedTuple):
    """It stays on the host for as long as the sandbox lasts, since citations are checked against it."""

    folder: Path
    commit: str
    source: Source


class Mirror:
    """A repo, context paths and documents. As a context manager, it gives its sandbox back at the end."""

    def __init__(
        self,
        *,
        provider: str | Provider = "auto",
        timeout: float = 900,
        sandbox_spec: SandboxSpec | None = None,
        volume_name: str | None = None,
        roots: Sequence[StrPath] = (),
        skills: Skills | None = None,
        encoding: str | None = None,
        start_code: str = "sandbox_starting",
        lender: Callable[[], Any] | None = None,
    ) -> None:
        """`start_code` is that of the event which says that a sandbox is starting.

        With a `lender`, which is an interpreter factory, the sandbox is that of one of its interpreters.
        """
        check_workspace(volume_name=volume_name)
        check_encoding(encoding)
        if isinstance(roots, str | os.PathLike) or "" in roots:  # Of a string's characters, "/" would allow everything.
            raise ConfigurationError("roots must be a list of paths, none of them empty.")
        self.roots: list[StrPath] = [absolute(root) for root in roots]
        """Where on the host the model may load from. The context paths count too."""
        self.repo_url: str | None = None
        self.repo_ref: str | None = None
        self.uncommitted = False
        """Whether `repo_url` is a folder that is copied as it is now."""
        self.context_paths: list[str] = []
        self._given: list[StrPath] = []
        """The copy of a pipe lasts as long as it is held here, and so serves the next sandbox too."""
        self.documents: dict[str, str] = {}
        """Each alias, and the host's path or the URL that it was loaded from. The sandbox follows a change."""
        self.volume_name, self.skills, self._encoding = volume_name, skills, encoding
        self._shared_roots = SHARED_ROOTS.get()
        self.runtime = DaytonaSandboxRuntime(provider=provider, timeout=timeout)
        self.timeout, self._spec, self._start_code = timeout, sandbox_spec, start_code
        self._lender = lender
        self.tells_when_ready = False
        """Whether events also say when files are sent and the sandbox is ready, for a reader that shows the wait."""
        self.pending = Pending()
        self._forget_sandbox()
        self._lock = threading.RLock()
        tell_of_forks(self)

    def _leave_to_parent(self) -> None:
        self._lock = threading.RLock()

    def _forget_sandbox(self) -> None:
        self._interpreter: DaytonaInterpreter | None = None
        self._lent: DaytonaInterpreter | None = None
        self._session: DaytonaSandboxSession | None = None
        self._checkout: _Checkout | None = None
        self._inputs: Inputs | None = None
        self._text_warnings = TextWarnings(self._encoding)
        self._stand_ins: dict[tuple[str, str], Path] = {}
        self._sent_documents: list[Path] = []
        self._synced: dict[str, str] | None = None
        self._places: dict[str, str] = {}
        self._removals: list[Callable[[], object]] = []

    def unstarted_copy(self) -> Self:
        """The same files, for a sandbox of its own."""
        twin = copy.copy(self)
        twin.roots, twin.context_paths, twin.documents = [*self.roots], [*self.context_paths], {**self.documents}
        twin.pending = Pending(self.pending.to_stored())
        twin._forget_sandbox()
        twin._lock = threading.RLock()
        tell_of_forks(twin)
        return twin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        self._given = []

    @property
    def is_started(self) -> bool:
        """Whether it has a sandbox now."""
        return self._session is not None

    @property
    def commit(self) -> str | None:
        """That of the repo, once it has been fetched."""
        return self._checkout.commit if self._checkout else None

    @property
    def tree(self) -> Path | None:
        """The user's folder that the working directory is a copy of."""
        return tree_at(self.repo_url) if self.repo_url and self.uncommitted else None

    @property
    def session(self) -> DaytonaSandboxSession:
        """The sandbox, which this starts if need be, with the documents up to date."""
        with self._lock:
            if not self._session:
                self._session = self._start()
            if self._synced != self.documents:
                self._sync(self._session)
            return self._session

    @property
    def interpreter(self) -> DaytonaInterpreter:
        """The one whose variables last from turn to turn."""
        with self._lock:
            factory = self.factory()
            self._interpreter = self._interpreter or factory()
            return self._interpreter

    def factory(self) -> InterpreterFactory[DaytonaInterpreter]:
        """Makes fresh interpreters in this sandbox."""
        session = self.session
        if lent := self._lent:
            kept = "timeout", "execute_timeout", "tools", "callbacks", "on_event"
            own = {name: getattr(lent, name) for name in kept}
            return lent.factory(session=session, checkpoints=lent._checkpoints, **own)
        return DaytonaInterpreter.factory(session=session, timeout=self.timeout, on_event=relay)

    def paths(self) -> list[str]:
        """In the sandbox, all that the user has given: the repo, the context and the documents."""
        session = self.session
        return [session.workspace_path] * bool(session.commit or session.working_tree) + self.beside_tree()

    def beside_tree(self) -> list[str]:
        """The context and the documents in the sandbox, without the path that leads to the working directory."""
        session = self.session
        return [path for path in session.context_paths if path != session.tree_path]

    def places(self) -> dict[str, str]:
        """Where in the sandbox each alias and each name of the context is."""
        with self._lock:
            _ = self.session
            return self._places

    def configure(
        self,
        repo_url: StrPath | None,
        repo_ref: str | None,
        context_paths: Sequence[StrPath],
        uncommitted: bool = False,
    ) -> None:
        """Use this repo and context from now on. If that fails, the earlier ones stay. It starts no sandbox."""
        check_workspace(repo_url, repo_ref, context_paths, uncommitted=uncommitted)
        context_paths = with_pipes_read(context_paths)
        name_roots(context_paths)
        url = os.fspath(repo_url) if repo_url else None
        url = absolute(url) if url and os.path.isdir(os.path.expanduser(url)) else url
        repo = url, repo_ref or None, uncommitted
        with self._lock, self._or_as_before(), self._telling_what_is_set_aside():
            self.context_paths, self._inputs = list(dict.fromkeys(map(absolute, context_paths))), None
            if self._session:
                self._sync(self._session)
            if repo != (self.repo_url, self.repo_ref, self.uncommitted):  # Last, as it cannot be undone.
                self._change_repo(*repo)
                self.repo_url, self.repo_ref, self.uncommitted = repo
                started = self._session.driver.spec if self._session and not self._lent else None
                if started and started.python != self.environment().spec.python:
                    warn_user("This project has another Python, so the sandbox starts anew.", "variables_gone")
                    self.release()
            self._given = [path for path in dict.fromkeys([*self._given, *context_paths]) if path in self.context_paths]

    def open(
        self,
        run: Run,
        repo_url: StrPath | None,
        repo_ref: str | None,
        paths: Sequence[StrPath],
        uncommitted: bool = False,
    ) -> list[str]:
        """Send these to a sandbox, within the run's time. Returns where they are there."""
        run.call(lambda: self.configure(repo_url, repo_ref, paths, uncommitted), grace=None)
        return run.call(self.paths, grace=None)

    def left_behind(self, url: str, ref: str | None) -> str:
        """What to tell the user if the checkout lacks edits of theirs."""
        return "" if ref else left_behind(url, self.pending.applied_to(repo_origin(url, ref)))

    def refresh_repo(self) -> None:
        """Fetch the repo again. Variables and unapplied edits stay."""
        with self._lock:
            self._change_repo(self.repo_url, self.repo_ref, self.uncommitted)

    def load(self, source: str, alias: str = "") -> str:
        """Put a file, folder or URL in the sandbox, in place of whatever had this alias. Returns the alias."""
        if not source.strip():
            raise ValueError("source must be a path or a URL.")
        alias = alias or sources.default_alias(source)
        with self._lock, self._or_as_before():
            source = self._checked(alias, source)
            self._stand_ins[alias, source] = sources.stand_in(source, alias, self._new_folder())
            self.documents, self._synced = self.documents | {alias: source}, None
            _ = self.session
        return alias

    def drop_missing_context(self) -> None:
        """Forget, with a warning, each context path or working tree that no longer exists."""
        if (tree := self.tree) and not tree.is_dir():
            self._change_repo(None, None, uncommitted=False)
            if self.repo_url not in self.context_paths:
                warn_user(f"{tree} has gone, and is no longer the working directory.", "source_gone")
            self.repo_url, self.uncommitted = None, False
        for path in [path for path in self.context_paths if not os.path.exists(path)]:
            self.context_paths = [other for other in self.context_paths if other != path]
            self._inputs = None
            warn_user(f"{path} has gone, and is no longer in the context.", "source_gone")

    def environment(self) -> ProjectEnvironment:
        """What a sandbox that started now would run the project in."""
        return project_environment(self._spec or SandboxSpec(), self.runtime.provider, self.repo_url, self.uncommitted)

    def release(self) -> None:
        """Delete the sandbox. What the user gave is sent again to the next one."""
        with self._lock:
            self.pending.detach()
            if self._interpreter:
                self._interpreter.shutdown()
            if self._lent:
                self._lent.shutdown()
            elif self._session:
                self._session.discard()
            for remove in self._removals:
                remove()
            self._forget_sandbox()

    @contextmanager
    def _or_as_before(self) -> Iterator[None]:
        before = self.context_paths, dict(self.documents), dict(self._stand_ins)
        try:
            yield
        except BaseException:
            self.context_paths, self.documents, self._stand_ins = before
            self._synced = self._inputs = None  # The next use of the sandbox puts it right.
            raise

    def _loaded(self) -> list[str]:
        """The origins that changes can have now."""
        paths: list[StrPath] = [*self.context_paths, *self.documents.values(), *filter(None, [self.tree])]
        repo = [repo_origin(self.repo_url, self.repo_ref)] if self.repo_url and not self.uncommitted else []
        return list(dict.fromkeys([*repo, *map(os.path.realpath, paths)]))

    @contextmanager
    def _telling_what_is_set_aside(self) -> Iterator[None]:
        before = self._loaded()
        yield
        now = self._loaded()
        if left := self.pending.of(origin for origin in before if origin not in now):
            self.pending.last = Changes()
            message = f"Unapplied edits are set aside until their files are loaded again ({left.summary()})."
            self.pending.warn(message, "edits_set_aside")

    def _start(self) -> DaytonaSandboxSession:
        if self.repo_url and not (self._checkout or self.uncommitted):
            self._checkout, self._inputs = self._fetch(self.repo_url, self.repo_ref), None
        if self._lender:
            return self._borrow(self._lender)
        inputs, provider = self._originals(), self.runtime.provider.name
        files = f" with {len(inputs):,} file{'s' * (len(inputs) != 1)}" if inputs else ""
        _tell(f"Starting a sandbox ({provider}){files}", code=self._start_code, commit=self.commit)
        spec = sized(self.environment().spec, self.runtime.provider, inputs.size)
        if self._encoding:
            spec = spec.model_copy(update={"env": spec.env | {ENCODING_VARIABLE: self._encoding}})
        session = self.runtime.create_session(spec, volume_name=self.volume_name)
        try:
            self._send_repo(session)
        except BaseException:
            self.pending.detach()
            session.discard()
            raise
        return session

    def _borrow(self, lender: Callable[[], Any]) -> DaytonaSandboxSession:
        _tell("Starting a sandbox", code=self._start_code, commit=self.commit)
        lent = lender()
        if not isinstance(lent, DaytonaInterpreter):
            lent.shutdown()
            raise ConfigurationError(f"Files need a DaytonaInterpreter, not a {type(lent).__name__}. RLM takes any.")
        self._lent, session = lent, lent.session
        if session.commit or session.working_tree or session.context_paths:
            raise ConfigurationError("Give the repo and the paths to ask, which checks citations, not to the factory.")
        self._send_repo(session)
        return session

    def _send_repo(self, session: DaytonaSandboxSession) -> None:
        self.pending.attach(session._edits)
        if self._checkout:
            session.adopt_checkout(*self._checkout)
        elif self.tree:
            session.adopt_tree(self.tree)

    def _fetch(self, url: str, ref: str | None) -> _Checkout:
        _tell("Fetching the repo", code="fetching")
        folder = self._new_folder()
        checkout = _Checkout(folder, check_out(url, ref, folder, self.timeout), checkout_source(folder, url, ref))
        self.pending.catch_up(repo_origin(url, ref), folder)
        if note := self.left_behind(url, ref):
            warn_user(note, "changes_left_out")
        return checkout

    def _change_repo(self, url: str | None, ref: str | None, uncommitted: bool) -> None:
        # A bad repo shows now, even with no sandbox yet.
        checkout = self._fetch(url, ref) if url and not uncommitted else None
        if session := self._session:
            if url and uncommitted:
                session.adopt_tree(tree_at(url))
            else:
                session.adopt_checkout(*checkout or (self._new_folder(), None, None))
            self._synced = None
        if self._checkout:
            remove_folder(self._checkout.folder)
        self._checkout, self._inputs = checkout, None

    def _originals(self) -> Inputs:
        with self._lock:
            if self._inputs is None:
                given: list[StrPath] = [*self.context_paths, *self._sent_documents]
                paths = [path for path in given if os.path.exists(path)]
                self._inputs = Inputs(
                    paths, self._checkout.folder if self._checkout else None, self._encoding, self.tree
                )
            return self._inputs

    def _sync(self, session: DaytonaSandboxSession) -> None:
        self.drop_missing_context()
        stand_ins = {}
        for alias, source in list(self.documents.items()):
            try:
                key = alias, self._checked(alias, source)
                if key not in self._stand_ins:
                    self._stand_ins[key] = sources.stand_in(key[1], alias, self._new_folder())
                stand_ins[alias] = self._stand_ins[key]
            except (OSError, ValueError) as error:
                del self.documents[alias]
                warn_user(f"The document {alias} could not be loaded again, and is left out. {error}", "source_gone")
        documents = list(stand_ins.values())
        if documents or self._sent_documents:
            self._sent_documents, self._inputs = documents, None
        if self.tells_when_ready and (self.context_paths or documents):
            _tell("Sending the files to the sandbox", code="sending_files")
        session.update_context([*self.context_paths, *documents])
        places, start = session.context_paths, f"{session.driver.greeting.root}/context/"
        self._places = {place.removeprefix(start): place for place in places}
        # Where two names clashed in the sandbox, those that the model was told of still hold.
        self._places |= zip([*self._context_names(), *stand_ins], places, strict=False)
        if session.working_tree:  # A project's package often has the project's name, and then the name means that.
            shadowed = {name for name, place in self._places.items() if place == session.tree_path}
            for name in shadowed & set(os.listdir(session.working_tree)):
                del self._places[name]
        self._synced = dict(self.documents)
        for warning in self._text_warnings.at_a_glance(self._originals().context_files()):
            warn_user(warning, "text_left_out")
        if self.tells_when_ready:
            _tell("The sandbox is ready", code="sandbox_ready")

    def _checked(self, alias: str, source: str) -> str:
        sources.check_alias(alias)
        if any(name.split("/")[0] == alias for name in self._context_names()):
            raise ValueError(f"{alias} is a name in the context. Use that, or load it under another alias.")
        return source if sources.is_url(source) else str(sources.permitted(source, [*self.roots, *self.context_paths]))

    def _context_names(self) -> list[str]:
        with suppress(SandboxError):
            return [name for _, name in name_roots(list(filter(os.path.exists, self.context_paths)))]
        return []

    def _new_folder(self) -> Path:
        folder, remove = temporary_folder(self, "fleet-rlm-")
        self._removals.append(remove)
        return folder


def _tell(text: str, **payload: Any) -> None:
    if run := current_run():
        run.emit("status", text, **payload)
