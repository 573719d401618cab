import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_rlm.driver.helpers.chunking import chunk_by_headers, chunk_by_json_keys, chunk_by_size, chunk_by_timestamps

CHUNKERS = [chunk_by_size, chunk_by_headers, chunk_by_timestamps, chunk_by_json_keys]


def column(chunks, name):
    return [chunk[name] for chunk in chunks]


@pytest.mark.parametrize("chunker", CHUNKERS)
def test_empty_input_gives_no_chunks(chunker):
    assert chunker("") == chunker("\ufeff") == []


@pytest.mark.parametrize("chunker", CHUNKERS)
def test_bytes_are_refused(chunker):
    with pytest.raises(TypeError, match="must be a str, not bytes"):
        chunker(b"{}")


def test_by_size():
    assert chunk_by_size("abcdefghij", 4, 1) == ["abcd", "defg", "ghij"]
    assert chunk_by_size("abcdefghij", 4) == ["abcd", "efgh", "ij"]
    assert chunk_by_size("ab", 4, 3) == ["ab"]


@given(st.text("ab\nż", min_size=1), st.integers(1, 9), st.integers(0, 9))
def test_by_size_covers_the_text_and_every_chunk_adds_to_it(text, step, overlap):
    first, *rest = chunk_by_size(text, step + overlap, overlap)
    assert first + "".join(chunk[overlap:] for chunk in rest) == text
    assert all(overlap < len(chunk) <= step + overlap for chunk in rest)


@pytest.mark.parametrize(("size", "overlap"), [(0, 0), (-1, 0), (4, 4), (4, -1)])
def test_by_size_refuses_sizes_that_cannot_work(size, overlap):
    with pytest.raises(ValueError, match="overlap"):
        chunk_by_size("abc", size, overlap)


def test_by_headers_keeps_the_text_before_the_first():
    assert chunk_by_headers("intro\n# One\na\n\n## Two\nb") == [
        {"header": "", "content": "intro\n", "start_pos": 0},
        {"header": "# One", "content": "# One\na\n\n", "start_pos": 6},
        {"header": "## Two", "content": "## Two\nb", "start_pos": 15},
    ]


@pytest.mark.parametrize(
    ("text", "headers"),
    [
        ("no headings", [""]),
        ("\n\n# A\n", ["# A"]),
        ("# A\n#!/bin/sh\n#tag\n    # indented code\n####### seven\n###### B", ["# A", "###### B"]),
        ("# A\n```sh\n# comment\n```\n# B", ["# A", "# B"]),
        ("# A\n~~~\n```\n# comment\n~~~\n# B", ["# A", "# B"]),
        ("# A\n````md\n```\n# inner\n```\n````\n# B", ["# A", "# B"]),
        ("# A\n- ```sh\n  # comment\n  ```\n# B", ["# A", "# B"]),
        ("# A\n```inline``` code\n# B", ["# A", "# B"]),
        ("# A\n```\n# never closed", ["# A"]),
        ("Title\n=====\ntext\n\nPart\n----\ntext\n\n---\n\n- item\n---\n", ["Title", "Part"]),
        ("---\ntitle: x\n# a comment\n---\n# A", ["", "# A"]),
    ],
)
def test_what_counts_as_a_heading(text, headers):
    assert column(chunk_by_headers(text), "header") == headers


def test_by_headers_with_a_pattern():
    chunks = chunk_by_headers("CHAPTER 1\r\n# no\r\nCHAPTER 2\r\nend", r"^CHAPTER \d+$")
    assert column(chunks, "header") == ["CHAPTER 1", "CHAPTER 2"]


