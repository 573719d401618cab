"""One conversation in this process: its agent, its lease, and the turn that it is running."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import dspy
from typing_extensions import override

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.models import choose_models
from fleet_rlm.runs.run import Run
from fleet_rlm.runs.running import Running, T
from fleet_rlm.runtime.agent.chat_agent import DaytonaWorkbenchChatAgent
from fleet_rlm.runtime.agent.state import Mode
from fleet_rlm.server.access import Access
from fleet_rlm.server.conversations.files import ConversationFiles
from fleet_rlm.server.conversations.live_turn import LiveTurn
from fleet_rlm.server.errors import ApiError, as_api_error
from fleet_rlm.server.storage.records import Manifest, interruption
from fleet_rlm.server.storage.store import Lease, Store
from fleet_rlm.threads import in_thread
from fleet_rlm.workspace.repos import without_credentials

logger = logging.getLogger(__name__)

R = TypeVar("R")

_GATHER_SECONDS = 0.05
"""Between two saves of a turn, so that a streaming reply does not cost a commit a word."""
_RELEASED = "The earlier sandbox was given back, and its variables went with it. Your files and its edits are kept."


class _Agent(DaytonaWorkbenchChatAgent):
    """It calls `on_run` with each run, before that does anything else."""

    def __init__(self, on_run: Callable[[Run], None], **options: Any) -> None:
        super().__init__(**options)
        self._on_run = on_run
        self.workspace.tells_when_ready = True

    @override
    def _start(self, work: Callable[[Run], T], **options: Any) -> Running[T]:
        def announced(run: Run) -> T:
            self._on_run(run)
            return work(run)

        return super()._start(announced, **options)


class LiveConversation:
    """Its agent is made by the first turn or command, and lasts until `close`."""

    def __init__(self, store: Store, access: Access, conversation_id: str, private_urls: dict[str, str]) -> None:
        """`private_urls` has each conversation's repo with its password, which is never stored. It outlasts this."""
        self.id, self.access, self._private_urls = conversation_id, access, private_urls
        self.files = ConversationFiles(access, conversation_id)
        self.agent: _Agent | None = None
        self.lease: Lease | None = None
        """Held while a turn or a command runs."""
        self.turn: LiveTurn | None = None
        """The latest."""
        self.is_in_turn = False
        self.last_used = time.monotonic()
        self._store = store
        self._manifest = Manifest.empty()
        self.token: str | None = None
        self._holders = self._cancels = self._revision = 0
        self._stopped: ApiError | None = None
        self._lock = asyncio.Lock()

    @property
    def is_working(self) -> bool:
        """Whether a turn or a command has the lease, or is about to."""
        return self._holders > 0

    async def run_turn(
        self,
        content: str,
        mode: Mode | None,
        repo_url: str | None,
        repo_ref: str | None,
        on_start: Callable[[LiveTurn], None],
    ) -> None:
        """Run a turn to its end, and save it. `on_start` gets it as soon as it can be followed."""

        def start(agent: _Agent) -> Running[Any]:
            try:
                choose_models(agent.lm, agent.sub_lm)
            except ConfigurationError as error:
                raise ApiError(400, "not_configured", str(error)) from None
            url = agent.workspace.repo_url if repo_url is None else repo_url  # What is offered may have changed.
            url, paths = url and self.access.repo(self._with_login(url)), self.files.upload_paths()
            return agent.start_turn(content, mode=mode, repo_url=url, repo_ref=repo_ref, context_paths=paths)

        if self.is_in_turn:
            raise ApiError(409, "turn_running", "A turn of this conversation is running. Wait for it, or cancel it.")
        self.is_in_turn = True
        try:
            async with self._running(start, "invalid_request") as (lease, running):
                async with self._revised() as manifest:  # A server that is killed has kept the message.
                    await self._store.begin_turn(lease, running.id, content.encode(errors="replace").decode(), manifest)
                self.turn = turn = LiveTurn(self.id, running.id)
                on_start(turn)
                last = await self._record(lease, running, turn)
        finally:
            self.is_in_turn = False
        await turn.publish(last)  # Only now, so that whoever sees the end can start the next turn, in any process.

    async def run_command(self, name: str, args: Mapping[str, Any]) -> tuple[Any, list[str]]:
        """Its result, and its warnings."""

        def start(agent: _Agent) -> Running[Any]:
            if url := agent.workspace.repo_url:
                self.access.repo(url)  # It may no longer be offered.
            if (paths := self.files.upload_paths()) or agent.workspace.context_paths:
                agent.configure_workspace(context_paths=paths)
            return agent.start_command(name, args)

        async with self._running(start, "command_failed") as (lease, running):
            *events, last = await in_thread(lambda: list(running))
            await self._save(lease, running.id, [])
        if last.kind != "final":
            raise ApiError(400, "command_failed", last.text)
        return last.payload.get("result"), [event.text for event in events if event.kind == "warning"]

    async def between_turns(self, work: Callable[[DaytonaWorkbenchChatAgent], R]) -> R:
        """Call a blocking function with the agent while nothing else runs, and save the agent's state."""
        busy = ApiError(409, "turn_running", "The agent is still working. Wait for it, or stop it.")
        if self.is_working:
            raise busy
        async with self._leased() as lease:
            assert self.agent
            try:
                async with self._lock:  # A turn that comes now waits here.
                    if self._holders > 1:
                        raise busy
                    return await in_thread(partial(work, self.agent), to_the_end=True)
            finally:
                async with self._revised() as manifest:
                    await self._store.save(lease, [], manifest)

    def cancel(self) -> None:
        """Also what has been asked for and has not started yet."""
        self._cancels += 1
        if self.agent:
            self.agent.cancel()

    def stop(self, reason: ApiError) -> None:
        """Cancel what runs, and refuse what would start."""
        self._stopped = reason
        if self.agent:
            self.agent.why_cancelled = "The server stopped before this turn ended."
        self.cancel()

    async def delete(self) -> None:
        """Delete it from the store, and stop what runs."""
        async with self._lock:
            await self._store.delete(self.access.identity, self.id, self.token)
            self.stop(ApiError(404, "not_found", "The conversation was deleted."))
            self._private_urls.pop(self.id, None)

    async def close(self) -> None:
        """Give the sandbox back."""
        if self.agent:
            await self.agent.ashutdown()

    @asynccontextmanager
    async def _leased(self) -> AsyncIterator[Lease]:
        """A turn and the commands beside it share one lease."""
        self._holders += 1
        try:
            async with self._lock:
                if not (self._stopped or (self.lease and self.agent)):  # The holder before may have failed to make one.
                    self.lease, manifest = await self._store.acquire(self.access.identity, self.id, self.token)
                    self.token = self.lease.token
                    await in_thread(lambda: self._take_up(manifest), to_the_end=True)
                if self._stopped:
                    raise self._stopped
                assert self.lease
                lease = self.lease
            yield lease
        finally:
            async with self._lock:
                self._holders -= 1
                self.last_used = time.monotonic()
                if self.lease and not self._holders:
                    lease, self.lease = self.lease, None
                    with suppress(ApiError):  # It ends by itself.
                        await self._store.release(lease)

    def _take_up(self, manifest: Manifest) -> None:
        access = self.access
        own = {"roots": access.config.roots, "volume_name": access.volume_name, "skills": access.skills}
        with access.hiding_folders():
            self.agent = self.agent or _Agent(self._on_run, **own, **access.run_options())
        if manifest.state and manifest.revision != self._manifest.revision:  # It was saved by another.
            self.agent.import_state(manifest.state)
            if url := self.agent.workspace.repo_url:
                self.agent.workspace.repo_url = self._with_login(url)
        self._manifest = manifest

    def _note_login(self, url: str) -> None:
        if url != without_credentials(url) and not self._stopped:
            self._private_urls[self.id] = url
        else:
            self._private_urls.pop(self.id, None)

    def _with_login(self, url: str) -> str:
        """The store and the page know a repo only without its password."""
        known = self._private_urls.get(self.id, "")
        return known if without_credentials(known) == url else url

    def _on_run(self, run: Run) -> None:
        self.files.note_run(run.id)
        if self.agent and self._manifest.had_sandbox and not self.agent.workspace.is_started:
            run.emit("warning", _RELEASED, code="sandbox_released")

    @asynccontextmanager
    async def _running(
        self, start: Callable[[_Agent], Running[Any]], refusal: str
    ) -> AsyncIterator[tuple[Lease, Running[Any]]]:
        cancels = self._cancels
        async with self._leased() as lease:
            assert self.agent
            try:
                # DSPy would keep every user's prompts in two lists of the process.
                with dspy.context(disable_history=True, trace=None):
                    running = await in_thread(partial(start, self.agent))
            except ConfigurationError as error:
                raise ApiError(422, refusal, str(error)) from None
            async with running:
                if self._cancels != cancels:
                    running.cancel()
                yield lease, running

    async def _record(self, lease: Lease, running: Running[Any], turn: LiveTurn) -> list[StreamEvent]:
        """Save events and then publish them, as many at once as have come. Gives the last ones, unpublished."""
        arrived = asyncio.Queue[StreamEvent]()

        async def collect() -> None:
            async for event in running:
                arrived.put_nowait(event)

        collecting = asyncio.create_task(collect())
        unsaved: list[StreamEvent] = []
        while True:
            batch = [await arrived.get(), *(arrived.get_nowait() for _ in range(arrived.qsize()))]
            if (last := batch[-1]).is_terminal:
                break
            unsaved += batch
            with suppress(Exception):  # They are tried again with the next, and the turn's end tells of a failure.
                if any(event.payload.get("code") == "edited" for event in unsaved):
                    async with self._revised(had_sandbox=True) as manifest:
                        await self._store.save(lease, unsaved, manifest)
                else:
                    await self._store.save(lease, unsaved)
                unsaved = []
            await turn.publish(batch)
            await asyncio.sleep(_GATHER_SECONDS)
        await collecting
        if last.kind == "cancelled" and self._stopped and self._stopped.status == 404:
            return batch
        if last.kind == "cancelled" and self._stopped:
            batch[-1] = interruption(last.id, last.timestamp)
        try:
            await self._save(lease, running.id, unsaved + batch)
        except Exception as cause:  # Whatever it is, the turn needs an end, or its readers would wait for ever.
            if (error := as_api_error(cause)) is not cause:
                logger.exception("A turn could not be saved")
            payload = last.payload | {"code": "save_failed", "reply": last.text}
            batch[-1] = StreamEvent(
                kind="error", text=f"The turn could not be saved. {error}", payload=payload, id=last.id
            )
        return batch

    async def _save(self, lease: Lease, run_id: str, events: Sequence[StreamEvent]) -> None:
        assert self.agent
        async with self._revised(had_sandbox=self.agent.workspace.is_started) as manifest:
            manifest.artifacts = manifest.artifacts + await in_thread(lambda: self.files.artifacts(run_id))
            await self._store.save(lease, events, manifest)

    @asynccontextmanager
    async def _revised(self, **fields: Any) -> AsyncIterator[Manifest]:
        """The next manifest, with the agent's state as it is now, for the block to store."""
        assert self.agent
        async with self._lock:
            # None is tried twice: a commit can succeed and its answer be lost.
            self._revision = max(self._revision, self._manifest.revision) + 1
            fields |= {"revision": self._revision, "state": self.agent.export_state()}
            fields["repo_commit"] = self.agent.workspace.commit or self._manifest.repo_commit
            self._note_login(self.agent.workspace.repo_url or "")
            manifest = self._manifest.model_copy(update=fields)
            yield manifest
            self._manifest = manifest
