"""The file and process helpers, as code in a sandbox meets them."""

import pytest
from dspy.primitives.code_interpreter import CodeExecutionError

from fleet_rlm import DaytonaInterpreter
from fleet_rlm.errors import ExecutionCrashed, ExecutionTimeout

PRELUDE = """
import os, time

def until(condition):
    while not condition():
        time.sleep(0.01)

def finished(process_id, **options):
    until(lambda: not read_process_logs(process_id)["running"])
    return read_process_logs(process_id, **options)

def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
"""


@pytest.fixture
def interp(provider):
    with DaytonaInterpreter(execute_timeout=30) as interpreter:
        interpreter.execute(PRELUDE)
        yield interpreter


def value(interp, expression):
    return interp.execute(f"SUBMIT(value={expression})").value


def write(interp, files):
    code = """
for name, content in files.items():
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "wb") as file:
        file.write(content)
"""
    interp.execute(code, {"files": {name: c if isinstance(c, bytes) else c.encode() for name, c in files.items()}})


def test_helpers_work_in_a_cell_and_a_users_name_wins(interp):
    interp.execute("add_buffer('found', chunk_by_timestamps('12:00:00 a')[0]['timestamp'])")
    assert value(interp, "get_buffer('found')") == ["12:00:00"]
    interp.execute("peek = 5")
    assert value(interp, "peek") == 5
    interp.tools["grep"] = lambda: "mine"
    assert value(interp, "grep()") == "mine"


def test_files_as_people_save_them_read_like_a_clean_one(interp):
    text = "żółw\ntwo\nthree\n"
    write(interp, {"a": text, "b": "\ufeff" + text.replace("\n", "\r\n"), "cafe\u0301 1": text, "empty": ""})
    for name in ("a", "b", "caf\u00e9 1"):
        assert value(interp, f"read_file({name!r})") == text
        assert value(interp, f"read_file({name!r}, 2, 2) + read_file({name!r}, 3)") == "two\nthree\n"
        assert [(m["line"], m["text"]) for m in value(interp, f"search_files('^żółw$', {name!r})")] == [(1, "żółw")]
    assert value(interp, "find_files('caf\u00e9*')") == ["cafe\u0301 1"]
    assert value(interp, "read_file('empty')") == ""


def test_read_file_names_the_cause(interp):
    write(interp, {"wide": "é".encode("utf-16"), "bare": "a".encode("utf-16-le"), "latin": "é".encode("latin-1")})
    for name in ("bare", "latin"):
        with pytest.raises(CodeExecutionError, match=f"{name} is not utf-8 text.*UTF-16 or Latin-1"):
            interp.execute(f"read_file({name!r})")
    assert value(interp, "read_file('wide', encoding='utf-16')") == value(interp, "read_file('wide')") == "é"
    with pytest.raises(CodeExecutionError, match="Lines count from 1"):
        interp.execute("read_file('wide', 0)")
    for call in ("read_file('no')", "list_files('no')", "find_files('*', 'no')", "search_files('x', 'no')"):
        with pytest.raises(CodeExecutionError, match="FileNotFoundError"):
            interp.execute(call)


def test_listing_and_finding(interp):
    write(interp, dict.fromkeys(["a.py", ".ci/b.py", ".git/c.py", "src/d.py", "src/e.md", "src/deep/f.py"], ""))
    assert value(interp, "list_files()") == [".ci/", ".git/", "a.py", "src/"]
    assert value(interp, "list_files('src')") == ["src/d.py", "src/deep/", "src/e.md"]
    assert value(interp, "find_files('*.py')") == [".ci/b.py", "a.py", "src/d.py", "src/deep/f.py"]
    assert value(interp, "find_files('src/*.py')") == ["src/d.py"]
    assert value(interp, "find_files('src/**/*.py')") == ["src/d.py", "src/deep/f.py"]
    assert value(interp, "find_files('deep/*', 'src/')") == ["src/deep/f.py"]


def test_search_counts_lines_across_blocks(interp):
    write(interp, {"a.md": "A.B\naxb"})
    interp.execute("with open('big.log', 'w') as file: file.write('filler line\\n' * 300_000 + 'a.b')")
    assert value(interp, "search_files('a.b', fixed=True, ignore_case=True)") == [
        {"path": "a.md", "line": 1, "text": "A.B"},
        {"path": "big.log", "line": 300_001, "text": "a.b"},
    ]
    assert value(interp, "search_files('a.b', glob='*.md')") == [{"path": "a.md", "line": 2, "text": "axb"}]


