"""The routes beside the socket: list, read, delete and upload."""

from support import eventually

from fleet_rlm.server.conversations import uploads
from fleet_rlm.testing import say, use_tool


def test_the_list_has_the_last_used_first(database_url, chat_server):
    server = chat_server(lambda _: say("Hi"), database_url=database_url)
    first, second = server.chat(), server.chat()
    first.turn("  The\nfirst \0one")
    second.turn("x" * 500)
    first.turn("Again")
    listed = first.http.get("/sessions").json()["sessions"]
    assert [item["title"] for item in listed] == ["The first \0one", "x" * 80]
    assert first.http.get("/sessions?limit=1&offset=1").json()["sessions"] == listed[1:]
    assert listed[0]["updated_at"].endswith("Z")
    assert [turn["message"] for turn in first.read()["turns"]] == ["  The\nfirst \0one", "Again"]


def test_delete_ends_the_turn_and_leaves_nothing(database_url, sql, chat_server):
    write = use_tool("run_python", code="open(f'{ARTIFACTS_PATH}/a', 'w').close()")
    server = chat_server(write, use_tool("ask_user", question="Well?"), database_url=database_url)
    chat = server.chat().create()
    chat.request("PUT", "/uploads/notes", content=b"text")
    chat.park()
    assert chat.request("DELETE").status_code == 204
    assert chat.events()[-1]["kind"] == "cancelled"
    assert chat.request("GET").status_code == 404
    assert chat.ask("message", content="Hi")["code"] == "not_found"
    assert not any(sql(f"SELECT * FROM {table}") for table in ("conversations", "turns", "events"))
    assert not list(filter(lambda path: path.is_file(), (server.config.home / "users").rglob("*")))


def test_a_refused_upload_leaves_the_earlier_file(chat_server, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOADS", 1)
    server = chat_server(max_upload_bytes=1000)
    chat = server.chat().create()
    assert chat.request("PUT", "/uploads/a ż.txt", content=b"x" * 1000).status_code == 201
    for body in b"y" * 1001, iter([b"y" * 600] * 2):
        assert chat.request("PUT", "/uploads/a ż.txt", content=body).json()["code"] == "too_large"
    assert chat.request("PUT", "/uploads/another", content=b"y").json()["code"] == "too_large"
    for name in "%2e%2e", "a%00", "%2e%2e%2fout", "x" * 300:
        assert chat.request("PUT", f"/uploads/{name}", content=b"y").status_code in (404, 422)
    assert chat.read()["uploads"] == [{"name": "a ż.txt", "size_bytes": 1000}]
    assert [path.read_bytes() for path in (server.config.home / "users").rglob("*") if path.is_file()] == [b"x" * 1000]


def test_an_upload_is_checked_again_when_it_has_arrived(chat_server, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOADS", 1)
    server = chat_server()
    chat, users = server.chat().create(), server.config.home / "users"

    def overtaken_by(method, path):
        yield b"slow"
        eventually(lambda: any(users.glob(f"*/conversations/{chat.session_id}/arriving/*/content")))
        chat.request(method, path).raise_for_status()

    assert chat.request("PUT", "/uploads/a", content=overtaken_by("PUT", "/uploads/b")).json()["code"] == "too_large"
    assert chat.request("PUT", "/uploads/b", content=overtaken_by("DELETE", "")).json()["code"] == "not_found"
    assert not list(users.glob("*/conversations/*"))
