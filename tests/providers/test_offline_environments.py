"""`SandboxSpec(python=...)`: an existing environment is used, and is trusted with nothing."""

import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

from fleet_rlm import ConfigurationError, DaytonaInterpreter, SandboxSpec
from fleet_rlm.providers.offline import exposure

LIBRARY = f"lib/python{sysconfig.get_python_version()}"
READ = "def read(path):\n    try: return open(path).read()\n    except OSError: return 'refused'\nread(path)"
OTHERS = [Path("/usr/bin/python3"), *sorted(Path.home().glob(".pyenv/versions/3.1[03].*/bin/python"))]


def using(python, provider="offline"):
    return DaytonaInterpreter(provider=provider, sandbox_spec=SandboxSpec(python=python))


@pytest.fixture
def env(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (tmp_path / "env" / LIBRARY / "site-packages/only_here.py").write_text("VALUE = 42")
    return tmp_path / "env"


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/secret.py").write_text("KEY = 'hunter2'")
    return tmp_path / "private/secret.py"


@pytest.mark.parametrize("name", ["", "bin/python"])
def test_cells_and_commands_get_its_packages_and_cannot_change_them(env, name, tier):
    with using(env / name) as interp:
        assert interp.session.isolation == tier
        assert interp.run_cell("import only_here, sys\nonly_here.VALUE, sys.prefix").value == (42, str(env))
        assert interp.execute("run('python -c \"import only_here; print(only_here.VALUE)\"')['stdout']") == "42\n"
        assert "No module named 'dspy'" in interp.run_cell("import dspy").error
        assert interp.run_cell("open(only_here.__file__, 'w')").error
        assert interp.run_cell("import os; os._exit(1)").error_kind == "crash"
        assert interp.run_cell("only_here.VALUE").value == 42
    assert (env / LIBRARY / "site-packages/only_here.py").read_text() == "VALUE = 42"


@pytest.mark.slow
@pytest.mark.parametrize("python", OTHERS, ids=str)
@pytest.mark.parametrize("how", ["itself", "--symlinks", "--copies"])
def test_another_python_runs_as_it_does_outside(python, how, tmp_path, tier):
    probe = "import sqlite3, ssl, sys; print(sys.version_info >= (3, 10), sys.version, sys.prefix)"
    if not python.exists() or subprocess.check_output([python, "-c", probe]).startswith(b"False"):
        pytest.skip("there is no such Python")
    if how != "itself":
        subprocess.run([python, "-m", "venv", "--without-pip", how, tmp_path / "env"], check=True)
        python = tmp_path / "env/bin/python"
    expected = subprocess.check_output([python, "-c", probe], text=True)
    with using(python) as interp:
        assert interp.execute(probe) == expected
        assert interp.execute("run(command)['stdout']", {"command": f"python -c {shlex.quote(probe)}"}) == expected


@pytest.mark.slow
def test_libraries_are_adapted_to_the_tier_there_too(tier):
    code = "import duckdb, joblib\nduckdb.sql('select 1').fetchall(), joblib.Parallel(2)([joblib.delayed(abs)(-2)] * 2)"
    with using(sys.prefix) as interp:
        assert interp.execute(code) == "([(1,)], [2, 2])"


def test_pth_files_work_inside_and_only_there(env, secret, tmp_path, tier):
    packages, mark = env / LIBRARY / "site-packages", secret.with_name("ran")
    (packages / "extra").mkdir()
    (packages / "extra/added.py").write_text("VALUE = 7")
    lines = ["extra", secret.parent, "import sys; sys.hooked = True", f"import os; os.system('touch {mark}')"]
    (packages / "hooks.pth").write_text("\n".join(map(str, lines)))
    with using(env) as interp:
        assert interp.run_cell("import added, sys\nadded.VALUE, sys.hooked").value == (7, True)
        assert "ModuleNotFoundError" in interp.run_cell("import secret").error
    assert not mark.exists()


def test_its_interpreter_starts_only_once_confined(env, secret, tier):
    mark = secret.with_name("ran")
    (env / "bin/python").unlink()
    (env / "bin/python").write_text(f'#!/bin/sh\ntouch {mark}\nWRAPPED=yes exec /usr/bin/python3 "$@"\n')
    (env / "bin/python").chmod(0o755)
    with using(env) as interp:
        assert interp.execute("import os; os.environ['WRAPPED']") == "yes"
    assert not mark.exists()


@pytest.mark.parametrize("link", ["share", "include", "lib", f"{LIBRARY}/site-packages", f"{LIBRARY}/site-packages/x"])
def test_no_link_widens_what_can_be_read(env, secret, link, tier):
    shutil.rmtree(env / link, ignore_errors=True)
    (env / link).symlink_to(secret.parent)
    (env / ".env").write_text("KEY=hunter2")
    with using(env) as interp:
        for path in (secret, env / link / secret.name, env / ".env"):
            assert interp.execute(READ, {"path": str(path)}) == "refused"


def test_of_the_python_that_it_rests_on_it_gets_no_package_and_no_neighbour(env, tmp_path, tier):
    base = tmp_path / "base"
    private = [base / LIBRARY / "site-packages/mine.py", base / "bin/deploy", base / "lib/notes", base / "share/keys"]
    for file in (*private, base / LIBRARY / "os.py"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("text")
    (base / "bin/python3").write_text('#!/bin/sh\nexec /usr/bin/python3 "$@"\n')
    (base / "bin/python3").chmod(0o755)
    (env / "bin/python").unlink()
    (env / "bin/python").symlink_to(base / "bin/python3")
    (env / "pyvenv.cfg").write_text(f"home = {base}/bin\ninclude-system-site-packages = true")
    with using(env) as interp:
        assert interp.execute(READ, {"path": str(base / LIBRARY / "os.py")}) == "text"
        assert {interp.execute(READ, {"path": str(path)}) for path in private} == {"refused"}


def test_the_systems_python_still_runs_where_the_host_runs_on_it(env, monkeypatch, tier):
    command = ["/usr/bin/python3", "-c", "import sysconfig; print(sysconfig.get_path('stdlib'))"]
    stdlib = subprocess.check_output(command, text=True).strip()
    host = exposure.host_python()._replace(stdlib=stdlib)
    monkeypatch.setattr(exposure, "host_python", lambda: host)
    monkeypatch.setattr(exposure, "sys", SimpleNamespace(path=[stdlib]))
    with using(env) as interp:
        assert interp.execute("run(command)['stdout']", {"command": shlex.join(command)}) == f"{stdlib}\n"


def test_what_is_no_environment_is_refused_with_the_reason(env, secret, tmp_path):
    def refusal(path):
        with pytest.raises(ConfigurationError, match="cannot be used") as caught:
            using(path).start()
        return str(caught.value)

    assert "no such file" in refusal(tmp_path / "absent")
    assert "no bin/python" in refusal(secret.parent)
    python = env / "bin/python"
    (env / "pyvenv.cfg").unlink()
    assert "no pyvenv.cfg" in refusal(env)
    (env / "pyvenv.cfg").write_text(f"home = {secret.parent}")
    python.unlink()
    python.symlink_to(secret)
    assert "not the interpreter of an installed Python" in refusal(env)
    python.unlink()
    python.touch()
    assert "not the interpreter of an installed Python" in refusal(env)
    (env / "pyvenv.cfg").unlink()
    (env / "lib/python3.9").mkdir()
    (env / "lib/python3.9/os.py").touch()
    assert "Python 3.9, and the sandbox needs 3.10" in refusal(env)


def test_one_that_a_sandbox_could_change_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_RLM_HOME", str(tmp_path))
    venv.create(tmp_path / "volumes/notes/env", symlinks=True)
    with pytest.raises(ConfigurationError, match="in a volume"):
        using(tmp_path / "volumes/notes/env").start()


def test_daytona_refuses_it(env, emulator):
    with pytest.raises(ConfigurationError, match="environment of this machine"):
        using(env, "daytona").start()
