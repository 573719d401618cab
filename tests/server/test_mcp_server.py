"""The official MCP client, against both transports."""

import asyncio
import base64
import functools
import json
import os
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import httpx
import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from support import eventually

from fleet_rlm import Budget, DaytonaSandboxRuntime, SandboxSpec
from fleet_rlm.runtime.modules import MODULES
from fleet_rlm.server.access import Access
from fleet_rlm.server.auth import Identity
from fleet_rlm.server.config import MCPRuntimeConfig
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.mcp import paths
from fleet_rlm.testing import ScriptedLM, ScriptedServer
from fleet_rlm.testing.scripted import say, use_tool

ENDLESS = "import time\nwhile True: print('working', flush=True); time.sleep(0.05)"
MODES = pytest.mark.parametrize("mode", ["auto", "legacy"])


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@asynccontextmanager
async def connect(server, user="ann", **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {server.token(user)}"}, timeout=60) as http,
        Client(streamable_http_client(f"http://127.0.0.1:{server.port}/mcp", http_client=http), **options) as client,
    ):
        yield client


async def python(client, code, **more):
    return await client.call_tool("run_python", {"code": code, **more})


def text(result):
    return result.content[0].text.strip()


async def cancel_at(words, client, tool, arguments):
    reached = asyncio.Event()

    async def on_progress(progress, total, message):
        if words in message:
            reached.set()

    call = asyncio.create_task(client.call_tool(tool, arguments, progress_callback=on_progress))
    await asyncio.wait_for(reached.wait(), 60)
    call.cancel()
    await asyncio.wait([call])


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "notes.txt").write_text("first\nthe answer is 42\n")
    (tmp_path / "private.txt").write_text("hunter2")
    (root / "link.txt").symlink_to(tmp_path / "private.txt")
    return root


@pytest.fixture
def counted(tmp_path):
    """Gives the number of sandboxes that were made with `counted.spec`."""

    def count():
        return sum(each.labels.get("test") == str(tmp_path) for each in DaytonaSandboxRuntime().list_sandboxes())

    count.spec = SandboxSpec(labels={"test": str(tmp_path)})
    return count


@in_a_loop
@pytest.mark.slow
async def test_stdio(root):
    replies = [{"plan": "Look.", "code": "SUBMIT(answer='42, notes.txt:2')"}, say("Hello.")]
    with ScriptedServer(replies) as model:
        arguments = ["-m", "fleet_rlm", "serve-mcp", "--root", str(root)]
        command = StdioServerParameters(command=sys.executable, args=arguments, env=os.environ | model.environment)
        async with Client(command) as client:
            assert str(root) in client.instructions
            assert text(await python(client, "x = 6; print('ż')")) == "ż"
            await cancel_at("working", client, "run_python", {"code": ENDLESS})
            assert text(await python(client, "x * 7")) == "42"
            assert (
                text(await client.call_tool("ask", {"question": "What?", "paths": ["notes.txt"]})) == "42, notes.txt:2"
            )
            assert text(await client.call_tool("chat_turn", {"message": "Hi"})) == "Hello."


@MODES
@in_a_loop
@pytest.mark.slow
async def test_python_lasts_for_each_user_and_can_be_cancelled(chat_server, mode):
    server = chat_server()
    async with connect(server, mode=mode) as ann, connect(server, "bob", mode=mode) as bob:
        assert "new sandbox" in (await python(ann, "x = 41")).content[-1].text
        failed = await python(bob, "print('before'); x")
        assert failed.is_error
        assert text(failed).startswith("before")
        assert "NameError" in text(failed)
        await cancel_at("working", ann, "run_python", {"code": ENDLESS})
    async with connect(server, mode=mode) as ann:
        assert [part.text for part in (await python(ann, "x + 1")).content] == ["42"]
        assert "NameError" in text(await python(ann, "x", reset=True))


