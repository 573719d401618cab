"""What a model passes that knows `rg` and the shell is taken, or it is told what is wrong."""

import re
import subprocess
from pathlib import Path

import pytest

from fleet_rlm import DaytonaInterpreter, chunk_by_size
from fleet_rlm.driver.helpers import text
from fleet_rlm.driver.helpers.files import find_files, list_files, read_file
from fleet_rlm.driver.helpers.search import grep, search_files
from fleet_rlm.driver.helpers.text import peek, regex_extract

NAMES = ["a.log", "app/[id]/page.tsx", "logs/b.log", "logs/old/c.log", "src/m.py", "src/m.ts", "src/tests/t.py"]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("fine\nERROR 7\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text, "_noted", {})


@pytest.mark.parametrize("path", [".", "src"])
@pytest.mark.parametrize(
    "globs",
    [
        "*.{py,ts}",
        "!*.py",
        "*.py !tests",
        "!tests/",
        "src/*.py",
        "src/**",
        "**/tests/*",
        "[^m].*",
        "!*.py t.py",
        "*.{py}",
    ],
)
def test_globs_choose_what_rg_does(globs, path, needs):
    needs("rg")
    command = ["rg", "--no-config", "--no-ignore", "--files", *(f"--glob={glob}" for glob in globs.split()), path]
    listed = subprocess.run(command, capture_output=True, text=True).stdout.split()
    assert find_files(globs.split(), path) == sorted(name.removeprefix("./") for name in listed)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (["a.log", Path("logs"), "logs/b.log"], "a.log logs/b.log logs/old/c.log"),
        ("*.log", "a.log"),
        ("**/*.log", "a.log logs/b.log logs/old/c.log"),
        ("logs/*", "logs/b.log logs/old/c.log"),
        ("{logs/old,src/tests}", "logs/old/c.log src/tests/t.py"),
        ("app/[id]/*.tsx", "app/[id]/page.tsx"),
        ([], ""),
    ],
)
def test_paths_as_the_shell_has_them(path, expected):
    assert [hit["path"] for hit in search_files("ERROR", path)] == expected.split()


def test_other_forms_that_are_taken():
    both = ["a.log:2:ERROR 7", "logs/b.log:2:ERROR 7"]
    assert grep(["a.log", "logs/b.log"], "ERR") == grep("ERR", ["a.log", "logs/b.log"]) == both
    assert grep("*.log", "ERR") == grep("ERR", "*.log") == both[:1]
    assert grep(Path("logs").glob("*.log"), "ERR") == both[1:]
    for given in ("a.log", "ERR"), ("ERR", Path("a.log")), ("ERR", "fine\nERROR 7\n"), (["fine", "ERROR 7"], "ERR"):
        assert grep(*given) == ["ERROR 7"]
    for pattern in re.compile("err"), ["nope", "7"], "[[:alpha:]]+[[:space:]][[:digit:]x]":
        assert grep("a.log", pattern, ignore_case=True) == ["ERROR 7"]
    assert grep("//", "/") == ["//"] and grep("a b", "a[^\n]*[^\n]") == ["a b"]
    assert find_files("logs") == find_files("logs", "*.log") == find_files("logs/") == NAMES[2:4]
    assert list_files("src/*.py") == list_files(["src/m.py"]) == ["src/m.py"]
    assert peek(Path("a.log"), 0, 4) == "fine" and regex_extract(Path("a.log"), r"\d") == ["7"]


@pytest.mark.parametrize(
    ("call", "note"),
    [
        (lambda: grep("ERROR", "a.log"), "the order is"),
        (lambda: grep("gone.log", "ERROR"), "no file has the name"),
        (lambda: grep("a\nb", r"a\|b"), "write a|b"),
        (lambda: search_files(r"fine\nERROR"), "one at a time"),
        (lambda: search_files("ERROR", glob="py"), "none matches: py"),
        (lambda: regex_extract("a.log", "ERROR"), "read_file"),
    ],
)
def test_a_likely_slip_is_named(call, note, capsys):
    assert call() == [] and note in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: search_files("a.log", "ERROR"), "The order is"),
        (lambda: search_files("ERROR", "one\ntwo"), "use grep"),
        (lambda: search_files("ERROR", "*.py"), "No file matches"),
        (lambda: search_files("ERROR", [{"path": "a.log"}]), "list of them"),
        (lambda: find_files("../*.log"), "leaves the folder"),
        (lambda: read_file(["a.log"]), "each file"),
        (lambda: grep({"stdout": "a"}, "a"), "not dict"),
        (lambda: peek(["a.log"]), "each file"),
    ],
)
def test_what_cannot_be_taken_is_refused(call, message):
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        call()


def test_a_string_names_a_file_only_in_the_sandbox(provider):
    assert chunk_by_size("a.log") == ["a.log"]
    with DaytonaInterpreter(context_paths=["a.log"]) as interpreter:
        interpreter.execute("[p] = CONTEXT_PATHS")
        code = "print([list(grep(p, 'ERR')), peek(p, 0, 4), chunk_by_size(p), search_files('7', [p])[0]['line']])"
        assert r"[['ERROR 7'], 'fine', ['fine\nERROR 7\n'], 2]" in interpreter.execute(code)
