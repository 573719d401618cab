"""A conversation through Daytona's real SDKs and the emulator, when something stops or dies in mid-turn."""

import pytest
from chat_server import killable

from fleet_rlm.testing import say, use_tool

FOREVER = "import time\nprint('going', flush=True)\ntime.sleep(600)"
CRASH = "import ctypes\nkept = 'spoilt'\nctypes.string_at(0)"


@pytest.fixture(params=["emulator", "emulator_v0"])
def cloud(request):
    yield (emulator := request.getfixturevalue(request.param))
    assert not emulator.sandboxes, "a sandbox was left behind"


def cell(code):
    return use_tool("run_python", code=code)


def printed(events):
    assert events[-1]["kind"] == "final", events[-1]
    return "".join(event["text"] for event in events if event["kind"] == "cell_output").strip()


def warnings(events):
    return [event["payload"]["code"] for event in events if event["kind"] == "warning"]


def test_variables_outlast_stop_and_a_crash_and_files_outlast_the_sandbox(cloud, chat_server):
    server = chat_server(
        *(cell("kept = 6 * 7"), cell(FOREVER)),
        *(cell(CRASH), cell("print(kept)"), say("Back")),
        *(cell(FOREVER), cell("print('kept' in globals(), open(CONTEXT_PATHS[0]).read())"), say("Anew")),
        provider="auto",
    )
    chat = server.chat().create()
    chat.request("PUT", "/uploads/app.log", content="disk full").raise_for_status()
    chat.turn(until="cell_output")
    chat.ask("cancel")
    assert chat.events()[-1]["kind"] == "cancelled"

    assert printed(chat.turn()) == "42"
    assert "(signal 11)" in server.lm.requests[3]
    assert cloud.created == 1

    chat.turn(until="cell_output")
    cloud.advance_clock(24 * 3600)  # The host sleeps past the end of the lease, and of the sandbox's token.
    anew = chat.events()
    assert (printed(anew), warnings(anew)) == ("False disk full", ["sandbox_lost"])
    assert "or its lease" in server.lm.requests[-1]
    assert [turn["status"] for turn in chat.read()["turns"]] == ["cancelled", "done", "done"]


@pytest.mark.parametrize("cloud", ["emulator"], indirect=True)
def test_a_server_that_is_killed_in_a_cell_loses_no_work_and_leaves_no_sandbox(cloud, chat_server):
    edit = use_tool("edit_file", path="app.log", old="full", new="freed")
    keep = cell("_ = save_to_volume('note.txt', 'lasting')")
    with killable([keep, edit, cell(FOREVER)], lease_seconds=1) as first:
        chat = first.chat(open_timeout=100).create()
        chat.request("PUT", "/uploads/app.log", content="disk full").raise_for_status()
        seen = chat.turn("Free the disk", until="cell_output")
        turn_id = chat.turn_id
        first.kill()
    (orphan,) = cloud.sandboxes
    cloud.advance_clock(orphan.lease_seconds)
    assert not cloud.sandboxes

    look = cell("print(open(CONTEXT_PATHS[0]).read(), load_from_volume('note.txt'))")
    server = chat_server(look, say("Done"), provider="auto")
    chat = server.chat(chat.session_id)
    chat.send("resume", after=f"{turn_id}.0")
    *saved, last = chat.events()
    assert (saved, last["payload"]["code"]) == (seen, "interrupted")
    events = chat.turn()
    assert (printed(events), warnings(events)) == ("disk freed lasting", ["sandbox_released"])
    assert "Free the disk" in server.lm.requests[0]
