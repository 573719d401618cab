"""A programmer's whole job in the terminal chat: find a bug, fix it, run the tests, quit, resume and apply."""

import os
import re
import subprocess
from contextlib import closing
from unittest.mock import patch

from terminals import Terminal

from fleet_rlm.testing import ScriptedServer, say, use_tool

OWN_EDIT, LATER_EDIT = "# Not committed yet.\n", "# Written while the chat was closed.\n"


def fix_a_planted_bug(project, file, right, wrong, tests, python):
    """Make `project` a dirty repo in whose `file` `right` has become `wrong`. `tests` are the arguments for Python."""

    def git(*arguments):
        identity = "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
        return subprocess.check_output(["git", *identity, *arguments], cwd=project, text=True)

    def tests_pass():
        return not subprocess.run([python, "-B", *tests.split()], cwd=project, capture_output=True).returncode

    source, sound = project / file, (project / file).read_text()
    assert sound.count(right) == 1
    source.write_text(broken := sound.replace(right, wrong))
    (project / ".gitignore").write_text("__pycache__/\n.pytest_cache/\n.venv/\n")
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]:
        git(*command)
    source.write_text(OWN_EDIT + broken)
    (project / "staged.txt").write_text("staged\n")
    git("add", "staged.txt")
    (project / "untracked.txt").write_text("untracked\n")
    recorded = git("ls-files", "--stage"), git("rev-parse", "HEAD")
    assert not tests_pass()

    def check(label):
        return use_tool("run_command", command=f'cat untracked.txt && python {tests}; echo "{label}=$?"')

    replies = [
        check("before"),
        use_tool("search_files", pattern=re.escape(wrong)),
        use_tool("edit_file", path=file, old=wrong, new=right),
        use_tool("write_file", path="FIXED.md", content="One line was wrong.\n"),
        check("after"),
        say("Mended."),
        check("resumed"),
        say("They still pass."),
    ]
    with ScriptedServer(replies) as model, patch.dict(os.environ, model.environment):
        with closing(Terminal(".", cwd=project)) as chat:
            chat.type("The tests fail. Fix that.\r")
            for shown in "\x1b[31m-", wrong, "\x1b[32m+", right, "Mended.", "2 files changed":
                chat.wait_for(shown)
            chat.type("\x04")
            for shown in "Not applied yet: 2 files changed", "fleet --resume":
                chat.wait_for(shown)
            assert chat.process.wait(60) == 0
        assert all(text in model.requests[-1] for text in ("before=1", "after=0")), model.requests[-1]
        assert (source.read_text(), (project / "FIXED.md").exists()) == (OWN_EDIT + broken, False)

        source.write_text(OWN_EDIT + broken + LATER_EDIT)
        with closing(Terminal("--continue", cwd=project)) as chat:
            chat.type("Do they pass now?\r")
            chat.wait_for("They still pass.")
            chat.type("/apply\r")
            chat.wait_for("Applied to your files. 2 files changed")
            chat.type("/diff\r")
            chat.wait_for("no unapplied changes")
        assert all(text in model.requests[-1] for text in ("resumed=0", "FIXED.md")), model.requests[-1]

    assert tests_pass()
    assert source.read_text() == OWN_EDIT + sound + LATER_EDIT
    assert (git("ls-files", "--stage"), git("rev-parse", "HEAD")) == recorded
    assert set(git("status", "--short").splitlines()) == {
        f" M {file}",
        "A  staged.txt",
        "?? FIXED.md",
        "?? untracked.txt",
    }
