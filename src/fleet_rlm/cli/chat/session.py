"""An open chat: its turns and tool calls are shown as they run, and its conversation is saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fleet_rlm.cli.chat import mentions
from fleet_rlm.cli.chat.store import Conversation
from fleet_rlm.cli.chat.view import View
from fleet_rlm.cli.console import printable
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runs import runlog
from fleet_rlm.runs.budget import Usage, usage_from
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.models import choose_models
from fleet_rlm.runs.running import Running
from fleet_rlm.runtime.agent.chat_agent import DaytonaWorkbenchChatAgent

_YES = "y", "yes"


class Failed(Exception):
    """A run ended in an error, which this has the text of."""


class Session:
    """What the slash commands work on. `ask` puts a question to the user, if there is one at the keyboard."""

    def __init__(
        self, agent: DaytonaWorkbenchChatAgent, conversation: Conversation, ask: Callable[[str], str] | None
    ) -> None:
        self.agent, self.conversation, self.view = agent, conversation, View()
        self.usage = Usage()
        self.last_turn: list[StreamEvent] = []
        self._ask = ask
        self._saved_state = conversation.saved.agent if conversation.saved else agent.export_state()

    @property
    def is_saved(self) -> bool:
        """Whether a resumed conversation would have all that this one has."""
        return self.agent.export_state() == self._saved_state

    def models(self) -> str:
        """The planner's and the delegate's names, in words."""
        try:
            planner, delegate = choose_models(self.agent.lm, self.agent.sub_lm)
        except ConfigurationError:
            return "not set"
        return str(planner.model) + (f", with {delegate.model} as its delegate" if delegate is not planner else "")

    def use_tool(self, name: str, args: dict[str, Any]) -> None:
        """Call a tool as the user, and show its result."""
        self.view.result(self._follow(self.agent.start_command(name, args), is_command=True).payload["result"])

    def confirm(self, question: str) -> bool:
        """Whether the user says yes. With nobody to ask, it is a no."""
        with suppress(EOFError):
            return bool(self._ask and self._ask(f"{printable(question)} [y/N] ").lower() in _YES)
        return False

    def note_changes(self, advice: str = "/diff shows them, and /apply writes them to your files.") -> bool:
        """Tell of the changes that are not applied. Whether there are any."""
        if changes := self.agent.changes():
            self.view.note(f"Not applied yet: {changes.summary()}\n{advice}".rstrip(), "yellow")
        return bool(changes)

    def may_leave_changes(self, question: str) -> bool:
        """Ask, if some are not applied. Piped lines are only told."""
        return not self.note_changes("") or not self._ask or self.confirm(question)

    def start_over(self) -> None:
        """Begin a new conversation. The last one stays saved."""
        self.agent.reset()
        if self.conversation.saved:  # Saved at once, so that --continue takes the new one.
            self.view.say(f"The last conversation is kept as {self.conversation.id}.")
            self._saved_state = {}
        self.conversation.close()
        sandbox = self.conversation.sandbox
        self.conversation, self.last_turn = Conversation(), []
        self.conversation.sandbox = sandbox
        self.view.say("This is a new conversation.")

    def turn(self, message: str) -> None:
        """Send a message with the files that it mentions, and show the reply."""

        def name_of(path: str) -> str:
            name = mentions.load(self.agent, path)
            self.view.note(f"The agent has {name}.")
            return name

        def on_missing(path: str) -> None:
            self.view.note(f"There is no file or folder {path}, so @{path} is sent as text.", "yellow")

        choose_models(self.agent.lm, self.agent.sub_lm)  # Before a mention is sent to a sandbox.
        message = mentions.replace_mentions(message, name_of, on_missing)
        running = self.agent.start_turn(message, watched=bool(self._ask))
        try:
            final = self._follow(running, is_command=False)
        except (Failed, KeyboardInterrupt):
            self.note_changes()
            raise
        self.view.reply(final.text, final.payload["citations"])
        self.view.totals(final.payload)
        if changed := final.payload.get("changes"):
            self.view.note(f"{changed}  (/diff, /apply, /undo)", "bold")

    def _follow(self, running: Running[Any], *, is_command: bool) -> StreamEvent:
        """Show a run and answer its requests. Returns its `final` event."""
        try:
            with running, self._noting_an_exit(), self.view.working():
                self._checkpoint()
                for event in running:
                    if event.payload.get("code") == "edited":
                        self._checkpoint()
                    if event.kind == "hitl_request":
                        with self.view.paused():
                            self._answer(running, event)
                    elif is_command and event.kind == "cell_output":
                        self.view.preview(event.text)
                    elif not (event.is_terminal or (is_command and event.kind in ("tool_call", "tool_result"))):
                        self.view.progress(event)
        finally:
            self._account(running, is_command)
        if event.kind != "final":
            raise Failed(event.text)
        return event

    @contextmanager
    def _noting_an_exit(self) -> Iterator[None]:
        """SIGTERM and a closed window cancel the turn too, which the model must not take for the user's no."""
        try:
            yield
        except SystemExit:
            self.agent.why_cancelled = "The chat was closed before this turn ended."
            raise

    def _account(self, running: Running[Any], is_command: bool) -> None:
        events = list(running)
        used = events[-1].payload["usage"]
        self.usage += usage_from(used)
        self.last_turn = self.last_turn if is_command else events
        if any(event.payload.get("code") == "artifact" for event in events):
            self.view.note(f"The files that it made are in {runlog.default_folder() / running.id}")

    def _answer(self, running: Running[Any], request: StreamEvent) -> None:
        self.view.request(request)
        is_approval = request.payload["type"] == "approval"
        if not (self._ask and request.payload["timeout_seconds"]):
            self.view.note("Nobody can be asked, so it is not run. See --approvals." if is_approval else "No answer.")
            return
        try:
            answer = self._ask("Allow it? [y/N, or say why not] " if is_approval else "Your answer: ")
        except EOFError:
            answer = ""
        approved = answer.lower() in _YES if is_approval else bool(answer)
        if not running.resolve(request.id, approved, answer):
            self.view.note("The turn had stopped waiting, and took that as a no.", "yellow")

    def save(self) -> None:
        """A failure is only a warning."""
        try:
            self._write()
        except OSError as error:
            self.view.note(f"Warning: The conversation goes on, but could not be saved: {error}", "yellow")

    def _checkpoint(self) -> None:
        """In a turn, so that a kill loses neither its message nor its edits. The last save tells of a failure."""
        with suppress(OSError):
            self._write()

    def _write(self) -> None:
        state, saved, volume = self.agent.export_state(), self.conversation.saved, self.agent.workspace.volume_name
        if state != self._saved_state or (
            saved and (saved.volume, saved.sandbox) != (volume, self.conversation.sandbox)
        ):
            self.conversation.save(state, volume)
            self._saved_state = state
