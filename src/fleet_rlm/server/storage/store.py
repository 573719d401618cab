"""Every query. Each transaction runs on a thread of the store's own."""

import asyncio
import functools
import json
import logging
import re
import secrets
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import sqlalchemy as sa
from pydantic import ValidationError
from sqlalchemy.exc import SQLAlchemyError

from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.server.auth import Identity
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.storage.database import open_database
from fleet_rlm.server.storage.erasing import Eraser
from fleet_rlm.server.storage.records import (
    Manifest,
    Match,
    SavedTurn,
    Summary,
    damaged,
    in_utc,
    interruption,
    number_of,
    status_after,
)
from fleet_rlm.server.storage.search import matches
from fleet_rlm.server.storage.tables import conversations, events, turns
from fleet_rlm.threads import in_thread

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

PAGE_EVENTS = 100
_TITLE_CHARACTERS = 80
_SEARCHED_AT_ONCE = 50
"""Conversations, so that a search does not keep other queries waiting."""
_ID = re.compile(r"[0-9a-f-]{1,64}")
_SUMMARY = [conversations.c[name] for name in Summary.model_fields]


class Lease(NamedTuple):
    """One process's right to write a conversation."""

    conversation_id: str
    token: str


def _transaction(
    method: Callable[Concatenate["Store", sa.Connection, P], T],
) -> Callable[Concatenate["Store", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(store: "Store", /, *args: P.args, **kwargs: P.kwargs) -> T:
        def run() -> T:
            try:
                with store.engine.begin() as db:
                    return method(store, db, *args, **kwargs)
            except SQLAlchemyError as error:
                logger.error("The database failed: %s", error)
                raise ApiError(503, "storage_unavailable", "The database cannot be used just now.") from error
            except (ValidationError, json.JSONDecodeError) as error:
                raise damaged("One of its records is damaged.") from error

        return await asyncio.get_running_loop().run_in_executor(store.threads, run)

    return call


class Store:
    """Its queries are awaited without `db`, and raise `ApiError`."""

    def __init__(self, url: str, lease_seconds: float) -> None:
        self.engine = open_database(url)
        # SQLite has one writer, and its waiters poll: a queue is quicker and fair.
        self.threads = ThreadPoolExecutor(1 if self.engine.name == "sqlite" else 5, "fleet-rlm-store")
        self._lease_seconds = lease_seconds
        self._eraser = Eraser(str(self.engine.url.database)) if self.engine.name == "sqlite" else None

    def close(self) -> None:
        """Wait for the queries under way, and disconnect."""
        self.threads.shutdown()
        if self._eraser:
            self._eraser.close()
        self.engine.dispose()

    @_transaction
    def ping(self, db: sa.Connection) -> None:
        """Raises unless the database answers."""
        db.execute(sa.select(conversations.c.id).limit(1)).all()

    @_transaction
    def create(self, db: sa.Connection, user: Identity) -> Summary:
        """A new, empty conversation."""
        now = datetime.now(UTC)
        summary = Summary(id=secrets.token_hex(16), title="", created_at=now, updated_at=now)
        rest = {"owner": _owner(user), "revision": 0, "manifest": Manifest.empty().model_dump_json(), "lease_ends": 0}
        db.execute(conversations.insert(), summary.model_dump() | rest)
        return summary

    @_transaction
    def summaries(self, db: sa.Connection, user: Identity, limit: int | None, offset: int) -> list[Summary]:
        """The user's conversations, the latest first."""
        query = sa.select(*_SUMMARY).where(conversations.c.owner == _owner(user))
        rows = db.execute(query.order_by(conversations.c.updated_at.desc()).limit(limit).offset(offset))
        return [Summary(**row) for row in rows.mappings()]

    async def search(self, user: Identity, query: str, limit: int, offset: int) -> list[Match]:
        """The user's conversations that have each word in their title, a message or a reply, the latest first."""
        summaries, found = await self.summaries(user, None, 0), list[Match]()
        while summaries and len(found) < offset + limit:
            some, summaries = summaries[:_SEARCHED_AT_ONCE], summaries[_SEARCHED_AT_ONCE:]
            texts = await self._texts([summary.id for summary in some])
            found += await in_thread(functools.partial(matches, query, some, texts))
        return found[offset : offset + limit]

    @_transaction
    def _texts(self, db: sa.Connection, ids: Sequence[str]) -> dict[str, list[str]]:
        """The messages and replies of each conversation. A reply is its turn's last event."""
        last = sa.select(events.c.body).where(events.c.turn_id == turns.c.id, turns.c.status == "done")
        reply = last.order_by(events.c.number.desc()).limit(1).scalar_subquery()
        query = sa.select(turns.c.conversation_id, turns.c.message, reply).where(turns.c.conversation_id.in_(ids))
        texts: dict[str, list[str]] = {conversation_id: [] for conversation_id in ids}
        for conversation_id, message, body in db.execute(query.order_by(turns.c.number)):
            texts[conversation_id].append(message)
            with suppress(ValidationError):  # One damaged conversation must not hide the others.
                texts[conversation_id] += [StreamEvent.model_validate_json(body).text] if body else []
        return texts

    @_transaction
    def rename(self, db: sa.Connection, user: Identity, conversation_id: str, title: str) -> Summary:
        """It needs no lease, and the conversation keeps its place in the list."""
        row = _find(db, user, conversation_id, *_SUMMARY, lock=True)
        db.execute(conversations.update().where(conversations.c.id == conversation_id).values(title=title))
        return Summary(**{**row._mapping, "title": title})

    @_transaction
    def find(self, db: sa.Connection, user: Identity, conversation_id: str) -> str | None:
        """Raises unless it is this user's. Gives the token of its lease, if one is in force."""
        return _in_force(_find(db, user, conversation_id))

    @_transaction
    def read(
        self,
        db: sa.Connection,
        user: Identity,
        conversation_id: str,
        last: int | None = None,
        before: str | None = None,
    ) -> tuple[Summary, Manifest, list[SavedTurn], int]:
        """A conversation with its `last` turns `before` the one of this id, and the number of turns before those."""
        row = _find(db, user, conversation_id, *_SUMMARY, conversations.c.manifest)
        ids = db.scalars(
            sa.select(turns.c.id).where(turns.c.conversation_id == conversation_id).order_by(turns.c.number)
        ).all()
        if before is not None and before not in ids:
            raise _no_such_turn()
        end = len(ids) if before is None else ids.index(before)
        earlier = max(0, end - last) if last else 0
        saved = []
        for turn in _turns(db, conversation_id, turns.c.number.between(earlier + 1, end)):
            found = _events(db, turn, 0, None)
            status = status_after(found[-1]) if found else "running"
            saved.append(SavedTurn(**{**turn._mapping, "status": status}, events=found))
        return Summary(**row._mapping), Manifest.read(row.manifest, row.revision), saved, earlier

    @_transaction
    def manifest(self, db: sa.Connection, user: Identity, conversation_id: str) -> Manifest:
        """As it was last saved."""
        row = _find(db, user, conversation_id, conversations.c.manifest)
        return Manifest.read(row.manifest, row.revision)

    @_transaction
    def events_after(
        self, db: sa.Connection, user: Identity, conversation_id: str, turn_id: str, after: int
    ) -> list[StreamEvent] | None:
        """The next page, which is empty while the turn has nothing new. `None` if it has ended, and has no more."""
        _find(db, user, conversation_id)
        for turn in _turns(db, conversation_id, turns.c.id == turn_id) if _ID.fullmatch(turn_id) else ():
            return _events(db, turn, after, PAGE_EVENTS) or ([] if turn.is_running else None)
        raise _no_such_turn()

    @_transaction
    def delete(self, db: sa.Connection, user: Identity, conversation_id: str, own_token: str | None) -> None:
        """With its turns and events. Refused while another process has the lease."""
        _claim(db, user, conversation_id, own_token)
        db.execute(conversations.delete().where(conversations.c.id == conversation_id))

    async def erase_deleted(self) -> None:
        """Leave nothing of deleted conversations in SQLite's files. PostgreSQL's are out of reach."""
        if self._eraser:
            await asyncio.get_running_loop().run_in_executor(self.threads, self._eraser.erase)

    @_transaction
    def acquire(
        self, db: sa.Connection, user: Identity, conversation_id: str, own_token: str | None
    ) -> tuple[Lease, Manifest]:
        """`own_token` is the caller's last, which it may have failed to release."""
        row = _claim(db, user, conversation_id, own_token)
        lease = Lease(conversation_id, secrets.token_hex(16))
        taken = {"lease": lease.token, "lease_ends": time.time() + self._lease_seconds}
        db.execute(conversations.update().where(conversations.c.id == conversation_id), taken)
        return lease, Manifest.read(row.manifest, row.revision)

    @_transaction
    def renew(self, db: sa.Connection, leases: Collection[Lease]) -> set[Lease]:
        """Gives those that are lost."""
        key = conversations.c.id, conversations.c.lease
        update = conversations.update().where(
            key[0].in_([lease.conversation_id for lease in leases]), key[1].in_([lease.token for lease in leases])
        )
        kept = db.execute(update.values(lease_ends=time.time() + self._lease_seconds).returning(*key))
        return set(leases) - {Lease(*row) for row in kept}

    @_transaction
    def release(self, db: sa.Connection, lease: Lease) -> None:
        """Let another process take the conversation at once."""
        db.execute(conversations.update().where(_held_by(lease)).values(lease=None))

    @_transaction
    def begin_turn(self, db: sa.Connection, lease: Lease, turn_id: str, message: str, manifest: Manifest) -> None:
        """Add a running turn and replace the manifest. A conversation with no title gets one."""
        number = db.execute(sa.select(sa.func.count()).where(turns.c.conversation_id == lease.conversation_id)).one()[0]
        title = db.scalar(sa.select(conversations.c.title).where(_held_by(lease)).with_for_update())
        _touch(db, lease, manifest, title=title or " ".join(message.split())[:_TITLE_CHARACTERS])
        row = {"id": turn_id, "conversation_id": lease.conversation_id, "number": number + 1, "message": message}
        db.execute(turns.insert(), row | {"status": "running", "lease": lease.token, "created_at": datetime.now(UTC)})

    @_transaction
    def save(
        self, db: sa.Connection, lease: Lease, new: Sequence[StreamEvent], manifest: Manifest | None = None
    ) -> None:
        """Add a turn's next events and replace the manifest, all or nothing."""
        _touch(db, lease, manifest)
        if new:
            turn_id = new[0].id.rpartition(".")[0]
            # A commit can succeed and its answer be lost, so the same events may come again.
            db.execute(events.delete().where(events.c.turn_id == turn_id, events.c.number >= number_of(new[0])))
            rows = [{"turn_id": turn_id, "number": number_of(event), "body": event.model_dump_json()} for event in new]
            db.execute(events.insert(), rows)
            if new[-1].is_terminal:
                db.execute(turns.update().where(turns.c.id == turn_id).values(status=status_after(new[-1])))


def running_elsewhere() -> ApiError:
    """The error for a conversation whose lease another process has."""
    message = "Another server process is working on this conversation. If it has died, try again shortly."
    return ApiError(409, "running_elsewhere", message)


def _no_such_turn() -> ApiError:
    return ApiError(404, "not_found", "This conversation has no such turn.")


def _owner(user: Identity) -> str:
    return json.dumps([user.tenant, user.user])


def _find(
    db: sa.Connection, user: Identity, conversation_id: str, *more: sa.Column[Any], lock: bool = False
) -> sa.Row[Any]:
    c = conversations.c
    query = sa.select(c.revision, c.lease, c.lease_ends, *more).where(c.id == conversation_id, c.owner == _owner(user))
    if _ID.fullmatch(conversation_id) and (row := db.execute(query.with_for_update() if lock else query).first()):
        return row
    raise ApiError(404, "not_found", "You have no such conversation.")


def _in_force(row: sa.Row[Any]) -> str | None:
    return row.lease if row.lease_ends > time.time() else None


def _claim(db: sa.Connection, user: Identity, conversation_id: str, own_token: str | None) -> sa.Row[Any]:
    row = _find(db, user, conversation_id, conversations.c.manifest, lock=True)
    if _in_force(row) not in (None, own_token):
        raise running_elsewhere()
    return row


def _held_by(lease: Lease) -> sa.ColumnElement[bool]:
    return (conversations.c.id == lease.conversation_id) & (conversations.c.lease == lease.token)


def _touch(db: sa.Connection, lease: Lease, manifest: Manifest | None, **values: Any) -> None:
    """Every write starts here, so that a process which has lost its lease writes nothing."""
    update = conversations.update().where(_held_by(lease))
    if manifest:
        update = update.where(conversations.c.revision < manifest.revision)
        values |= {"revision": manifest.revision, "manifest": json.dumps(manifest.model_dump())}
    if not db.execute(update.values(updated_at=datetime.now(UTC), **values)).rowcount:
        raise ApiError(409, "save_failed", "The conversation was changed or deleted in the meantime.")


def _turns(db: sa.Connection, conversation_id: str, *conditions: sa.ColumnElement[bool]) -> Sequence[sa.Row[Any]]:
    leased = (turns.c.lease == conversations.c.lease) & (conversations.c.lease_ends > time.time())
    query = sa.select(turns, ((turns.c.status == "running") & leased).label("is_running")).join(conversations)
    return db.execute(query.where(conversations.c.id == conversation_id, *conditions).order_by(turns.c.number)).all()


def _events(db: sa.Connection, turn: sa.Row[Any], after: int, limit: int | None) -> list[StreamEvent]:
    """With the last event that a turn which was cut short could not write."""
    query = sa.select(events.c.body).where(events.c.turn_id == turn.id, events.c.number > after)
    found = list(map(StreamEvent.model_validate_json, db.scalars(query.order_by(events.c.number).limit(limit))))
    ended = bool(found) and found[-1].is_terminal
    if any(event.id != f"{turn.id}.{number}" for number, event in enumerate(found, after + 1)):
        raise damaged("Events of a turn are missing.")
    if turn.is_running or ended or len(found) == limit:
        return found
    if turn.status != "running":
        if found or not after:
            raise damaged("The end of a turn is missing.")
        return found
    body = db.scalar(
        sa.select(events.c.body).where(events.c.turn_id == turn.id).order_by(events.c.number.desc()).limit(1)
    )
    last = StreamEvent.model_validate_json(body) if body else None
    saved, timestamp = (number_of(last), last.timestamp) if last else (0, in_utc(turn.created_at))
    return [] if after == saved + 1 else [*found, interruption(f"{turn.id}.{max(after, saved) + 1}", timestamp)]