@in_a_loop
@pytest.mark.slow
async def test_plots_long_output_and_time_limits(chat_server):
    async with connect(chat_server()) as client:
        plot = await python(client, "import matplotlib.pyplot as plt; plt.plot([1, 2]);")
        (image,) = [part for part in plot.content if part.type == "image"]
        assert base64.b64decode(image.data).startswith(b"\x89PNG")
        long = text(await python(client, "print('start', 'x' * 10**6, 'end')"))
        assert (long[:5], long[-3:], len(long) < 51_000, "characters cut" in long) == ("start", "end", True, True)
        assert (await python(client, r"raise ValueError('\ud800')")).is_error
        assert (await python(client, ENDLESS, timeout=0.2)).is_error


@in_a_loop
@pytest.mark.slow
async def test_a_run_that_is_stopped_with_no_answer_is_an_error(chat_server, root):
    look = {"plan": "Look.", "code": "1"}
    server = chat_server(look, look, look, {"answer": "42"}, roots=[root], budget=Budget(max_calls=2))
    async with connect(server) as client:
        none, some = [await client.call_tool("ask", {"question": "What?", "paths": ["notes.txt"]}) for _ in range(2)]
    assert (none.is_error, none.structured_content["code"]) == (True, "no_answer")
    assert (some.is_error, text(some), some.structured_content["stopped_by"]) == (False, "42", "max_calls")


@in_a_loop
@pytest.mark.slow
async def test_a_result_warns_of_text_in_another_encoding_until_that_is_given(chat_server, root):
    (root / "win.log").write_text("café\n", "cp1252")
    count = "SUBMIT(answer=str(len(search_files('café', files))))"
    arguments = {"question": "How many?", "paths": ["win.log"]}
    async with connect(chat_server(lm=ScriptedLM.cells(count, count), roots=[root])) as client:
        missed, found = [await client.call_tool("ask", arguments | more) for more in ({}, {"encoding": "cp1252"})]
    assert text(missed) == "0" and "not UTF-8 in win.log" in missed.content[1].text
    assert text(found) == "1" and "warnings" not in found.structured_content


@in_a_loop
@pytest.mark.slow
async def test_a_turn_that_is_stopped_with_no_reply_is_an_error(chat_server):
    step = use_tool("execute_code", code="1")
    async with connect(chat_server(step, step, budget=Budget(max_calls=2))) as client:
        result = await client.call_tool("chat_turn", {"message": "Hi"})
    assert (result.is_error, result.structured_content["code"]) == (True, "no_answer")


@in_a_loop
async def test_a_sandbox_is_given_back_when_idle_but_not_while_it_works(chat_server, counted):
    async with connect(chat_server(idle_seconds=0.1, sandbox_spec=counted.spec)) as client:
        assert text(await python(client, "import time; x = 1; time.sleep(0.5); x")) == "1"
        eventually(lambda: not counted())
        assert "new sandbox" in (await python(client, "x")).content[-1].text


@in_a_loop
async def test_only_offered_paths_and_bad_calls(chat_server, root, closed_url):
    server = chat_server(roots=[root])
    async with connect(server) as client:
        found = await python(client, "[hit['text'] for hit in search_files('.', CONTEXT_PATHS[0])]", paths=[str(root)])
        assert "the answer is 42" in text(found)
        assert "hunter2" not in text(found)
        for tool, arguments, code in [
            ("run_python", {"code": "1", "paths": ["link.txt"]}, "forbidden_path"),
            ("ask", {"question": "?", "paths": ["../private.txt"]}, "forbidden_path"),
            ("ask", {"question": "?", "repo_url": root.parent.as_uri()}, "forbidden_path"),
            ("ask", {"question": "?", "repo_url": f"{closed_url}/repo"}, "forbidden_repo"),
            ("chat_turn", {"message": "?", "repo_url": str(root.parent)}, "forbidden_path"),
            ("grounded_answer", {"question": "?", "paths": [str(root.parent)]}, "forbidden_path"),
            ("grounded_answer", {"question": "?", "repo_url": str(root.parent)}, "forbidden_path"),
            ("grounded_answer", {"question": "?", "paths": ["."], "runs_folder": str(root)}, "invalid_request"),
            ("grounded_answer", {"question": "?"}, "bad_configuration"),
            ("ask", {"question": " ", "paths": ["."]}, "bad_configuration"),
            ("ask", {"question": "?"}, "bad_configuration"),
            ("ask", {"question": "?", "paths": ["../*.txt"]}, "forbidden_path"),
            ("ask", {"question": "?", "paths": ["link.*"]}, "not_found"),
            ("run_python", {"code": 1}, "invalid_request"),
        ]:
            refused = await client.call_tool(tool, arguments)
            assert (refused.is_error, refused.structured_content["code"]) == (True, code), arguments
            assert str(root) not in text(refused) + client.instructions
        with pytest.raises(MCPError, match="no such tool"):
            await client.call_tool("unknown")
    assert not server.lm.requests


