"""Telling the user of a build that a sandbox's start is waiting for."""

import logging
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Literal

from fleet_rlm.errors import ImageError
from fleet_rlm.runs.run import current_run
from fleet_rlm.sandbox.provider import Snapshots
from fleet_rlm.sandbox.snapshots import SnapshotRecipe, without_colours

if TYPE_CHECKING:
    from rich.live import Live

logger = logging.getLogger(__name__)

BUILD_SECONDS = 1800
_ONLY_WHEELS = (
    "Beside a local project, only wheels are fetched. For a package that has none, add the path of its source folder "
    "to packages, or of a wheel that you have built."
)


class Progress(ExitStack):
    """Each step is a status event of the run. A terminal shows the step, and the last line of its log."""

    _step = ""
    _live: "Live | None" = None

    def step(self, text: str) -> None:
        self._step = text
        self._emit("status", text, "building")
        self.log("")

    def log(self, line: str) -> None:
        if not (sys.stderr and sys.stderr.isatty()):
            return
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if not self._live:
            self._live = self.enter_context(Live(console=Console(stderr=True), transient=True, redirect_stdout=False))
        self._live.update(Text(f"{self._step}\n{printable(line)}", no_wrap=True, overflow="ellipsis"), refresh=True)

    def warn(self, text: str) -> None:
        self._emit("warning", text, "dependencies_changed")
        # Also in a run, whose events may have no reader.
        logger.warning("%s", text, extra={"is_event": bool(current_run())})
        self.log("")

    def _emit(self, kind: Literal["status", "warning"], text: str, code: str) -> None:
        self.close()  # Its next refresh would erase what a reader of events prints.
        self._live = None
        if run := current_run():
            run.emit(kind, text, code=code)


def printable(line: str) -> str:
    return "".join(filter(str.isprintable, without_colours(line)))


def ensure_snapshot(provider: Snapshots, recipe: SnapshotRecipe, shown: Sequence[str], progress: Progress) -> None:
    found = provider.find_snapshot(recipe.name)
    if not (found and found.state == "ready"):
        # A requirement that is a URL may hold a password.
        names = ", ".join(re.sub(r"(?<=://)[^/@\s]*@", "", requirement) for requirement in shown)
        progress.step(f"Installing {names}. Later starts reuse this.")
        try:
            provider.build_snapshot(recipe, progress.log, BUILD_SECONDS)
        except ImageError as error:
            hint = f"\n{_ONLY_WHEELS}" if recipe.wheels_only else ""
            raise ImageError(f"Could not install {names}. {error}{hint}") from error
