"""What an RLM sends: each thing once, in a conversation that only grows until the window is near."""

from itertools import pairwise

import dspy
import pytest

from fleet_rlm import RLM, Budget, DaytonaInterpreter, ask
from fleet_rlm.driver.helpers import HELPERS
from fleet_rlm.runs import prompt as prompts
from fleet_rlm.testing import ScriptedLM, ScriptedServer, cut_off
from fleet_rlm.testing.replies import steps
from fleet_rlm.testing.vendors import APIS

CELLS = ["print(1)", "1 / 0", "print(3)", "SUBMIT('done')"]
LONG_RUN = ["kept = 'still here'", *(f"print('{letter}' * 9000)" for letter in "ABCDEFGH"), "SUBMIT(kept)"]


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "app.log").write_text("the only line\n")
    return path


@pytest.mark.parametrize(
    ("api", "model"),
    [("chat", None), ("responses", "gpt-5"), ("anthropic", "claude-opus-5-5"), ("gemini", "gemini-2.5-pro")],
)
def test_each_request_starts_with_the_whole_of_the_one_before(api, model, log, monkeypatch):
    with ScriptedServer([*steps(CELLS[:2]), cut_off("Half"), *steps(CELLS[2:])], api=api, model=model) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        assert ask("Why?", log).answer == "done"
    requests = [APIS[api].read(request).blocks for request in server.received]
    assert len(requests) == 5
    for before, after in pairwise(requests):
        assert after[: len(before)] == before
    for text in "the only line", "Output format", "search_files(pattern":
        assert server.requests[-1].count(text) == 1
    assert len(server.requests[1]) - len(server.requests[0]) < 150


@pytest.mark.parametrize("adapter", [dspy.ChatAdapter, dspy.JSONAdapter])
def test_another_adapter_sends_the_previews_once_too(adapter, caplog):
    lm = ScriptedLM.cells(*CELLS)
    with dspy.context(adapter=adapter()):
        assert RLM("text -> answer", lm=lm)(text="a needle").answer == "done"
    assert lm.requests[-1].count("a needle") == 1 and not caplog.records
    assert all(after.startswith(before) for before, after in pairwise(lm.requests))


def test_ask_leads_with_the_file_helpers_names_the_rest_and_gives_its_limits(log):
    lm = ScriptedLM.cells("help(sub_rlm_batched)", "SUBMIT('done')")
    ask("Why?", log, lm=lm, budget=Budget(max_calls=7, max_seconds=60, max_delegations=2))
    first, second = lm.requests
    assert first.index("`search_files(") < first.index("`read_file(") < first.index("llm_query")
    assert all(name in first for name in HELPERS if name[0] != "_" and not name.endswith("_volume"))
    assert "7 model calls, 60 s and 2 child RLMs" in first and "dspy.ReAct" not in first
    assert "contexts" not in first and "contexts" in second
    assert "child RLMs (sub_rlm)" in first and ".gz" in first


def test_a_child_at_the_depth_limit_is_not_offered_children(log):
    lm = ScriptedLM.cells("SUBMIT(sub_rlm('Read app.log'))", "SUBMIT(read_file('app.log'))")
    assert "the only line" in ask("Why?", log, lm=lm, budget=Budget(max_depth=1)).answer
    assert "and 8 child RLMs" in lm.requests[0] and "and 0 child RLMs" in lm.requests[1]


def test_a_history_processor_that_drops_the_first_step_does_not_lose_the_previews():
    lm = ScriptedLM.cells(*CELLS)
    rlm = RLM("text -> answer", lm=lm, history_processor=lambda history: dspy.History(messages=history.messages[-1:]))
    rlm(text="a needle")
    assert [request.count("a needle") for request in lm.requests] == [1, 1, 1, 1]


def test_state_with_dspys_wording_is_told_of_one_sandbox_and_keeps_its_own_words():
    saved = dspy.RLM("text -> answer", interpreter_factory=DaytonaInterpreter.factory(execute_timeout=7))
    signature = saved.generate_action.signature
    saved.generate_action.signature = signature.with_instructions(f"Be terse. {signature.instructions}")
    rlm, lm = RLM("text -> answer", execute_timeout=9), ScriptedLM.cells("SUBMIT(text)")
    rlm.load_state(saved.dump_state())
    with dspy.context(lm=lm):
        rlm(text="a")
    assert "Be terse." in lm.requests[0] and "run for 9 s" in lm.requests[0] and "run for 7 s" not in lm.requests[0]


def test_a_follow_up_tells_earlier_answers_as_notes(log):
    first = ask("Why?", log, lm=ScriptedLM.cells("n = 1", "SUBMIT('Because.')"), record=True)
    lm = ScriptedLM.cells("n", "SUBMIT(str(n))")
    assert ask("And?", follow=first.run_id, lm=lm).answer == "1"
    assert "[Your answer: Because.]\n</note>" in lm.requests[0] and "<code>\n\n</code>" not in lm.requests[0]
    assert lm.requests[1].startswith(lm.requests[0])


@pytest.mark.parametrize("is_known", [True, False])
def test_a_long_run_shortens_old_outputs_and_keeps_its_variables(is_known, monkeypatch):
    window, script, refused, events = 45_000, iter(steps(LONG_RUN)), [], []
    monkeypatch.setattr(prompts, "model_info", lambda *_: {"max_input_tokens": window // 4} if is_known else {})

    def reply(prompt):
        if len(prompt) <= window:
            return next(script)
        refused.append(prompt)
        return Exception("This model's maximum context length is exceeded")

    with ScriptedServer(reply) as server:
        lm = dspy.LM("openai/small", "chat", api_base=server.url, api_key="none", cache=False)
        result = ask("?", lm=lm, on_event=events.append)
    assert (result.answer, result.stopped_by, len(refused)) == ("still here", None, 0 if is_known else 1)
    last = server.requests[-1]
    assert "H" * 9000 in last and "A" * 9000 not in last and last.count("Your variables are intact") == 1
    assert "A" * 9000 in result.trajectory[1]["output"]
    cuts = sum(event.payload.get("code") == "context_window" for event in events)
    assert 1 <= cuts <= 3
    assert sum(not after.startswith(before) for before, after in pairwise(server.requests)) == cuts
