"""Confinement that ordinary code does not notice."""

import sys
import textwrap

import pytest

from fleet_rlm import DaytonaInterpreter
from fleet_rlm.providers.offline import launch

CELLS = {
    "numpy": ("import numpy; print(int((numpy.ones((300, 300)) @ numpy.ones((300, 300))).sum()))", "27000000"),
    "pandas": (
        """
        import pandas
        pandas.DataFrame({"k": ["a", "b", "a"], "v": [1, 2, 3]}).to_csv("table.csv")
        print(pandas.read_csv("table.csv").groupby("k").v.sum()["a"])
        """,
        "4",
    ),
    "matplotlib": (
        """
        import matplotlib.pyplot as plt
        plt.plot([1, 2]); plt.title("ż"); plt.savefig("plot.png"); plt.close()
        print(open("plot.png", "rb").read(4)[1:].decode())
        """,
        "PNG",
    ),
    "sqlite3": (
        """
        import sqlite3
        database = sqlite3.connect("data.db")
        database.executescript("pragma journal_mode=wal; create table t(x); insert into t values (5); vacuum")
        print(database.execute("select x from t").fetchone()[0])
        database.close()
        """,
        "5",
    ),
    "subprocess": (
        """
        import subprocess
        script = "import sys, pytest; print(sys.version)"
        print(subprocess.check_output(["python", "-c", script], text=True, stdin=subprocess.DEVNULL))
        """,
        sys.version,
    ),
    "threads": (
        """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(64) as pool:
            print(sum(pool.map(abs, range(1000))))
        """,
        "499500",
    ),
    "asyncio": (
        """
        import asyncio
        async def main():
            process = await asyncio.create_subprocess_exec("echo", "hi", stdout=asyncio.subprocess.PIPE)
            return await asyncio.to_thread(bytes.decode, (await process.communicate())[0])
        print(asyncio.run(main()))
        """,
        "hi",
    ),
    "multiprocessing": (
        """
        import multiprocessing
        def square(x):
            return x * x
        with multiprocessing.Pool(2) as pool:
            print(sum(pool.map(square, range(10))), multiprocessing.Value("i", 3).value)
        """,
        "285 3",
    ),
    "multiprocessing forks, unless told otherwise": (
        """
        import sys
        loaded_at_start = "multiprocessing" in sys.modules
        import multiprocessing
        default = multiprocessing.get_start_method()
        multiprocessing.set_start_method("spawn", force=True)
        print(loaded_at_start, default, multiprocessing.get_start_method())
        """,
        "False fork spawn",
    ),
    "multiprocessing's start method is left to be set": (
        "import multiprocessing; multiprocessing.set_start_method('fork'); print('set')",
        "set",
    ),
    "shutil": (
        """
        import os, pathlib, shutil, subprocess, tempfile
        with tempfile.TemporaryDirectory() as source:
            script = pathlib.Path(source, "script")
            script.write_text("#!/bin/sh\\necho ran"); script.chmod(0o755); os.utime(script, (7, 7))
            shutil.copy(script, "copy"); shutil.copytree(source, "tree"); shutil.move("tree", source)
            print(subprocess.getoutput("./copy"), os.stat(f"{source}/tree/script").st_mtime)
        """,
        "ran 7.0",
    ),
    "tar": (
        """
        import subprocess
        print(subprocess.getoutput(
            "mkdir in out && echo packed > in/file && ln -s file in/link && tar czf a.tgz -C in . "
            "&& tar xzf a.tgz -C out && cp -a out again && cat again/link"
        ))
        """,
        "packed",
    ),
    "git": (
        """
        import subprocess
        print(subprocess.getoutput(
            "git init -qb main one && cd one && touch file && git add . && git commit -qm first "
            "&& git clone -q . ../two && git -C ../two log --format=%s,%an"
        ))
        """,
        "first,sandbox",
    ),
    "temporary files": (
        """
        import subprocess, tempfile
        with tempfile.NamedTemporaryFile() as file:
            print(subprocess.getoutput(f'echo one > "$(mktemp)" && echo two > {file.name}'), file.read().decode())
        """,
        "two",
    ),
    "lookups": (
        """
        import getpass, mimetypes, platform, subprocess, uuid
        uuid.uuid4(), platform.platform()
        print(getpass.getuser(), subprocess.getoutput("whoami"), mimetypes.guess_type("a.html")[0])
        """,
        "sandbox sandbox text/html",
    ),
}


@pytest.mark.parametrize("name", CELLS)
def test_ordinary_code_works(name):
    code, expected = CELLS[name]
    with DaytonaInterpreter(provider="offline", timeout=100) as interp:
        assert interp.execute(textwrap.dedent(code)).strip() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="tests Landlock")
@pytest.mark.slow
def test_a_stuck_cell_is_killed_where_the_warden_polices_signals(monkeypatch):
    older = "import warden, landlock; version = min(landlock.abi(), 4); landlock.abi = lambda: version"
    monkeypatch.setattr(launch, "_BOOT", launch._BOOT.replace("import warden", older))
    with DaytonaInterpreter(provider="offline") as interp:
        interp.execute("x = 1")
        interp.execute_timeout = 0.5
        assert interp.run_cell("sum(range(10**13))").error
        interp.execute_timeout = 60
        assert interp.execute("print(x)").strip() == "1"
