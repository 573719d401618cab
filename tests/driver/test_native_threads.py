"""A copy of a worker lacks its native threads. Neither a rollback nor a fork may hang for that, or lose work unsaid."""

import re
import subprocess

import pytest

from fleet_rlm import DaytonaInterpreter, ExecutionCrashed, ExecutionTimeout, Limits

MOVED = "moved to a new process"
LOST = "must be made again: "
# A pool as libraries write it: started once, and then relied on.
POOL = """
#include <pthread.h>
#include <semaphore.h>
static sem_t asked, answered;
static int number, started;
static void *work(void *unused) { for (;;) if (!sem_wait(&asked)) { number *= 2; sem_post(&answered); } }
int twice(int n) {
    pthread_t thread;
    if (!started++) { sem_init(&asked, 0, 0); sem_init(&answered, 0, 0); pthread_create(&thread, 0, work, 0); }
    number = n; sem_post(&asked);
    while (sem_wait(&answered));
    return number;
}
"""
USE_POOL = """
import ctypes, os
open('libmadeup.so', 'wb').write(binary)
path = os.path.abspath('libmadeup.so')
def twice(n): return ctypes.CDLL(path).twice(n)
twice(1)
"""


@pytest.fixture(scope="session")
def binary(tmp_path_factory, needs):
    needs("cc")
    path = tmp_path_factory.mktemp("pool") / "libmadeup.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", path], input=POOL.encode(), check=True)
    return path.read_bytes()


@pytest.fixture
def pooled(interp, binary):
    interp.execute(USE_POOL, {"binary": binary})
    return interp


def crash(interp, code=""):
    with pytest.raises(ExecutionCrashed) as caught:
        interp.execute(f"{code}\nimport os; os._exit(1)")
    return str(caught.value)


def check_rollbacks_and_a_fork(interp):
    interp.execute("x = 21; counter = (n for n in range(3))")
    error = crash(interp, "x = 0")
    assert "threads of libmadeup" in error and error.endswith(f"{LOST}counter (generator).")
    assert interp.execute("twice(x), 'counter' in globals()") == "(42, False)"
    error = crash(interp, "x = 0")
    assert MOVED in error and LOST not in error
    assert interp.execute("twice(x)") == "42"
    with interp.fork() as copy:
        text = copy.execute("x += 1; twice(x)")
        assert MOVED in text and text.endswith("44")
        crash(copy, "x = 0")
        assert copy.execute("twice(x)") == "44"
    assert interp.execute("twice(x)") == "42"


@pytest.mark.contract
def test_a_library_that_we_never_tried(pooled):
    check_rollbacks_and_a_fork(pooled)


def test_a_library_that_we_never_tried_in_each_tier(tier, binary):
    with DaytonaInterpreter(provider="offline") as interp:
        interp.execute(USE_POOL, {"binary": binary})
        check_rollbacks_and_a_fork(interp)


@pytest.mark.slow
def test_polars_and_openmp_work_after_a_rollback_and_in_a_fork(tier):
    work = "df.group_by('k').len().height, len(set(KMeans(2, n_init=1).fit_predict(points))), model.n_clusters"
    with DaytonaInterpreter(provider="offline") as interp:
        interp.execute("""
import os; os.environ["OMP_NUM_THREADS"] = "2"
import numpy as np, pandas as pd, polars as pl
from sklearn.cluster import KMeans
df = pl.DataFrame({"k": np.arange(100_000) % 7}); frames = [df, pd.DataFrame({"a": ["x", "y"]})]
lazy = df.lazy().filter(pl.col("k") == 0)
points = np.random.rand(2000, 2); model = KMeans(3, n_init=1).fit(points)""")
        assert interp.execute(work) == "(7, 2, 3)"
        error = crash(interp, "del df")
        assert "polars" in error and "libgomp" in error and LOST not in error
        assert interp.execute(work) == "(7, 2, 3)"
        assert interp.execute("frames[0] is df, list(frames[1].a), len(lazy.collect())") == "(True, ['x', 'y'], 14286)"
        with interp.fork() as copy:
            assert copy.execute(work).endswith("(7, 2, 3)")


