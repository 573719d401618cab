import sys

import pytest
from coding_job import fix_a_planted_bug

from fleet_rlm.testing import say, use_tool
from fleet_rlm.testing.replies import steps

pytestmark = pytest.mark.slow

TEST = """import unittest
from stats import mean

class Mean(unittest.TestCase):
    def test_mean(self):
        self.assertEqual(mean([1, 3]), 2)
"""
EDIT = use_tool("edit_file", path="version.txt", old="two", new="three")


@pytest.mark.contract
def test_find_fix_test_quit_resume_and_apply(provider, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "stats.py").write_text(
        '"""Statistics."""\n\n\ndef mean(xs):\n    return sum(xs) / len(xs)\n\n\ndef spread(xs):\n    return max(xs)\n'
    )
    (project / "test_stats.py").write_text(TEST)
    fix_a_planted_bug(project, "stats.py", "/ len(xs)", "/ (len(xs) + 1)", "-m unittest", sys.executable)


def test_a_killed_chat_has_kept_its_message_and_its_edits(serve, terminal, cli, repo):
    server = serve(EDIT, use_tool("ask_user", question="Well?"), say("Yes."))
    chat = terminal(".", cwd=repo)
    chat.type("Raise the version\r")
    chat.wait_for("Your answer")
    chat.process.kill()
    chat.process.wait()
    assert cli("chat", "-c", stdin=b"Did you?\n/apply\n").returncode == 0
    assert all(text in server.requests[-1] for text in ("Raise the version", "was cut off", "changed: version.txt"))
    assert (repo / "version.txt").read_text() == "three"


def test_leaving_changes_behind_asks_first(serve, terminal, cli, repo):
    serve(EDIT, say("Done."))
    assert "fleet --resume" in cli("chat", "--repo", repo, stdin=b"Raise it\n").stderr
    chat = terminal("-c", "--ref", "old")
    chat.type("n\r")
    assert chat.process.wait(60) == 1
    chat = terminal("-c")
    for keys in "/clear\r", "n\r", "/diff\r":
        chat.type(keys)
    chat.wait_for("+three")
    chat.type("\x04")
    chat.process.wait(60)
    chat = terminal("-c", "--ref", "old")
    for keys in "y\r", "/diff\r":
        chat.type(keys)
    chat.wait_for("no unapplied changes")


def test_ask_writes_a_patch_that_git_applies(serve, cli, repo, git, tmp_path):
    serve(*steps(["open('version.txt', 'w').write('three'); open('new.bin', 'wb').write(bytes(9)); SUBMIT('Done.')"]))
    assert cli("ask", "Raise it", "--repo", repo, "--patch", tmp_path / "absent" / "fix.patch").returncode == 2
    assert "2 files changed" in cli("ask", "Raise it", "--repo", repo, "--patch", tmp_path / "fix.patch").stderr
    git(repo, "apply", tmp_path / "fix.patch")
    assert ((repo / "version.txt").read_text(), (repo / "new.bin").read_bytes()) == ("three", bytes(9))
