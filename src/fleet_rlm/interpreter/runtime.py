"""Choosing a provider, and making sandboxes on it."""

import sys
import threading
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING

from fleet_rlm.config.providers import asked_provider
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.interpreter.arguments import check_type, check_workspace
from fleet_rlm.interpreter.project_environment import project_environment
from fleet_rlm.interpreter.session import DaytonaSandboxSession, finish_deletions
from fleet_rlm.providers.automatic import provider_name
from fleet_rlm.providers.registry import PROVIDERS, is_provider_name, provider_choices, provider_class
from fleet_rlm.sandbox.connection import Connection
from fleet_rlm.sandbox.driver import Driver
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.greeting import Greeter
from fleet_rlm.sandbox.handles import Handle
from fleet_rlm.sandbox.phases import Phases
from fleet_rlm.sandbox.provider import (
    Provider,
    SandboxInfo,
    SandboxRequest,
    Volumes,
    attaching,
    with_snapshots,
    with_volumes,
)
from fleet_rlm.sandbox.spec import Limits, SandboxSpec
from fleet_rlm.threads import async_twin
from fleet_rlm.workspace.pipes import with_pipes_read
from fleet_rlm.workspace.selection import name_roots
from fleet_rlm.workspace.trees import tree_at
from fleet_rlm.workspace.unpacking import unpack_archives

if TYPE_CHECKING:
    from fleet_rlm.interpreter.projects import Project

_NOTICES = {
    "offline": "fleet-rlm: DAYTONA_API_KEY is not set, so code runs in an offline sandbox on this machine.",
    "docker": "fleet-rlm: DAYTONA_API_KEY is not set and this machine cannot confine code, so it runs in Docker.",
}
_announced = threading.Lock()


class DaytonaSandboxRuntime:
    """Makes, resumes and lists the sandboxes of one provider. SDK clients are shared, and close when unused."""

    def __init__(
        self, *, provider: str | Provider = "auto", timeout: float = 900, allow_unconfined: bool = False
    ) -> None:
        self._choice = provider
        self._timeout = timeout
        self._allow_unconfined = allow_unconfined
        self._provider: Provider | None = None

    @property
    def provider(self) -> Provider:
        """The provider, which is chosen at first use."""
        self._provider = self._provider or choose_provider(self._choice, allow_unconfined=self._allow_unconfined)
        return self._provider

    def create_session(
        self,
        sandbox_spec: SandboxSpec | None = None,
        *,
        repo_url: StrPath | None = None,
        repo_ref: str | None = None,
        uncommitted: bool = False,
        context_paths: Sequence[StrPath] = (),
        volume_name: str | None = None,
        limits: Limits | None = None,
        phases: Phases | None = None,
    ) -> DaytonaSandboxSession:
        """A new sandbox with its workspace ready. If any step fails, the sandbox is deleted."""
        check_type("sandbox_spec", sandbox_spec, SandboxSpec, "a SandboxSpec")
        check_type("limits", limits, Limits, "a Limits")
        phases, limits, spec = phases or Phases(), limits or Limits(), sandbox_spec or SandboxSpec()
        with phases("config"):
            provider = self.provider
            check_workspace(repo_url, repo_ref, context_paths, volume_name, uncommitted)
            if volume_name:
                with_volumes(provider)
            if spec.snapshot:
                with_snapshots(provider)
            spec = project_environment(spec, provider, repo_url, uncommitted).spec
            context_paths = with_pipes_read(context_paths)
            _held = unpack_archives(name_roots(context_paths))  # A mistyped path or a bomb should cost no sandbox.
        projects: list[Project] = []
        if spec.packages:
            from fleet_rlm.interpreter.packages import prepare  # slow to import

            with phases("packages"):
                spec, projects = prepare(spec, provider, self._session_on)
        deadline = monotonic() + self._timeout
        with phases("sandbox_create"):
            connection = Connection(limits)
            greeter = Greeter(connection)
            sandbox = provider.create(
                SandboxRequest(spec, connection, self._timeout, limits.outage_seconds, volume_name, greeter.take_hello)
            )
            driver = Driver(sandbox, connection, self._timeout)
            driver.spec = spec if spec.python else sandbox_spec or spec
            session = DaytonaSandboxSession(provider.name, sandbox, driver, phases)
        try:
            with phases("driver_start"):
                driver.greeting = greeter.greet(deadline)
                if volume_name:
                    session.prepare_volume()
            for project in projects:
                with phases("packages"):
                    project.install_in(session)
            if repo_url:
                with phases("repo_clone"):
                    if uncommitted:
                        session.adopt_tree(tree_at(repo_url))
                    else:
                        session.check_out(repo_url, repo_ref)
            if context_paths or uncommitted:
                with phases("context_upload"):
                    session.update_context(context_paths)
        except BaseException:
            with phases("cleanup"):
                session.discard()
            raise
        return session

    def _session_on(self, provider: Provider, spec: SandboxSpec) -> DaytonaSandboxSession:
        return DaytonaSandboxRuntime(provider=provider, timeout=self._timeout).create_session(spec)

    def resume_session(self, handle: str) -> DaytonaSandboxSession:
        """Take over a detached sandbox, from any process that has the key. `SandboxLost` if it has expired."""
        known = Handle.parse(handle)
        is_ours = isinstance(self._choice, Provider) and self._choice.name == known.provider
        limits, provider = Limits(**known.limits), choose_provider(self._choice if is_ours else known.provider)
        connection = Connection(limits)
        sandbox = attaching(provider).attach(
            known.address, connection, timeout=self._timeout, outage_seconds=limits.outage_seconds
        )
        driver = Driver(sandbox, connection, self._timeout)
        session = DaytonaSandboxSession(provider.name, sandbox, driver, Phases())
        session.recall(known)
        try:
            driver.greeting = Greeter(connection).greet(monotonic() + self._timeout)
        except BaseException:
            session.abandon()
            raise
        return session

    def list_sandboxes(self) -> list[SandboxInfo]:
        """The provider's sandboxes that fleet-rlm made, in any process."""
        finish_deletions()
        return self.provider.list_sandboxes()

    def list_volumes(self) -> list[str]:
        """The names of the provider's volumes, sorted."""
        return sorted(with_volumes(self.provider).list_volumes())

    def delete_volume(self, name: str) -> None:
        """Destroy a volume and its files. Raises `SandboxError` if there is none of that name."""
        check_workspace(volume_name=name)
        with_volumes(self.provider).delete_volume(name)

    acreate_session = async_twin(create_session)
    aresume_session = async_twin(resume_session, to_the_end=True)
    alist_sandboxes = async_twin(list_sandboxes)
    alist_volumes = async_twin(list_volumes)
    adelete_volume = async_twin(delete_volume)


