"""The exit codes that a shell command hides, as `pytest | tail`, `pytest; echo done` and `pytest || true` do.

`pipefail` would show only the first kind, and would change what commands do. So each program that is watched gets a
bash function of its name, which runs it, notes how it ended, and passes that on.
"""

import re
import shlex
import signal
import tempfile
from typing import Any

from .helpers import processes

# Neither `set -e` nor `set -x` sees the inside. A builtin is left alone, as it may act on the shell itself.
_WATCH = """enable {name} 2>/dev/null || function {name} {{
    {{ local - _status=0; set +x; }} 2>/dev/null
    command {name} "$@" || _status=$?
    local IFS=' '; printf '%s %s\\0' "$_status" "{name} $*" 2>/dev/null >>{log}
    return "$_status"
}}
"""
_CUT_SHORT = 128 + signal.SIGPIPE


def run_watching(command: str, timeout: float, programs: list[str]) -> tuple[dict[str, Any], dict[str, int]]:
    """What `run` returns, and the calls of these programs whose last run failed, with their exit codes."""
    if not programs or processes.shell() != "/bin/bash":
        return processes.run(command, timeout), {}
    with tempfile.NamedTemporaryFile("w", prefix="shell-") as functions, tempfile.NamedTemporaryFile() as log:
        functions.writelines(_WATCH.format(name=name, log=shlex.quote(log.name)) for name in programs)
        functions.flush()
        done = processes.run(f". {shlex.quote(functions.name)}; {command}", timeout)
        done["stderr"] = done["stderr"].replace(f"{functions.name}: ", "bash: ")
        notes = [note.partition(" ") for note in log.read().decode(errors="replace").split("\0")]
    codes = {call.strip(): int(code) for code, _, call in notes if code.isdigit()}
    # `head` closes its pipe early. Most programs then die of SIGPIPE; Python and Node complain, and exit with an error.
    has_complained = re.search(r"\|\s*head\b", command) and re.search("Broken pipe|EPIPE", done["stderr"])
    harmless = {0, _CUT_SHORT, *((1, 120) if has_complained else ())}
    return done, {call: code for call, code in codes.items() if code not in harmless}
