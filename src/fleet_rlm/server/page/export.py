"""A saved run, or a conversation, as one HTML file, drawn by the page's own script and style."""

import json
import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from fleet_rlm.hosts import real_path_in
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.runlog import SavedRun
from fleet_rlm.server.page import POLICY, STATIC
from fleet_rlm.server.page.markdown import to_html
from fleet_rlm.server.page.places import Cited

FILE_BYTES = 20 * 2**20
"""Of all the files in one export."""
_MODULES = "dom", "format", "words", "blocks", "waiting", "tree", "citations", "files", "turn", "export"
"""They are joined into one script, so their top-level names must differ, and each `import` must be one line."""


class ExportedTurn(NamedTuple):
    """`artifacts` is the folder of the files that it made."""

    request: str
    events: Sequence[StreamEvent]
    artifacts: Path


def run_as_html(run: SavedRun, artifacts: Path) -> str:
    """`artifacts` is the folder of the files that the run made."""
    summary = run.summary()
    return turns_as_html(
        [ExportedTurn(summary["request"], run.events, artifacts)],
        title=summary["request"][:80],
        heading="fleet-rlm run",
        timestamp=summary["timestamp"],
        facts=[summary["model"], run.id],
    )


def turns_as_html(
    turns: Sequence[ExportedTurn], *, title: str, heading: str, timestamp: str, facts: Sequence[str] = ()
) -> str:
    """`title` is the window's. The time and the `facts` stand under the heading."""
    drawn = [_turn(turn) | {"files": files} for turn, files in zip(turns, _files(turns), strict=True)]
    data = {"heading": heading, "timestamp": timestamp, "facts": facts, "turns": drawn}
    # Joined, the modules share one scope and need no imports.
    modules = ((STATIC / "run" / f"{name}.js").read_text("utf-8") for name in _MODULES)
    script = re.sub(r"(?m)^import .*\n", "", "".join(modules))
    style = (STATIC / "run" / "run.css").read_text("utf-8")
    policy = f"{POLICY}; img-src data:; script-src {_hash(script)}; style-src {_hash(style)}"
    inert = json.dumps(data).replace("<", "\\u003c")
    title = escape(title).encode("ascii", "xmlcharrefreplace").decode()
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} - fleet-rlm</title>
<style>{style}</style>
<main class="export"><noscript>This run is drawn by a script. Allow JavaScript to see it.</noscript></main>
<script type="application/json" id="run">{inert}</script>
<script type="module">{script}</script>
</html>
"""


def _turn(turn: ExportedTurn) -> dict[str, Any]:
    answer = "".join(event.text for event in turn.events if event.kind == "final")
    listed = (each for event in turn.events if event.kind == "final" for each in event.payload.get("citations") or ())
    citations = [Cited(**each) for each in listed if "end_line" in each]  # A list that was cut ends in a note.
    events = [event.model_dump(mode="json") for event in turn.events]
    return {"request": turn.request, "events": events, "answer": to_html(answer, citations) if answer else None}


def _files(turns: Sequence[ExportedTurn]) -> Iterator[list[tuple[str, str]]]:
    """Those of each turn, while there is room."""
    room = FILE_BYTES
    for turn in turns:
        names = (str(event.payload.get("name")) for event in turn.events if event.payload.get("code") == "artifact")
        files = []
        for name in dict.fromkeys(names):
            with suppress(OSError, ValueError):  # The export says which are missing.
                path = real_path_in(turn.artifacts, name)
                if (size := path.stat().st_size) <= room:
                    files.append((name, b64encode(path.read_bytes()).decode()))
                    room -= size
        yield files


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
