"""The service that owns the agents and their turns, for the WebSocket, the HTTP routes and MCP alike."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, TypeVar

from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runtime.agent.chat_agent import DaytonaWorkbenchChatAgent
from fleet_rlm.runtime.agent.state import AgentState, Mode
from fleet_rlm.server.access import Access
from fleet_rlm.server.auth import Identity
from fleet_rlm.server.config import MCPRuntimeConfig
from fleet_rlm.server.conversations.files import ConversationFiles
from fleet_rlm.server.conversations.live import LiveConversation
from fleet_rlm.server.conversations.live_turn import LiveTurn
from fleet_rlm.server.conversations.notices import Notices
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.storage.records import Artifact, Folder, SavedTurn, Summary, Upload
from fleet_rlm.server.storage.store import Store, running_elsewhere
from fleet_rlm.threads import in_thread
from fleet_rlm.workspace.changes import Changes

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.25
_EVENTS_A_ROUND = 4
"""Of the event loop, for all followers. Each send gives up the GIL, and a new request waits for the round to end."""


class Conversation(Summary):
    """All that the page needs to draw a conversation."""

    repo_url: str | None
    repo_ref: str | None
    repo_commit: str | None
    uploads: list[Folder | Upload]
    artifacts: list[Artifact]
    turns: list[SavedTurn]


class ConversationPage(Conversation):
    """With only some of its turns. `earlier_turns` is the number of those before them."""

    earlier_turns: int


class Conversations:
    """Each method raises `ApiError`. Another user's conversation is `not_found`, like one that does not exist."""

    def __init__(self, config: MCPRuntimeConfig, store: Store) -> None:
        self.store = store
        self.notices = Notices()
        self._config = config
        self._live: dict[tuple[Identity, str], LiveConversation] = {}
        self._work: dict[asyncio.Task[Any], LiveConversation] = {}
        self._private_urls: dict[str, str] = {}
        self._clean_ups: set[asyncio.Task[None]] = set()
        self._next_round = asyncio.Semaphore(_EVENTS_A_ROUND)
        self._chores = [asyncio.create_task(chore) for chore in (self._renew_leases(), self._release_idle())]

    @classmethod
    async def open(cls, config: MCPRuntimeConfig) -> Self:
        """Open the database, and bring its schema up to date."""
        url = config.database_url or f"sqlite:///{config.home / 'conversations.db'}"
        return cls(config, await in_thread(lambda: Store(url, config.lease_seconds), to_the_end=True))

    async def start_turn(
        self,
        user: Identity,
        content: str,
        session_id: str | None = None,
        *,
        mode: Mode | None = None,
        repo_url: str | None = None,
        repo_ref: str | None = None,
    ) -> LiveTurn:
        """The turn goes on whether or not anybody calls `follow`. With no `session_id` it starts a conversation."""
        self._check_room(user)
        is_new = session_id is None
        session_id = (await self.store.create(user)).id if session_id is None else session_id
        started: asyncio.Future[LiveTurn] = asyncio.get_running_loop().create_future()
        try:
            self._check_room(user)
            work: asyncio.Future[Any] = self._begin(
                user, session_id, lambda live: live.run_turn(content, mode, repo_url, repo_ref, started.set_result)
            )
            await asyncio.wait([started, work], return_when=asyncio.FIRST_COMPLETED)
            if not started.done():
                work.result()
        except Exception:
            if is_new:  # Nobody was told its id.
                with suppress(ApiError):
                    await self.delete(user, session_id, is_empty=True)
            raise
        self.notices.send(user, session_id)
        work.add_done_callback(lambda _: self.notices.send(user, session_id))
        return started.result()

    async def follow(self, user: Identity, session_id: str, turn_id: str, after: int = 0) -> AsyncIterator[StreamEvent]:
        """A turn's events after the one of this number, to its end, whichever process runs it."""
        while (events := await self._page(user, session_id, turn_id, after)) is not None:
            for event in events:
                async with self._next_round:
                    await asyncio.sleep(0)
                yield event
            if not events:
                await asyncio.sleep(_POLL_SECONDS)
            elif events[-1].is_terminal:
                return
            after += len(events)

    async def command(
        self, user: Identity, session_id: str, name: str, args: Mapping[str, Any]
    ) -> tuple[Any, list[str]]:
        """Call a tool. Gives its result and its warnings."""
        self._check_room(user)
        return await asyncio.shield(self._begin(user, session_id, lambda live: live.run_command(name, args)))

    async def cancel(self, user: Identity, session_id: str) -> None:
        """Stop the conversation's turn and commands."""
        if not (live := await self._working_on(user, session_id)):
            raise ApiError(409, "not_running", "Nothing is running in this conversation.")
        live.cancel()

    async def resolve_hitl(self, user: Identity, session_id: str, request_id: str, approved: bool, answer: str) -> None:
        """Answer the `hitl_request` event with this id."""
        live = await self._working_on(user, session_id)
        if not (live and live.agent and live.agent.resolve_hitl(request_id, approved, answer)):
            raise ApiError(409, "not_waiting", "No such question is waiting for an answer.")

    async def changes(self, user: Identity, session_id: str) -> Changes:
        """The unapplied edits of a conversation that has just had a turn in this process."""
        live = self._live.get((user, session_id))
        return await live.agent.achanges() if live and live.agent else Changes()

    async def between_turns(self, user: Identity, session_id: str, work: Callable[[DaytonaWorkbenchChatAgent], T]) -> T:
        """Call a blocking function with the conversation's agent, unless a turn or a command runs."""
        self._check_room(user)
        task = self._begin(user, session_id, lambda live: live.between_turns(work))
        task.add_done_callback(lambda _: self.notices.send(user, session_id))
        return await asyncio.shield(task)

    async def files(self, user: Identity, session_id: str) -> ConversationFiles:
        """The conversation's files, once it is known to be this user's."""
        await self.store.find(user, session_id)
        return ConversationFiles(Access(self._config, user), session_id)

    @asynccontextmanager
    async def changing_files(self, user: Identity, session_id: str) -> AsyncIterator[ConversationFiles]:
        """For adding or removing uploads, which the next turn or command gives to the agent."""
        files = await self.files(user, session_id)
        try:
            yield files
            self.notices.send(user, session_id)
        finally:
            try:
                await self.store.find(user, session_id)
            except ApiError as error:
                if error.status == 404:  # It was deleted meanwhile, and the upload may have made its folder again.
                    await in_thread(files.delete)
                    raise

    async def read(
        self, user: Identity, session_id: str, last: int | None = None, before: str | None = None
    ) -> Conversation:
        """The conversation as it is stored; or a page of it, with the `last` turns `before` the one of this id."""
        summary, manifest, turns, earlier = await self.store.read(user, session_id, last, before)
        state = AgentState.read(manifest.state) if manifest.state else None
        conversation = Conversation(
            **dict(summary),
            repo_url=state.repo_url if state else None,
            repo_ref=state.repo_ref if state else None,
            repo_commit=manifest.repo_commit if state and state.repo_url else None,
            uploads=await in_thread(ConversationFiles(Access(self._config, user), session_id).uploads),
            artifacts=manifest.artifacts,
            turns=turns,
        )
        return ConversationPage(**dict(conversation), earlier_turns=earlier) if last else conversation

    async def delete(self, user: Identity, session_id: str, *, is_empty: bool = False) -> None:
        """Stop what runs, and delete the conversation with its sandbox and files."""

        async def delete(live: LiveConversation) -> None:
            others = [task for task, its in self._work.items() if its is live and task is not asyncio.current_task()]
            await live.delete()
            self.notices.send(user, session_id, deleted=True)
            if others:
                await asyncio.wait(others)
            try:
                await live.close()
            finally:
                await in_thread(live.files.delete)
                if not is_empty:
                    await self.store.erase_deleted()
            self._drop(live)

        await asyncio.shield(self._begin(user, session_id, delete))

    async def aclose(self) -> None:
        """Save running turns as interrupted, give the sandboxes back, and close the database."""
        for live in self._live.values():
            live.stop(ApiError(503, "interrupted", "The server is stopping."))
        await asyncio.gather(*self._work, return_exceptions=True)
        for chore in self._chores:
            chore.cancel()
        for live in list(self._live.values()):
            self._drop(live)
        await asyncio.gather(*self._chores, *self._clean_ups, return_exceptions=True)
        await in_thread(self.store.close, to_the_end=True)

    def _check_room(self, user: Identity) -> None:
        mine = sum(live.access.identity == user for live in self._work.values())
        if mine >= self._config.max_turns_per_user or len(self._work) >= self._config.max_turns:
            raise ApiError(429, "too_many_turns", "Too many turns and commands are running. Wait for one to end.")

    def _begin(
        self, user: Identity, session_id: str, work: Callable[[LiveConversation], Coroutine[Any, Any, T]]
    ) -> asyncio.Task[T]:
        """On a task of its own, which no lost connection cancels. The store checks whose conversation it is."""
        key = user, session_id
        access = Access(self._config, user)
        live = self._live.get(key) or LiveConversation(self.store, access, session_id, self._private_urls)

        def ended(task: asyncio.Task[T]) -> None:
            del self._work[task]
            if not task.cancelled() and not isinstance(error := task.exception(), ApiError | None):
                logger.error("Work on a conversation failed", exc_info=error)
            if not live.agent and live not in self._work.values():
                self._drop(live)

        task = asyncio.create_task(work(live))
        self._live[key] = self._work[task] = live
        task.add_done_callback(ended)
        return task

    async def _working_on(self, user: Identity, session_id: str) -> LiveConversation | None:
        if (live := self._live.get((user, session_id))) and live.lease:
            return live
        token = await self.store.find(user, session_id)
        if (live := self._live.get((user, session_id))) and live.is_working:
            return live
        if token and not (live and live.token == token):
            raise running_elsewhere()
        return None

    async def _page(self, user: Identity, session_id: str, turn_id: str, after: int) -> list[StreamEvent] | None:
        if (live := self._live.get((user, session_id))) and live.turn and live.turn.id == turn_id:
            return await live.turn.events_after(after)
        return await self.store.events_after(user, session_id, turn_id, after)

    def _drop(self, live: LiveConversation) -> None:
        key = live.access.identity, live.id
        if self._live.get(key) is live:
            del self._live[key]
        self._clean_ups.add(task := asyncio.create_task(live.close()))
        task.add_done_callback(self._clean_ups.discard)

    async def _renew_leases(self) -> None:
        while True:
            await asyncio.sleep(self._config.lease_seconds / 4)
            held = {live.lease: live for live in self._work.values() if live.lease}
            with suppress(ApiError):
                for lease in await self.store.renew(held) if held else ():
                    if held[lease].lease == lease:
                        held[lease].cancel()

    async def _release_idle(self) -> None:
        while True:
            await asyncio.sleep(min(1, self._config.idle_seconds))
            idle = sorted(set(self._live.values()) - set(self._work.values()), key=lambda live: live.last_used)
            while idle and time.monotonic() - idle[0].last_used >= self._config.idle_seconds:
                self._drop(idle.pop(0))
            while idle and len(self._live) > self._config.max_open_conversations:
                held = Counter(user for user, _ in self._live)  # So that one user cannot push out the others.
                live = max(idle, key=lambda live: held[live.access.identity])
                idle.remove(live)
                self._drop(live)
