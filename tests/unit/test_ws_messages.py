"""Frames that are wrong get a typed error, and the socket goes on."""

import json

from fleet_rlm.testing import say

RAW = [
    ("{", "invalid_json"),
    ("[]", "invalid_json"),
    (b"{}", "invalid_json"),
    ("[" * 4000, "invalid_json"),
    ("ż" * 3000, "too_large"),
]
OBJECTS = [
    ({}, "unknown_type"),
    ({"type": ["message"]}, "unknown_type"),
    ({"type": "dance", "request_id": "\ud800"}, "unknown_type"),
    ({"type": "message"}, "invalid_request"),
    ({"type": "message", "content": " "}, "invalid_request"),
    ({"type": "message", "content": "Hi", "execution_mode": "fast"}, "invalid_request"),
    ({"type": "message", "content": "Hi", "context_paths": ["/etc"]}, "invalid_request"),
    ({"type": "message", "content": "Hi", "session_id": "\0"}, "not_found"),
    ({"type": "message", "content": "Hi", "session_id": ""}, "not_found"),
    ({"type": "command", "command": "list_documents", "session_id": "../.."}, "not_found"),
    ({"type": "resume", "session_id": "a", "after": "a.-1"}, "invalid_request"),
    ({"type": "resume", "session_id": "a", "after": "a." + "9" * 30}, "invalid_request"),
]


def test_each_wrong_frame_is_refused_and_the_socket_goes_on(database_url, chat_server):
    chat = chat_server(say("Still here"), max_body_bytes=5000, database_url=database_url).chat()
    for frame, code in [*RAW, *((json.dumps(data), code) for data, code in OBJECTS)]:
        chat.socket.send(frame)
        assert chat.receive("error", "started")["code"] == code, frame
    assert chat.http.get("/sessions").json() == {"sessions": []}
    assert chat.turn("Half a pair: \ud800")[-1]["text"] == "Still here"
    assert chat.read()["turns"][0]["message"] == "Half a pair: ?"


def test_an_error_names_the_request(chat_server):
    error = chat_server().chat("abc").ask("message", request_id="r1", content=5)
    assert (error["request_id"], error["session_id"]) == ("r1", "abc")
    assert error["message"].startswith("content:")
