"""The routes under `runtime/`."""

import threading
from concurrent.futures import ThreadPoolExecutor

from fleet_rlm import DaytonaInterpreter, DaytonaSandboxRuntime, SandboxSpec
from fleet_rlm.config.lms import EXAMPLE_MODEL
from fleet_rlm.server.access import Access
from fleet_rlm.server.auth import LOCAL_USER, Identity
from fleet_rlm.testing import ScriptedLM, ScriptedServer


def fill_volume(client, user, code):
    with DaytonaInterpreter(volume_name=Access(client.config, user).volume_name) as interpreter:
        interpreter.execute(f"import os; from pathlib import Path; os.chdir(MEMORY_ROOT); {code}")


def test_from_a_first_start_to_a_model_that_works(api):
    client = api()
    status = client.get("runtime/status").json()
    assert (status["ready"], status["provider"], status["model"]) == (False, "offline", None)
    assert "DSPY_LM_MODEL" in next(found["remedy"] for found in status["findings"] if found["subject"] == "model")
    assert client.post("runtime/tests/lm").json()["ok"] is False
    with ScriptedServer(["ready"]) as model:
        saved = client.patch("runtime/settings", json={"updates": model.environment | {"DSPY_LLM_API_KEY": "hunter2"}})
        assert saved.json() == client.get("runtime/settings").json() | {"overridden": []}
        assert "hunter2" not in saved.text
        assert saved.json()["example_model"] == EXAMPLE_MODEL
        status = client.get("runtime/status").json()
        assert (status["ready"], status["model"], model.requests) == (True, model.environment["DSPY_LM_MODEL"], [])
        assert client.post("runtime/tests/lm").json()["ok"] is True
    assert client.post("runtime/tests/daytona").json()["detail"].startswith("A sandbox on offline")


def test_a_setting_that_breaks_later_is_a_finding(api, env_file):
    client = api(lm=ScriptedLM([]))
    env_file.write_text("FLEET_RLM_PROVIDER=daytona")
    status = client.get("runtime/status").json()
    assert (status["ready"], status["provider"]) == (False, None)
    assert "DAYTONA_API_KEY" in status["findings"][0]["detail"]
    trial = client.post("runtime/tests/daytona").json()
    assert not trial["ok"]
    assert "DAYTONA_API_KEY" in trial["detail"]


def test_a_failed_test_is_in_the_status_until_its_settings_change(api, env_file):
    client = api()
    trial = client.post("runtime/tests/lm").json()
    assert client.get("runtime/status").json()["failed_tests"] == [trial["detail"]]
    env_file.write_text("DSPY_LM_MAX_TOKENS=1234")
    assert client.get("runtime/status").json()["failed_tests"] == []


def test_the_users_sandbox_is_described(api):
    sandbox = api().get("runtime/sandbox").json()
    assert (sandbox["provider"], sandbox["python"][:2], sandbox["added"]) == ("offline", "3.", [])


def test_a_shared_servers_settings_are_read_only(api, env_file):
    client = api(shared=True)
    assert client.get("runtime/settings").json()["editable"] is False
    refused = client.patch("runtime/settings", json={"updates": {"DAYTONA_TARGET": "eu"}})
    assert (refused.status_code, refused.json()["code"], env_file.read_text()) == (403, "read_only", "")


def test_a_slow_model_holds_up_nothing_but_its_users_allowance(api, login):
    called, go_on = threading.Event(), threading.Event()
    client = api(shared=True, max_turns_per_user=1, lm=ScriptedLM(lambda _: called.set() or str(go_on.wait(60))))
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(client.post, "runtime/tests/lm")
        assert called.wait(60)
        assert client.post("runtime/tests/daytona").json()["code"] == "too_many_calls"
        assert client.post("runtime/tests/daytona", headers=login("bob")).json()["ok"]
        go_on.set()
        assert slow.result().json()["ok"]
    assert client.post("runtime/tests/lm").json()["ok"]


def test_each_user_reads_their_own_volume(api, login):
    client = api(shared=True)
    fill_volume(client, Identity("acme", "ann"), "os.mkdir('notes'); Path('notes/é.txt').write_text('mine')")
    assert {"path": "notes/é.txt", "kind": "file", "size": 4} in client.get("runtime/volume/tree").json()["entries"]
    top = client.get("runtime/volume/tree?depth=1").json()
    assert ("é.txt" in str(top), top["truncated"]) == (False, False)
    file = client.get("runtime/volume/file?path=notes/é.txt").json()
    assert file == {"path": "notes/é.txt", "size": 4, "text": "mine", "truncated": False}
    anns = Access(client.config, Identity("acme", "ann")).volume_name
    for other in login("bob"), login("ann", tid="other"):
        assert "notes" not in client.get("runtime/volume/tree", headers=other).text
        assert client.get("runtime/volume/file?path=notes/é.txt", headers=other).status_code == 404
        assert client.get(f"runtime/volume/file?path=../{anns}/notes/é.txt", headers=other).status_code == 400


def test_odd_files_and_paths(api, env_file):
    client = api()
    fill_volume(
        client,
        LOCAL_USER,
        r"Path('big').write_text('a' + 'é' * 2**20); Path('png').write_bytes(b'\x89PNG'); Path('\udcff').touch(); "
        f"os.symlink({str(env_file)!r}, 'link')",
    )
    big = client.get("runtime/volume/file?path=big").json()
    assert (big["size"], big["truncated"], big["text"]) == (2**21 + 1, True, "a" + "é" * (2**19 - 1))
    assert client.get("runtime/volume/file?path=png").json()["text"] is None
    assert "?" in [entry["path"] for entry in client.get("runtime/volume/tree").json()["entries"]]
    for route, path in ("file", "link"), ("file", "."), ("file", env_file), ("tree", ".."), ("file", "a" * 999):
        assert client.get(f"runtime/volume/{route}", params={"path": str(path)}).json().get("code") == "bad_path", path


def test_a_sandbox_that_could_not_start_is_tried_with_the_new_settings(api, emulator, monkeypatch):
    client = api()
    monkeypatch.setenv("DAYTONA_API_KEY", "wrong")
    assert client.get("runtime/volume/tree").json()["code"] == "sandbox_failed"
    monkeypatch.setenv("FLEET_RLM_PROVIDER", "offline")
    assert client.get("runtime/volume/tree").json().get("message") is None


def test_the_volume_is_read_after_its_sandbox_is_lost(api, tmp_path):
    client = api(sandbox_spec=SandboxSpec(labels={"test": str(tmp_path)}))
    before = client.get("runtime/volume/tree").json()
    (sandbox,) = [each for each in DaytonaSandboxRuntime().list_sandboxes() if each.labels.get("test") == str(tmp_path)]
    DaytonaSandboxRuntime().provider.delete_sandbox(sandbox.id)
    assert client.get("runtime/volume/tree").json() == before