@in_a_loop
async def test_ask_and_modules_report_progress_and_save_runs_for_their_user(chat_server, root):
    lm = ScriptedLM.cells("SUBMIT(answer='42, notes.txt:2')", "SUBMIT(answer='notes.txt:1', found=True)")
    server, progress = chat_server(lm=lm, roots=[root]), []

    async def on_progress(step, total, message):
        progress.append(message)

    async with connect(server) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert list(tools) == ["run_python", "ask", "chat_turn", *MODULES]
        assert tools["grounded_answer"].description == MODULES["grounded_answer"].description
        assert [name for name in tools if not tools[name].annotations.read_only_hint] == ["run_python", "chat_turn"]
        assert "search_files" in tools["run_python"].description and "no network" in tools["run_python"].description
        assert tools["grounded_answer"].input_schema["required"] == ["question"]
        arguments = {"question": "What?", "paths": ["notes.txt"]}
        asked = await client.call_tool("ask", arguments, progress_callback=on_progress)
        grounded = await client.call_tool("grounded_answer", arguments)
        failed = await client.call_tool("clarification_questions", {"request": "The script has run out."})
    assert "Step 1." in progress
    assert "the answer is 42" in json.dumps(asked.structured_content["citations"])
    for result in asked, grounded:
        [cited] = result.structured_content["citations"]
        assert (cited["state"], cited["host_path"]) == ("line exists", "notes.txt")
    assert grounded.structured_content["outputs"] == {"answer": "notes.txt:1", "found": True}
    assert failed.is_error
    saved = {path.stem: path.parent for path in server.config.home.rglob("*.jsonl")}
    folder = Access(server.config, Identity("acme", "ann")).runs_folder
    assert saved == {result.structured_content["run_id"]: folder for result in (asked, grounded, failed)}


@MODES
@in_a_loop
async def test_a_cancelled_ask_leaves_no_sandbox(chat_server, counted, root, mode):
    server = chat_server(lm=ScriptedLM.cells(ENDLESS), sandbox_spec=counted.spec, roots=[root])
    async with connect(server, mode=mode) as client:
        await cancel_at("Step 1.", client, "ask", {"question": "What?", "paths": ["notes.txt"]})
        await asyncio.to_thread(eventually, lambda: not counted())


@in_a_loop
async def test_chat_turns_are_the_users_conversations_and_approve_nothing(chat_server):
    server = chat_server(say("One."), use_tool("run_command", command="rm -rf ."), say("Two."))
    async with connect(server) as ann, connect(server, "bob") as bob:
        session = (await ann.call_tool("chat_turn", {"message": "I am Ann."})).structured_content["session_id"]
        again = {"message": "Tidy up.", "session_id": session}
        assert (await bob.call_tool("chat_turn", again)).structured_content["code"] == "not_found"
        second = await ann.call_tool("chat_turn", again)
    assert (text(second), len(second.structured_content["denied"])) == ("Two.", 1)
    assert "I am Ann." in server.lm.requests[1]
    assert len(server.chat(session).read()["turns"]) == 2


@in_a_loop
async def test_a_cancelled_chat_turn_stops(chat_server):
    called, go_on = threading.Event(), threading.Event()
    server = chat_server(lambda _: called.set() or (go_on.wait(100) and say("Late.")))
    chat = server.chat().create()
    try:
        async with connect(server) as client:
            call = asyncio.create_task(client.call_tool("chat_turn", {"message": "Hi", "session_id": chat.session_id}))
            await asyncio.to_thread(called.wait, 60)
            call.cancel()
            await asyncio.to_thread(eventually, lambda: chat.read()["turns"][0]["status"] == "cancelled")
    finally:
        go_on.set()