@pytest.mark.slow
def test_harmless_libraries_and_pythons_threads_keep_the_exact_copy(tier):
    work = """(
        int((np.ones((500, 500)) @ np.ones((500, 500)))[0, 0]), int(scipy.linalg.det(np.eye(300))),
        len(pd.read_parquet("t.parquet")), len(pd.read_csv("t.csv", engine="pyarrow")),
        pq.read_table("t.parquet").group_by("k").aggregate([]).num_rows)"""
    with DaytonaInterpreter(provider="offline") as interp:
        interp.execute("""
import _thread, time, numpy as np, pandas as pd, pyarrow.parquet as pq, scipy.linalg
df = pd.DataFrame({"k": np.arange(300_000) % 7}); df.to_parquet("t.parquet", row_group_size=50_000); df.to_csv("t.csv")
counter = (n for n in range(3)); _thread.start_new_thread(time.sleep, (600,))""")
        expected = interp.execute(work)
        assert MOVED not in crash(interp)
        assert interp.execute(work) == expected == "(500, 1, 300000, 300000, 7)"
        assert interp.execute("next(counter)") == "0"


@pytest.mark.slow
def test_duckdb_reads_parquet_after_a_rollback_and_its_connection_is_named(tier):
    work = "duckdb.sql(query).fetchall()"
    with DaytonaInterpreter(provider="offline") as interp:
        interp.execute("""
import duckdb
db = duckdb.connect(); db.execute("copy (select range % 7 as k from range(300000)) to 't.parquet'")
query = "select count(distinct k) from 't.parquet'"; relation = db.sql(query)""")
        assert interp.execute(work) == "[(7,)]"
        assert re.search(rf"{LOST}db \(\w+\), relation \(\w+\)\.$", crash(interp))
        assert interp.execute(work) == "[(7,)]"


def test_what_cells_defined_comes_along(pooled):
    pooled.execute("""
import abc, collections, dataclasses, enum, functools, inspect, random, threading, typing, xml.dom.minidom
T = typing.TypeVar("T")
class Color(enum.Enum):
    RED = 1
    def loud(self): return self.name + "!"
class Size(enum.IntFlag):
    S = 1; M = 2
@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    tags: tuple = dataclasses.field(default_factory=tuple)
registry = []
class Shape(abc.ABC, typing.Generic[T]):
    def __init_subclass__(cls, label): registry.append(label)
    @abc.abstractmethod
    def area(self): ...
    def describe(self): return "shape"
class Square(Shape[int], label="square"):
    def area(self): return 4
    def describe(self): return "square " + super().describe()
    @functools.cached_property
    def side(self): return 2
    @property
    def name(self): return self.make().describe()
    @classmethod
    def make(cls): return cls()
class Slim:
    __slots__ = ("a",)
class Oops(ValueError): pass
Pair = collections.namedtuple("Pair", "a b")
@functools.lru_cache(10)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
def make():
    n = 0
    def up(by=1):
        nonlocal n; n += by
    return up, lambda: n * scale
up, read = make(); up(); scale = 1
shared = [1]; broken = [shared, (n for n in "a")]; holder = {"list": shared}; shared.append(holder)
slim = Slim(); slim.a = shared
values = {Point(1): Color.RED}, Pair(1, 2), Square(), Oops("no"), Size.S | Size.M
groups = collections.defaultdict(lambda: scale); lock = threading.Lock()
os.mkdir("inner"); os.chdir("inner"); os.environ["MINE"] = "1"; random.seed(5); add_buffer("notes", shared)
log = open("log", "w"); log.write("kept")""")
    assert crash(pooled, "log.write('undone'); log.flush()").endswith(f"{LOST}broken (list), log (TextIOWrapper).")
    pooled.execute("""
assert holder["list"] is shared is slim.a is get_buffer("notes")[0] and shared[1] is holder
up(); scale = 10
assert read() == 20 and groups["new"] == 10 and fib(20) == 6765 and fib.cache_info().maxsize == 10
colors, pair, square, oops, size = values
assert colors[Point(1)] is Color.RED is Color(1) is Color["RED"] and Color.RED.loud() == "RED!"
assert size == 3 and Size.M in size and list(Color) == [Color.RED]
assert dataclasses.asdict(dataclasses.replace(Point(1), x=2)) == {"x": 2, "tags": ()}
assert type(pair) is Pair and pair._replace(b=3).b == 3 and Pair(4, 5).a == 4 and type(oops) is Oops
assert isinstance(square, Shape) and not isinstance(1, Shape) and (square.name, square.side) == ("square shape", 2)
assert inspect.isabstract(Shape) and not inspect.isabstract(Square) and not hasattr(slim, "__dict__")
class Circle(Shape, label="circle"): pass
assert registry == ["square", "circle"] and lock.acquire(False) and "nonlocal" in inspect.getsource(make)
assert xml.dom.minidom.parseString("<a/>") and random.random() == random.Random(5).random()
assert os.getcwd().endswith("inner") and os.environ["MINE"] == "1" and open("log").read() == "kept"
""")


