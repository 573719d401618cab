"""The time and the host's peak memory of `fleet-rlm ask` on a 1 GB log and a 50,000-file repo, with a scripted model.

uv run python benchmarks/ask.py [PROVIDER...]
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from report import emulator_process, print_table, timed

from fleet_rlm.testing import ScriptedServer

NEEDLE = "ERROR the disk is full"
CELL = "[hit] = search_files('ERROR', files[0])\nSUBMIT(f\"{hit['path']}:{hit['line']}\")"
# The command's own peak. `wait4` would report that of the sandbox or of git, if it were higher.
COMMAND = """
import atexit, sys
from fleet_rlm.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
main()
"""


def make_log(path):
    with open(path, "w") as file:
        while file.tell() < 10**9:
            start = file.tell()
            file.writelines(
                f"2025-03-01T10:00:{n % 60:02} INFO request {start + n:x} served in {n % 977} ms to client {n}\n"
                for n in range(20_000)
            )
        file.write(f"{NEEDLE}\n")


def make_repo(folder):
    for number in range(50_000):
        (path := folder / f"package_{number // 100}" / f"module_{number}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"def f_{number}_{n}(x):\n    return x + {n}\n" for n in range(30)))
    path.write_text(f"\n{NEEDLE}\n")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "gc.auto=0"]
    for arguments in ["init", "-q"], ["add", "."], ["commit", "-qm", "Add the files", "--no-gpg-sign"]:
        subprocess.run([*git, *arguments], cwd=folder, check=True)


def measure(provider, arguments, stdin):
    times = []
    command = [sys.executable, "-c", COMMAND, "ask", "What failed?", *arguments, "--json", "--provider", provider]
    with ScriptedServer.cells(CELL) as server, open(stdin, "rb") as file, timed(times):
        done = subprocess.run(command, stdin=file, env=os.environ | server.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [cited["text"] for cited in json.loads(done.stdout)["citations"]] == [NEEDLE]
    return f"{times[0]:.1f} s", f"{int(done.stderr.split()[-1]) * 1024 / 1e6:.0f} MB"


def main(providers):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FLEET_RLM_HOME"] = f"{folder}/home"
        (small := Path(folder, "small.log")).write_text(NEEDLE)
        make_log(log := Path(folder, "big.log"))
        make_repo(repo := Path(folder, "repo"))
        cases = {
            "one line": ([small], os.devnull),
            "1 GB log": ([log], os.devnull),
            "1 GB log on stdin": ([], log),
            "50,000 files, `--repo`": (["--repo", repo], os.devnull),
            "50,000 files, as a folder": ([repo], os.devnull),
        }
        for provider in providers:
            with nullcontext() if provider == "offline" else emulator_process(provider, 0):
                rows = [(name, *measure(provider, *case)) for name, case in cases.items()]
            print_table([provider, "Time", "Host's peak memory"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["offline"])
