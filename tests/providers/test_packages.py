"""`SandboxSpec.packages`, with wheels and a build back end that the tests make, so that no index is reached."""

import io
import logging
import pickle
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from fleet_rlm import DaytonaInterpreter, SandboxSpec, ask, list_snapshots
from fleet_rlm.errors import ConfigurationError, ImageError
from fleet_rlm.testing import ScriptedLM

pytestmark = pytest.mark.slow

BACKEND = """
import os, pathlib, tomllib, zipfile

def get_requires_for_build_wheel(settings=None):
    return tomllib.loads(open("pyproject.toml").read()).get("also", [])

def build_wheel(folder, settings=None, metadata=None):
    project = tomllib.loads(open("pyproject.toml").read())
    exec(project.get("run", ""))
    name, tag = project["name"], project.get("tag", "py3-none-any")
    with zipfile.ZipFile(f"{folder}/{name}-1-{tag}.whl", "w") as wheel:
        seen = sorted(map(str, pathlib.Path().rglob("*")))
        wheel.writestr(f"{name}.py", open("code.txt").read() + f"\\nSEEN = {seen}\\nBUILD = {os.urandom(8)}")
        needs = "".join(f"Requires-Dist: {each}\\n" for each in project["needs"])
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1\\n{needs}")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", f"Wheel-Version: 1.0\\nTag: {tag}\\n")
        wheel.writestr(f"{name}-1.dist-info/entry_points.txt", f"[console_scripts]\\n{name} = {name}:main\\n")
    return f"{name}-1-{tag}.whl"
"""


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The only place where the installers look."""
    (folder := tmp_path / "index").mkdir()
    for name in ("UV_OFFLINE", "UV_NO_CACHE", "PIP_NO_INDEX", "PIP_NO_CACHE_DIR"):
        monkeypatch.setenv(name, "1")
    for name in ("UV_FIND_LINKS", "PIP_FIND_LINKS"):
        monkeypatch.setenv(name, str(folder))
    return folder


@pytest.fixture(params=["uv", "pip"])
def installer(request, monkeypatch, needs):
    if request.param == "pip":
        monkeypatch.setenv("PATH", "")
    else:
        needs("uv")


def wheel(folder, name, version="1", needs=(), files=None):
    info, path = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in (files or {f"{name}.py": f"VERSION = {version!r}\ndef main(): print('ran')"}).items():
            archive.writestr(member, text)
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        archive.writestr(f"{info}/METADATA", "\n".join([*lines, *(f"Requires-Dist: {each}" for each in needs), ""]))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def project(tmp_path, index):
    """Writes one whose back end is in its own tree, or else in the wheel that `tools` names."""

    def write(name="mine", needs=(), tools=(), **more):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        top = "".join(f"{key} = {value!r}\n" for key, value in {"name": name, "needs": [*needs], **more}.items())
        system = f"[build-system]\nrequires = {[*tools]}\nbuild-backend = 'backend'\n"
        (folder / "pyproject.toml").write_text(top + system + ("" if tools else "backend-path = ['.']\n"))
        (folder / "code.txt").write_text("def main(): print('mine ran')")
        if not tools:
            (folder / "backend.py").write_text(BACKEND)
        return folder

    return write


def value(code, *packages, **spec):
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(packages=packages, **spec)) as interp:
        result = interp.run_cell(f"from subprocess import getoutput\n{code}")
        result.raise_for_error()
        return result.value


def test_a_package_is_added_to_the_rest_and_is_fetched_once(index, installer):
    path = wheel(index, "tiny")
    code = "import tiny, pytest; getoutput('tiny; python -c \"import tiny, pytest\"; pytest --version')"
    assert value(code, "tiny") == f"ran\npytest {pytest.__version__}"
    path.unlink()
    assert value("import tiny; tiny.VERSION", "tiny") == "1"
    assert [snapshot.state for snapshot in list_snapshots()] == ["ready"]


def test_what_a_package_needs_keeps_the_hosts_version_unless_it_cannot(index):
    for number in (version("iniconfig"), "999"):
        wheel(index, "iniconfig", number)
    wheel(index, "easy", needs=["iniconfig"])
    wheel(index, "picky", needs=["iniconfig>998"])
    code = "from importlib.metadata import version; version('iniconfig')"
    assert (value(code, "easy"), value(code, "picky")) == (version("iniconfig"), "999")


def test_a_project_is_installed_on_every_provider_and_built_again_only_when_it_changes(provider, project):
    folder = project(needs=["pytest"])
    (folder / ".gitignore").write_text("private\n")
    for name in (".env", "private"):
        (folder / name).write_text("KEY=secret")
    code = "import mine; [mine.SEEN, mine.BUILD, getoutput('mine')]"
    seen, build, output = value(code, folder)
    assert ("code.txt" in seen, ".env" in seen, "private" in seen, output) == (True, False, False, "mine ran")
    (folder / ".env").write_text("KEY=other")
    assert value(code, folder)[1] == build
    (folder / "code.txt").write_text("def main(): print('edited')")
    assert value(code, folder)[2] == "edited"
    assert sum(snapshot.name.startswith("fleet-rlm-") for snapshot in list_snapshots()) == 1


@pytest.mark.parametrize("size", [{}, {"memory_mib": 2048}])
def test_dspy_and_pandas_stay_on_every_provider(provider, index, size):
    code = "from importlib.util import find_spec; [bool(find_spec(name)) for name in ('dspy', 'pandas', 'pytest')]"
    assert value(code, "pytest", **size) == [True] * 3


def test_a_missing_package_is_named_on_every_provider(provider, index):
    with pytest.raises(ImageError, match="no-such-package"):
        value("1", "no-such-package")


def test_extras_markers_build_tools_and_other_local_packages(project, index, tmp_path):
    wheel(index, "tool", files={"backend.py": BACKEND})
    for name in ("late", "wanted"):
        wheel(index, name)
    needs = ["mine[a]; extra == 'all'", "wanted; extra == 'a' and os_name == 'posix'", "absent; extra == 'b'"]
    needs += ["absent; extra == 'a' and os_name == 'nt'", "other", "ready"]
    folder = project(needs=needs, tools=["tool"], also=["late"], run="import late")
    code = "import importlib.util, mine, other, ready, wanted; importlib.util.find_spec('late')"
    assert value(code, f"{folder}[all]", project("other"), wheel(tmp_path, "ready")) is None


def test_a_build_is_confined_even_if_sandboxes_need_not_be(project, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_RLM_ALLOW_UNCONFINED", "1")
    (secret := tmp_path / "secret").write_text("x")
    with pytest.raises(ImageError, match=r"(?s)could not be built.*(PermissionError|FileNotFoundError)"):
        value("1", project(run=f"open({str(secret)!r})"))


@pytest.mark.parametrize("where", ["needs", "tools", "also"])
@pytest.mark.parametrize("requirement", ["x @ file:///x", "./x", "--pre", "x.tar.gz"])
def test_a_project_may_name_only_what_an_index_has(project, where, requirement):
    with pytest.raises(ImageError, match=r"only ever fetched by name|not a requirement"):
        value("1", project(**{where: [requirement]}))
    assert list_snapshots() == []


@pytest.fixture
def mark(tmp_path):
    """A line of Python that must not run on the host."""
    yield f"import os; os.mkdir({str(tmp_path / 'ran')!r})"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("installer", "name"), [("uv", "source"), ("uv", "indirect"), ("pip", "indirect")], indirect=["installer"]
)
def test_no_source_that_a_project_leads_to_is_built(project, index, installer, mark, name):
    sources = {
        "pyproject.toml": "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']",
        "backend.py": mark,
    }
    with tarfile.open(sdist := index / "source-1.tar.gz", "w:gz") as tar:
        for path, text in sources.items():
            member = tarfile.TarInfo(f"source-1/{path}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    wheel(index, "indirect", needs=[f"source @ {sdist.as_uri()}"])
    with pytest.raises(ImageError, match=r"(?s)\bsource\b.*Beside a local project"):
        value("1", project(needs=[name]))


def test_a_wheel_that_a_project_names_runs_nothing_on_the_host(project, index, mark):
    files = {"eager.pth": mark, "eager.py": "", "sitecustomize.py": mark, "eager-1.data/data/pyvenv.cfg": "home = /"}
    wheel(index, "eager", files=files | {"eager-1.data/scripts/python._pth": "/nowhere"})
    assert value("import eager; 1", project(needs=["eager"])) == 1


def test_a_change_of_dependencies_is_said_before_they_are_fetched(project, index, caplog):
    caplog.set_level(logging.WARNING)
    value("1", project(needs=["pytest"]))
    assert not caplog.messages
    with pytest.raises(ImageError, match="absent"):
        value("1", project(needs=["absent"]))
    with pytest.raises(ImageError, match="tool"):
        value("1", project(needs=["absent"], tools=["tool"]))
    assert caplog.messages == [
        "Since its last build, mine now needs absent, and no longer needs pytest.",
        "Since its last build, mine now needs tool.",
    ]


def test_a_requirement_that_the_host_meets_still_binds(index):
    wheel(index, "iniconfig", "999")
    with pytest.raises(ImageError, match="Could not install iniconfig<999, iniconfig==999"):
        value("1", "iniconfig<999", "iniconfig==999")


def test_a_marker_that_makes_no_sense_is_no_crash(project):
    with pytest.raises(ImageError):
        value("1", project(needs=["absent; os_name ~= 'x' or python_version > '3'"]))


@pytest.mark.parametrize("package", ["mine @ /mine", "mine@..", "$HOME/mine", "c++/mine", "mine-1-py3-none-any.whl"])
def test_an_installer_is_never_given_a_path(index, package):
    with pytest.raises(ConfigurationError, match="by a path that starts with"):
        value("1", package)


def test_a_project_around_the_data_folder_does_not_steer_the_installer(index, tmp_path, monkeypatch):
    wheel(index, "tiny")
    (tmp_path / "pyproject.toml").write_text("[tool.uv]\nrequired-version = '==0.0.1'\n")
    monkeypatch.setenv("FLEET_RLM_HOME", str(tmp_path / "data"))
    assert value("import tiny; tiny.VERSION", "tiny") == "1"


def test_compiled_code_is_not_sent_to_another_machine(provider, project):
    folder = project(tag="cp311-cp311-linux_x86_64")
    if provider == "offline":
        assert value("import mine; 1", folder) == 1
    else:
        with pytest.raises(ConfigurationError, match="compiled code"):
            value("1", folder)


def test_two_processes_that_start_at_once_share_one_build(project, index):
    wheel(index, "tiny")
    program = (
        "import sys; from fleet_rlm import DaytonaInterpreter, SandboxSpec\n"
        "with DaytonaInterpreter(provider='offline', sandbox_spec=SandboxSpec(packages=sys.argv[1:])) as interp:\n"
        "    print(interp.execute('import mine, tiny; mine.BUILD.hex()'))"
    )
    argv = [sys.executable, "-c", program, project(needs=["tiny"], run="import time; time.sleep(1)")]
    both = [subprocess.Popen(argv, stdout=subprocess.PIPE) for _ in range(2)]
    outputs = {process.communicate()[0] for process in both}
    assert ([process.returncode for process in both], len(outputs)) == ([0, 0], 1)


def test_a_run_tells_of_a_build_the_first_time(project, index):
    wheel(index, "tiny")
    spec = SandboxSpec(packages=[folder := project(needs=["tiny"])])
    for expected in (["Building mine in an offline sandbox", "Installing tiny. Later starts reuse this."], []):
        events = []
        lm = ScriptedLM.cells("import mine, tiny; SUBMIT(answer=tiny.VERSION)")
        assert ask("Which?", folder, lm=lm, sandbox_spec=spec, on_event=events.append).answer == "1"
        assert [event.text for event in events if event.payload.get("code") == "building"] == expected


def test_a_terminal_shows_the_build(index, monkeypatch):
    wheel(index, "tiny")
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    value("1", "tiny")
    assert "Installing tiny" in terminal.getvalue()
    assert "Making a virtual environment" in terminal.getvalue()


def test_a_build_can_read_pythons_headers(project):
    run = "import sysconfig; open(sysconfig.get_path('include') + '/Python.h')"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("this Python has no headers")
    assert value("import mine; 1", project(run=run)) == 1


def test_a_path_is_told_from_a_requirement(tmp_path):
    spec = SandboxSpec(packages=["a", "./a", Path("a"), "a/b", "a @ https://example.com/a.whl"])
    assert spec.packages == ("a", *(str(Path.cwd() / name) for name in ("a", "a", "a/b")), spec.packages[-1])
    assert spec.packages[-1].startswith("a @ ")
    with pytest.raises(ConfigurationError, match=r"pyproject\.toml"):
        value("1", tmp_path / "absent")


@pytest.mark.parametrize(
    "options",
    [{"packages": each} for each in ("numpy", ["-e ."], [""], [1], ["a\nb"], ["a @ file:///a"])]
    + [{"packages": ["a"], "snapshot": "s"}, {"packages": ["a"], "python": "/p"}],
)
def test_bad_packages_are_refused(options):
    with pytest.raises(ConfigurationError):
        SandboxSpec(**options)


def test_a_spec_that_was_pickled_without_the_newer_fields_works():
    old = SandboxSpec(memory_mib=2048)
    del vars(old)["packages"], vars(old)["python"]
    assert pickle.loads(pickle.dumps(old)) == SandboxSpec(memory_mib=2048)
