"""Each page's `python` and `sh` blocks run in order, as one program, in a git repo of sample files.

A fence's line may go on with `not-run: REASON`, or with `file=NAME` to have the block saved and not run. A `text` block
marked `output` holds lines that the page's program must print. The settings name a model that submits `OUTPUTS`.
"""

import ast
import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from fleet_rlm.testing import ScriptedServer
from fleet_rlm.testing.scripted import say

ROOT = Path(__file__).parents[2]
LOG = (
    "2026-03-01 02:00:01 INFO started\n"
    "2026-03-01 02:14:07 WARN disk 95% full\n"
    "2026-03-01 02:15:30 ERROR No space left on device\n"
    "2026-03-01 02:40:00 INFO recovered\n"
)
SALES = "region,month,revenue\nnorth,2026-01,120\nsouth,2026-01,80\nnorth,2026-02,150\n"
ANSWER = "The disk filled up."
OUTPUTS = {
    "best": "{'name': 'north', 'revenue': 270}",
    "by_region": "sales.groupby('region', as_index=False)['revenue'].sum()",
    "count": "1",
    "total": "350",
    "chart": "'made.png'",
    "report": "'made.csv'",
    "totals": "'made.csv'",
}
"""Code for the value of an output field, by its name. Any other field gets `ANSWER`."""


def model(prompt):
    if "assistant_response" in prompt or "calling submit" in prompt:
        return say(ANSWER)
    if not (submit := re.search(r"SUBMIT\((\w[^)]*)\)", prompt)):
        return ANSWER
    names = re.findall(r"(?:^|, )(\w+)", submit[1])
    values = ", ".join(f"{name}={OUTPUTS.get(name, repr(ANSWER))}" for name in names)
    return {
        "plan": "Answer.",
        "code": f"open('made.png', 'w').close()\nopen('made.csv', 'w').close()\nSUBMIT({values})",
    }


def fences(page):
    """The language, the rest of the fence's line and the text of each block."""
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type == "fence":
            language, _, note = token.info.partition(" ")
            yield language, note, token.content


def program(page):
    parts = []
    for language, note, text in fences(page):
        if note.startswith("file="):
            parts.append(f"__import__('pathlib').Path({note.removeprefix('file=')!r}).write_text({text!r})")
        elif language == "python" and not note:
            parts.append(text)
        elif language == "sh" and not note:
            parts.append(f"__import__('subprocess').run(['bash', '-euo', 'pipefail', '-c', {text!r}], check=True)")
    return "\n".join(parts)


def write_samples(folder):
    (folder / "logs").mkdir(parents=True)
    for name, text in {"app.log": LOG, "logs/app.log": LOG, "sales.csv": SALES}.items():
        (folder / name).write_text(text)
    (folder / "logs/app.log.1.gz").write_bytes(gzip.compress(LOG.encode()))
    for command in "init -q", "add .", "-c user.name=Test -c user.email=test@example.invalid commit -qm Samples":
        subprocess.run(["git", *command.split()], cwd=folder, check=True)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", list(filter(program, PAGES)), ids=name_of)
def test_the_blocks_run(page, tmp_path):
    write_samples(folder := tmp_path / "work")
    (script := tmp_path / "page.py").write_text(program(page), encoding="utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with ScriptedServer(model) as server:
        environment = os.environ | server.environment | {"PATH": path, "PYTHONPATH": str(folder)}
        ran = subprocess.run(
            [sys.executable, script], cwd=folder, env=environment, input="", capture_output=True, encoding="utf-8"
        )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    promised = [line for _, note, text in fences(page) if note == "output" for line in text.splitlines()]
    assert not [line for line in promised if line not in ran.stdout], ran.stdout


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_block_that_is_not_run_says_why(page):
    for language, note, text in fences(page):
        assert language not in ("", "bash", "console", "py", "shell"), text
        assert re.fullmatch(r"|output|file=\S+|not-run: .+", note), note
        if language == "python":
            compile(text, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
