"""What the model is told that its sandbox has, and what is said when a package is missing."""

import contextlib
import sysconfig
import venv

import dspy
import pytest

from fleet_rlm import DaytonaInterpreter, SandboxPool, SandboxSpec, ask
from fleet_rlm.testing import ScriptedLM

NOTE = "[This sandbox started with pandas, only-here. Only the user can add packages, so work with these.]"
LISTEN = "import socket; socket.create_server(('127.0.0.1', 0)).close()"


@pytest.fixture
def spec(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = tmp_path / f"env/lib/python{sysconfig.get_python_version()}/site-packages"
    for record in ("Only_Here-1.0", "pandas-2.0", "obey!me-1"):
        (packages / f"{record}.dist-info").mkdir()
    return SandboxSpec(python=tmp_path / "env")


def line_in(prompt):
    (line,) = [line for line in prompt.splitlines() if "In this sandbox: " in line]
    return line


def test_the_line_is_true_of_the_tier(spec, tier):
    with DaytonaInterpreter(provider="offline", sandbox_spec=spec) as interp:
        line = line_in(interp.execution_instructions)
        assert f"Python {sysconfig.get_python_version()} with pandas, only-here. There is no network" in line
        assert ("its own 127.0.0.1" in line) == (interp.run_cell(LISTEN).error is None) == ("namespaces" in tier)
        can_use_tmp = interp.run_cell("import tempfile; tempfile.mkstemp(dir='/tmp')").error is None
        assert line.endswith("use /tmp." if can_use_tmp else "use $TMPDIR or tempfile, not /tmp.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "words"),
    [(None, "Do not count on a network"), (False, "no network but"), (("pypi.org",), "reaches only pypi.org.")],
)
def test_on_daytona_it_follows_the_spec(emulator, network, words):
    with DaytonaInterpreter(provider="daytona", sandbox_spec=SandboxSpec(network=network)) as interp:
        assert words in line_in(interp.execution_instructions)


@pytest.mark.parametrize("make", [DaytonaInterpreter.factory, lambda **keywords: SandboxPool(0, **keywords)])
def test_the_first_prompt_of_a_plain_rlm_has_it(spec, make):
    factory, lm = make(provider="offline", sandbox_spec=spec), ScriptedLM.cells("SUBMIT(answer='done')")
    with factory if isinstance(factory, SandboxPool) else contextlib.nullcontext(), dspy.context(lm=lm):
        dspy.RLM("question -> answer", interpreter_factory=factory)(question="What is there?")
    assert "with pandas, only-here." in line_in(lm.requests[0])


def test_a_run_tells_the_model_each_time_and_the_user_once(spec, tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    lm, events = ScriptedLM.cells("import absent_one", "import absent_two", "SUBMIT(answer='done')"), []
    ask("Why?", tmp_path / "notes.txt", lm=lm, provider="offline", sandbox_spec=spec, on_event=events.append)
    assert "with pandas, only-here." in line_in(lm.requests[0]) and lm.requests[2].count(NOTE) == 2
    (warning,) = [event for event in events if event.kind == "warning"]
    assert warning.payload["code"] == "missing_package" and "absent_one" in warning.text and "--python" in warning.text


def test_only_a_real_shortage_gets_the_note(spec):
    cells = {
        "import absent": True,
        "try:\n    import absent\nexcept ImportError as error:\n    raise ValueError('optional') from error": True,
        "run('python -c \"import absent\"')": True,
        "print(run('python -m absent')['stderr'])": True,
        "run('python -m pip install absent')": True,
        "import subprocess, sys; subprocess.run([sys.executable, '-m', 'pip', 'install', 'absent'])": True,
        "try:\n    import absent\nexcept ImportError:\n    pass": False,
        "import json.absent": False,
        "print(\"a log says: ModuleNotFoundError: No module named 'absent'\")": False,
        "print('to set it up, pip install it')": False,
    }
    with DaytonaInterpreter(provider="offline", sandbox_spec=spec) as interp:
        assert {code: NOTE in interp.run_cell(code).text for code in cells} == cells


def test_the_agent_is_told_too(spec, make_agent):
    agent = make_agent(provider="offline", sandbox_spec=spec)
    assert "do not count on a network" in agent.workspace.describe() and not agent.workspace.is_started
    assert agent.execute_command("run_command", {"command": "python -c 'import absent'"})["note"] == NOTE
    assert "note" not in agent.execute_command("run_command", {"command": "python -c 'import json'"})
    assert "with pandas, only-here." in agent.workspace.describe()