def check_provider(provider: object) -> None:
    """Refuse what is neither a provider's name nor a `Provider` that has one."""
    if isinstance(provider, Provider):
        if not isinstance(getattr(provider, "name", None), str):
            raise ConfigurationError(f"The provider {type(provider).__name__} needs a `name`.")
    elif not is_provider_name(provider):
        names = ", ".join(provider_choices())
        raise ConfigurationError(f"provider must be one of {names}, or an instance of Provider, not {provider!r}.")


def _provider_class(name: str) -> type[Provider]:
    try:
        kind = provider_class(name)
    except Exception as error:
        if name in PROVIDERS:
            raise
        raise ConfigurationError(f"The provider {name} could not be loaded: {error!r}") from error
    if not (isinstance(kind, type) and issubclass(kind, Provider) and getattr(kind, "name", None) == name):
        raise ConfigurationError(f"The entry point {name} must be a subclass of Provider whose `name` is {name!r}.")
    return kind


def has_volumes(provider: str | Provider) -> bool:
    """Whether a default volume can be asked of it. The built-in ones have volumes, and are not loaded to say so."""
    if isinstance(provider, Provider):
        return isinstance(provider, Volumes)
    name = asked_provider(provider)
    return name == "auto" or name in PROVIDERS or issubclass(_provider_class(name), Volumes)


def choose_provider(name: str | Provider | None = None, *, allow_unconfined: bool = False) -> Provider:
    """The provider of that name; for `auto` or none, the one that the settings select."""
    if not isinstance(name, str | None):
        check_provider(name)
        return name
    asked = asked_provider(name)
    chosen = provider_name(asked, allow_unconfined=allow_unconfined)
    provider = _provider_class(chosen).from_settings(allow_unconfined=allow_unconfined)
    if asked == "auto" and chosen in _NOTICES and _announced.acquire(blocking=False):
        print(_NOTICES[chosen], file=sys.stderr)
    return provider
