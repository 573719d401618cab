"""What a model assumes of a cell or a command, from notebooks and shells."""

import pytest
from support import eventually

from fleet_rlm import DaytonaInterpreter, ExecutionTimeout, Limits, ask
from fleet_rlm.driver.output import without_redraws
from fleet_rlm.testing import ScriptedLM

HABITS = [
    ("6 * 7", "42"),
    ("_ + 1", "43"),
    ("'ż'; 5;  # quiet", ""),
    ("_", "43"),
    ("'a;' # ;", "a;"),
    ("for _ in range(3): pass\n9", "9"),
    ("_", "2"),
    ("import sys; print('a'); sys.exit(0); print('b')", "a\n"),
    ("  y = 1\n  y", "1"),
    ("display([1], 2)", "[1]\n2\n"),
    ("import argparse; argparse.ArgumentParser().parse_args()", "Namespace()"),
    ("import pickle\nclass A: pass\ntype(pickle.loads(pickle.dumps(A())))", "<class '__main__.A'>"),
    ("import inspect\ndef f(): pass\ninspect.getsource(f)", "def f(): pass\n"),
    ("from __future__ import annotations\nimport os", ""),
    ("def g(x: Later): pass\ng.__annotations__", "{'x': 'Later'}"),
    ("import asyncio\nq = asyncio.Queue()\ntask = asyncio.create_task(q.get())\nawait asyncio.sleep(0)", ""),
    ("asyncio.run(asyncio.sleep(0, 2))", "2"),
    ("await q.put(4)\nawait task", "4"),
    ("await asyncio.sleep(0)\nsys.exit()", ""),
    ("await asyncio.sleep(0, 1)", "1"),
]


def test_habits(interp):
    assert [(code, interp.execute(code)) for code, _ in HABITS] == HABITS
    assert all("UserWarning: w" in interp.execute("import warnings; warnings.warn('w')") for _ in range(2))
    assert "number of items" in interp.execute("help(len)")
    assert interp.execute("await asyncio.sleep(0)\nSUBMIT(a=1)").a == 1
    assert "asyncio" not in interp.run_cell("await q.put(1 / 0)").error
    assert interp.run_cell("sys.exit(3)").error.endswith("SystemExit: 3")
    for code, advice in {
        "x = 1\n!ls -l": "run('ls -l')",
        "files = !ls": "run('ls')",
        "%pip install rich": "run('python -m pip install rich')",
        "%matplotlib inline": "without that line",
        "len?": "help(len)",
    }.items():
        assert advice in interp.run_cell(code).error


def test_a_cell_that_timed_out_awaiting_does_not_go_on_and_a_crash_leaves_a_loop():
    with DaytonaInterpreter(provider="offline") as interp:
        interp.execute("import asyncio, os; gate = asyncio.Event()")
        interp.execute_timeout = 0.3
        with pytest.raises(ExecutionTimeout):
            interp.execute("await gate.wait()\nprint('went on')")
        interp.execute_timeout = 60
        assert interp.execute("gate.set()\nawait asyncio.sleep(0.01)") == ""
        assert interp.run_cell("os._exit(1)").error_kind == "crash"
        assert interp.execute("await asyncio.sleep(0.01, 1)") == "1"


def write(interp, files):
    code = "import pathlib\nfor p, t in files.items():\n"
    code += "    pathlib.Path(p).parent.mkdir(parents=True, exist_ok=True); pathlib.Path(p).write_text(t)"
    return interp.execute(code, {"files": files})


def test_the_workspace_comes_before_installed_packages_and_after_the_standard_library(interp):
    write(interp, {"tenacity/__init__.py": "mine = 1", "colorsys.py": "", "sub/near.py": "x = 2"})
    assert interp.execute("import tenacity; tenacity.mine") == "1"
    assert "not the workspace's colorsys.py" in interp.execute("import colorsys; colorsys.rgb_to_hsv")
    assert interp.execute("import os; os.chdir('sub'); import near; near.x") == "2"


def test_an_edited_module_is_reloaded_by_an_import_and_named_until_then(interp):
    files = {"p/__init__.py": "from .use import f", "p/use.py": "from .base import N\ndef f(): return N"}
    write(interp, files | {"p/base.py": "N = 1; gone = 0", "other.py": "print('ran')"})
    cell = "import other\nfrom p import f\nf()"
    assert interp.execute(cell) == "ran\n1"
    write(interp, {"p/base.py": "N = 2; here = 0"})
    assert "base.py. The old code runs" in interp.run_cell("f()").stderr
    result = interp.run_cell(cell)
    assert (result.value, result.stdout, "Reloaded" in result.stderr) == (2, "", True)
    assert interp.execute("import p.base; hasattr(p.base, 'gone')") == "False"
    write(interp, {"p/base.py": "N = ("})
    assert all("SyntaxError" in interp.run_cell(cell).error for _ in range(2))
    assert interp.run_cell(f"pathlib.Path('p/base.py').write_text('N = 3')\n{cell}").value == 3
    write(interp, {"other.py": "print('new')"})
    assert interp.execute("import importlib, other; importlib.reload(other);") == "new\n"
    assert "ModuleNotFoundError" in interp.run_cell("pathlib.Path('other.py').unlink()\nimport other").error


