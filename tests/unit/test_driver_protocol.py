"""The frame and value codecs, with no process."""

import dataclasses
import datetime
import io
import json
import random
import sys
import zoneinfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_rlm.driver.output import Output
from fleet_rlm.driver.protocol import MAX_LINE_BYTES, Lines, Link, parse_frame
from fleet_rlm.driver.values import Packed, TransferError, pack

messages = st.lists(st.binary(max_size=40).map(lambda data: data.replace(b"\n", b"")), max_size=12)
hashable = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers().map(lambda n: n**40),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    st.text(),
    st.sampled_from(["$", "leaf", '"[{\\', "\t\n", "\ud800", "🙂" * 600]),
    st.binary(),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.none() | st.just(datetime.UTC)),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.uuids(),
)
values = st.recursive(
    hashable | st.sets(hashable) | st.frozensets(hashable),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(hashable, inner),
    max_leaves=12,
)


class End:
    def __init__(self):
        self.link, self.lines, self.got = Link(b"e"), Lines(), []

    def feed(self, data):
        for _, *frame in filter(None, map(parse_frame, self.lines.feed(data))):
            self.got += self.link.accept(*frame)


def pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


def typed(value):
    if isinstance(value, dict):
        return [(typed(key), typed(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [typed(item) for item in value]
    return type(value), value


@given(messages, st.lists(st.integers(0)), st.binary(max_size=20))
def test_any_split_of_the_bytes_gives_the_same_messages(sent, cuts, stray):
    sender, receiver = End(), End()
    for piece in pieces(b"".join(stray + sender.link.send(message) for message in sent), cuts):
        receiver.feed(piece)
    assert receiver.got == sent


@given(messages, st.integers(0, 2**32))
def test_lost_torn_repeated_and_reordered_frames_arrive_once_and_in_order(sent, seed):
    dice, sender, receiver = random.Random(seed), End(), End()
    frames = [sender.link.send(message) for message in sent]
    for frame in dice.choices(frames, k=len(frames)) if frames else []:
        receiver.feed(frame if dice.random() < 0.7 else frame[: dice.randrange(len(frame))])
    assert receiver.got == sent[: len(receiver.got)]
    sender.feed(receiver.link.sync())
    receiver.feed(sender.link.sync())
    sender.feed(receiver.link.sync())
    assert (receiver.got, sender.link.backlog, receiver.link.has_gap) == (sent, 0, False)


def test_early_messages_wait_for_the_gap_to_close_in_bounded_memory():
    link, mebibyte = Link(b"e"), bytes(2**20)
    assert not any(link.accept(number, 0, mebibyte) for number in range(2, 30)) and link.has_gap
    assert len(link.accept(1, 0, b"first")) == link.received == 1 + 8
    assert not link.has_gap


def test_an_endless_line_is_dropped_and_the_next_is_read():
    lines = Lines()
    assert [lines.feed(b"x" * MAX_LINE_BYTES) for _ in range(3)] == [[], [], []]
    assert lines.feed(b"x\nnext\n") == [b"next"]


@given(values)
def test_values_round_trip_in_a_line_and_in_a_file(value):
    packed = pack(value, 2**20, 50)
    line = packed.to_line()
    assert line.isascii() and "\n" not in line
    assert typed(Packed.from_line(line).unpack(50)) == typed(value)
    assert typed(Packed.from_file(io.BytesIO(b"".join(packed.to_chunks())), 2**20).unpack(50)) == typed(value)


def test_packing_leaves_no_hold_on_a_large_value():
    text = "x" * 10_000
    references = sys.getrefcount(text)
    pack([text], 2**20, 10)
    assert sys.getrefcount(text) == references


def test_a_string_of_several_pieces_is_whole():
    text = "aé🙂" * 1_000_000
    assert Packed.from_file(io.BytesIO(b"".join(pack([text], 2**30, 5).to_chunks())), 2**30).unpack(5) == [text]


tags = st.sampled_from(["leaf", "int", "dict", "set", "bytearray", "datetime", "timedelta", "decimal", "uuid", "os"])
nonsense = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"$": tags | inner, "v": inner}),
)


@given(nonsense, nonsense, st.binary())
def test_nonsense_gives_a_value_or_a_transfer_error(skeleton, leaves, file):
    for read in (
        lambda: Packed.from_line(f"{json.dumps(skeleton)}\t{json.dumps(leaves)}"),
        lambda: Packed.from_file(io.BytesIO(file), 100),
    ):
        try:
            value = read().unpack(50)
        except TransferError:
            continue
        assert pack(value, 2**20, 60).size < 2**20


@pytest.mark.parametrize(
    "line", ["[" * 10**6, '["\\\\",' * 10**5, "1\t" + "[" * 10**6, '{"$":"bytearray","v":99999999}']
)
def test_what_would_exhaust_the_stack_or_memory_is_refused(line):
    with pytest.raises(TransferError):
        Packed.from_line(line).unpack(50)


def test_brackets_inside_strings_are_not_nesting():
    value = ['\\"' + "[" * 400] * 3
    assert pack(value, 2**20, 2).unpack(2) == value


@given(st.text(), st.lists(st.integers(0)), st.integers(1, 60))
def test_output_keeps_head_and_tail_and_counts_the_rest(text, cuts, limit):
    output, got = Output(limit), []
    for piece in pieces(text.encode(), cuts):
        output.add(piece)
        got += output.take(last=False)
    kept = "".join(got + output.take(last=True))
    if len(text.encode()) <= limit + limit % 2:
        assert kept == text
    else:
        head, _, rest = kept.partition("\n[... ")
        count, _, tail = rest.partition(" bytes of output cut ...]\n")
        assert text.startswith(head) and text.endswith(tail)
        assert len((head + tail).encode()) + int(count.replace(",", "")) == len(text.encode())


@dataclasses.dataclass(frozen=True)
class Point:
    x: int


def test_views_arrive_as_their_content():
    sent = [memoryview(b"abcd")[::2], memoryview(b""), {"a": 1}.keys(), {"a": 1}.items()]
    assert Packed.from_line(pack(sent, 1000, 9).to_line()).unpack(9) == [b"ac", b"", ["a"], [("a", 1)]]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({(1, Point(1)): 1}, "Point arrives as a dict"),
        ({Point(1)}, "Point arrives as a dict"),
        (datetime.time(1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")), "named zone"),
        ({"k" * 2000: 1}, "larger than"),
    ],
)
def test_what_would_not_arrive_as_it_is_is_refused(value, cause):
    with pytest.raises(TransferError, match=cause):
        pack(value, 1000, 9)
