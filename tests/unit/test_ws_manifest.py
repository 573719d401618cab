"""Revisions, leases and damage."""

import asyncio
import json
from contextlib import closing

import pytest

from fleet_rlm.server.auth import Identity
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.storage.store import Store
from fleet_rlm.testing import say

ANN = Identity("acme", "ann")


def test_a_manifest_never_overwrites_a_newer_revision(database_url, sql):
    async def check(store):
        lease, empty = await store.acquire(ANN, (await store.create(ANN)).id, None)
        await store.save(lease, [], empty.model_copy(update={"revision": 2}))
        for stale in 1, 2:
            with pytest.raises(ApiError, match="changed or deleted"):
                await store.save(lease, [], empty.model_copy(update={"revision": stale, "had_sandbox": True}))

    with closing(Store(database_url, 60)) as store:
        asyncio.run(check(store))
    ((manifest,),) = sql("SELECT manifest FROM conversations")
    assert (json.loads(manifest)["revision"], json.loads(manifest)["had_sandbox"]) == (2, False)


def test_of_those_who_want_a_lease_at_once_one_gets_it(database_url):
    async def race(stores):
        for _ in range(10):
            made = await stores[0].create(ANN)
            results = await asyncio.gather(*(s.acquire(ANN, made.id, None) for s in stores), return_exceptions=True)
            assert [result.code for result in results if isinstance(result, ApiError)] == ["running_elsewhere"] * 5

    with closing(Store(database_url, 60)) as one, closing(Store(database_url, 60)) as other:
        asyncio.run(race([one, other] * 3))


def test_a_damaged_manifest_is_reported_and_left_as_it_is(database_url, sql, chat_server):
    chat = chat_server(say("Hi"), database_url=database_url).chat()
    chat.turn()
    good = json.loads(sql("SELECT manifest FROM conversations")[0][0])
    changes = {"state": None}, {"state": {"version": 1}}, {"revision": 0}, {"artifacts": 5}, {"version": 99}
    for text in "", "{", "[]", "{}", *(json.dumps(good | change) for change in changes):
        sql("UPDATE conversations SET manifest = :text", text=text)
        error = chat.ask("message", content="Hi")
        assert error["code"] == chat.request("GET").json()["code"] == "damaged_state"
        assert sql("SELECT manifest, lease FROM conversations") == [(text, None)]
    assert "Upgrade" in error["message"]
    assert chat.request("DELETE").status_code == 204


@pytest.mark.parametrize(
    "damage", ["UPDATE events SET body = '{'", "DELETE FROM events WHERE number = 1", "DELETE FROM events"]
)
def test_damaged_events_are_reported(database_url, sql, chat_server, damage):
    chat = chat_server(say("Hi"), database_url=database_url).chat()
    chat.turn()
    sql(damage)
    assert chat.request("GET").json()["code"] == "damaged_state"