# Each line has its stamp between « and ».
LOG_LINES = {
    "iso": "«2024-03-01T12:00:00Z» started",
    "iso-offset": "«2024-03-01T12:00:00.123456789+01:00» stdout F started",
    "iso-minutes": "«2024-03-01 12:00» started",
    "iso-basic": "«20240301T120000Z» started",
    "python": "«2024-03-01 12:00:00,123» - app - INFO - started",
    "postgres": "«2024-03-01 12:00:00.123 UTC» [42] LOG:  started",
    "csv": '"«2024-03-01 12:00:00»",42,started',
    "syslog": "«Mar  1 12:00:00» host sshd[42]: 2024 logins",
    "syslog-priority": "<34>«Mar 11 12:00:00» host su: failed",
    "syslog-5424": "<34>1 «2024-03-01T12:00:00.003Z» host app - - started",
    "access": '10.0.0.1 - ann [«01/Mar/2024:12:00:00 +0000»] "GET / HTTP/1.1" 200 5',
    "access-vhost": 'a.test:443 ::1 - - [«01/Mar/2024:12:00:00 -0700»] "GET / HTTP/1.1" 200 5',
    "access-ipv6": '12:34:56:ab::1 - - [«01/Mar/2024:12:00:00 -0700»] "GET / HTTP/1.1" 200 5',
    "django": '[«01/Mar/2024 12:00:00»] "GET / HTTP/1.1" 200 5',
    "apache-error": "[«Fri Mar 01 12:00:00.123456 2024»] [core:error] [pid 42] failed",
    "nginx-error": "«2024/03/01 12:00:00» [error] 42#0: failed",
    "date": "«Fri Mar  1 12:00:00 UTC 2024» started",
    "rfc-2822": "«Fri, 01 Mar 2024 12:00:00 GMT» started",
    "bracketed": "[«2024-03-01 12:00:00»] local.ERROR: failed",
    "level-first": "ERROR «2024-03-01 12:00:00,123» failed",
    "level-padded": " INFO [main] «2024-03-01 12:00:00,123» started",
    "level-bracketed": "[WARN] [«2024-03-01T12:00:00»] slow",
    "colour": "\x1b[32m«2024-03-01 12:00:00.123»\x1b[0m | INFO | started",
    "compose": "web-1  | «2024-03-01T12:00:00Z» started",
    "glog": "I«0301 12:00:00.123456»   42 main.go:7] started",
    "glog-year": "E«20240301 12:00:00.123456» 42 main.cc:7] failed",
    "ruby": "I, [«2024-03-01T12:00:00.123456» #42]  INFO -- : started",
    "redis": "1:M «01 Mar 2024 12:00:00.123» * Ready",
    "tomcat": "«01-Mar-2024 12:00:00.123» INFO [main] started",
    "java": "«Mar 01, 2024 1:00:00 PM» org.App main",
    "spark": "«24/03/01 12:00:00» INFO Executor: started",
    "hdfs": "«240301 120000» 148 INFO dfs.DataNode: started",
    "logcat": "«03-01 12:00:00.123»  42  42 I App: started",
    "us": "«3/1/2024 1:00:00 PM» started",
    "european": "«01.03.2024 12:00:00» started",
    "time-only": "«12:00:00.123» [main] INFO started",
    "date-only": "«2024-03-01» released",
    "dmesg": "[    «3.141592»] usb 1-1: new device",
    "logfmt": 'level=info msg="a b" time="«2024-03-01T12:00:00Z»" id=7',
    "json": '{"msg": "due 2020-01-01 00:00:00", "@timestamp": "«2024-03-01T12:00:00.123Z»"}',
    "json-epoch": '{"level":30,"time":«1709294400123»,"msg":"started"}',
    "mongodb": '{"t":{"$date":"«2024-03-01T12:00:00.123+00:00»"},"s":"I"}',
    "epoch": "«1709294400.123»    42 10.0.0.1 TCP_MISS/200",
    "epoch-bracketed": "[«1709294400»] SERVICE ALERT: down",
    "audit": "type=SYSCALL msg=audit(«1709294400.123»:42): arch=c000003e",
    "other-fields-first": "node-7 billing «2024-03-01 12:00:00» started",
}
TRACEBACK = (
    'Traceback (most recent call last):\n  File "a.py", line 1\n\n    2020-01-01 00:00:00 indented\nKeyError: 1\n'
)


@pytest.mark.parametrize("marked", LOG_LINES.values(), ids=LOG_LINES)
def test_common_logs_give_one_whole_entry_each(marked):
    stamp = marked[marked.index("«") + 1 : marked.index("»")]
    line = marked.replace("«", "").replace("»", "") + "\n"
    entries = [line, line + TRACEBACK, line]
    chunks = chunk_by_timestamps("banner\n" + "".join(entries))
    assert column(chunks, "content") == ["banner\n", *entries]
    assert column(chunks, "timestamp") == ["", stamp, stamp, stamp]


