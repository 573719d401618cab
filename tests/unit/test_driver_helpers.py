import re
import subprocess
import sys
from pathlib import Path

import pytest

import fleet_rlm
from fleet_rlm.driver.helpers import HELPERS
from fleet_rlm.driver.helpers.search import grep
from fleet_rlm.driver.helpers.text import add_buffer, clear_buffer, get_buffer, peek, regex_extract

LOG = "start\nERROR a.b\nok\nerror axb\nend\n"


def test_peek():
    assert peek("x" * 3000) == "x" * 2000
    assert peek("abcdef", 2, 3) == "cde"
    assert peek("abcdef", -2) == "ef"
    assert peek("abcdef", -99, 2) == "ab"
    assert peek("abcdef", 99) == ""


@pytest.mark.parametrize("text", [LOG, LOG.rstrip(), "\ufeff" + LOG.replace("\n", "\r\n")])
def test_grep(text):
    assert grep(text, "^(start|ok)$") == ["start", "ok"]
    assert grep(text, "error") == ["error axb"]
    assert grep(text, "error", ignore_case=True) == ["ERROR a.b", "error axb"]
    assert grep(text, "a.b", fixed=True) == ["ERROR a.b"]
    assert grep(text, "start|end", context=1) == ["start\nERROR a.b", "error axb\nend"]
    assert grep(text, "^$") == []


def test_grep_breaks_lines_only_at_line_ends():
    assert grep("a\fb\u2028c\nd", "b") == ["a\fb\u2028c"]


def test_regex_extract_is_findall():
    assert regex_extract("a=1 b=2", r"\d") == ["1", "2"]
    assert regex_extract("a=1 B=2", r"([ab])=(\d)", re.IGNORECASE) == [("a", "1"), ("B", "2")]
    assert regex_extract("\ufeffa=1\r\nb=2\r\n", r"^\w=.*$", re.MULTILINE) == ["a=1", "b=2"]


def test_mistakes_raise():
    with pytest.raises(ValueError, match="length"):
        peek(LOG, length=-1)
    with pytest.raises(ValueError, match="context"):
        grep(LOG, "a", context=-1)
    with pytest.raises(re.error):
        grep(LOG, "(")
    with pytest.raises(TypeError, match="read_file"):
        grep(b"a.log", "a")


def test_buffers():
    for name, value in [("a", 1), ("a", [2]), ("", 3), ("b", 4)]:
        add_buffer(name, value)
    get_buffer("a").clear()
    clear_buffer("")
    clear_buffer("never made")
    assert (get_buffer("a"), get_buffer(""), get_buffer("b")) == ([1, [2]], [], [4])
    clear_buffer()
    assert get_buffer("a") == get_buffer("b") == []


def test_every_helper_is_documented():
    page = (Path(__file__).parents[2] / "docs/helpers.md").read_text(encoding="utf-8")
    public = {name: helper for name, helper in HELPERS.items() if not name.startswith("_")}
    assert [name for name, helper in public.items() if not helper.__doc__ or f"`{name}(" not in page] == []


def test_a_start_imports_nothing_slow_and_compiles_no_pattern():
    probe = (
        "import __future__, _ast, binascii, contextlib, ctypes, fcntl, json, re, select, signal, sys, threading\n"
        "sys.path.append(sys.argv[1])\n"
        "before, re.compile = set(sys.modules), None\n"
        "import driver.supervisor\n"
        "print([name for name in set(sys.modules) - before if not name.startswith('driver')])"
    )
    package = Path(fleet_rlm.__file__).parent
    assert subprocess.check_output([sys.executable, "-I", "-S", "-c", probe, package], text=True) == "[]\n"
