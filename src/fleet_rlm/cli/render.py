"""Showing a run's events on a terminal. What a model or a sandbox wrote stays text: no control codes, no markup."""

from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from fleet_rlm.cli.console import printable
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.workspace.citations import state

_CODE_LINES = 30
_OUTPUT_LINES = 12
_ERROR_LINES = 4
_DIFF_LINES = 80
_CITED_LINES = 3
_LINE_CHARACTERS = 200
_STYLES = {"warning": "yellow", "error": "red", "cancelled": "yellow", "hitl_request": "bold yellow"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def console_on(stream: TextIO) -> Console:
    """A console that reads no markup into what it prints."""
    return Console(file=stream, soft_wrap=True, markup=False, emoji=False, highlight=False)


class Renderer:
    """Call it with each event of a run. Child RLMs run at once, so each line of theirs has a label, such as `[2.1]`."""

    def __init__(self, console: Console, *, whole: bool = False) -> None:
        """Long code and output are cut, unless `whole`."""
        self.console = console
        self._whole = whole
        self._labels: dict[str | None, str] = {}
        self._children: dict[str, int] = {}
        self._rlms: set[str] = set()
        self._printed: dict[str | None, int] = {}
        self._streamed = ""
        self._mid_line = False

    def __call__(self, event: StreamEvent) -> None:
        label, payload, text = self._labels.get(event.parent_id, ""), event.payload, event.text
        match event.kind:
            case "assistant_token":
                self._streamed = self._streamed + text if self._mid_line else text
                self._mid_line = True
                self.console.print(Text(printable(text)), end="")
            case "rlm_executing":
                self._rlms.add(event.id)
                if payload.get("depth"):
                    self._children[label] = self._children.get(label, 0) + 1
                    label = f"{label}.{self._children[label]}".lstrip(".")
                    self.line(f"Child RLM: {brief(text)}", "bold", label)
            case "reasoning_step":
                self._step(text, payload, label)
            case "cell_output":
                self._output(text, event.parent_id, label)
            case "tool_call":
                given = payload.get("args") or {}
                arguments = (repr(value) if name.isdigit() else f"{name}={value!r}" for name, value in given.items())
                self.line(f"  -> {text}({brief(', '.join(arguments))})", "magenta", label)
            case "tool_result":
                outcome = brief(payload.get("error") or payload.get("result", ""))
                self.line(f"  <- {text}: {outcome}", "red" if payload.get("error") else "magenta", label)
            case "status" if payload.get("code") == "ended":
                self._ended(payload, event.parent_id, label)
            case "status" if payload.get("code") == "edited":
                self.diff(str(payload.get("diff") or text))
            case "final":
                was_streamed = self._mid_line and self._streamed.strip() == text.strip()
                self.line("")
                show_answer(self.console, "" if was_streamed else text, payload.get("citations") or ())
                self.totals(payload)
            case _ if text:
                heading = f"{event.kind.title()}: " if event.kind in ("warning", "error") else ""
                self.line(heading + text, _STYLES.get(event.kind, "dim"), label)
        if label:
            self._labels[event.id] = label

    def line(self, text: str | Text, style: str = "", label: str = "") -> None:
        """Print on a line of its own, after a child RLM's label."""
        if self._mid_line and not self._streamed.endswith("\n"):
            self.console.print()
        self._mid_line = False
        margin = Text.assemble((f"  [{label}] ", "cyan")) if label else Text()
        for line in (text if isinstance(text, Text) else Text(printable(text), style)).split(allow_blank=True):
            self.console.print(margin + line)

    def diff(self, diff: str) -> None:
        """A unified diff, in git's colours."""
        lines = diff.removesuffix("\n").split("\n")
        shown = lines if self._whole else [_cut(line) for line in lines[:_DIFF_LINES]]
        for line in shown:
            is_header = line.startswith(("--- a/", "+++ b/", "--- /dev/null", "+++ /dev/null"))
            self.line(visible(line), "bold" if is_header else _DIFF_STYLES.get(line[:1], ""))
        if len(shown) < len(lines):
            self.line(f"... {len(lines) - len(shown):,} more lines", "dim")

    def totals(self, payload: Mapping[str, Any]) -> None:
        """The last line, from the payload of a `final` event."""
        self.line(_spent(payload) + (f"; run {payload['run_id']}" if "run_id" in payload else ""), "dim")

    def _step(self, plan: str, payload: Mapping[str, Any], label: str) -> None:
        heading = Text.assemble((f"Step {payload['step']}  ", "bold")) if "step" in payload else Text()
        self.line(heading + Text(printable(plan.strip() if self._whole else brief(plan, 400))), label=label)
        if code := printable(str(payload.get("source") or "")).rstrip():
            from rich.syntax import Syntax  # slow to import, and a pipe shows no steps

            lines = Syntax("", "python", theme="ansi_dark").highlight(code).split()
            shown = lines if self._whole else lines[:_CODE_LINES]
            for line in shown:
                self.line(Text.assemble(("  | ", "dim"), line), label=label)
            if len(shown) < len(lines):
                self.line(f"  | ... {len(lines) - len(shown):,} more lines", "dim", label)

    def _output(self, text: str, node: str | None, label: str) -> None:
        lines, before = text.removesuffix("\n").split("\n"), self._printed.get(node, 0)
        self._printed[node] = before + len(lines)
        for line in lines if self._whole else map(_cut, lines[: max(0, _OUTPUT_LINES - before)]):
            self.line(f"    {line}", label=label)

    def _ended(self, payload: Mapping[str, Any], node: str | None, label: str) -> None:
        error = str(payload.get("error") or "").strip()
        if node in self._rlms:
            if label:
                outcome = error or " ".join(map(str, (payload.get("result") or {}).values()))
                verb = "Failed" if error else "Answered"
                self.line(f"{verb} ({_spent(payload)}): {brief(outcome)}", "red" if error else "green", label)
            return
        if not self._whole and (hidden := self._printed.get(node, 0) - _OUTPUT_LINES) > 0:
            self.line(f"    ... {hidden:,} more lines", "dim", label)
        lines = error.split("\n") if error else []
        for line in lines if self._whole else map(_cut, lines[-_ERROR_LINES:]):
            self.line(f"    {line}", "red", label)
        self.line(f"  {_spent(payload)}", "dim", label)


def show_answer(console: Console, text: str, citations: Sequence[Mapping[str, Any]]) -> None:
    """An answer, and then its citations."""
    if text:
        console.file.write(printable(text.rstrip()) + "\n")  # As it is: rich would turn tabs into spaces.
        console.file.flush()
    show_citations(console, citations)


def show_citations(console: Console, citations: Sequence[Mapping[str, Any]]) -> None:
    """Each with how it stood the check, and with its first lines or what is wrong."""
    if citations:
        console.print("\nCitations", style="bold")
    for cited in citations:
        match cited:
            case {"path": path, "line": line, "end_line": end, "text": text, "problem": problem}:
                place = printable(f"  {path}:{line}" + (f"-{end}" if end != line else ""))
            case _:  # An event that was too large ends in a note.
                continue
        if (verdict := state(cited)) == "wrong":
            fault = f'WRONG QUOTE "{brief(cited.get("quote"))}"' if cited["verified"] else "NOT VERIFIED"
            console.print(Text(printable(f"{place}  {fault}: {problem}"), "red"))
            continue
        lines = [printable(_cut(each.strip())) for each in text.split("\n")]
        if len(lines) > _CITED_LINES:
            lines[_CITED_LINES:] = ["..."]
        # Scripts read the plain form from a pipe.
        label = place if verdict == "line exists" and not console.is_terminal else f"{place} ({verdict})"
        style = {"quote found": "green", "line exists": "cyan"}.get(verdict, "yellow")
        console.print(Text.assemble((label, style), "  ", f"\n{' ' * (len(label) + 2)}".join(lines)))


def brief(value: object, characters: int = 100) -> str:
    """As one line, of at most this length."""
    return _cut(" ".join(str(value).split()), characters)


def visible(text: str) -> str:
    """For what the user is to approve: characters that hide or reorder text are spelled out too."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in printable(text))


def dollars(cost: float | None) -> str:
    """Empty if the cost is zero or unknown."""
    return f"${cost:.4f}" if cost else ""


def _cut(line: str, characters: int = _LINE_CHARACTERS) -> str:
    return line if len(line) <= characters else f"{line[: characters - 3]}..."


def tokens(usage: Mapping[str, Any]) -> str:
    """How many were used, and how many of those the vendor read from its cache or wrote to it."""
    kinds = {"cache_read_tokens": "cached", "cache_write_tokens": "written to the cache"}
    cached = ", ".join(f"{usage[name]:,} {label}" for name, label in kinds.items() if usage.get(name))
    return f"{usage.get('total_tokens', 0):,} tokens" + (cached and f" ({cached})")


def _spent(payload: Mapping[str, Any]) -> str:
    usage = payload.get("usage") or {}
    calls = usage.get("calls", 0)
    parts = [f"{payload.get('seconds', 0):.1f} s", f"{calls:,} call{'' if calls == 1 else 's'}", tokens(usage)]
    return ", ".join(filter(None, [*parts, dollars(usage.get("cost"))]))
