"""Every query. Each method is one transaction, on a thread of the store's own."""

import asyncio
import functools
import json
import logging
import re
import secrets
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import sqlalchemy as sa
from pydantic import ValidationError
from sqlalchemy.exc import SQLAlchemyError

from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.server.auth import Identity
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.storage.database import open_database
from fleet_rlm.server.storage.records import (
    Manifest,
    SavedTurn,
    Summary,
    damaged,
    in_utc,
    interruption,
    number_of,
    status_after,
)
from fleet_rlm.server.storage.tables import conversations, events, turns

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

PAGE_EVENTS = 100
_TITLE_CHARACTERS = 80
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

    def close(self) -> None:
        """Wait for the queries under way, and disconnect."""
        self.threads.shutdown()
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
    def summaries(self, db: sa.Connection, user: Identity, limit: int, offset: int) -> list[Summary]:
        """The user's conversations, the latest first."""
        query = sa.select(*_SUMMARY).where(conversations.c.owner == _owner(user))
        rows = db.execute(query.order_by(conversations.c.updated_at.desc()).limit(limit).offset(offset))
        return [Summary(**row) for row in rows.mappings()]

    @_transaction
    def find(self, db: sa.Connection, user: Identity, conversation_id: str) -> str | None:
        """Raises unless it is this user's. Gives the token of its lease, if one is in force."""
        return _in_force(_find(db, user, conversation_id))

    @_transaction
    def read(
        self, db: sa.Connection, user: Identity, conversation_id: str
    ) -> tuple[Summary, Manifest, list[SavedTurn]]:
        """All that is stored of a conversation."""
        row = _find(db, user, conversation_id, *_SUMMARY, conversations.c.manifest)
        saved = []
        for turn in _turns(db, conversation_id):
            found = _events(db, turn, 0, None)
            status = status_after(found[-1]) if found else "running"
            saved.append(SavedTurn(**{**turn._mapping, "status": status}, events=found))
        return Summary(**row._mapping), Manifest.read(row.manifest, row.revision), saved

    @_transaction
    def events_after(
        self, db: sa.Connection, user: Identity, conversation_id: str, turn_id: str, after: int
    ) -> list[StreamEvent] | None:
        """The next page, which is empty while the turn has nothing new. `None` if it has ended, and has no more."""
        _find(db, user, conversation_id)
        for turn in _turns(db, conversation_id, turns.c.id == turn_id) if _ID.fullmatch(turn_id) else ():
            return _events(db, turn, after, PAGE_EVENTS) or ([] if turn.is_running else None)
        raise ApiError(404, "not_found", "This conversation has no such turn.")

    @_transaction
    def delete(self, db: sa.Connection, user: Identity, conversation_id: str, own_token: str | None) -> None:
        """With its turns and events. Refused while another process has the lease."""
        _claim(db, user, conversation_id, own_token)
        db.execute(conversations.delete().where(conversations.c.id == conversation_id))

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
        """Add a running turn and replace the manifest. The first turn gives the conversation its title."""
        number = db.execute(sa.select(sa.func.count()).where(turns.c.conversation_id == lease.conversation_id)).one()[0]
        _touch(db, lease, manifest, **{} if number else {"title": " ".join(message.split())[:_TITLE_CHARACTERS]})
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
