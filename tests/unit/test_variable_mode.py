"""`ask`: the inputs stay in the sandbox, and the answer comes back checked."""

import asyncio
import json
import socket
import threading

import dspy
import pytest

from fleet_rlm import Budget, Citation, ConfigurationError, SandboxSpec, WorkspaceError, aask, ask
from fleet_rlm.config import load_settings
from fleet_rlm.interpreter.runtime import DaytonaSandboxRuntime
from fleet_rlm.providers.registry import provider_class
from fleet_rlm.providers.sizing import sized
from fleet_rlm.runtime.ask import start_ask
from fleet_rlm.testing import ScriptedLM
from fleet_rlm.workspace import documents, inputs

CITE = "SUBMIT(' '.join(f\"{hit['path']}:{hit['line']}\" for file in files for hit in search_files('ERROR', file)))"


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "app.log").write_text("started\nERROR disk full\nstopped\n")
    return path


def answered(answer, *paths, **options):
    return ask("Why?", *paths, lm=ScriptedLM.cells(f"SUBMIT({answer!r})"), **options)


def test_the_model_sees_sizes_and_previews_and_never_the_whole(provider, tmp_path):
    (path := tmp_path / "big é.log").write_text(
        "first\n" + "fine\n" * 100_000 + "ERROR needle\n" + "fine\n" * 99 + "last\n"
    )
    result = ask("What failed?", path, lm=(lm := ScriptedLM.cells(CITE)))
    assert result.answer == "big é.log:100002" and result.stopped_by is None
    assert result.citations == [Citation("big é.log", 100002, 100002, "ERROR needle", True, None, *[("fine",) * 3] * 2)]
    [prompt] = lm.requests
    assert "500,519 bytes" in prompt and "first" in prompt and "last\n" in prompt
    assert "needle" not in prompt and len(prompt) < 20_000
    assert result.usage.calls == 1 and [step["code"] for step in result.trajectory] == [CITE]


def test_files_go_by_the_names_that_the_user_knows(tmp_path, log, repo):
    for name in "a", "b":
        (tmp_path / name / "deep").mkdir(parents=True)
        (tmp_path / name / "deep/x.log").write_text(f"ERROR {name}")

    def names(*paths, **options):
        result = ask("What failed?", *paths, lm=ScriptedLM.cells(CITE), **options)
        assert result.answer == " ".join(f"{each.path}:{each.line}" for each in result.citations)
        return {each.path: each.text for each in result.citations}

    assert names(tmp_path / "a") == {"deep/x.log": "ERROR a"}
    assert names(tmp_path / "a", tmp_path / "b") == {"a/deep/x.log": "ERROR a", "b/deep/x.log": "ERROR b"}
    assert names(log, repo_url=repo) == {"app.log": "ERROR disk full"}


def test_a_repo_is_cited_at_the_ref_that_was_asked_for(repo):
    (repo / "version.txt").write_text("not committed")
    result = answered("version.txt:1 run.sh:1 .git/HEAD:1", repo_url=repo, repo_ref="v1")
    assert [(each.text, each.verified) for each in result.citations] == [("one", True), ("", False), ("", False)]


def test_code_cannot_forge_a_citation(log):
    forge = "for name in 'app.log', 'new.log': open(name, 'w').write('forged\\n' * 9)"
    result = ask("Why?", log, lm=ScriptedLM.cells(f"{forge}\nSUBMIT('app.log:2 app.log:9 new.log:1')"))
    assert [each.text or each.problem for each in result.citations] == [
        "ERROR disk full",
        "The file ends at line 3",
        "There is no such file",
    ]


def test_a_citation_reads_only_what_was_sent(tmp_path, log, repo, git):
    (folder := tmp_path / "project").mkdir()
    for name in ".env", "ignored.txt", "plain.txt":
        (folder / name).write_text(f"in {name}")
    (folder / ".gitignore").write_text("ignored.txt")
    (folder / "hidden.txt").symlink_to(".env")
    (folder / "fine.txt").symlink_to("plain.txt")
    (repo / "out.txt").symlink_to(log)
    git(repo, "add", ".")
    git(repo, "commit", "-qm", "link")
    cited = f".env:1 ignored.txt:1 hidden.txt:1 out.txt:1 ../app.log:1 {log}:1 fine.txt:1"
    assert [each.text for each in answered(cited, folder, repo_url=repo).citations] == [""] * 6 + ["in plain.txt"]


def test_a_document_is_cited_by_its_text_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "to_text", lambda path: "Title\r\nTotal: 7")
    (path := tmp_path / "report.pdf").write_bytes(b"%PDF\0")
    [cited] = answered("report.pdf:2", path).citations
    assert (cited.path, cited.text) == ("report.pdf.txt", "Total: 7")


def test_a_typed_answer_is_validated_and_its_citations_are_found(log):
    good = "SUBMIT({'count': '1', 'worst': [{'at': CONTEXT_PATHS[0] + ':2', 'level': 'high'}], 'note': None})"
    lm = ScriptedLM.cells("SUBMIT({'count': 'many'})", good)
    output = "count: int, worst: list[{at: str, level: Literal['low', 'high']}], note: str | None"
    result = ask("How many?", log, output=output, lm=lm)
    assert result.answer == {"count": 1, "worst": [{"at": "app.log:2", "level": "high"}], "note": None}
    assert json.loads(result.text) == result.answer and result.citations[0].text == "ERROR disk full"
    assert "Type Error" in result.trajectory[0]["output"]