@pytest.mark.slow
def test_a_second_pytest_main_runs_the_new_code_and_the_new_tests():
    cell = "import pytest\nint(pytest.main(['-q', '--disable-plugin-autoload', '--capture=sys', '--rootdir=.', '.']))"
    with DaytonaInterpreter(provider="offline") as interp:
        write(interp, {"pytest.ini": "", "m.py": "N = 1", "test_m.py": "from m import N\ndef test(): assert N == 2"})
        assert interp.run_cell(cell).value == 1
        write(interp, {"m.py": "N = 2"})
        assert interp.run_cell(cell).value == 0
        write(interp, {"test_m.py": "def test(): assert 0"})
        assert interp.run_cell(cell).value == 1


def test_output_that_starts_like_an_error_is_no_failed_step():
    events = []
    lm = ScriptedLM.cells("print('[Error] disk full')", "'[Type Error] x'", "1 / 0", "SUBMIT('done')")
    ask("Why?", lm=lm, on_event=events.append)
    errors = [event.payload["error"] for event in events if event.payload.get("error")]
    assert len(errors) == 1 and "ZeroDivisionError" in errors[0]


# Each leaves the command's process group in its own way, and writes its pid once it has.
STRAY = "sh -c 'echo $$ >>pids; exec sleep 300'"
DAEMON = f'python3 -c "import subprocess, sys; subprocess.Popen(sys.argv[1:], start_new_session=True)" env -i {STRAY}'
STRAYS = f": >pids; timeout 300 {STRAY} | cat & (setsid {STRAY} &); {DAEMON} >/dev/null 2>&1; sleep 300"
WAIT = "import os, time\nwhile not os.path.exists('pids') or len(open('pids').readlines()) < 3: time.sleep(0.01)\n"
ALIVE = "run('for pid in $(cat pids); do kill -0 $pid && echo alive || echo gone; done')['stdout'].split()"


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(f"run({STRAYS!r}, 1.5)", id="time-out", marks=pytest.mark.slow),
        pytest.param(f"job = start_background_process({STRAYS!r})\n{WAIT}kill_process(job)", id="kill_process"),
        pytest.param(
            f"import threading; threading.Thread(target=run, args=[{STRAYS!r}]).start()\n{WAIT}os._exit(1)", id="crash"
        ),
    ],
)
def test_a_command_that_is_killed_leaves_no_process(interp, code):
    interp.run_cell(code)
    eventually(lambda: interp.run_cell(ALIVE).value == ["gone"] * 3, within=10)


COUNT = "for n in range(2000): print(f'\\r{n} of 2000 files are done', end='')"
NOISY = f"{COUNT}\nprint('\\nERROR boom')\n{COUNT}"


def test_redraws_do_not_crowd_out_a_real_line(interp):
    result = interp.run_cell(NOISY)
    assert result.stdout.count("\r") == 4000
    redrawn = "[... 1,999 redraws of a line (\\r) left out ...]\n1999 of 2000 files are done"
    assert result.text == f"{redrawn}\nERROR boom\n{redrawn}"
    write(interp, {"noisy.py": NOISY})
    assert len(interp.execute("done = run('python3 noisy.py'); done")) < 300
    assert interp.run_cell("done").value["stdout"] == result.stdout
    interp.execute("job = start_background_process('python3 noisy.py')\nwhile read_process_logs(job)['running']: pass")
    assert interp.run_cell("read_process_logs(job)['output']").value == result.text


def test_redraws_give_way_at_the_limit_on_output_and_in_the_agents_commands(make_agent):
    with DaytonaInterpreter(provider="offline", limits=Limits(output_bytes=20_000)) as interp:
        assert "ERROR boom" in interp.execute(NOISY)
    result = make_agent().execute_command("run_command", {"command": f"python3 <<'E'\n{NOISY}\nE"})
    assert "ERROR boom" in result["stdout"] and len(result["stdout"]) < 300


def test_other_carriage_returns_stay_and_so_does_a_message_that_was_drawn_over():
    for text in ("a\r\n" * 50, "10%\r50%\r100%\n" * 50):
        assert without_redraws(text) == text
    assert without_redraws("1%\r" * 20 + "disk full\r" + "2%\r" * 20).endswith("\ndisk full\n2%")


@pytest.mark.slow
@pytest.mark.contract
def test_the_agents_command_leaves_nothing_after_a_time_out_and_shows_a_hidden_failure(provider, make_agent):
    agent = make_agent()

    def command(text, **more):
        return agent.execute_command("run_command", {"command": text, **more})

    assert command("timeout 6 sh -c 'sleep 1; echo x > f' | tail", timeout=0.5)["exit_code"] == 124
    assert command("sleep 1; test -e f")["exit_code"] == 1
    assert command("sh -c 'exit 3' | tail")["failed_inside"] == {"sh -c exit 3": 3}


def test_the_source_of_a_cell_is_found_however_late_it_is_asked_for():
    with DaytonaInterpreter() as interp:
        interp.execute("def early(): pass")
        assert interp.execute("import inspect\ninspect.getsource(early)") == "def early(): pass\n"
        assert interp.execute("def late(): pass\ninspect.getsource(late)") == "def late(): pass\n"
