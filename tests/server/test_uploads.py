"""Uploads over HTTP: names, folders and the quota."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually

from fleet_rlm.hosts import is_legible
from fleet_rlm.sandbox.copies import plain_name
from fleet_rlm.server import ServerRuntimeConfig


def folder(chat, name, files, extra=b""):
    listing = json.dumps([[path, len(content)] for path, content in files]).encode()
    body = b"".join([listing, b"\n", *(content for _, content in files), extra])
    pieces = (body[start : start + 7] for start in range(0, len(body), 7))
    return chat.request("POST", f"/uploads/{name}?folder=true", content=pieces)


def used(chat):
    return chat.http.get("/uploads/limits").json()["used_bytes"]


def test_post_keeps_both_and_put_replaces(chat_server):
    chat = chat_server().chat().create()
    seconds = {"app.log": "app-2.log", "a.tar.gz": "a-2.tar.gz", "a.log.1": "a-2.log.1", "9.41.png": "9.41-2.png"}
    for name, second in (seconds | {".bashrc": ".bashrc-2", "x" * 200: "x" * 200 + "-2"}).items():
        assert [chat.request("POST", f"/uploads/{name}", content=b"1").json()["name"] for _ in "12"] == [name, second]
        assert chat.request("DELETE", f"/uploads/{second}").status_code == 204
    assert chat.request("PUT", "/uploads/app.log", content=b"22").json() == {"name": "app.log", "size_bytes": 2}


def test_ordinary_names_are_legible_and_misleading_ones_are_not():
    assert all(map(is_legible, ["9\u202fAM", "a\xa0b", "a\u3000b", "\u0645\u06cc\u200c\u0631"]))
    assert not any(map(is_legible, ["a\n", "\x1b[2J", "\x9b", "a\u202egpj.exe", "a\u2028", "\ud800"]))
    assert (plain_name("out/9\u202fAM.png"), plain_name(".g\u200cit")) == ("9\u202fAM.png", ".g_it")


def test_a_folder_arrives_whole_or_not_at_all(chat_server):
    server = chat_server(max_upload_bytes=100)
    chat = server.chat().create()
    for files in [("../out", b"")], [("/out", b"")], [("a", b"")] * 2, [("a", b""), ("a/b", b"")], [(".env", b"")], []:
        assert folder(chat, "logs", files).status_code == 422
    assert folder(chat, "logs", [("a", b"1")], extra=b"2").status_code == 422
    for body in b'[["a", 2]]\n1', b"no list":
        assert chat.request("POST", "/uploads/logs?folder=true", content=body).status_code == 422
    assert folder(chat, "logs", [("a", b"1" * 60), ("b", b"2" * 60)]).json()["code"] == "too_large"
    assert folder(chat, ".GIT", [("config", b"")]).status_code == 422
    assert not [path for path in (server.config.home / "users").rglob("*") if path.is_file()]

    unfit = [(".Git/config", b"[core]"), ("Icon\r", b"1"), ("a/.env", b"2")]
    made = {"name": "logs", "size_bytes": 12, "file_count": 2}
    answer = folder(chat, "logs", [*unfit, ("empty", b""), ("a/b/c.log", b"hello\nworld\n")]).json()
    assert answer == made | {"left_out": [path for path, _ in unfit]}
    assert chat.request("PUT", "/uploads/logs", content=b"1").status_code == 409
    assert chat.read()["uploads"] == [made]
    assert "world" in str(chat.command("read_file", path="logs/a/b/c.log")["result"])


@pytest.mark.parametrize("headers", [{"Content-Length": "40000"}, {}], ids=["sized", "chunked"])
def test_uploads_at_once_on_two_servers_stay_within_the_quota(chat_server, headers):
    servers = [chat_server(upload_quota_bytes=100_000) for _ in range(2)]
    chats, go_on = [server.chat().create() for server in servers * 3], threading.Event()

    def put(chat):
        def body():
            yield b"x" * 39_999
            go_on.wait()
            yield b"x"

        return chat.request("PUT", "/uploads/a", content=body(), headers=headers).json().get("code")

    watcher = servers[0].chat()
    with ThreadPoolExecutor(len(chats)) as pool:
        codes = pool.map(put, chats)
        try:
            eventually(lambda: used(watcher) >= 80_000)
        finally:
            go_on.set()
        codes = list(codes)
    assert set(codes) == {None, "over_quota"}
    assert used(watcher) == codes.count(None) * 40_000 <= 100_000
    assert put(servers[0].chat(user="bob").create()) is None


def test_the_quota_is_told_beforehand_and_comes_back(chat_server):
    server = chat_server(upload_quota_bytes=100_000)
    first, second = server.chat().create(), server.chat().create()
    first.request("PUT", "/uploads/a", content=b"x" * 70_000)
    refusal = second.request("POST", "/upload-check", json={"name": "b", "size_bytes": 40_000}).json()
    assert "100 kB in all, and 30 kB of that is left" in refusal["message"]
    assert folder(second, "many", [(str(number), b"") for number in range(9)]).json()["code"] == "over_quota"

    (conversation,) = server.config.home.glob(f"users/*/conversations/{second.session_id}")
    (left_by_a_crash := conversation / "arriving" / "old").mkdir()
    (left_by_a_crash / "content").write_bytes(b"x" * 30_000)
    first.request("DELETE")
    assert second.request("PUT", "/uploads/b", content=b"x" * 100_000).status_code == 201


def test_the_limits_depend_on_the_mode_and_the_settings(monkeypatch):
    def limits(**options):
        config = ServerRuntimeConfig(**options)
        return config.max_upload_bytes, config.upload_quota_bytes

    assert (limits(), limits(jwt_secret="s")) == ((50 * 10**9, None), (10**9, 5 * 10**9))
    monkeypatch.setenv("FLEET_RLM_MAX_UPLOAD", "200MB")
    monkeypatch.setenv("FLEET_RLM_UPLOAD_QUOTA", "2 GiB")
    assert limits() == (200 * 10**6, 2**31)


def test_a_shared_server_takes_no_ignore_rules_that_would_stall_it(chat_server):
    chat = chat_server().chat().create()
    slow = b"*a" * 20 + b"*b"
    for rules, limit in (slow, "3 wildcards"), (b"a\n" * 100_001, "200 kB"):
        listing = json.dumps([["x/.gitignore", len(rules)], ["x/a", 0]]).encode()
        assert limit in chat.request("POST", "/uploads/logs?folder=true", content=listing + b"\n" + rules).text
    assert chat.request("PUT", "/uploads/.gitignore", content=slow).status_code == 422
    usual = b"# * * * * *\n**/*.Client/**/*.xml\n*.*.bak*\n"
    assert folder(chat, "logs", [(".gitignore", usual), ("a.1.bak", b"")]).json()["left_out"] == ["a.1.bak"]
