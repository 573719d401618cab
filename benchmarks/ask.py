"""The time and the host's peak memory of `fleet-rlm ask` on a 1 GB log and a 50,000-file repo, with a scripted model.

uv run python benchmarks/ask.py [PROVIDER...]
uv run python benchmarks/ask.py --beside-cp [ROUNDS]    offline, in turns with `cp` and `rg`
uv run python benchmarks/ask.py --beside-dspy [ROUNDS]  offline on one line, in turns with one model call of DSPy's
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path
from statistics import median

from report import emulator_process, print_table, timed

from fleet_rlm import DaytonaInterpreter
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
ONE_CALL = """
import os, dspy
lm = dspy.LM(os.environ["DSPY_LM_MODEL"], api_base=os.environ["DSPY_LM_API_BASE"], api_key="none", cache=False)
print(lm("What failed?"))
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


def make_files(folder, count):
    for number in range(count):
        (path := folder / f"package_{number // 100}" / f"module_{number}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"def f_{number}_{n}(x):\n    return x + {n}\n" for n in range(30)))
    path.write_text(f"\n{NEEDLE}\n")


def make_repo(folder):
    make_files(folder, 50_000)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "gc.auto=0"]
    for arguments in ["init", "-q"], ["add", "."], ["commit", "-qm", "Add the files", "--no-gpg-sign"]:
        subprocess.run([*git, *arguments], cwd=folder, check=True)


def ask(provider, arguments, stdin=os.devnull):
    """Its seconds, and its peak in MB."""
    times = []
    command = [sys.executable, "-c", COMMAND, "ask", "What failed?", *arguments, "--json", "--provider", provider]
    with ScriptedServer.cells(CELL) as server, open(stdin, "rb") as file, timed(times):
        done = subprocess.run(command, stdin=file, env=os.environ | server.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [cited["text"] for cited in json.loads(done.stdout)["citations"]] == [NEEDLE]
    return times[0], int(done.stderr.split()[-1]) * 1024 / 1e6


def copy_and_search(path):
    times, copy = [], path.with_name("copy")
    with timed(times):
        subprocess.run(["cp", "-r", path, copy], check=True)
        found = subprocess.check_output(["rg", "--no-config", "-n", "ERROR", copy], text=True)
    assert found.count(NEEDLE) == 1
    shutil.rmtree(copy) if copy.is_dir() else copy.unlink()
    return times[0]


def start_and_search(path):
    times = []
    with ExitStack() as stack, timed(times):
        interpreter = stack.enter_context(DaytonaInterpreter(provider="offline", context_paths=[path]))
        hits = interpreter.run_cell("search_files('ERROR', CONTEXT_PATHS[0])").value
    assert [hit["text"] for hit in hits] == [NEEDLE]
    return times[0]


def beside_cp(rounds=5):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FLEET_RLM_HOME"] = f"{folder}/home"
        (small := Path(folder, "small.log")).write_text(NEEDLE)
        make_log(log := Path(folder, "big.log"))
        make_files(files := Path(folder, "files"), 20_000)
        os.sync()
        cases = {
            "start a sandbox on 20,000 small files, and search them": (files, start_and_search),
            "`ask` on a 1 GB log, beyond its time on one line": (
                log,
                lambda path: ask("offline", [path])[0] - ask("offline", [small])[0],
            ),
        }
        rows = []
        for name, (path, work) in cases.items():
            turns = [(work(path), copy_and_search(path)) for _ in range(rounds)]
            ours, theirs = map(median, zip(*turns, strict=True))
            ratios = sorted(mine / other for mine, other in turns)
            spread = f"{ratios[0]:.1f}-{ratios[-1]:.1f}x"
            rows.append((name, f"{ours:.2f} s", f"{theirs:.2f} s", f"{median(ratios):.1f}x", spread))
        print_table(["Work", "Ours", "`cp` and `rg`", "Ratio", "Range"], rows)


def one_call():
    times = []
    with ScriptedServer.cells(CELL) as server, timed(times):
        reply = subprocess.check_output([sys.executable, "-c", ONE_CALL], env=os.environ | server.environment)
    assert b"search_files" in reply
    return times[0]


def beside_dspy(rounds=9):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FLEET_RLM_HOME"] = f"{folder}/home"
        (small := Path(folder, "small.log")).write_text(NEEDLE)
        turns = [(ask("offline", [small])[0], one_call()) for _ in range(1 + rounds)][1:]  # The first fills caches.
    ours, theirs = map(median, zip(*turns, strict=True))
    times = ours, theirs, median(mine - other for mine, other in turns), max(0.3, theirs / 4)
    row = "`fleet-rlm ask` on one line", *(f"{seconds:.2f} s" for seconds in times)
    print_table(["Work", "Ours", "`import dspy` and one model call", "Beyond it", "Target"], [row])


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
                results = {name: ask(provider, *case) for name, case in cases.items()}
            rows = [(name, f"{seconds:.1f} s", f"{peak:.0f} MB") for name, (seconds, peak) in results.items()]
            print_table([provider, "Time", "Host's peak memory"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--beside-cp"]:
        beside_cp(*map(int, sys.argv[2:]))
    elif sys.argv[1:2] == ["--beside-dspy"]:
        beside_dspy(*map(int, sys.argv[2:]))
    else:
        main(sys.argv[1:] or ["offline"])
