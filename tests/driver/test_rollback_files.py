"""After a rollback or a fork, an open file or database is right, or is closed and named."""

import pytest
from dspy.primitives.code_interpreter import CodeExecutionError

from fleet_rlm import ExecutionCrashed

CLOSED = "open or connect again: [^ ]*/"
TABLE = """
import sqlite3, subprocess, sys
db = sqlite3.connect('d.db'); db.execute('pragma journal_mode={mode}'); db.execute('pragma cache_size=10')
db.execute('create table t(n, pad)'); db.executemany('insert into t values (0, ?)', [['x' * 100]] * 5000); db.commit()
def outside(query='select count(*), sum(n) from t'):
    code = f"import sqlite3; d=sqlite3.connect('d.db', timeout=0); print(d.execute({{query!r}}).fetchone()); d.close()"
    done = subprocess.run([sys.executable, '-c', code], capture_output=True, text=True)
    return (done.stdout or done.stderr).splitlines()[-1]
"""
INSERT = "db.execute('insert into t values (1, 1)')"
LOCKED = """
import fcntl, os
def is_locked(lock):
    if not (pid := os.fork()):
        try: lock(open('lock', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB); os._exit(0)
        except OSError: os._exit(1)
    return bool(os.waitpid(pid, 0)[1])
"""


def crash(interp, code="", says=""):
    with pytest.raises(ExecutionCrashed, match=says or "before this cell") as caught:
        interp.execute(f"{code}\nimport ctypes; ctypes.string_at(0)")
    return str(caught.value)


def fails(interp, code, says):
    with pytest.raises(CodeExecutionError, match=says):
        interp.execute(code)


@pytest.mark.parametrize("mode", ["delete", "truncate", "wal"])
def test_no_transaction_is_half_applied(interp, mode):
    interp.execute(TABLE.format(mode=mode) + INSERT + "; other = sqlite3.connect(':memory:')")
    interp.execute("unfinished = db.execute('select * from t')")
    crash(interp, "db.execute('update t set n = n + 1')", CLOSED + r"d\.db\.")
    fails(interp, "db.commit()", "closed database")
    interp.execute("other.execute('select 1'); db = sqlite3.connect('d.db'); db.execute('select * from t').fetchall()")
    assert interp.execute("outside(), outside('pragma integrity_check')") == """('(5000, 0)', "('ok',)")"""
    assert interp.execute(f"{INSERT}; db.commit(); outside()") == "(5001, 1)"


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_that_the_failed_cell_left_alone_keeps_its_transaction_and_locks(interp, mode):
    interp.execute(TABLE.format(mode=mode) + INSERT)
    crash(interp)
    crash(interp)
    assert "locked" in interp.execute("outside('delete from t')")
    assert interp.execute("db.commit(); outside()") == "(5001, 1)"
    assert interp.execute(f"{INSERT}; db.commit(); outside()") == "(5002, 2)"


def test_a_connection_that_a_lost_thread_was_using_does_not_hang_the_rollback(interp):
    interp.execute("""
import sqlite3, threading, time
f, inside = open('out', 'w'), threading.Event()
db = sqlite3.connect(':memory:', check_same_thread=False)
db.create_function('hang', 0, lambda: (inside.set(), time.sleep(60)))
threading.Thread(target=db.execute, args=['select hang()']).start(); inside.wait()
""")
    crash(interp, "open('out', 'a').write('x')", CLOSED + "out")


def test_temporary_tables_that_spilled_to_disk_are_not_half_updated(interp):
    interp.execute(TABLE.format(mode="delete").replace("'d.db'", "''"))
    with interp.fork() as copy:
        fails(copy, "db.execute('update t set n = n + 1')", "temporary tables")
    crash(interp)
    assert interp.execute("db.execute('select sum(n) from t').fetchone()") == "(0,)"
    crash(interp, "db.execute('update t set n = n + 1')", "connect again: SQLite's temporary tables")
    fails(interp, "db.execute('select sum(n) from t').fetchone()", "OperationalError")


def test_a_connection_between_transactions_goes_on(interp):
    interp.execute(TABLE.format(mode="delete"))
    crash(interp, f"{INSERT}; db.commit(); db.execute('update t set n = n + 1')")
    assert interp.execute("db.execute('select count(*), sum(n) from t').fetchone()") == "(5001, 1)"


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_fork_leaves_the_originals_transaction_alone(interp, mode):
    interp.execute(TABLE.format(mode=mode) + "db.execute('update t set n = n + 1')")
    with interp.fork() as copy:
        fails(copy, "db.commit()", f"(?s){CLOSED}d.db.*closed database")
    assert interp.execute("db.rollback(); outside()") == "(5000, 0)"


@pytest.mark.parametrize(("module", "mode"), [("io", "w"), ("io", "w+"), ("gzip", "wt"), ("gzip", "at")])
def test_a_retry_writes_in_place_of_the_failed_cell(interp, module, mode):
    interp.execute(f"import csv, os, {module} as m\nf = m.open('out', {mode!r}); w = csv.writer(f); w.writerow('h')")
    crash(interp, "w.writerows([os.urandom(20).hex()] for _ in range(5000))", "cut back.*/out")
    assert interp.execute("w.writerows('ab'); f.close(); m.open('out', 'rt').read().split()") == "['h', 'a', 'b']"


