import io
import json
import runpy
import tokenize
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import dspy
import pytest
import uvicorn
from fastapi.testclient import TestClient
from support import step

from fleet_rlm.testing import ScriptedServer

SURVEY = str(Path(__file__).parents[2] / "examples/stdlib_survey.py")


@pytest.fixture(scope="module")
def expected():
    """The survey's counts by tokens, where the sandbox goes by syntax trees."""
    sources = runpy.run_path(SURVEY)["read_standard_library"]()
    assert sum(map(len, sources.values())) >= 10_000_000
    counts = Counter()
    for path, text in sources.items():
        if "__enter__" in text:
            words = (token.string for token in tokenize.generate_tokens(io.StringIO(text).readline))
            counts[Path(path).parts[0].removesuffix(".py")] += list(pairwise(words)).count(("def", "__enter__"))
    return counts


@pytest.mark.slow
def test_the_survey_counts_the_standard_library(provider, expected, capsys):
    runpy.run_path(SURVEY, run_name="__main__")
    printed = capsys.readouterr()
    answer = json.loads(printed.out)
    assert answer["total"] == expected.total() > 50
    assert answer["top"] == dict(expected.most_common(3))
    for module, note in zip(answer["top"], answer["notes"], strict=True):
        assert note.startswith("(scripted) ")
        assert note.endswith(f"/library/{module}.html")
    assert "a scripted model stands in" in printed.err
    assert "Step 4" in printed.err
    assert "[Error]" not in printed.err


def test_the_survey_uses_the_configured_model(monkeypatch, capsys):
    code = "SUBMIT(total=int('os.py' in sources), top={}, notes=llm_query_batched(['why?']))"
    monkeypatch.setattr(dspy, "cache", dspy.clients.cache.Cache(False, False, None))
    with ScriptedServer([{"plan": "Look.", "code": code}, "because"]) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        runpy.run_path(SURVEY, run_name="__main__")
    printed = capsys.readouterr()
    assert json.loads(printed.out) == {"total": 1, "top": {}, "notes": ["because"]}
    assert "scripted model" not in printed.err


@pytest.mark.slow
def test_the_service_answers_after_more_time_outs_than_it_has_sandboxes(provider, monkeypatch):
    apps = []
    monkeypatch.setattr(uvicorn, "run", apps.append)
    monkeypatch.setattr(dspy, "cache", dspy.clients.cache.Cache(False, False, None))
    runpy.run_path(str(Path(__file__).parents[2] / "examples/service.py"), run_name="__main__")
    with ScriptedServer(lambda _: step("while question == 'spin': pass\nSUBMIT(text.upper())")) as model:
        for name, value in model.environment.items():
            monkeypatch.setenv(name, value)
        with TestClient(apps[0]) as client, ThreadPoolExecutor(4) as threads:

            def post(question, seconds=1):
                return client.post("/answer", json={"text": "red", "question": question, "seconds": seconds})

            assert [reply.status_code for reply in threads.map(post, ["spin"] * 4)] == [504] * 4
            assert post("Louder?", 60).json()["answer"] == "RED"


@pytest.mark.slow
@pytest.mark.contract
@pytest.mark.full_image
def test_the_sales_report_returns_a_chart_and_a_csv(provider, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FLEET_RLM_HOME", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["sales_report.py"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/sales_report.py"), run_name="__main__")
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    totals = [sum(n % 50 * times for n in range(times - 1, 9000, 3)) for times in (3, 2, 1)]
    assert printed["Best region"] == "east"
    assert Path(printed["Totals"]).read_text() == "region,revenue\neast,{}\nsouth,{}\nnorth,{}\n".format(*totals)
    assert Path(printed["Chart"]).read_bytes().startswith(b"\x89PNG") and tmp_path in Path(printed["Chart"]).parents
