"""Does a fix made in the terminal chat reach a real project? Only the model is scripted.

make test-coding

It fetches click from PyPI, installs it in a `.venv` of its own as editable, and plants a bug in it.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from coding_job import fix_a_planted_bug
from projects import TOOLS, fetch, pip

RIGHT, WRONG = 'if norm in {"1", "true", "t", "yes", "y", "on"}:', 'if norm in {"1", "true", "t", "y", "on"}:'


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(FLEET_RLM_HOME=f"{scratch}/home", FLEET_RLM_PROVIDER="offline")
        subprocess.run([sys.executable, "-m", "venv", fetcher := Path(scratch, "fetcher")], check=True)
        project = fetch(fetcher, "click", Path(scratch, "click"))
        subprocess.run([sys.executable, "-m", "venv", environment := project / ".venv"], check=True)
        pip(environment, "install", TOOLS[0], "--editable", project)
        fix_a_planted_bug(project, "src/click/types.py", RIGHT, WRONG, "-m pytest -q", environment / "bin/python")
    print("The fix was applied, the project's tests pass, and the user's own changes are intact.")


if __name__ == "__main__":
    main()