def test_a_nameless_file_is_cut_back_too(interp):
    interp.execute("import tempfile\nf = tempfile.TemporaryFile(); f.write(b'1'); f.flush()")
    crash(interp, "f.write(b'x' * 99999)", "cut back")
    assert interp.execute("f.write(b'2'); f.seek(0); f.read()") == "b'12'"


def test_a_zip_file_goes_on(interp):
    interp.execute("import zipfile\nz = zipfile.ZipFile('z', 'w'); z.writestr('a', 'a' * 99999)")
    crash(interp, "z.writestr('b', 'b' * 999999)")
    interp.execute("z.writestr('c', 'c'); z.close(); z = zipfile.ZipFile('z')")
    assert interp.execute("z.namelist(), z.testzip()") == "(['a', 'c'], None)"


@pytest.mark.parametrize(
    ("mode", "code", "left"),
    [
        ("r+", "f.seek(0); f.write('X'); f.flush()", "Xld"),
        ("w", "f.seek(0); f.write('longer'); f.flush()", "longer"),
        ("w", "f.write('er'); f.close(); import os; os.rename('out', 'new'); os.symlink('new', 'out')", "older"),
        ("w", "with open('out', 'a') as other: other.write('er')", "older"),
    ],
)
def test_a_file_that_cannot_be_cut_back_is_kept_and_closed(interp, mode, code, left):
    interp.execute(f"open('out', 'w').close(); f = open('out', {mode!r}); f.write('old'); f.flush()")
    crash(interp, code, CLOSED + "out")
    fails(interp, "f.write('more')", "closed file")
    assert interp.execute("del f; open('out').read()") == left


def test_a_fork_does_not_write_over_the_original(interp):
    interp.execute("f = open('w', 'w'); f.write('1'); g = open('rw', 'wb+', 0); g.write(b'1'); log = open('log', 'a')")
    with interp.fork() as copy:
        fails(copy, "f.write('copy')", f"(?s){CLOSED}w.*read-only.*closed file")
        fails(copy, "g.write(b'copy')", "Bad file descriptor")
        assert copy.execute("log.write('copy'); log.close(); g.seek(0); g.read()") == "b'1'"
    assert interp.execute("f.write('2'); f.close(); open('w').read() + open('log').read()") == "12copy"


def test_a_shelf_does_not_read_through_an_outdated_index(interp):
    interp.execute("import dbm.dumb\nshelf = dbm.dumb.open('s'); shelf['k'] = 'old'")
    crash(interp)
    assert interp.execute("shelf['k']") == "b'old'"
    crash(interp, "shelf['k'] = 'longer'; shelf.sync()", CLOSED + "s")
    fails(interp, "shelf['k']", "closed")
    assert interp.execute("del shelf; dbm.dumb.open('s')['k']") == "b'longer'"


def test_a_record_lock_is_held_again(interp):
    interp.execute(LOCKED + "f = open('lock', 'w'); fcntl.lockf(f, fcntl.LOCK_EX)")
    crash(interp)
    assert interp.execute("is_locked(fcntl.lockf)") == "True"


def test_a_lost_flock_is_named_and_the_standby_holds_none(interp):
    interp.execute(LOCKED + "f = open('lock', 'w'); fcntl.flock(f, fcntl.LOCK_EX)")
    crash(interp, says="locks lost.*/lock")
    assert interp.execute("fcntl.flock(f, fcntl.LOCK_EX); is_locked(fcntl.flock)") == "True"
    assert interp.execute("f.close(); is_locked(fcntl.flock)") == "False"
    interp.execute("f = open('lock', 'w')")
    assert (
        interp.execute("fcntl.flock(f, fcntl.LOCK_EX); f.close(); fcntl.flock(open('lock'), fcntl.LOCK_EX); 1") == "1"
    )


def test_open_files_do_not_make_each_cell_walk_the_heap(interp):
    interp.execute("""
import gc, os
seen, get_objects = [], gc.get_objects
gc.get_objects = lambda *generation: (found := get_objects(*generation), seen.append(len(found)))[0]
heap = [[] for _ in range(100_000)]
logs = [open(f'log{n}', 'a') for n in range(10)]; raw = os.open('raw', os.O_CREAT | os.O_WRONLY | os.O_APPEND)
""")
    assert interp.execute("walks = sum(seen) // len(get_objects()); seen.clear(); walks <= 1") == "True"
    interp.execute("logs[0].write('1')")
    assert interp.execute("seen, open('log0').read()") == "([], '1')"
    interp.execute("logs[0].close(); gc.collect(); logs[0] = open('log0', 'a'); logs[0].write('2')")
    assert interp.execute("sum(seen) < 10_000, open('log0').read()") == "(True, '12')"