@pytest.mark.slow
def test_views_of_an_array_and_pydantic_models_come_along(pooled):
    pooled.execute("""
import numpy as np, pydantic
grid = np.arange(6).reshape(2, 3); column = grid[::-1, 1]; np.random.seed(1)
class Row(pydantic.BaseModel):
    n: int
row = Row(n="1")""")
    for n in (7, 8):
        assert LOST not in crash(pooled)
        assert pooled.execute(f"column[0] = {n}; twice(int(grid[1, 1]))") == str(2 * n)
    assert pooled.execute("row == Row(n='1'), np.random.rand() == np.random.RandomState(1).rand()") == "(True, True)"


def test_a_fork_has_the_tools_and_inputs(pooled):
    pooled.tools["add"] = lambda a, b: a + b
    inputs = {"text": "a" * 300_000, "data": b"b" * 300_000}
    pooled.execute("plus, submit = add, SUBMIT", inputs)
    with pooled.fork() as copy:
        assert copy.execute("submit(n=plus(len(text), add(len(data), twice(1))))", inputs).n == 600_002


@pytest.mark.slow
def test_values_that_hang_or_crash_on_the_way_are_named_and_the_host_waits(provider, binary):
    with DaytonaInterpreter(limits=Limits(outage_seconds=1)) as interp:
        interp.execute(USE_POOL, {"binary": binary})
        interp.execute("""
import time
class Odd:
    def __init__(self, reduce): self.reduce = reduce
    def __reduce__(self): return self.reduce()
before = [1]
needs_pool = Odd(lambda: twice(1)); crashes = Odd(lambda: ctypes.string_at(0))
hangs_there = Odd(lambda: (time.sleep, (600,))); crashes_there = Odd(lambda: (os._exit, (1,)))
fails_there = [before, Odd(lambda: (int, ("x",)))]
after = before""")
        interp.execute_timeout = 0.5
        with pytest.raises(ExecutionTimeout) as caught:
            interp.execute("sum(range(10**12))")
        names = "needs_pool (Odd), crashes (Odd), hangs_there (Odd), crashes_there (Odd), fails_there (list)."
        assert str(caught.value).endswith(LOST + names)
        interp.execute_timeout = 60
        assert interp.execute("after is before, twice(2)") == "(True, 4)"


@pytest.mark.slow
def test_a_forks_first_cell_is_not_timed_while_the_variables_move(pooled):
    pooled.execute("class Stuck:\n def __reduce__(self): twice(1)\nstuck = Stuck()")
    with pooled.fork() as copy:
        copy.execute_timeout = 1
        text = copy.execute("twice(2)")
        assert "stuck (Stuck)" in text and text.endswith("4")


def test_a_fork_that_is_shut_down_on_the_move_leaves_no_pickle(pooled):
    pooled.execute("""
import glob, time
class Stuck:
    def __reduce__(self): twice(1)
stuck = Stuck()
def parcels(): return glob.glob(os.environ["FLEET_RLM_ROOT"] + "/run/*.parcel")""")
    with pooled.fork():
        pooled.execute("while not parcels(): time.sleep(0.01)")
    assert pooled.execute("parcels()") == "[]"


def test_if_nothing_can_move_the_copy_goes_on_and_says_what_will_hang(pooled):
    pooled.execute("import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)); x = 1")
    assert "could not be moved" in crash(pooled, "x = 2")
    assert pooled.execute("x") == "1"
