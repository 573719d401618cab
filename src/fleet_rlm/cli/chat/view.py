"""What the chat shows. Replies and results go to stdout, and all else to stderr."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from fleet_rlm.cli.chat.markdown import Reply
from fleet_rlm.cli.console import printable
from fleet_rlm.cli.render import Renderer, console_on, show_answer, show_citations, visible
from fleet_rlm.runs.events import StreamEvent

Trace = Literal["off", "brief", "full"]

_PREVIEW_CHARACTERS = 2000


class View:
    """`trace` says how much of a turn's work is shown."""

    def __init__(self) -> None:
        self.out, self.err = console_on(sys.stdout), console_on(sys.stderr)
        self.trace: Trace = "brief" if self.err.is_terminal else "off"
        self._steps = Renderer(self.err)
        self._draft = _Draft()
        self._live: Live | None = None

    def say(self, text: str) -> None:
        """Plain text, on stdout."""
        show_answer(self.out, text, ())

    def note(self, text: str, style: str = "dim") -> None:
        """A remark, on stderr."""
        self._steps.line(text, style)

    @contextmanager
    def working(self) -> Iterator[None]:
        """The reply is shown as it is written, and then wiped: the final one may differ from it."""
        self._steps = Renderer(self.err, whole=self.trace == "full")
        try:
            self._start()
            yield
        finally:
            self._stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take the draft off the screen, so that the user can be asked."""
        self._stop()
        yield
        self._start()

    def preview(self, output: str) -> None:
        """Of a tool whose result will have all of it."""
        self._draft.output = (self._draft.output + output)[-_PREVIEW_CHARACTERS:]

    def progress(self, event: StreamEvent) -> None:
        """An event of the running turn."""
        if event.kind == "assistant_token":
            self._draft.text += event.text
            return
        if event.kind in ("tool_call", "warning"):  # The turn goes on, so that was not the reply.
            self._draft.text = ""
        if event.kind == "warning" or (self.trace != "off" and event.kind != "hitl_resolved"):
            self._steps(event)

    def request(self, event: StreamEvent) -> None:
        """A question, or all of an action that is to be approved, with nothing in it invisible."""
        self.note(visible(event.text), "bold yellow")
        for name, value in event.payload.get("args", {}).items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            self.note(visible(f"  {name}: " + text.replace("\n", "\n  | ")), "yellow")

    def reply(self, text: str, citations: list[Mapping[str, Any]]) -> None:
        """As Markdown on a terminal, and as it is in a pipe."""
        if self.out.is_terminal:
            self.out.print()
            self.out.print(Reply(text), soft_wrap=False)
        else:
            self.say(text)
        show_citations(self.out, citations)

    def totals(self, payload: Mapping[str, Any]) -> None:
        """What a turn spent, from the payload of its `final` event."""
        if self.trace != "off":
            self._steps.totals(payload)

    def result(self, value: object) -> None:
        """A tool's result: readable on a terminal, and JSON in a pipe."""
        self.say(_plain(value) if self.out.is_terminal else json.dumps(value))

    def diff(self, diff: str) -> None:
        """All of it, on stdout."""
        Renderer(self.out, whole=True).diff(diff)

    def replay(self, events: Iterable[StreamEvent]) -> None:
        """A past turn's steps, in full."""
        render = Renderer(self.out, whole=True)
        for event in events:
            if event.kind not in ("assistant_token", "final"):
                render(event)

    def _start(self) -> None:
        self._draft = _Draft()
        if self.err.is_interactive:  # A Live that is started again wipes as many lines as it had before.
            self._live = Live(
                self._draft, console=self.err, transient=True, refresh_per_second=8, redirect_stdout=False
            )
            self._live.start()

    def _stop(self) -> None:
        if self._live:
            self._live.stop()


class _Draft:
    """As much of the end of the reply so far as fits on the screen."""

    def __init__(self) -> None:
        self.text = self.output = ""
        self._spinner = Spinner("dots", Text("Working. Ctrl-C stops.", "dim"))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.text or self.output:
            shown = Reply(self.text) if self.text else Text(printable(self.output.rstrip()), "dim")
            lines = console.render_lines(shown, options.update(height=None), pad=False)
            yield SegmentLines(lines[-max(1, console.height - 3) :], new_lines=True)
        yield self._spinner


def _plain(value: object) -> str:
    if isinstance(value, dict) and value:
        fields = {name: _plain(item).rstrip("\n") for name, item in value.items()}
        return "\n".join(f"{name}:\n{text}" if "\n" in text else f"{name}: {text}" for name, text in fields.items())
    if isinstance(value, list) and value:
        return "\n".join(item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in value)
    return value if isinstance(value, str) else json.dumps(value)