@pytest.mark.parametrize(
    "output",
    [
        "",
        "count",
        "count: integer",
        "a: int, a: str",
        "a: print('run')",
        "a: dict[int, str]",
        "a: int} | {",
        "**a",
        int,
    ],
)
def test_a_bad_output_is_refused_unevaluated(log, output, capsys):
    with pytest.raises(ConfigurationError, match="Bad output"):
        start_ask("Why?", log, output=output, lm=ScriptedLM([]))
    assert not capsys.readouterr().out


def test_bad_input_costs_no_sandbox_and_no_run(tmp_path, log, monkeypatch):
    monkeypatch.delattr(DaytonaSandboxRuntime, "create_session")
    with pytest.raises(ConfigurationError, match=r"(?s)DSPY_LM_MODEL.*hosted.*local"):
        ask("Why?", log)
    with pytest.raises(WorkspaceError, match="absent does not exist"):
        answered("", tmp_path / "absent")
    with pytest.raises(ConfigurationError, match="argument of its own"):
        answered("", [log])
    with pytest.raises(ConfigurationError, match="question"):
        ask(" ", log, lm=ScriptedLM([]))
    assert not (load_settings().home / "runs").exists()
    with pytest.raises(WorkspaceError, match="not found"):
        answered("", repo_url=tmp_path / "absent")


def test_a_model_set_in_dspy_comes_before_the_environments(log, monkeypatch, closed_url):
    monkeypatch.setenv("DSPY_LM_MODEL", "openai/other")
    monkeypatch.setenv("DSPY_LM_API_BASE", closed_url)
    with dspy.context(lm=ScriptedLM.cells("SUBMIT('from DSPy')")):
        assert asyncio.run(aask("Why?", log)).answer == "from DSPy"


def test_cancelling_aask_deletes_the_sandbox(emulator, log):
    running, kinds = threading.Event(), []

    def on_event(event):
        kinds.append(event.kind)
        if event.kind == "cell_output":
            running.set()

    async def cancel():
        lm = ScriptedLM.cells("import time; print('in', flush=True); time.sleep(600)")
        task = asyncio.create_task(aask("Why?", log, lm=lm, on_event=on_event))
        assert await asyncio.to_thread(running.wait, 60) and emulator.sandboxes
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    assert not emulator.sandboxes and "final" not in kinds


def test_a_fetch_that_hangs_can_be_cancelled():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        running = start_ask("Why?", repo_url=f"git://127.0.0.1:{server.getsockname()[1]}/a", lm=ScriptedLM([]))
        with server.accept()[0] as git:
            running.close()
            git.settimeout(30)
            while git.recv(4096):  # Until git has ended.
                pass
    assert list(running)[-1].kind == "cancelled"


def test_time_can_run_out_before_the_sandbox_is_ready(log):
    result = answered("too late", log, budget=Budget(max_seconds=1e-6))
    assert (result.stopped_by, result.usage.calls) == ("max_seconds", 0)


@pytest.mark.parametrize(
    ("name", "spec", "mib", "expected"),
    [
        ("daytona", {}, 1000, (None, None)),
        ("daytona-v0", {}, 170, (None, None)),
        ("daytona-v0", {}, 1000, (4096, 4096)),
        ("daytona-v0", {"memory_mib": 1024}, 1000, (1024, 4096)),
        ("daytona-v0", {"snapshot": "mine"}, 1000, (None, None)),
        ("offline", {}, 1000, (8192, None)),
        ("offline", {}, 4000, (13312, None)),
    ],
)
def test_the_sandbox_is_sized_from_the_inputs(name, spec, mib, expected):
    chosen = sized(SandboxSpec(**spec), provider_class(name), mib * 2**20)
    assert (chosen.memory_mib, chosen.disk_mib) == expected


def test_daytona_v0_grants_the_size_for_the_largest_inputs(emulator_v0, log, monkeypatch):
    emulator, memory = emulator_v0, []
    monkeypatch.setattr(inputs, "_BLOCK_BYTES", 2**40)

    def reply(_):
        memory.extend(sandbox.memory_mib for sandbox in emulator.sandboxes)
        return {"plan": "Look.", "code": CITE}

    assert ask("Why?", log, lm=ScriptedLM(reply)).answer == "app.log:2" and memory == [8192]


def test_what_is_left_out_is_said_once(tmp_path, caplog):
    (tmp_path / "link").symlink_to("/nowhere")
    ask("What?", tmp_path, lm=ScriptedLM.cells("SUBMIT('it')"))
    assert caplog.text.count("link was left out") == 1


def test_a_record_with_a_path_and_a_line_is_a_citation(tmp_path):
    (tmp_path / "a.log").write_text("one\ntwo\n")
    lm = ScriptedLM.cells("SUBMIT({'path': files[0], 'line': 2})")
    result = ask("Where?", tmp_path / "a.log", output="path: str, line: int", lm=lm)
    assert result.answer == {"path": "a.log", "line": 2}
    assert [(each.text, each.verified) for each in result.citations] == [("two", True)]
