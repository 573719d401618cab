"""Confinement that ordinary code does not notice."""

import sys
import textwrap

import pytest

from fleet_rlm import DaytonaInterpreter, SandboxSpec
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
    "a child's encoding": (
        """
        import subprocess
        script = "import locale; print(locale.getpreferredencoding(), 'ż')"
        print(subprocess.check_output(["python", "-c", script], text=True))
        """,
        "UTF-8 ż",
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
    "spawn": (
        """
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(eval, ["__import__('sys').flags.no_site"]))
        """,
        "0",
    ),
    "duckdb": (
        """
        import duckdb, subprocess
        duckdb.sql("copy (select 6 as x) to 'table.parquet'")
        script = "import duckdb; print(duckdb.read_parquet('table.parquet').fetchall())"
        print(duckdb.sql("select 1").fetchall(), subprocess.check_output(["python", "-c", script], text=True))
        """,
        "[(1,)] [(6,)]",
    ),
    "await and display": ("import asyncio; display(await asyncio.sleep(0, 5))", "5"),
    "the environment's prefix": ("import sys; print(sys.prefix)", sys.prefix),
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
SLOW_CELLS = {
    "joblib": (
        """
        import joblib, numpy
        large = numpy.ones(10**6)  # goes through a mapped file
        print(joblib.Parallel(2)(joblib.delayed(lambda n: int(large.sum()) * n)(n) for n in range(4)))
        try:
            joblib.Parallel(2)(joblib.delayed(divmod)(1, n) for n in range(4))
        except ZeroDivisionError:
            print("raised")
        """,
        "[0, 1000000, 2000000, 3000000]\nraised",
    ),
    "scikit-learn": (
        """
        from sklearn import cluster, datasets, model_selection
        points, groups = datasets.make_blobs(90, centers=[[0, 0], [50, 50]], random_state=0)
        model = cluster.KMeans(2, random_state=0)
        print(model_selection.cross_val_score(model, points, groups, cv=2, scoring="rand_score", n_jobs=2))
        print(len(model.fit(points).cluster_centers_))
        """,
        "[1. 1.]\n2",
    ),
}
# What only the namespace tier has: the cell, what it prints there, and a part of the hint that it gets without.
MACHINE_CELLS = {
    "/tmp": ("open('/tmp/x', 'w').write('kept'); print(run('cat /tmp/x')['stdout'])", "kept", "$TMPDIR"),
    "/tmp from a library": (
        "import sqlite3; print(sqlite3.connect('/tmp/x.db').execute('select 1').fetchone())",
        "(1,)",
        "$TMPDIR",
    ),
    "/tmp from a shell": (
        "done = run('echo kept > /tmp/x && cat /tmp/x'); assert done['ok'], done['stderr']; print(done['stdout'])",
        "kept",
        "$TMPDIR",
    ),
    "openpty": ("import os; print(os.isatty(os.openpty()[1]))", "True", "with pipes"),
    "pty": ("import os, pty; print(os.ttyname(pty.openpty()[1]))", "/dev/pts/0", "with pipes"),
    "getpwuid": ("import os, pwd; print(pwd.getpwuid(os.getuid()).pw_name)", "sandbox", "getpass.getuser()"),
    "getpwall": ("import pwd; print(pwd.getpwall()[0].pw_name)", "sandbox", "getpass.getuser()"),
    "psutil": ("import psutil; print(psutil.Process().memory_info().rss > 0)", "True", "Keep the Popen"),
    "a search with psutil": (
        """
        import psutil, subprocess
        subprocess.Popen(["sleep", "60"])
        print(sum(process.info["name"] == "sleep" for process in psutil.process_iter(["name"])))
        """,
        "1",
        "Keep the Popen",
    ),
    "/proc": ("print(open('/proc/self/status').read(5))", "Name:", "Keep the Popen"),
    **{
        command: (
            f"""
            import subprocess
            subprocess.Popen(["sleep", "60"])
            print(subprocess.run({command.split()}, check=True, stdout=subprocess.PIPE, text=True).stdout)
            """,
            expected,
            "Keep the Popen",
        )
        for command, expected in {"ps -C sleep -o args=": "sleep 60", "pgrep -cx sleep": "1"}.items()
    },
    "a server": (
        """
        import http.server, threading, urllib.request
        class Handler(http.server.SimpleHTTPRequestHandler):
            def log_message(*_): pass
        open("page", "w").write("served")
        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.handle_request).start()
        print(urllib.request.urlopen(f"http://localhost:{server.server_port}/page").read().decode())
        """,
        "served",
        "test client",
    ),
    "an asyncio server": (
        """
        import asyncio
        server = await asyncio.start_server(lambda _, writer: writer.write(b"served"), "127.0.0.1")
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        print((await reader.read(6)).decode())
        """,
        "served",
        "test client",
    ),
    "Manager": ("import multiprocessing; print(multiprocessing.Manager().dict(a=1))", "{'a': 1}", "not Manager"),
    "forkserver": (
        """
        import multiprocessing
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            print(pool.apply(eval, ["__import__('sys').flags.no_site"]))
        """,
        "0",
        "not Manager or forkserver",
    ),
}


def run(code, **spec):
    with DaytonaInterpreter(provider="offline", timeout=100, sandbox_spec=SandboxSpec(**spec)) as interp:
        return interp.run_cell(textwrap.dedent(code))


def assert_prints(code, expected, **spec):
    result = run(code, **spec)
    assert (result.error, result.stdout.strip(), result.stderr) == (None, expected, "")


@pytest.mark.parametrize("name", [*CELLS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CELLS)])
def test_ordinary_code_works(name, tier):
    assert_prints(*(CELLS | SLOW_CELLS)[name])


