"""Recording what a run's models and tools answer, and giving the same answers when its cells are run again.

Nothing is known by when it arrived. A plan is known by its RLM and its number, whatever the cells before it printed. A
call is known by its RLM, its arguments and how many equal calls that RLM made before, and a child by its call and its
position there. `trail.py` has the steps; this has the calls.
"""

import builtins
import hashlib
import json
import os
import secrets
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import dspy
from dspy import CodeInterpreterError

from fleet_rlm.driver.cells import clip
from fleet_rlm.driver.values import Packed, TransferError, pack
from fleet_rlm.runs.base import BaseRun
from fleet_rlm.runs.dspy_private import BRIDGE_TOOLS, serde
from fleet_rlm.runs.record import MAX_BYTES, Record
from fleet_rlm.runs.redaction import MASK
from fleet_rlm.sandbox.archives import everything_in
from fleet_rlm.sandbox.file import File, HostPath
from fleet_rlm.sandbox.tools import builtin_name
from fleet_rlm.threads import assigned

T = TypeVar("T")
Row = dict[str, Any]

_ROOT = "<the sandbox's root>"
_MAX_DEPTH = 600
_QUERIES, _CHILDREN = ("llm_query", "llm_query_batched"), "_sub_rlm"
_ORDER_SECONDS = 3
"""How long a new call waits for the other threads of a replayed cell to make the calls that they made before."""


class NotRecorded(CodeInterpreterError):
    """A replayed cell has asked for something else."""


class Replay:
    """A record, as one attempt reads and extends it."""

    def __init__(self, run: BaseRun, record: Record, inputs: str) -> None:
        self.run, self.record, self.inputs = run, record, digest([inputs])
        self.root, self.is_sealed = "", False
        self.rows = {(row.get("kind"), row.get("at")): row for row in record.rows}
        self.replies: defaultdict[str, deque[Row]] = defaultdict(deque)
        for row in record.of_kind("reply"):
            self.replies[row["at"]].append(row)
        self.changed = threading.Condition()

    def enter(self, root: str, fingerprint: str, *, is_sealed: bool) -> None:
        """Take note of this attempt's sandbox. If it is sealed, what cells do ends with it."""
        self.root, self.inputs, self.is_sealed = root, digest([self.inputs, fingerprint]), is_sealed

    def write(self, kind: str, at: str, **fields: Any) -> None:
        """Add a row, with no key in it. One that had a key says so, as it cannot be given back as it was."""
        text = self.portable(json.dumps(fields))
        masked = self.without_keys(text)
        if masked != text and fields.get("is_final"):  # A masked answer would be a wrong one.
            return
        self.record.add({"kind": kind, "at": at, **json.loads(masked), **({"masked": True} if masked != text else {})})

    def without_keys(self, text: str) -> str:
        """For JSON, which may hold JSON."""
        for secret in self.run.events.redactor.secrets:
            once = json.dumps(secret)[1:-1]
            text = text.replace(json.dumps(once)[1:-1], MASK).replace(once, MASK)
        return text

    def portable(self, text: str) -> str:
        """Each sandbox has a root of its own."""
        return text.replace(self.root, _ROOT) if self.root else text

    def local(self, text: str) -> str:
        """The reverse of `portable`."""
        return text.replace(_ROOT, self.root)

    def value_of(self, row: Row) -> Any:
        """What `stored` was given."""
        value = Packed.from_line(self.local(row["value"])).unpack(_MAX_DEPTH)
        return _with_files(value, row["files"]) if row.get("files") else value


@dataclass
class Place:
    """Where in a recorded run some code is: in an RLM, a step or a call."""

    replay: Replay
    name: str
    owner: str
    """The name of its RLM."""
    calls: Counter[str] = field(default_factory=Counter)
    """Those that its RLM has made."""
    cell: "ReplayedCell | None" = None
    is_closed: bool = False
    """Its outcome is known, so nothing new may be asked for."""
    is_in_tool: bool = False
    """In a tool of the user's, whose own cells, if it runs any, are its own affair."""
    outer: "Place | None" = None
    fell_short: bool = False
    """A model call in it failed or was refused, so a resumed run could do better."""

    def inner(self, **changes: Any) -> "Place":
        """A place within this one."""
        return replace(self, outer=self, fell_short=False, **changes)

    def refuse(self) -> NotRecorded:
        """The error for a call that the record has no answer to."""
        if self.cell:
            self.cell.has_diverged = True
        return NotRecorded("This was not asked for when the cell first ran.")


@dataclass
class ReplayedCell:
    """A cell that has run before."""

    awaited: set[str]
    """The calls of the user's tools that it made then, and has yet to make now."""
    has_diverged: bool = False


_here: ContextVar[Place | None] = ContextVar("place", default=None)


def place_in(run: object) -> Place | None:
    """The current place, if this run is recorded."""
    place = _here.get()
    return place if place and place.replay.run is run else None


def at(place: Place | None) -> AbstractContextManager[None]:
    """Make it the place of the block."""
    return assigned(_here, place)


@contextmanager
def noting_failure(place: Place | None) -> Iterator[None]:
    """If the block fails, this place and those around it have fallen short."""
    try:
        yield
    except Exception:
        while place:
            place.fell_short, place = True, place.outer
        raise


@contextmanager
def as_child(run: BaseRun, position: int) -> Iterator[None]:
    """The block runs this child of the current call."""
    outer = place_in(run)
    with at(outer and outer.inner(name=f"{outer.name}/{position}")), noting_failure(outer):
        yield


def digest(parts: Iterable[str]) -> str:
    """A short name for these texts."""
    return hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()[:24]


