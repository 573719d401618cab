"""The mode, the repo and the uploads of a turn."""

from fleet_rlm.testing import say


def test_the_mode_is_for_one_turn(chat_server):
    chat = chat_server({"plan": "Answer.", "code": "SUBMIT(answer='Direct')"}, say("Chosen")).chat()
    assert chat.turn(execution_mode="rlm_only")[-1]["text"] == "Direct"
    assert chat.turn()[-1]["text"] == "Chosen"


def test_an_offered_repo_stays_until_it_is_removed(chat_server, repo):
    chat = chat_server(lambda _: say("Hi"), roots=[repo]).chat()
    chat.turn(repo_url=str(repo), repo_ref="v1")
    chat.turn()
    assert "one" in str(chat.command("read_file", path="version.txt")["result"])
    assert (chat.read()["repo_url"], chat.read()["repo_ref"]) == (str(repo), "v1")
    withdrawn = chat_server(say("Hi")).chat(chat.session_id)
    assert withdrawn.ask("message", content="Hi")["code"] == "forbidden_path"
    assert withdrawn.command("read_file", path="version.txt")["code"] == "forbidden_path"
    withdrawn.turn(repo_url="")
    assert chat.read()["repo_url"] is None


def test_a_repo_that_is_not_offered_is_refused(chat_server, repo):
    chat = chat_server().chat()
    for url in str(repo), repo.as_uri(), ".", "a\0":
        assert chat.ask("message", content="Hi", repo_url=url)["code"] == "forbidden_path"


def test_the_context_follows_the_uploads(chat_server):
    server = chat_server(lambda _: say("Hi"))
    chat = server.chat().create()
    for content in "first", "the second":
        chat.request("PUT", "/uploads/app.log", content=content)
        assert content in str(chat.command("read_file", path="app.log")["result"])
    chat.turn()
    assert chat.request("DELETE", "/uploads/app.log").status_code == 204
    chat.turn()
    before, after = (prompt.rpartition("<workspace>")[2] for prompt in server.lm.requests)
    assert "Context: app.log" in before and "Context: app.log" not in after
    assert "No longer loaded, and gone from the sandbox: app.log" in after


def test_a_form_is_not_stored_as_if_it_were_the_file(chat_server):
    chat = chat_server().chat().create()
    refusal = chat.request("PUT", "/uploads/app.log", files={"file": b"ERROR"})
    assert refusal.status_code == 415 and "the file itself" in refusal.text