@pytest.fixture(params=MACHINE_CELLS)
def machine_cell(request, needs):
    if request.param.startswith(("ps ", "pgrep ")):
        needs("pgrep")
    return MACHINE_CELLS[request.param]


def test_the_namespace_tier_is_a_whole_machine(machine_cell, best_tier):
    assert_prints(*machine_cell[:2])


def test_the_plain_tier_says_what_to_do_instead(machine_cell, plain_tier):
    code, _, hint = machine_cell
    result = run(code)
    assert result.error
    assert hint in result.error + result.stderr
    assert (result.error + result.stderr).count("This sandbox") == 1


@pytest.mark.parametrize("code", ["open('/etc/hostname')", "int('/tmp/x')", "import socket; raise EOFError"])
def test_other_errors_get_no_hint(code, plain_tier):
    assert "This sandbox" not in run(code).error


def test_duckdb_plans_for_the_memory_that_the_sandbox_has(tier):
    code = """
        import duckdb
        size, unit = duckdb.sql("select current_setting('memory_limit')").fetchall()[0][0].split()
        print(1 < float(size) < 2, unit)
        """
    assert_prints(code, "True GiB", memory_mib=2048)


@pytest.mark.slow
def test_joblib_works_in_a_fork_and_after_a_rollback(tier):
    cell = "import joblib; print(joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in range(3)))"
    with DaytonaInterpreter(provider="offline", timeout=100) as interp:
        interp.execute(cell)
        with interp.fork() as copy:
            assert copy.run_cell(cell).stdout == "[0, 1, 2]\n"
        assert interp.run_cell(cell).stdout == "[0, 1, 2]\n"
        assert interp.run_cell("import os; os._exit(1)").error
        assert interp.run_cell(cell).stdout == "[0, 1, 2]\n"


def test_pth_files_are_read_inside_a_cell(tier, tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    (packages / "inner").mkdir(parents=True)
    (packages / "inner/nested.py").write_text("import os; user = os.environ['USER']")
    (packages / "nested.pth").write_text("inner\nimport sys; print('read')\n")
    monkeypatch.syspath_prepend(packages)
    assert_prints("print('before'); import nested, json, pytest; print(nested.user)", "before\nread\nsandbox")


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
