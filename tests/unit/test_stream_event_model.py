import asyncio
import itertools
import json
import threading
from concurrent.futures import CancelledError
from dataclasses import dataclass

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from fleet_rlm import stored
from fleet_rlm.runs import stream
from fleet_rlm.runs.budget import Budget, Meter
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.redaction import MASK, Redactor
from fleet_rlm.runs.run import Reply, Run
from fleet_rlm.runs.running import Running
from fleet_rlm.testing import ScriptedLM, ScriptedServer

KNOWN = "correct horse battery staple"
KEY = "sk-" + "a1B2" * 8
BODY = "Zm9vYmFy" * 8
SECRETS = {
    "known": (f"it is {KNOWN} here", "horse"),
    "key": (f"密钥是{KEY}。", "a1B2"),
    "key in a repr": (repr(f"a\n{KEY}"), "a1B2"),
    "header": ("Authorization: Bearer 0123456789abcdefghij\n", "abcdef"),
    "assignment": ("api_key = 'abc123def456'", "abc123"),
    "json": ('{"password": "abc123def456"}', "abc123"),
    "url": ("https://ann:hunter22@example.invalid/x", "hunter"),
    "pem": (f"-----BEGIN PRIVATE KEY-----\n{BODY}\n{BODY}\nZm9v\n-----END PRIVATE KEY-----\n", "Zm9v"),
    "pem in json": (json.dumps(f"-----BEGIN PRIVATE KEY-----\n{BODY}\n{BODY}\n-----END PRIVATE KEY-----"), "Zm9v"),
}


@dataclass
class Done:
    text: str

    def to_dict(self):
        return {}


def start(work, lm=None, **options):
    run = Run(Meter(Budget()), lm := lm or ScriptedLM([]), lm, **options)
    return Running(run, lambda: Done(str(work(run))), command="test", request="request")


def test_an_event_is_frozen_and_survives_json():
    event = StreamEvent(kind="status", text="ż", payload={"a": [1]}, id="r.2", parent_id="r.1")
    assert StreamEvent.model_validate_json(event.model_dump_json()) == event
    assert event.timestamp.tzinfo
    with pytest.raises(ValidationError):
        event.text = "other"
    with pytest.raises(ValidationError):
        StreamEvent(kind="unknown")


@pytest.mark.parametrize(("kind", "raised"), [("final", None), ("error", KeyError), ("cancelled", CancelledError)])
def test_one_terminal_event_ends_a_run_while_threads_go_on(kind, raised, tmp_path):
    stop, threads = threading.Event(), []

    def work(run):
        def chatter():
            while not stop.wait(0.001):
                run.emit("status", "still here")
            run.emit("final", "a second ending")

        threads.append(threading.Thread(target=chatter))
        threads[0].start()
        if kind == "cancelled":
            run.cancel()
        run.sleep(0.02)
        return {}["x"] if kind == "error" else "done"

    running = start(work, folder=tmp_path)
    events = list(running)
    stop.set()
    threads[0].join()
    assert [event.kind for event in events if event.is_terminal] == [kind] == [events[-1].kind]
    assert [event.id for event in events] == [f"{running.id}.{n + 1}" for n in range(len(events))]
    assert list(running) == events and list(running.events(len(events) - 1)) == events[-1:]
    assert [row["id"] for row in stored.read_rows(tmp_path / f"{running.id}.jsonl")][1:] == [
        event.id for event in events
    ]
    if raised:
        with pytest.raises(raised):
            running.result()


def cycle():
    (items := []).append(items)
    return items


@pytest.mark.parametrize(
    "make",
    [
        lambda: "x" * 10**7,
        lambda: list(range(10**6)),
        lambda: dict.fromkeys(range(10**5), "y" * 1000),
        lambda: [[["z" * 50] * 1000] * 1000] * 1000,
        lambda: {10**5000: 10**5000, "\ud800": [float("nan"), b"\0" * 10**6, "\udc80", object()]},
        cycle,
    ],
    ids=["text", "list", "dict", "nested", "odd", "cycle"],
)
def test_any_payload_becomes_bounded_json(make):
    event, _ = start(lambda run: run.emit("tool_call", "t" * 10**6, args=make()))
    assert len(event.model_dump_json()) < 5 * stream.EVENT_CHARACTERS
    json.dumps(event.payload, allow_nan=False, ensure_ascii=False).encode()
    assert event.text.endswith("980,000 characters cut]")