def test_a_stamp_quoted_inside_an_entry_does_not_split_it():
    entry = (
        "2024-03-01 12:00:00 ERROR failed\n"
        "ValueError: expired at 2020-01-01 00:00:00\n"
        '{"id": 7, "time": "2020-01-01T00:00:00Z"}\n'
        "1709294400 rows\n"
        "2020-01-01,42\n"
    )
    assert column(chunk_by_timestamps(entry * 3), "content") == [entry] * 3


def test_one_log_may_mix_layouts():
    log = (
        '{"ts": 1709294400.5}\nMar  1 12:00:01 host a\n{"ts": 1709294402.5}\n{"ts": 1709294403.5}\nI0301 12:00:04.1 b\n'
    )
    stamps = ["1709294400.5", "Mar  1 12:00:01", "1709294402.5", "1709294403.5", "0301 12:00:04.1"]
    assert column(chunk_by_timestamps(log), "timestamp") == stamps


def test_a_log_without_stamps_is_one_chunk():
    assert chunk_by_timestamps("a\nb") == [{"timestamp": "", "content": "a\nb", "start_pos": 0}]


def test_by_timestamps_with_a_pattern():
    chunks = chunk_by_timestamps("a tick 1 tick 2\nmore\nb tick 3", r"(tick) \d")
    assert column(chunks, "timestamp") == ["tick 1", "tick 3"]
    assert column(chunks, "content") == ["a tick 1 tick 2\nmore\n", "b tick 3"]


@pytest.mark.parametrize("unit", ["1", " ", "`", "[", "[a] ", "a=b ", '{"time', "INFO ", "=", "\n"])
def test_repetitive_text_does_not_make_a_pattern_backtrack(unit):
    text = unit * 200_000 + "`x"
    for chunker in (chunk_by_headers, chunk_by_timestamps):
        assert column(chunker(text), "content") == [text]


@pytest.mark.parametrize("chunker", [chunk_by_headers, chunk_by_timestamps])
@given(st.lists(st.sampled_from(["# A", "```", "Title", "===", "", "ż", "2024-03-01 12:00:00 a"]), max_size=12))
def test_crlf_and_a_bom_change_only_the_positions(chunker, lines):
    text = "\n".join(["first", *lines])
    clean = chunker(text)
    assert "".join(column(clean, "content")) == text
    for saved in (text, "\ufeff" + text, text.replace("\n", "\r\n"), "\ufeff" + text.replace("\n", "\r\n", 2)):
        for chunk, expected in zip(chunker(saved), clean, strict=True):
            assert saved[chunk["start_pos"] :].replace("\r\n", "\n") == text[expected["start_pos"] :]
            assert chunk | {"start_pos": None} == expected | {"start_pos": None}


@pytest.mark.parametrize("chunker", [chunk_by_size, chunk_by_json_keys])
def test_crlf_and_a_bom_change_nothing(chunker):
    text = '{\n "a": [\n  1\n ]\n}\n'
    assert chunker("\ufeff" + text.replace("\n", "\r\n")) == chunker(text)


def test_by_json_keys_gives_values_as_they_are_written():
    assert chunk_by_json_keys(' {"a:}": [1, 2] , "ż" :\n"é", "n":0.10000000000000000001,"n":null} ') == [
        {"key": "a:}", "content": "[1, 2]", "value_type": "list"},
        {"key": "ż", "content": '"é"', "value_type": "str"},
        {"key": "n", "content": "0.10000000000000000001", "value_type": "float"},
        {"key": "n", "content": "null", "value_type": "NoneType"},
    ]


WORDS = st.text('a ż{}[]:,"\\\n', max_size=4)
JSON_VALUES = (
    st.none() | st.integers() | WORDS | st.lists(WORDS, max_size=2) | st.dictionaries(WORDS, WORDS, max_size=2)
)


@given(st.dictionaries(WORDS, JSON_VALUES, max_size=4), st.sampled_from([None, 2]))
def test_by_json_keys_loses_nothing(document, indent):
    chunks = chunk_by_json_keys(json.dumps(document, indent=indent))
    assert {chunk["key"]: json.loads(chunk["content"]) for chunk in chunks} == document


@pytest.mark.parametrize(("text", "cause"), [("[1]", "got a list"), ('{"a": }', "line 1"), ("{}\n{}", "line 2")])
def test_by_json_keys_says_what_is_wrong(text, cause):
    with pytest.raises(ValueError, match=cause):
        chunk_by_json_keys(text)