def stored(value: object) -> Row:
    """A row's field for a value, as the sandbox would get it. There is none if it cannot be stored."""
    files = {}

    def note(item: object) -> str | None:
        if type(item) is not HostPath:
            return None
        files[name := secrets.token_hex()] = [str(item), file_stamp(item)]  # No text of a sandbox's can pass for it.
        return name

    try:
        return {"value": pack(value, MAX_BYTES, _MAX_DEPTH, note).to_line()} | ({"files": files} if files else {})
    except TransferError:
        return {}


def file_stamp(path: os.PathLike[str] | str) -> str:
    """It changes when the file, or one in the folder, is written or goes."""
    try:
        top = Path(path).resolve()
        files = sorted(each for each, _ in everything_in(top)) if top.is_dir() else [top]
        return digest(f"{each} {(status := each.lstat()).st_size} {status.st_mtime_ns}" for each in files)
    except OSError:
        return ""


def _with_files(value: Any, files: Row) -> Any:
    if isinstance(value, dict):
        return {key: _with_files(item, files) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(_with_files(item, files) for item in value)
    return File(files[value][0]) if isinstance(value, str) and value in files else value


def _is_intact(row: Row) -> bool:
    has_its_files = all(file_stamp(path) == stamp for path, stamp in row.get("files", {}).values())
    return "value" in row and not row.get("masked") and has_its_files


def model_reply(run: BaseRun, prompt: Any, options: dict[str, Any], ask: Callable[[], Any]) -> Any:
    """The recorded reply to this prompt, whichever model gave it; else that of `ask`, which is recorded."""
    if not (place := place_in(run)):
        return ask()
    replay = place.replay
    if isinstance(prompt, dspy.lm15.Request):
        request = serde.request_to_dict(prompt)
        prompt = [request.get("system"), request["messages"]]
    asker = place.name if place.is_in_tool else place.owner  # A tool's later call must not get an earlier one's reply.
    key = f"{asker} {digest([replay.portable(json.dumps([prompt, options], default=str))])}"
    with replay.changed:
        row = waiting.popleft() if (waiting := replay.replies.get(key)) else {}
    if _is_intact(row):
        value = replay.value_of(row)
        return serde.response_from_dict(value) if row["is_response"] else value
    if place.is_closed:
        raise place.refuse()
    with noting_failure(place):
        reply = ask()
    is_response = isinstance(reply, dspy.lm15.Response)
    replay.write(
        "reply", key, is_response=is_response, **stored(serde.response_to_dict(reply) if is_response else reply)
    )
    return reply


def tool_result(name: str, args: list[Any], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
    """What this call from a cell gave before, be it an error; else what `call` gives, which is recorded."""
    if not (place := _here.get()) or place.is_in_tool or name in BRIDGE_TOOLS:
        return call()
    if place.cell and place.cell.has_diverged:
        raise place.refuse()
    replay, asks_models = place.replay, name in (*_QUERIES, _CHILDREN)
    key = _count(place, name, args, kwargs)
    row = replay.rows.get(("tool", key), {})
    is_whole = _is_intact(row) or "error" in row
    is_worth_another_try = row.get("fell_short") and not place.is_closed and (asks_models or "error" in row)
    if is_whole and not is_worth_another_try:
        if "error" in row:
            raise _error(*row["error"])
        if asks_models:  # It costs nothing now. Children make their files again, and equal prompts keep their turns.
            with at(place.inner(name=key, is_closed=True, cell=None)), suppress(Exception):
                call()
        return replay.value_of(row)
    if place.is_closed and name not in _QUERIES:  # Each prompt of a batch in another order is still known.
        raise place.refuse()
    if place.cell and not asks_models and not is_worth_another_try:
        with replay.changed:  # A cell that leaves out a call, and makes another, may be repeating its effect.
            if row or not replay.changed.wait_for(lambda cell=place.cell: not cell.awaited, _ORDER_SECONDS):  # type: ignore[misc]
                raise place.refuse()
    return _record_call(place.inner(name=key, is_in_tool=not asks_models), call)


def _count(place: Place, name: str, args: list[Any], kwargs: dict[str, Any]) -> str:
    replay = place.replay
    if name == _CHILDREN:  # Each file is named after the context in it. A child may read the inputs too.
        with suppress(TypeError, IndexError):
            args = [args[0], [os.path.basename(file) for file in args[1]], replay.inputs]
    asked = f"{place.owner} {digest([name, replay.portable(stored([args, kwargs]).get('value', ''))])}"
    with replay.changed:
        place.calls[asked] += 1
        key = f"{asked}#{place.calls[asked]}"
        if place.cell:
            place.cell.awaited.discard(key)
        replay.changed.notify_all()
    return key


def _record_call(place: Place, call: Callable[[], T]) -> T:
    assert place.outer
    step = {"step": place.outer.name} if place.is_in_tool else {}
    try:
        with at(place), noting_failure(None if place.is_in_tool else place):
            result = call()
    except NotRecorded:
        raise
    except Exception as error:
        told = [builtin_name(error), type(error).__name__, clip(str(error), 20_000)]
        place.replay.write("tool", place.name, **step, fell_short=place.fell_short, error=told)
        raise
    place.replay.write("tool", place.name, **step, fell_short=place.fell_short, **stored(result))
    return result


def _error(builtin: str, name: str, text: str) -> Exception:
    """One that a cell cannot tell from the first."""
    base = getattr(builtins, builtin, None)
    is_plain = isinstance(base, type) and issubclass(base, Exception) and base is not ExceptionGroup
    kind: Any = type(name, (base if is_plain else RuntimeError,), {"__str__": lambda _: text})  # type: ignore[arg-type]
    error: Exception = kind.__new__(kind)
    return error