def test_a_flood_is_dropped_but_nodes_close_and_questions_are_asked(monkeypatch):
    monkeypatch.setattr(stream, "RUN_CHARACTERS", 5000)

    def work(run):
        with run.node("tool_call").open("noisy"):
            for _ in range(1000):
                with run.node("reasoning_step").open("step"):
                    run.emit("status", "x" * 100)
            run.ask_user("May I?")
        return "done"

    events = list(start(work))
    assert len(events) < 40
    assert [event.payload.get("code") for event in events].count("events_dropped") == 1
    assert [event.kind for event in events[-4:]] == ["hitl_request", "hitl_resolved", "tool_result", "final"]
    opened = {event.id for event in events if event.kind in ("tool_call", "reasoning_step")}
    assert opened == {event.parent_id for event in events if event.payload.get("code") == "ended"}


def streamed(kind, chunks):
    def work(run):
        with run.node("reasoning_step").open("") as node:
            for chunk in chunks:
                node.write(kind, chunk)

    return [event.text for event in start(work) if event.kind == kind]


@pytest.mark.parametrize("kind", ["cell_output", "assistant_token"])
@pytest.mark.parametrize("name", SECRETS)
def test_a_secret_is_hidden_however_it_is_split(kind, name, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", KNOWN)
    text, part = SECRETS[name]
    whole = Redactor().text(text, 1000)
    assert MASK in whole and part not in whole
    for size in 1, 3, 7, 40:
        assert "".join(streamed(kind, [text[at : at + size] for at in range(0, len(text), size)])) == whole


@given(st.lists(st.text(" \nab1=:-é字'", max_size=8), max_size=20))
def test_streamed_text_arrives_exactly(chunks):
    assert "".join(streamed("assistant_token", chunks)) == "".join(chunks)


def test_text_without_spaces_still_streams():
    assert streamed("assistant_token", ["你好", "世界"]) == ["你好", "世界"]


@pytest.mark.parametrize("before", [2, 10, 20, 34])
def test_a_cut_leaves_no_half_of_a_secret(before):
    text = "." * (stream.EVENT_CHARACTERS - before - 1) + f" {KEY} " + "." * 9000
    assert "a1" not in Redactor().text(text, stream.EVENT_CHARACTERS)
    shown = "".join(streamed("cell_output", [text, "more"]))
    assert "a1" not in shown and shown.endswith("more characters are not shown]\n")


def test_secrets_stay_out_of_keys_errors_and_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("DAYTONA_API_KEY", "plain-daytona-key")

    def work(run):
        run.record(name="note", text=KEY)
        with run.node("tool_call").open("t", args={KEY: 1, "password": "hunter", "more": ["plain-daytona-key"]}):
            raise ValueError(f"bad {KEY}")

    running = start(work, folder=tmp_path)
    shown = "".join(event.model_dump_json() for event in running)
    for text in shown, (tmp_path / f"{running.id}.jsonl").read_text():
        assert text.count(MASK) >= 5 and not any(secret in text for secret in (KEY, "hunter", "plain-daytona-key"))


@pytest.mark.parametrize(
    "text",
    [
        "token = base64_token(user1)",
        "password=sha256_hash(raw)",
        "secret = settings_v2_secret",
        "call hf_hub_download_with_retries, as sk-learn-compatible-estimators do",
        "The most frequent token: 12345678",
        "Basic authentication is off; max_tokens=100000000",
        "commit 3e480dc1f0a6f77b7ca68b8625be4cb1a7a5a699, at http://localhost:8080/a@b",
    ],
)
def test_ordinary_answers_and_code_are_left_alone(text):
    assert Redactor().text(text, 1000) == text


@pytest.mark.parametrize(
    "unit", ["sk-", "eyJaaaaaaaa.", "://a:", "token=", "Bearer ", "a", " ", "PRIVATE KEY-----\n", "token = ", "token "]
)
def test_redaction_is_not_quadratic(unit):
    """Were it, this would run into the suite's time limit."""
    redactor, text = Redactor([KNOWN]), unit * (200_000 // len(unit))
    assert redactor.text(text, 10**6)
    assert redactor.safe_end(text, by_line=False) <= len(text)


@pytest.mark.parametrize(
    "command",
    [
        "rm -r Basic /home/user1/documents",
        "rm -r token=a1/../../documents",
        "echo PRIVATE KEY-----\n/opt/tools/cleanup\n",
        "TOKEN=abc12345;make clean",
    ],
)
def test_an_approval_shows_the_whole_command(command):
    request, *_ = start(lambda run: run.ask_user(f"Run {command}", args={"token": command, command * 20: KEY}))
    assert request.text == f"Run {command}"
    assert request.payload["args"] == {"token": command, command * 20: MASK}


def test_an_approval_waits_for_its_reply():
    with start(lambda run: [run.ask_user("One?"), run.ask_user("Two?")], reply_seconds=60) as running:
        replies = iter([(True, "go"), ("yes", "")])
        for event in running:
            if event.kind == "hitl_request":
                assert not running.resolve("other", True)
                assert running.resolve(event.id, *next(replies))
                assert not running.resolve(event.id, True)
    assert event.text == str([Reply(True, "go"), Reply(False)])


@pytest.mark.parametrize(("seconds", "ending"), [(0.01, "final"), (60, "cancelled")])
def test_no_reply_is_a_no(seconds, ending):
    running = start(lambda run: run.ask_user("May I?"), reply_seconds=seconds)
    request = next(iter(running))
    if ending == "cancelled":
        running.cancel()
    _, resolved, last = running
    assert resolved.payload == {"request_id": request.id, "approved": False, "timed_out": ending == "final"}
    assert last.kind == ending


def test_failing_and_slow_observers_do_not_hold_up_the_work(caplog):
    finished, seen = threading.Event(), []

    def work(run):
        for number in range(500):
            run.emit("status", str(number))
        finished.set()

    def observer(event):
        seen.append(finished.wait(30))
        if event.text == "3":
            raise RuntimeError("broken")

    assert start(work).result(observer).text == "None"
    assert seen == [True] * 501 and "on_event failed" in caplog.text


def test_async_readers_follow_and_leaving_cancels():
    def work(run):
        run.emit("status", "first")
        run.sleep(600)

    async def read(running):
        return [event.kind async for event in running]

    async def main():
        async with start(work) as running:
            stays, leaves = asyncio.create_task(read(running)), asyncio.create_task(read(running))
            assert (await anext(aiter(running))).text == "first"
            leaves.cancel()
            await asyncio.wait([leaves])
            assert leaves.cancelled() and not stays.done()
        return await stays

    assert asyncio.run(main()) == ["status", "cancelled"]


def test_an_unwritable_log_costs_only_the_log(tmp_path, caplog):
    (tmp_path / "file").touch()
    warning, final = start(
        lambda run: run.files.keep({"a.txt": b"a"}) or list(run.files.paths), folder=tmp_path / "file" / "runs"
    )
    assert (warning.payload["code"], final.kind, final.text) == ("artifact_lost", "final", "[]")
    assert warning.text == "a.txt could not be saved: Not a directory"
    assert caplog.text.count("cannot be saved") == 1


def test_a_streamed_reply_is_counted_and_shown_under_its_node():
    def work(run):
        with run.node("reasoning_step").open("") as step:
            return run.planner.streaming(lambda text: step.write("assistant_token", text))("two words")[0]

    with ScriptedServer(["one two three"]) as server:
        lm = dspy.LM("openai/x", model_type="chat", api_base=server.url, api_key="k", cache=False)
        step, *tokens, ended, final = start(work, lm)
    assert [(event.text, event.parent_id) for event in tokens] == list(
        zip(["one ", "two ", "three"], itertools.repeat(step.id))
    )
    assert final.text == "one two three"
    assert ended.payload["usage"]["total_tokens"] == final.payload["usage"]["total_tokens"] == 5