def test_a_session_is_its_users_alone(chat_server):
    server = chat_server()

    def post(user, method, params, **headers):
        headers |= {"Authorization": f"Bearer {server.token(user)}", "Accept": "application/json, text/event-stream"}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return httpx.post(f"http://127.0.0.1:{server.port}/mcp", json=body, headers=headers)

    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    session = {"mcp-session-id": post("ann", "initialize", hello).headers["mcp-session-id"]}
    assert [post(user, "ping", {}, **session).status_code for user in ("bob", "ann")] == [404, 200]
    assert post("ann", "ping", {"padding": "x" * 2**20}, **session).status_code == 413


@in_a_loop
@pytest.mark.slow
async def test_a_turns_citations_do_not_show_a_shared_servers_folders(chat_server, root):
    load = use_tool("load_document", source=str(root / "notes.txt"), alias="notes")
    async with connect(chat_server(load, say('notes:2 "is 42"'), roots=[root])) as client:
        [cited] = (await client.call_tool("chat_turn", {"message": "What?"})).structured_content["citations"]
    assert (cited["state"], cited["host_path"]) == ("quote found", "notes.txt")


def git(folder, *command, given=""):
    subprocess.run(["git", *command], input=given.encode(), cwd=folder, check=True)


@pytest.fixture
def project(root):
    for name in "src/a.py", "src/deep/b.py", "tests/test_a.py", "build/c.py", "src/.env.py", "app/[id].tsx":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x = 1\n")
    (root / ".gitignore").write_text("build/\n")
    (root / "src/out.py").symlink_to(root.parent / "private.txt")
    git(root, "init", "-q")
    return root


def test_globs_match_only_what_is_offered(project, monkeypatch):
    access = Access(MCPRuntimeConfig(roots=[project]), Identity("acme", "ann"))

    def found(*given):
        return [path.relative_to(project).as_posix() for path in paths.expand(access, given)]

    assert found("**/*.py") == found(f"{project}/**/*.py") == ["src/a.py", "src/deep/b.py", "tests/test_a.py"]
    assert found("src/*", "src/a.py") == ["src/a.py", "src/deep"]
    assert found("{src,tests}/*.py") == ["src/a.py", "tests/test_a.py"]
    assert found("src/**", "app/[id].tsx", "build/*.py") == ["src", "app/[id].tsx", "build/c.py"]
    monkeypatch.setattr(paths, "MAX_MATCHES", 2)
    for glob, words in [("*.py", "Nothing matches"), ("**/*.py", "more than 2"), ("{a,b}" * 30, "at most")]:
        with pytest.raises(ApiError, match=words):
            found(glob)


@in_a_loop
@pytest.mark.slow
async def test_limits_hold_for_concurrent_calls_together(root):
    with ScriptedServer([{"plan": "Look.", "code": "SUBMIT(answer='42')"}] * 8) as model:
        arguments = ["-m", "fleet_rlm", "serve-mcp", "--root", str(root), "--max-calls=2", "--max-total-calls=3"]
        command = StdioServerParameters(command=sys.executable, args=arguments, env=os.environ | model.environment)
        async with Client(command) as client:
            assert str(root) in text(await client.call_tool("ask", {"question": "What?"}))
            asked = [client.call_tool("ask", {"question": f"{n}?", "paths": ["*.txt"]}) for n in range(4)]
            results = await asyncio.gather(*asked)
            late = await client.call_tool("chat_turn", {"message": "Hi"})
            assert text(await python(client, "1 + 1")) == "2"
        assert len(model.requests) <= 3
    assert [text(result) for result in results if not result.is_error] == ["42", "42"]
    assert late.structured_content["code"] == "budget_spent"


