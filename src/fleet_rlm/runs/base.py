"""What every part of a run depends on, its models too: the budget, the events, and waits that a cancel ends."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from time import monotonic
from typing import Any, TypeVar

from fleet_rlm.runs.budget import Meter, Role, Usage
from fleet_rlm.runs.events import EventKind
from fleet_rlm.runs.nodes import Node, NodeKind, current_node
from fleet_rlm.runs.stream import EventStream
from fleet_rlm.threads import Cancelled, CancelScope, awaiting_loop, current_scope, spawn

T = TypeVar("T")

NOTICE_SECONDS = 20


class BaseRun:
    """A `Run` without its models, which are built on this. It is cancelled with the scope that it was made in."""

    def __init__(self, meter: Meter, events: EventStream) -> None:
        self.meter = meter
        self.events = events
        self.scope = CancelScope(current_scope())
        self.is_awaited = awaiting_loop() is not None
        """If so, its models are called through their async side, on which a cancel closes the connection."""

    def emit(self, kind: EventKind, text: str = "", /, **payload: Any) -> str | None:
        """Add an event under the current node. Returns its id, or `None` if it was dropped."""
        node = current_node.get()
        return self.events.add(kind, text, payload, node.id if node and node.events is self.events else None)

    def node(self, kind: NodeKind, *, depth: int | None = None) -> Node:
        """A new child of the current node."""
        return Node(self.events, kind, depth=depth)

    def charge(self, used: Usage) -> None:
        """Put usage down to the current node. The meter keeps its own count."""
        if node := current_node.get():
            node.charge(used)

    def cancel(self) -> None:
        """Stop the run, and all that it has started."""
        self.scope.cancel()

    def check(self, role: Role = "planner") -> None:
        """Raise if the run is cancelled or out of time, or if the part of it that this code is in was cancelled."""
        self.scope.check()
        if self.meter.seconds_left(role) == 0:
            raise self.meter.out_of_time()
        current_scope().check()  # Last, since running out of time cancels a part too.

    def call(
        self,
        function: Callable[[], T],
        *,
        role: Role = "planner",
        grace: float | None = 0.8,
        meanwhile: Callable[[float], None] | None = None,
    ) -> T:
        """Call something that blocks. As soon as `check` would raise, it is cancelled, with `grace` seconds to end.

        While it lasts, `meanwhile` is called now and then with the seconds so far.
        """
        self.check(role)
        scope = self._scope_here()
        running, started = spawn(function, scope), monotonic()
        try:
            while not running.done():
                self.wait(running, NOTICE_SECONDS if meanwhile else None, role)
                if meanwhile and not running.done():
                    meanwhile(monotonic() - started)
        except BaseException:
            scope.cancel()
            if not wait([running], grace).done or running.exception():
                raise
        if isinstance(running.exception(), Cancelled):
            self.check(role)  # It heard first. The reason may be the time limit.
        return running.result()

    def sleep(self, seconds: float, role: Role = "planner") -> None:
        """Sleep, unless `check` raises first."""
        self.wait(Future(), seconds, role)

    def wait(self, future: Future[Any], seconds: float | None, role: Role = "planner") -> None:
        """Wait for a future for at most this long, unless `check` raises first."""
        limits = [limit for limit in (seconds, self.meter.seconds_left(role)) if limit is not None]
        woken = threading.Event()
        future.add_done_callback(lambda _: woken.set())
        with self._scope_here().on_cancel(woken.set):
            woken.wait(min(limits, default=None))
        if not future.done():
            self.check(role)

    def _scope_here(self) -> CancelScope:
        """The current scope is not always inside the run's: the threads of `dspy.Parallel` have none."""
        return CancelScope(self.scope, current_scope())
