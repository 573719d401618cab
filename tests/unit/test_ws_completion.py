"""A turn is saved before its end is sent."""

from fleet_rlm.server.storage.store import Store
from fleet_rlm.testing import say, use_tool


def test_no_event_is_sent_before_it_is_saved(database_url, sql, chat_server, monkeypatch):
    server = chat_server(say("Kept"), database_url=database_url)
    save, early = Store.save, []

    async def watch(store, lease, events, *manifest):
        (live,) = server.app.state.services.conversations._live.values()
        early.extend(event for event in events if event in live.turn._events)
        await save(store, lease, events, *manifest)

    monkeypatch.setattr(Store, "save", watch)
    events = server.chat().turn()
    assert sql("SELECT revision, lease FROM conversations") == [(2, None)]
    assert sql("SELECT count(*) FROM events") == [(len(events),)]
    assert not early


def test_a_failed_save_is_told_in_place_of_final(database_url, sql, chat_server):
    chat = chat_server(
        use_tool("ask_user", question="Well?"), say("Lost"), say("Kept"), database_url=database_url
    ).chat()
    request = chat.park()
    sql("ALTER TABLE events RENAME TO away")
    chat.reply(request)
    last = chat.events()[-1]
    assert (last["kind"], last["payload"]["code"], last["payload"]["reply"]) == ("error", "save_failed", "Lost")
    assert sql("SELECT revision FROM conversations") == [(1,)]
    sql("ALTER TABLE away RENAME TO events")
    chat.send("resume", after=request["id"])
    assert chat.events()[-1] == last
    assert chat.turn()[-1]["kind"] == "final"
    assert [turn["status"] for turn in chat.read()["turns"]] == ["interrupted", "done"]


def test_a_passing_failure_loses_no_event(database_url, sql, chat_server):
    chat = chat_server(*[use_tool("ask_user", question="Well?")] * 2, say("Kept"), database_url=database_url).chat()
    events = chat.turn(until="hitl_request")
    for rename in "events RENAME TO away", "away RENAME TO events":
        sql(f"ALTER TABLE {rename}")
        chat.reply(events[-1])
        events += chat.events(until="hitl_request")
    assert events[-1]["kind"] == "final"
    assert chat.read()["turns"][0]["events"] == events
