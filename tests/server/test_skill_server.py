import asyncio

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from fleet_rlm.testing import ScriptedLM

QUESTION = "How many errors are there?"
COUNT = "SUBMIT(f\"{read_file(files[0]).count('ERROR')} errors\")"


async def ask(server, user, path):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {server.token(user)}"}, timeout=60) as http,
        Client(streamable_http_client(f"http://127.0.0.1:{server.port}/mcp", http_client=http)) as client,
    ):
        return await client.call_tool("ask", {"question": QUESTION, "paths": [path]})


@pytest.mark.slow
def test_a_skill_serves_its_user_in_mcp_and_chat_and_nobody_else(chat_server, tmp_path):
    (root := tmp_path / "root").mkdir()
    for errors in (2, 3, 7):
        (root / f"{errors}.log").write_text("INFO up\n" + "ERROR down\n" * errors)
    lm = ScriptedLM.cells(COUNT, COUNT, *["SUBMIT('the model')"] * 2)
    server = chat_server(lm=lm, roots=[root], skills=True)
    *_, ann = [asyncio.run(ask(server, "ann", f"{errors}.log")) for errors in (2, 3, 7)]
    assert (ann.content[0].text, len(lm.requests)) == ("7 errors", 2)
    assert ann.structured_content["replayed_skills"][0] in ann.content[1].text
    assert asyncio.run(ask(server, "bob", "7.log")).content[0].text == "the model"
    for user, reply, warnings in ("ann", "7 errors", ["skill_replay"]), ("bob", "the model", []):
        chat = server.chat(user=user).create()
        chat.command("load_document", source="7.log")
        events = chat.turn(QUESTION, execution_mode="rlm_only", session_id=chat.session_id)
        assert events[-1]["text"] == reply
        assert [event["payload"]["code"] for event in events if event["kind"] == "warning"] == warnings
    assert not any("count('ERROR')" in prompt for prompt in lm.requests[2:])


def test_they_are_off_by_default(chat_server, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "a.log").write_text("ERROR down\n")
    server = chat_server(lm=ScriptedLM.cells(COUNT), roots=[root])
    assert asyncio.run(ask(server, "ann", "a.log")).content[0].text == "1 errors"
    assert not list(server.config.home.rglob("skills"))