def test_search_says_what_it_left_out(interp):
    write(interp, {"a": "hit\nhit\n", "latin": b"hit \xe9\n", "wide": "hit".encode("utf-16-le")})
    interp.execute("os.symlink('.', 'loop'); os.symlink('nowhere', 'broken'); os.mkfifo('pipe')")
    cell = interp.run_cell("print([match['path'] for match in search_files('hit')])")
    assert cell.stdout == "['a', 'a', 'latin']\n"
    for note in ("order mark: wide", "not UTF-8 in: latin", "folders: loop", "special files: broken, pipe"):
        assert note in cell.stderr
    assert "limit=1; next is a:2" in interp.run_cell("search_files('hit', 'a', limit=1)").stderr
    assert interp.run_cell("search_files('hit', 'a', limit=2)").stderr == ""
    assert "limit must be positive" in interp.run_cell("search_files('hit', limit=0)").error


def test_run(interp):
    write(interp, {"sub/a": "żółw"})
    assert value(interp, "run('cat; cat a', cwd='sub')") == {"exit_code": 0, "stdout": "żółw", "stderr": "", "ok": True}
    failed = value(interp, r"""run(r"printf '\377'; echo a >&2; echo b >&2; exit 3")""")
    assert failed == {"exit_code": 3, "stdout": "\ufffd", "stderr": "a\nb\n", "ok": False}


def test_run_keeps_both_ends_of_a_flood_and_says_so(interp):
    interp.execute("out = run('echo first; head -c 40000000 /dev/zero; echo last')['stdout']")
    kept = value(interp, "out.replace('\\0', '')")
    assert kept.startswith(f"first\n\n[{40_000_011 - 2**25} bytes left out")
    assert kept.endswith("]\nlast\n")


def test_run_does_not_wait_for_a_child_that_keeps_the_pipes(interp):
    assert value(interp, "run('sleep 300 & echo done')['stdout']") == "done\n"
    assert value(interp, "run('yes >&2 & echo done')['stdout']") == "done\n"


def test_a_time_out_kills_the_commands_children_and_shows_its_output(interp):
    with pytest.raises(CodeExecutionError, match=r"TimeoutError: .*after 0.5 s.*'so far"):
        interp.execute("run('sleep 300 & echo $! > child; echo so far; wait', timeout=0.5)")
    interp.execute("until(lambda: is_gone(int(read_file('child'))))")
    with pytest.raises(CodeExecutionError, match="TimeoutError"):
        interp.execute("run('exec sleep 300 >&- 2>&-', timeout=0.1)")


@pytest.mark.slow
def test_stopping_the_cell_kills_the_commands_children(provider):
    with DaytonaInterpreter() as interp:
        interp.execute(PRELUDE)
        interp.execute_timeout = 1.5
        with pytest.raises(ExecutionTimeout):
            interp.execute("run('sleep 300 & echo $! > child; wait')")
        interp.execute_timeout = 60
        interp.execute("until(lambda: is_gone(int(read_file('child'))))")


def test_a_background_process_reports_its_output_and_exit_code(interp):
    interp.execute(
        "job = start_background_process('echo one; until [ -e go ]; do sleep .01; done; echo two >&2; exit 3')"
    )
    interp.execute("until(lambda: read_process_logs(job)['output'])")
    logs = {"output": "one\n", "omitted_bytes": 0, "running": True, "exit_code": None}
    assert value(interp, "read_process_logs(job)") == logs
    write(interp, {"go": ""})
    ended = {"output": "one\ntwo\n", "omitted_bytes": 0, "running": False, "exit_code": 3}
    assert value(interp, "finished(job)") == value(interp, "kill_process(job)") == ended
    assert value(interp, "read_process_logs(job, 4)") == ended | {"output": "two\n", "omitted_bytes": 4}


@pytest.mark.parametrize(("trap", "grace", "code"), [("echo bye; exit 7", 20, 7), ("", 0.1, 137)])
def test_kill_asks_first_then_insists(interp, trap, grace, code):
    command = f"trap '{trap}' TERM; sleep 300 & echo $!; wait"
    interp.execute(f"job = start_background_process({command!r}); until(lambda: read_process_logs(job)['output'])")
    logs = value(interp, f"kill_process(job, {grace})")
    assert (logs["running"], logs["exit_code"], "bye" in logs["output"]) == (False, code, bool(trap))
    interp.execute(f"until(lambda: is_gone({logs['output'].split()[0]}))")


def test_a_background_process_outlives_the_worker_that_started_it(interp):
    with pytest.raises(ExecutionCrashed):
        interp.execute(
            "print(start_background_process('sleep 300'), file=open('id', 'w'), end='', flush=True); os._exit(1)"
        )
    assert value(interp, "read_process_logs(read_file('id'))['running']") is True
    with pytest.raises(CodeExecutionError, match=r"no background process 'lost'.*sleep 300"):
        interp.execute("kill_process('lost')")
    assert value(interp, "kill_process(read_file('id'))['running']") is False
