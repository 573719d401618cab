import json
import os
import subprocess
import sys

import pytest

from fleet_rlm import DaytonaInterpreter, SandboxLost
from fleet_rlm.cli.console import printable


def test_help_needs_no_settings(cli, monkeypatch):
    monkeypatch.setenv("FLEET_RLM_PROVIDER", "nonsense")
    commands = cli("--help").stdout.partition("Commands:")[2]
    assert "daytona-smoke" in commands and "..." not in commands
    done = cli("exec", "1")
    assert done.returncode == 1 and "FLEET_RLM_PROVIDER" in done.stderr and done.stderr.count("\n") == 1


def test_exec_takes_code_a_file_or_stdin(cli, tmp_path):
    code = "print('é')\n6 * 7"
    (script := tmp_path / "my script.py").write_bytes(code.replace("\n", "\r\n").encode("utf-8-sig"))
    outputs = [cli("exec", code).stdout, cli("exec", script).stdout, cli("exec", stdin=code.encode()).stdout]
    assert outputs == ["é\n42\n", "é\n", "é\n42\n"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_exec_names_an_encoding_that_it_cannot_read(cli, encoding):
    done = cli("exec", stdin="print(1)\nprint(2)\nprint('é')".encode(encoding))
    assert done.returncode == 1 and "not UTF-8" in done.stderr


def test_exec_reports_errors_and_submissions(cli):
    failed = cli("exec", "print('before'); 1 / 0")
    assert (failed.returncode, failed.stdout) == (1, "before\n") and "ZeroDivisionError" in failed.stderr
    assert json.loads(cli("exec", "SUBMIT(tags={'a'})").stdout) == {"tags": ["a"]}
    assert (
        json.loads(cli("exec", "--json", "print(1); (2, 3)").stdout).items()
        >= {"stdout": "1\n", "value": [2, 3]}.items()
    )
    assert "no file absent.py" in cli("exec", "absent.py").stderr
    assert ". is a folder" in cli("exec", ".").stderr


SIGTERM_AT_A_BAD_MOMENT = """
import asyncio, signal, sys, time
from fleet_rlm import cli

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def in_a_finalizer():
    Garbage()
    time.sleep(600)

def as_asyncio_wakes_a_task():
    def on_event(frame, event, _):
        if (event, frame.f_code.co_name) == ("call", "_run"):
            signal.raise_signal(signal.SIGTERM)

    async def wait():
        sys.setprofile(on_event)
        await asyncio.sleep(0)

    asyncio.run(wait())

def app():
    try:
        globals()[sys.argv[1]]()
    finally:
        print("cleaned up")

cli.app, cli._CLEAN_UP_SECONDS = app, 1
cli.main()
"""


@pytest.mark.parametrize("moment", ["in_a_finalizer", "as_asyncio_wakes_a_task"])
def test_sigterm_ends_a_command_wherever_it_lands(moment):
    done = subprocess.run([sys.executable, "-c", SIGTERM_AT_A_BAD_MOMENT, moment], capture_output=True, timeout=20)
    assert (done.returncode, done.stdout) == (143, b"cleaned up\n")


def test_control_codes_are_spelled_out():
    assert printable("\x1b[2Jok\ré\r\n\t\x9b") == "\\x1b[2Jok\\ré\r\n\t\\x9b"


def test_doctor_says_what_to_do_and_fails_on_a_wrong_key(cli, emulator, monkeypatch):
    findings = {item["subject"]: item for item in json.loads(cli("doctor", "--json").stdout)}
    assert [findings[name]["status"] for name in ("provider", "confinement", "model")] == ["ok", "ok", "missing"]
    assert "DSPY_LM_MODEL" in findings["model"]["remedy"]
    monkeypatch.setenv("DAYTONA_API_KEY", "a-wrong-key")
    done = cli("doctor")
    assert done.returncode == 1 and "DAYTONA_API_KEY" in done.stdout and "a-wrong-key" not in done.stdout


def test_the_emulator_command_prints_an_environment_that_works(cli, monkeypatch):
    with subprocess.Popen([sys.executable, "-m", "fleet_rlm", "emulator"], stdout=subprocess.PIPE) as server:
        try:
            for name, value in json.loads(server.stdout.readline())["daytona"].items():
                monkeypatch.setenv(name, value)
            assert cli("exec", "--provider", "daytona", "6 * 7").stdout == "42\n"
        finally:
            server.terminate()
    assert server.returncode == 0


def test_prune_deletes_orphans_and_spares_a_sandbox_in_use(cli, emulator):
    program = "import os, fleet_rlm; kept = fleet_rlm.DaytonaInterpreter(); kept.start(); os._exit(0)"
    subprocess.run([sys.executable, "-c", program], check=True)
    with DaytonaInterpreter() as interp:
        listed = {row["id"]: row["orphan"] for row in json.loads(cli("sandbox", "list", "--json").stdout)}
        assert listed.pop(interp.session.sandbox_id) is False
        assert json.loads(cli("sandbox", "prune", "--json").stdout) == {"deleted": list(listed)}
        assert len(listed) == len(emulator.sandboxes) == 1 and interp.execute("1") == "1"
        assert cli("sandbox", "prune", "--all").stdout == "Deleted 1.\n"
        with pytest.raises(SandboxLost):
            interp.execute("1")


def test_exec_behaves_like_a_script(cli, tmp_path):
    (script := tmp_path / "job.py").write_text("import sys; print(__file__, '\\u20ac'); sys.exit(3)")
    command = [sys.executable, "-m", "fleet_rlm", "exec", "--provider", "offline", script]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, "job.py \\u20ac\n", "")
    assert cli("exec", "raise SystemExit").returncode == 0
    assert json.loads(cli("exec", "--json", "[float('nan')]").stdout)["value"] == ["NaN"]


