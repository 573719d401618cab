import json
import socket
import time
from types import SimpleNamespace

import pytest
from support import eventually
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from fleet_rlm.server.conversations.live_turn import LiveTurn
from fleet_rlm.server.routes import chat as chat_route
from fleet_rlm.testing import say, use_tool

QUESTION = use_tool("ask_user", question="Which?")


def numbers(events):
    return [int(event["id"].rpartition(".")[2]) for event in events]


def test_a_turn_streams_its_tree_and_its_reply(chat_server):
    chat = chat_server(use_tool("run_python", code="print(6 * 7)"), say("It is 42.")).chat()
    events = chat.turn("What is 6 * 7?")
    assert numbers(events) == list(range(1, len(events) + 1))
    (call,) = (event for event in events if event["kind"] == "tool_call")
    assert [(e["text"], e["parent_id"]) for e in events if e["kind"] == "cell_output"] == [("42\n", call["id"])]
    assert "".join(event["text"] for event in events if event["kind"] == "assistant_token") == "It is 42."
    assert (events[-1]["kind"], events[-1]["text"]) == ("final", "It is 42.")
    assert chat.read()["turns"][0]["events"] == events


def test_a_browser_logs_in_by_subprotocol(chat_server):
    server = chat_server(say("Hi"))
    with connect(server.url, subprotocols=["fleet-rlm", f"bearer.{server.token()}"]) as websocket:
        assert websocket.subprotocol == "fleet-rlm"
        websocket.send(json.dumps({"type": "message", "content": "Hello"}))
        assert json.loads(websocket.recv())["type"] == "started"


def test_failed_auth_closes_with_1008(chat_server):
    server = chat_server()
    login = {"Authorization": f"Bearer {server.token()}"}
    for query, options in [
        ("", {}),
        (f"?token={server.token()}", {}),
        ("", {"subprotocols": ["fleet-rlm", "bearer.wrong"]}),
        ("", {"additional_headers": login, "origin": "https://other.example"}),
    ]:
        with connect(server.url + query, **options) as websocket, pytest.raises(ConnectionClosed) as closed:
            websocket.recv()
        assert closed.value.rcvd.code == 1008


def closing(chat):
    with pytest.raises(ConnectionClosed) as closed:
        chat.receive("error")
    return closed.value.rcvd.code, closed.value.rcvd.reason


def test_a_socket_ends_with_its_token_and_the_turn_goes_on(chat_server, monkeypatch):
    server = chat_server(QUESTION, say("Done"))
    chat = server.chat()
    request = chat.park()
    monkeypatch.setattr(chat_route, "time", SimpleNamespace(time=lambda: time.time() + 3630))
    assert closing(server.chat(chat.session_id)) == (1008, "unauthorized")
    chat.reply(request)
    assert chat.events()[-1]["text"] == "Done"


def test_each_user_has_only_so_many_sockets(chat_server):
    server = chat_server(max_sockets_per_user=1)
    ann = server.chat().create()
    assert ann.ask("cancel")["code"] == server.chat(user="bob").create().ask("cancel")["code"] == "not_running"
    assert closing(server.chat()) == (1013, "too_many_sockets")
    ann.socket.close()
    eventually(lambda: len(server.app.state.open_sockets) == 1)
    assert server.chat(ann.session_id).ask("cancel")["code"] == "not_running"


def test_resume_gives_each_missed_event_once(chat_server):
    server = chat_server(QUESTION, say("One two three."))
    first = server.chat()
    seen = first.turn(until="reasoning_step")
    first.socket.close()
    second = server.chat(first.session_id)
    second.send("resume", after=seen[-1]["id"])
    seen += second.events(until="hitl_request")
    second.reply(seen[-1])
    seen += second.events()
    assert seen[-1]["text"] == "One two three."
    assert seen == second.read()["turns"][0]["events"]


def test_a_second_resume_replaces_the_first(chat_server):
    chat = chat_server(QUESTION, say("Done"), say("Next")).chat()
    request = chat.park()
    chat.send("resume", after=request["id"])
    chat.reply(request)
    events = [request, *chat.events()]
    assert numbers(events) == list(range(numbers(events)[0], numbers(events)[-1] + 1))
    assert chat.turn()[-1]["text"] == "Next"


def test_an_earlier_turn_is_resumed_from_the_database_page_by_page(chat_server):
    chat = chat_server(say("word " * 250), say("Next"), say("Last")).chat()
    events = chat.turn()
    assert len(events) > 200
    chat.turn()
    chat.send("resume", after=events[2]["id"])
    assert chat.events() == events[3:]
    chat.send("resume", after=events[-1]["id"])
    assert {event["id"].partition(".")[0] for event in chat.turn()} == {chat.turn_id}


@pytest.mark.slow
def test_nothing_is_queued_for_a_client_that_does_not_read(chat_server, monkeypatch):
    server = chat_server(say("x" * 200_000))
    owner = server.chat()
    last = owner.turn()[-1]
    before_last = f"{owner.turn_id}.{numbers([last])[0] - 1}"
    served, events_after = [], LiveTurn.events_after
    monkeypatch.setattr(LiveTurn, "events_after", lambda *args: served.append(1) or events_after(*args))
    with socket.socket() as narrow:
        narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        narrow.connect(("127.0.0.1", server.port))
        slow = server.chat(owner.session_id, sock=narrow, max_queue=1, compression=None)
        for count in range(1, 101):
            slow.send("resume", after=before_last)
            eventually(lambda: len(served) == count)  # noqa: B023
        slow.send("cancel")
        got = []
        while (frame := slow.receive("event", "error"))["type"] == "event":
            got.append(frame["event"])
    assert 0 < len(got) < 50  # The rest never left the turn's own list.
    assert all(event == last for event in got)


@pytest.mark.slow
def test_nobody_reaches_another_users_conversation(chat_server):
    server = chat_server(use_tool("run_python", code="open(f'{ARTIFACTS_PATH}/a', 'w').close()"), QUESTION, say("Yes"))
    ann = server.chat().create()
    ann.request("PUT", "/uploads/notes", content=b"mine")
    request, artifact = ann.park(), f"/artifacts/{ann.turn_id}/a"
    for other in server.chat(ann.session_id, user="bob"), server.chat(ann.session_id, tenant="other"):
        refusals = [
            other.ask("message", content="Hi"),
            other.ask("cancel"),
            other.ask("resume", after=f"{ann.turn_id}.0"),
            other.command("list_documents"),
            other.reply(request),
        ]
        for method, path in ("GET", ""), ("DELETE", ""), ("GET", artifact):
            refusals.append(other.request(method, path).json())
        refusals += [other.request(method, "/uploads/notes").json() for method in ("PUT", "DELETE")]
        assert other.http.get("/sessions").json() == {"sessions": []}
        refusals += [other.create().ask("resume", after=f"{ann.turn_id}.0"), other.request("GET", artifact).json()]
        assert {refusal["code"] for refusal in refusals} == {"not_found"}
    assert ann.request("GET", artifact).status_code == 200
    ann.reply(request)
    assert ann.events()[-1]["text"] == "Yes"
