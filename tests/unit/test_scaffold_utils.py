import json
import re
import runpy
import shlex

import dspy
import pytest
import typer

from fleet_rlm.cli import app
from fleet_rlm.cli.scaffold import GUIDES
from fleet_rlm.testing import ScriptedServer

NAMES = ["daytona-runtime", "rlm", "rlm-debug", "rlm-test-suite"]


def blocks(name, language):
    found = re.findall(rf"(?s)```{language}\n(.*?)```", (GUIDES / name / "SKILL.md").read_text())
    assert found
    return found


def test_init_keeps_what_exists_unless_forced(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [row["guide"] for row in json.loads(cli("init", "--list", "--json").stdout)] == NAMES
    assert not list(tmp_path.iterdir())
    assert cli("init").stdout.count("written") == 4
    (mine := tmp_path / "mine.md").write_text("mine")
    (guide := tmp_path / ".agents/skills/rlm/SKILL.md").unlink()
    guide.symlink_to(mine)
    assert (cli("init").stdout.count("kept"), guide.read_text()) == (4, "mine")
    assert cli("init", "--force", "--target", ".agents/skills").returncode == 0
    assert guide.read_text().startswith("---\nname: rlm\ndescription: ")
    assert mine.read_text() == "mine"
    refused = cli("init", "--target", mine)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)


@pytest.mark.parametrize("name", NAMES)
def test_a_guides_commands_exist_with_their_options(name):
    for line in "".join(blocks(name, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        assert program == "fleet-rlm"
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(program, words)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_a_guides_python_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dspy, "cache", dspy.clients.cache.Cache(False, False, None))
    (tmp_path / "app.log").write_text("started\nERROR disk full\n")
    with ScriptedServer(lambda _: {"plan": "p", "code": "SUBMIT('The disk (app.log:2)')"}) as server:
        for variable, value in server.environment.items():
            monkeypatch.setenv(variable, value)
        for code in blocks(name, "python"):
            (tmp_path / "block.py").write_text(code)
            runpy.run_path("block.py")


def test_the_testing_guides_tests_pass(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(test_guide=blocks("rlm-test-suite", "python")[0])
    pytester.runpytest_subprocess().assert_outcomes(passed=2)
