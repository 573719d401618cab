"""The host against a driver that sends nonsense. It must answer with a typed error, and keep nothing without bound."""

import io
import json
import tracemalloc

import pytest
from dspy.primitives.code_interpreter import CodeExecutionError
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet_rlm import CellResult, Limits, SandboxLost
from fleet_rlm.driver.protocol import Lines, Link, parse_frame
from fleet_rlm.sandbox.cell import Cell
from fleet_rlm.sandbox.connection import Connection
from fleet_rlm.sandbox.driver import Driver
from fleet_rlm.sandbox.greeting import Greeter

LIMITS = Limits(outage_seconds=0.02, output_bytes=1000, tool_calls=4)


class Liar:
    """A sandbox whose driver answers a cell with whatever `script` yields."""

    remote = False

    def __init__(self, script, file=b""):
        self.connection, self.script, self.file, self.link = Connection(LIMITS), script, file, None
        self.taken = []

    def send(self, lines):
        for epoch, _, _, message in map(parse_frame, Lines().feed(lines)):
            if message.startswith((b"run ", b"hello ")) and not self.link:
                self.link = Link(epoch)
                _, worker, cell, _ = message.decode().split(" ", 3)
                for item in self.script:
                    if isinstance(item, tuple):
                        item = self.link.send(f"{item[0]} {worker} {cell} {item[1]}".encode())
                        self.link.accept(0, 2**62, b"")
                    self.connection.feed(item)

    def reconnect(self):
        pass

    def take(self, name, max_bytes, timeout):
        self.taken.append(name)
        return io.BytesIO(self.file)

    def driver(self):
        return Driver(self, self.connection, 1)

    def run(self):
        worker = self.driver().worker()
        try:
            return worker.run(Cell(0.01, LIMITS, lambda *call: call), {"code": ""})
        finally:
            worker.close()


keys = st.sampled_from(["text", "error", "value", "no_value", "syntax", "unbound", "$", "v", "python", "dspy", "root"])
data = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | st.sampled_from(["leaf", "@" + "0" * 32, "@../x", "[1]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
bodies = data.map(json.dumps) | st.text(max_size=9).filter(lambda text: "\n" not in text) | st.just("@" + "0" * 32)
prefixes = st.sampled_from(["", "- ", "timeout ", "stdout ", "stderr "])
kinds = st.sampled_from(["done", "done", "out", "submit", "call", "crashed", "lost", "ready", "what"])
scripts = st.lists(st.tuples(kinds, st.tuples(prefixes, bodies).map("".join)) | st.binary(max_size=20), max_size=4)


@settings(max_examples=300)
@given(scripts, st.binary(max_size=20))
def test_a_cell_gives_a_result_or_a_typed_error(script, file):
    try:
        result = Liar([*script, b"\n", ("done", '- {"text":"1"}')], file).run()
    except SandboxLost as error:
        assert len(str(error)) < 5000
        return
    assert isinstance(result, CellResult) and isinstance(result.text, str)
    if result.error_kind:
        with pytest.raises((CodeExecutionError, SyntaxError)):
            result.raise_for_error()


@given(kinds, bodies)
def test_a_bad_greeting_is_a_typed_error(kind, body):
    connection = Liar([(kind, body)]).driver().connection
    try:
        greeting = Greeter(connection).greet(float("inf"))
    except SandboxLost:
        return
    assert vars(greeting) == json.loads(body)


def test_silence_is_noticed_and_stray_output_is_shown():
    with pytest.raises(SandboxLost, match=r"has not answered.*warming up"):
        Liar([b"warming up\n"]).run()


def test_the_sandbox_cannot_name_a_file_outside_its_transfer_folder():
    liar = Liar([("submit", "@../../etc/passwd"), ("done", '- {"text":""}')])
    assert "malformed" in liar.run().error
    assert liar.taken == []


@pytest.mark.parametrize(
    "item",
    [
        ("out", f'stdout "{"x" * 500}"'),
        ("submit", "x" * 5000),
        ("call", '["f",[],{}]'),
        b"x" * 5000,
        b"x" * 5000 + b"\n",
    ],
    ids=["output", "submissions", "calls", "one line", "lines"],
)
def test_a_flood_does_not_grow_the_host(item):
    tracemalloc.start()
    try:
        with pytest.raises(SandboxLost):
            Liar(item for _ in range(6000)).run()
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()