@in_a_loop
@pytest.mark.slow
async def test_python_works_on_the_projects_paths_and_gives_the_work_back(chat_server, project):
    server = chat_server(roots=[project])
    async with connect(server) as ann, connect(server, "bob") as bob:
        await python(ann, "open('src/a.py', 'a').write('y = 2\\n')", paths=["src/**/*.py"])
        look = "print(open('src/a.py').read().split(), [path.split('/')[-1] for path in CONTEXT_PATHS])"
        second = await python(ann, f"{look}; _ = open('new.py', 'w').write('z = 3')", paths=["tests/test_a.py"])
        assert text(second) == "['x', '=', '1', 'y', '=', '2'] ['test_a.py']"
        assert "+y = 2" in second.structured_content["patch"]
        more = "open(CONTEXT_PATHS[0], 'w').write('long\\n' * 9000); open(ARTIFACTS_PATH + '/a b', 'wb').write(b'\\0')"
        third = await python(ann, more)
        data = third.structured_content
        assert "patch" not in data and str(project.parent) not in third.model_dump_json()
        [link, _] = [part for part in third.content if part.type == "resource_link"]
        assert base64.b64decode((await ann.read_resource(link.uri)).contents[0].blob) == b"\0"
        patch = (await ann.read_resource(data["patch_file"])).contents[0].text
        for client, uri in (bob, data["patch_file"]), (ann, data["files_uri"] + "..%2F..%2F..%2F..%2Fconversations.db"):
            with pytest.raises(MCPError, match="None of your calls"):
                await client.read_resource(uri)
    assert (project / "src/a.py").read_text() == "x = 1\n"
    git(project, "apply", given=patch)
    now = [(project / name).read_text() for name in ("src/a.py", "new.py", "tests/test_a.py")]
    assert now == ["x = 1\ny = 2\n", "z = 3", "long\n" * 9000]


@in_a_loop
@pytest.mark.slow
async def test_ask_gives_its_files_and_a_patch_for_the_root(chat_server, project):
    code = "open(files[0], 'w').write('x = 2\\n'); open(ARTIFACTS_PATH + '/r.md', 'w').write('Hi'); SUBMIT(answer='ok')"
    async with connect(chat_server(lm=ScriptedLM.cells(code), roots=[project])) as client:
        result = await client.call_tool("ask", {"question": "Fix it.", "paths": ["src/*/b.py"]})
    assert [part.resource.text for part in result.content if part.type == "resource"] == ["Hi"]
    assert str(project.parent) not in result.model_dump_json()
    git(project, "apply", given=result.structured_content["patch"])
    assert (project / "src/deep/b.py").read_text() == "x = 2\n"


@in_a_loop
@pytest.mark.slow
async def test_a_turn_gives_the_patch_of_its_conversation(chat_server, project):
    for command in ["add", "src/a.py"], ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-qm", "a"]:
        git(project, *command)
    edit = use_tool("run_command", command="echo 'x = 2' > src/a.py")
    async with connect(chat_server(edit, say("Done."), say("Yes."), roots=[project])) as client:
        first = await client.call_tool("chat_turn", {"message": "Fix it.", "repo_url": "."})
        again = {"message": "Sure?", "session_id": first.structured_content["session_id"]}
        second = await client.call_tool("chat_turn", again)
    assert str(project.parent) not in second.model_dump_json()
    git(project, "apply", given=second.structured_content["patch"])
    assert (project / "src/a.py").read_text() == "x = 2\n"


@in_a_loop
@pytest.mark.slow
async def test_roots_share_the_working_folder_and_lose_no_file(chat_server, project, tmp_path):
    (other := tmp_path / "other").mkdir()
    for name in "notes.txt", "data.csv":
        (other / name).write_text("other\n")
    async with connect(chat_server(roots=[project, other])) as client:
        read = "[open(path).read(5) for path in (*CONTEXT_PATHS, 'notes.txt', 'other/notes.txt', 'data.csv')]"
        found = await python(client, read, paths=["notes.txt", str(other / "notes.txt"), "*.csv"])
        assert text(found) == str(["first", "other", "other"] * 2)
        patch = (await python(client, "open('data.csv', 'a').write('more\\n')")).structured_content["patch"]
        git(other, "apply", given=patch)
        applied = await python(client, "open('data.csv').read()", paths=[])
        assert (text(applied), applied.structured_content) == ("other\nmore", None)
