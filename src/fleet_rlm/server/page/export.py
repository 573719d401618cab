"""A saved run as one HTML file, drawn by the page's own script and style."""

import json
import re
from base64 import b64encode
from contextlib import suppress
from hashlib import sha256
from html import escape
from pathlib import Path

from fleet_rlm.hosts import real_path_in
from fleet_rlm.runs.runlog import SavedRun
from fleet_rlm.server.page import POLICY, STATIC
from fleet_rlm.server.page.markdown import to_html

FILE_BYTES = 20 * 2**20
"""Of all the files in one export."""
_MODULES = "dom", "format", "blocks", "tree", "citations", "files", "turn", "export"


def run_as_html(run: SavedRun, artifacts: Path) -> str:
    """`artifacts` is the folder of the files that the run made."""
    answer = "".join(event.text for event in run.events if event.kind == "final")
    events = [event.model_dump(mode="json") for event in run.events]
    data = run.summary() | {"events": events, "answer": to_html(answer), "files": _files(run, artifacts)}
    # Joined, the modules share one scope and need no imports.
    modules = ((STATIC / "run" / f"{name}.js").read_text("utf-8") for name in _MODULES)
    script = re.sub(r"(?m)^import .*\n", "", "".join(modules))
    style = (STATIC / "run" / "run.css").read_text("utf-8")
    policy = f"{POLICY}; img-src data:; script-src {_hash(script)}; style-src {_hash(style)}"
    inert = json.dumps(data).replace("<", "\\u003c")
    title = escape(str(data["request"])[:80]).encode("ascii", "xmlcharrefreplace").decode()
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


def _files(run: SavedRun, folder: Path) -> list[tuple[str, str]]:
    names = (str(event.payload.get("name")) for event in run.events if event.payload.get("code") == "artifact")
    files, room = [], FILE_BYTES
    for name in dict.fromkeys(names):
        with suppress(OSError, ValueError):  # The export says which are missing.
            path = real_path_in(folder, name)
            if (size := path.stat().st_size) <= room:
                files.append((name, b64encode(path.read_bytes()).decode()))
                room -= size
    return files


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