SCRIPTS = {
    "a last expression": "import os, sys\nsys.stdout.write(os.path.basename(sys.argv[0]))",
    "threads and atexit": """
import atexit, concurrent.futures, threading, time
atexit.register(print, "bye")
idle = concurrent.futures.ThreadPoolExecutor()
idle.submit(int).result()
threading.Thread(target=lambda: (time.sleep(0.2), print("done"))).start()
raise SystemExit(3)
""",
    "an error": "import atexit\natexit.register(print, 'bye')\ndef fail():\n    raise KeyError(1)\nfail()",
    "processes": "import multiprocessing\nmultiprocessing.Process(target=print, args=['child']).start()",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_exec_of_a_file_prints_what_python_does(cli, tmp_path, name):
    (script := tmp_path / "job.py").write_text(SCRIPTS[name])
    done = cli("exec", "--provider", "offline", script)
    python = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (python.returncode, python.stdout)
    assert done.stderr == python.stderr.replace(str(script), "job.py")


def test_exec_warns_of_cut_output_and_can_keep_more(cli):
    code = "print('x' * 3_000_000)"
    assert "Raise --output-bytes" in cli("exec", "--provider", "offline", code).stderr
    done = cli("exec", "--provider", "offline", "--output-bytes", "4000000", code)
    assert (len(done.stdout), done.stderr) == (3_000_001, "")


@pytest.mark.parametrize("value", ["False", "True", "-1", "'No such day'"])
def test_exec_exits_as_python_does(cli, value):
    code = f"import sys; sys.exit({value})"
    done = cli("exec", "--provider", "offline", code)
    python = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (python.returncode, python.stderr)


@pytest.mark.slow
def test_exec_fails_when_its_output_cannot_be_written():
    with open("/dev/full", "wb") as full:
        command = [sys.executable, "-m", "fleet_rlm", "exec", "print(1)"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1 and b"No space left" in done.stderr


def test_sigterm_deletes_the_sandbox(emulator):
    command = [sys.executable, "-m", "fleet_rlm", "exec", "print('up')\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as running:
        assert running.stdout.readline() == b"up\n"
        running.terminate()
    assert running.returncode == 143 and not emulator.sandboxes
