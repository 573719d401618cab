"""Renaming, searching, paging, exporting and erasing conversations, over HTTP."""

import asyncio
import random
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from support import eventually

from fleet_rlm.server.auth import Identity
from fleet_rlm.server.storage import store
from fleet_rlm.testing import say, use_tool

MARKER = "xyzzy-plugh"


def search(chat, q, **more):
    found = chat.http.get("/sessions", params={"q": q, **more}).raise_for_status().json()["sessions"]
    return [(each["title"], each["excerpt"]) for each in found]


def holding(folder, text):
    """Read by another process, as closing a database's file here would drop the server's locks on it."""
    found = subprocess.run(["grep", "-rlaF", text, folder], capture_output=True, text=True)
    assert found.returncode in (0, 1), found.stderr
    return {Path(path).name for path in found.stdout.splitlines()}


@pytest.mark.slow
def test_search_is_blind_to_case_literal_and_only_the_callers(database_url, sql, chat_server, monkeypatch):
    monkeypatch.setattr(store, "_SEARCHED_AT_ONCE", 1)
    server = chat_server(
        say(f"{'ß' * 60} Die Straße: 100% voll"), say("1000 axb"), say("Yes"), database_url=database_url
    )
    ann, bob = server.chat(), server.chat(user="bob")
    ann.turn("Żółć a_b")
    (other := server.chat()).turn("Plain")
    other.turn('Привет\0 "İzmir" C:\\logs 東京都 cafe\u0301')
    first = [("Żółć a_b", "")]
    assert search(ann, "ŻÓŁĆ") == search(ann, "a_b") == search(ann, "_") == first
    assert search(ann, "STRASSE żółć") == [("Żółć a_b", f"…{'ß' * 10} Die Straße: 100% voll")]
    for words in "%", "100%":
        assert [title for title, _ in search(ann, words)] == ["Żółć a_b"]
    for words in "пРИВЕТ\0", '"izmir"', "c:\\logs", "京都", "CAFÉ", "axb yes":
        assert [title for title, _ in search(ann, words)] == ["Plain"], words
    assert search(ann, "straße axb") == search(ann, "payload") == search(bob, "plain") == []
    assert [title for title, _ in search(ann, "100", limit=1, offset=1)] == ["Żółć a_b"]
    assert ann.http.get("/sessions", params={"q": "x" * 201}).status_code == 422
    assert set(ann.http.get("/sessions").json()["sessions"][0]) == {"id", "title", "created_at", "updated_at"}
    sql("UPDATE events SET body = '{' WHERE turn_id = :id", id=other.turn_id)
    assert len(search(ann, "100")) == 2


def test_a_new_title_lasts_and_is_the_owners_to_give(database_url, chat_server):
    server = chat_server(use_tool("ask_user", question="Well?"), say("Done"), database_url=database_url)
    chat = server.chat().create()
    before = chat.read()["updated_at"]
    renamed = chat.request("PATCH", json={"title": " Ż\0 \n title "}).json()
    assert (renamed["title"], renamed["updated_at"]) == ("Ż\0 title", before)
    request = chat.park()
    assert chat.read()["title"] == "Ż\0 title"
    chat.request("PATCH", json={"title": "In mid-turn"})
    chat.reply(request, answer="Yes")
    assert chat.events()[-1]["kind"] == "final"
    for title in b'""', b'" "', b'"\\u001f"', b'"%b"' % (b"x" * 201), b'"\\ud800"', b"null":
        body = {"content": b'{"title": %b}' % title, "headers": {"Content-Type": "application/json"}}
        assert chat.request("PATCH", **body).status_code == 422, title
    assert server.chat(chat.session_id, user="bob").request("PATCH", json={"title": "Mine"}).status_code == 404
    assert search(chat, "MID-TURN") == [("In mid-turn", "")]


def test_pages_add_up_to_the_whole_and_an_export_has_it_all(database_url, chat_server):
    server = chat_server(*(say(f"Reply {n}") for n in range(3)), database_url=database_url)
    chat, key = server.chat(), "sk-" + "a1B2" * 10
    for text in f"My key is {key}", "Second", "Third":
        chat.turn(text)
    whole, last = chat.read(), chat.request("GET", params={"last": 2}).json()
    first = chat.request("GET", params={"last": 2, "before": last["turns"][0]["id"]}).json()
    assert (first.pop("earlier_turns"), last.pop("earlier_turns"), len(last["turns"])) == (0, 1, 2)
    assert whole == last | {"turns": first["turns"] + last["turns"]}
    assert chat.request("GET", params={"last": 2, "before": "\0"}).status_code == 404
    assert chat.request("GET", params={"last": 0}).status_code == 422
    html = chat.request("GET", "/export").text
    assert all(f"<p>Reply {n}</p>".replace("<", "\\u003c") in html for n in range(3))
    assert "My key is" in html and key not in html
    assert server.chat(chat.session_id, user="bob").request("GET", "/export").status_code == 404


@pytest.mark.slow
def test_no_file_has_a_deleted_conversations_text(chat_server, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "notes.txt").write_text("old")
    server = chat_server(
        say("Kept words"),
        use_tool("run_python", code=f"print(open(ARTIFACTS_PATH + '/made.txt', 'w').write('{MARKER}'))"),
        use_tool("load_document", source="notes.txt"),
        use_tool("edit_file", path="notes.txt", old="old", new=MARKER),
        say(MARKER),
        roots=[root],
    )
    home, kept, chat = server.config.home, server.chat(), server.chat().create()
    kept.turn()
    chat.request("PUT", "/uploads/app.log", content=MARKER)
    chat.turn(MARKER)
    with closing(sqlite3.connect(home / "conversations.db")) as reader:
        assert reader.execute("SELECT count(*) FROM turns").fetchall() == [(2,)]
        assert holding(home, MARKER) >= {"conversations.db-wal", "app.log", "made.txt", f"{chat.turn_id}.jsonl"}
        assert chat.request("DELETE").status_code == 204
        assert holding(home, MARKER) == set()

        reader.execute("BEGIN")  # SQLite owes this one what it has begun to read.
        assert reader.execute("SELECT count(*) FROM turns").fetchall() == [(1,)]
        assert kept.read()["turns"][0]["events"][-1]["text"] == "Kept words"
        assert kept.request("DELETE").status_code == 204
        assert holding(home, "Kept words")
        reader.rollback()
        eventually(lambda: not holding(home, "Kept words"))


def test_no_copy_is_left_of_rows_that_moved_between_pages(tmp_path):
    count = 15  # With this seed, `secure_delete` alone leaves a copy in SQLite 3.40.

    async def run(saved):
        user, chance, held = Identity(tenant="acme", user="ann"), random.Random(1), []
        for _ in range(count):
            held.append(await saved.acquire(user, (await saved.create(user)).id, None))
        for number in range(count * 4):
            index = chance.randrange(count)
            (lease, manifest), text = held[index], f"<{index:03}>"
            manifest.revision, manifest.state = manifest.revision + 1, {"text": text * chance.randrange(300)}
            await saved.begin_turn(lease, str(number), text * chance.randrange(100), manifest)
        for index in chance.sample(range(count), count):
            await saved.delete(user, *held[index][0])
            await saved.erase_deleted()
            assert not holding(tmp_path, f"<{index:03}>")

    with closing(store.Store(f"sqlite:///{tmp_path}/test.db", 60)) as saved:
        asyncio.run(run(saved))
