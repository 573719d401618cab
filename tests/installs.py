"""Installs the package as users do, and uses it outside the checkout. `make test-installs` runs it."""

import asyncio
import json
import os
import subprocess
import tomllib
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import openpyxl
import pytest
from mcp import Client, StdioServerParameters
from websockets.sync.client import connect

from fleet_rlm.testing import ScriptedServer, say, use_tool

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[1]
USERS_ENVIRONMENT = dict(os.environ)  # Fixtures take away the proxy and certificates that lead to the index.
EXTRAS = list(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
WAYS = ["wheel-3.11-lowest", "wheel-3.14-highest", "git-3.11-highest", "git-3.15-highest"]
INSTALLS = [f"{way}-{extra}" for way in WAYS for extra in ["none", *EXTRAS]]
INSTALLS.remove("git-3.15-highest-documents")  # MarkItDown does not support 3.15.


def uv(*arguments, cwd):
    subprocess.run(["uv", "--quiet", *arguments], cwd=cwd, env=USERS_ENVIRONMENT, check=True)


@dataclass
class Install:
    bin: Path
    extra: str

    def run(self, *arguments, program="fleet-rlm", check=True):
        """All that the command printed."""
        done = subprocess.run([self.bin / program, *arguments], capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def ask(self, path="app.log"):
        count = """SUBMIT(f"{len(grep('.', 'ERROR'))} found")"""
        with ScriptedServer.cells(count) as model, pytest.MonkeyPatch.context() as patch:
            for name, value in model.environment.items():
                patch.setenv(name, value)
            return self.run("ask", "How many errors?", path)

    @contextmanager
    def serving(self, **settings):
        command = [self.bin / "fleet-rlm", "serve-api", "--port", "0"]
        with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True) as server:
            try:
                link = urlsplit(server.stdout.readline().strip())
                yield link.netloc, {"Authorization": f"Bearer {link.fragment.removeprefix('token=')}"}
            finally:
                server.terminate()


def with_extra(*extras):
    return pytest.mark.parametrize("install", [one for one in INSTALLS if one.endswith(extras)], indirect=True)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def installer(wheel):
    """Leaves exactly one install's packages in the environment of its way. What stays keeps its bytecode."""

    def install(name):
        source, python, versions, extra = name.split("-")
        folder = wheel.parent / f"{source}-{python}-{versions}"
        if not folder.exists():
            uv("venv", "--python", python, folder, cwd=wheel.parent)
        extras = [] if extra == "none" else [f"--extra={extra}"]
        # Installed by its URL, the package is the only direct requirement, so the lowest versions are chosen first.
        resolution = "lowest-direct" if versions == "lowest" else "highest"
        options = "--python", folder, "--resolution", resolution, "--output-file", f"{name}.txt"
        uv("pip", "compile", ROOT / "pyproject.toml", *extras, *options, cwd=folder)
        url = wheel.as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
        package = f"fleet-rlm[{extra}] @ {url}" if extras else f"fleet-rlm @ {url}"
        uv("pip", "install", "--python", folder, "--exact", "--constraints", f"{name}.txt", package, cwd=folder)
        return Install(folder / "bin", extra)

    return install


@pytest.fixture
def install(request, installer, clean_environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "PYTHONPATH", "PYTHONDONTWRITEBYTECODE":
        monkeypatch.delenv(name, raising=False)
    Path("app.log").write_text("ok\nERROR\n" * 3)
    return installer(request.param)


def test_the_wheel_holds_what_git_does(wheel):
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT / "src", text=True).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == set(tracked)


@with_extra("none", *EXTRAS)
def test_the_smoke_and_ask_run_and_doctor_knows_the_extras(install):
    install.run("daytona-smoke", "--repo", ROOT)
    assert "3 found" in install.ask()
    findings = json.loads(install.run("doctor", "--json", check=False))
    found = {one["subject"] for one in findings if one["subject"].startswith("extra ") and one["status"] == "ok"}
    brings = {"mcp": "server", "postgres": "server", "mlflow": "docker"}
    assert found == {f"extra {name}" for name in EXTRAS if name in (install.extra, brings.get(install.extra))}


@with_extra("none")
def test_one_line_names_a_missing_extra(install, monkeypatch):
    def assert_names(extra, output):
        assert output.count(f'".[{extra}]"') == 1 and "Traceback" not in output, output

    assert_names("server", install.run("serve-api", "--port", "0", check=False))
    assert_names("mcp", install.run("serve-mcp", check=False))
    assert_names("docker", install.run("exec", "--provider", "docker", "1", check=False))
    contract = "from fleet_rlm.testing import ProviderContract"
    assert_names("testing", install.run("-c", contract, program="python", check=False).splitlines()[-1])
    openpyxl.Workbook().save("sales.xlsx")
    for name in "MLFLOW_ENABLED", "POSTHOG_ENABLED", "POSTHOG_API_KEY", "DAYTONA_API_KEY":
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("POSTHOG_HOST", os.environ["DAYTONA_V0_API_URL"])  # a closed port
    assert_names("v0", install.run("exec", "--provider", "daytona-v0", "1", check=False))
    monkeypatch.delenv("DAYTONA_API_KEY")
    output = install.ask("sales.xlsx")
    for extra in "documents", "mlflow", "posthog":
        assert_names(extra, output)


def assert_serves_a_turn(install, **settings):
    script = [use_tool("run_python", code="print(6 * 7)"), say("It is **done**.")]
    with ScriptedServer(script) as model, install.serving(**model.environment, **settings) as (address, login):
        assert httpx.get(f"http://{address}/static/main.js").is_success
        with connect(f"ws://{address}/api/v1/ws/chat", additional_headers=login) as socket:
            socket.send(json.dumps({"type": "message", "content": "What is 6 * 7?", "execution_mode": "tools_only"}))
            events = (json.loads(frame).get("event", {}) for frame in socket)
            last = next(event for event in events if event.get("kind") in ("final", "error"))
        assert last["text"] == "It is **done**." and "42" in model.requests[-1]
        shown = httpx.post(f"http://{address}/api/v1/markdown", json={"text": last["text"]}, headers=login)
        assert "<strong>done</strong>" in shown.json()["html"]


@with_extra("server")
def test_the_server(install, monkeypatch):
    assert_serves_a_turn(install)
    monkeypatch.setenv("DATABASE_URL", "postgresql://127.0.0.1:1/none")
    assert '".[postgres]"' in install.run("serve-api", "--port", "0", check=False).splitlines()[-1]


@with_extra("postgres")
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_the_server_on_postgresql(install, database_url, sql):
    assert_serves_a_turn(install, DATABASE_URL=database_url)
    assert sql("SELECT * FROM fleet_rlm_version")


@with_extra("mcp")
def test_mcp(install):
    async def call():
        command = StdioServerParameters(command=str(install.bin / "fleet-rlm"), args=["serve-mcp"], env={**os.environ})
        async with Client(command) as client:
            return await client.call_tool("run_python", {"code": "6 * 7"})

    assert asyncio.run(call()).content[0].text.strip() == "42"


@with_extra("docker")
def test_docker(install, docker_engine):
    assert "42" in install.run("exec", "--provider", "docker", "print(6 * 7)")


@with_extra("v0")
def test_self_hosted_daytona(install, emulator_v0):
    assert "42" in install.run("exec", "print(6 * 7)") and emulator_v0.created == 1


@with_extra("documents")
def test_documents(install):
    book = openpyxl.Workbook()
    book.active["A1"] = "ERROR"
    book.save("sales.xlsx")
    assert "1 found" in install.ask("sales.xlsx")


@with_extra("mlflow")
def test_mlflow(install, traced):
    from fleet_rlm.observability.extras import load_mlflow

    install.ask()
    client = load_mlflow().MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    experiment = client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT"])
    assert len(client.search_traces(locations=[experiment.experiment_id])) == 1


@with_extra("posthog")
def test_posthog(install, collector):
    install.ask()
    assert [event["event"] for event in collector.events] == ["$ai_generation"]


USERS_TEST = """
from fleet_rlm import DaytonaInterpreter
from fleet_rlm.testing import ProviderContract

def test_mine(emulator):
    with DaytonaInterpreter() as interp:
        assert interp.execute("SUBMIT(answer=42)").answer == 42
    assert emulator.created == 1
"""


@with_extra("testing")
def test_a_users_test_on_the_emulator(install):
    Path("test_mine.py").write_text(USERS_TEST)
    assert "1 passed" in install.run("-p", "fleet_rlm.testing.fixtures", program="pytest")
