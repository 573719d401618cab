"""An answer with a wrong citation goes back to the model once."""

import io
import zipfile

import dspy
import pytest
from rich.console import Console

from fleet_rlm import Budget, CitationReward, Skills, ask, run_module
from fleet_rlm.cli.render import show_citations
from fleet_rlm.testing import ScriptedLM, say, use_tool

WRONG, RIGHT = 'Full: a.log:1 "No space"', 'Full: a.log:2 "No space"'


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "a.log").write_text("start\nERROR No space left\n")
    return path


def submit(*answer, **fields):
    return {"reasoning": "", "code": f"SUBMIT(*{answer!r}, **{fields!r})"}


def test_the_model_is_told_where_the_words_are(provider, log):
    lm = ScriptedLM([submit(WRONG), {"corrected_answer": RIGHT}])
    result = ask("Why?", log, lm=lm, provider=provider)
    [cited] = result.citations
    assert (result.answer, result.usage.calls) == (RIGHT, 2)
    assert (cited.quote, cited.quote_found, cited.host_path) == ("No space", True, str(log))
    assert "exact words" in lm.requests[0] and "The words are at a.log:2" in lm.requests[1]


@pytest.mark.parametrize(
    "second",
    [RuntimeError("down"), *({"corrected_answer": text} for text in ("Full.", "Full: a.log:1", 'a.log:9 "No space"'))],
)
def test_the_first_answer_stands_if_no_better_comes(provider, log, second):
    def model(prompt):
        return second if "wrong_citations" in prompt else submit(WRONG)

    result = ask("Why?", log, lm=ScriptedLM(model), provider=provider)
    assert (result.answer, result.stopped_by, result.usage.calls) == (WRONG, None, 2)
    assert [(each.verified, each.quote_found) for each in result.citations] == [(True, False)]
    assert CitationReward()({}, dspy.Prediction(**vars(result))) == 0


def test_it_keeps_to_the_budget(provider, log):
    lm = ScriptedLM([submit(WRONG), {"corrected_answer": RIGHT}])
    result = ask("Why?", log, lm=lm, provider=provider, budget=Budget(max_calls=1))
    assert (result.answer, result.stopped_by, len(lm.requests)) == (WRONG, None, 1)


@pytest.mark.parametrize(("count", "expected"), [(1, RIGHT), (7, WRONG)])
def test_a_typed_answer_is_corrected_but_keeps_its_figures(provider, log, count, expected):
    lm = ScriptedLM([submit({"n": 1, "why": WRONG}), {"corrected_answer": {"n": count, "why": RIGHT}}])
    assert ask("Why?", log, output="n: int, why: str", lm=lm, provider=provider).answer == {"n": 1, "why": expected}


def test_an_answer_with_no_room_for_citations_is_not_asked_for_them(provider, log):
    lm = ScriptedLM([submit({"n": [1], "is": "a"})])
    ask("How many?", log, output="n: list[int] | None, 'is': Literal['a']", lm=lm, provider=provider)
    assert "citation" not in lm.requests[0]


def test_a_replayed_skill_calls_no_model(provider, log, tmp_path):
    code = "n = len(open(files[0]).readlines())\nSUBMIT(f'{n} lines ({files[0]}:{n + n})')"
    for _ in range(3):
        log.write_text(log.read_text() + "ERROR No space left\n")
        lm = ScriptedLM.cells(code)
        result = ask("How many lines?", log, lm=lm, provider=provider, skills=Skills(tmp_path / "skills", "logs"))
    assert result.replayed_skills and (result.usage.calls, result.citations[0].verified) == (0, False)


def test_a_module(provider, log):
    lm = ScriptedLM([submit(answer=WRONG, found=True), {"corrected_answer": {"answer": RIGHT, "found": True}}])
    result = run_module("grounded_answer", question="Why?", paths=[log], lm=lm, provider=provider)
    assert (result.outputs, result.citations[0].quote_found) == ({"answer": RIGHT, "found": True}, True)


def test_a_turn_is_corrected_only_by_a_reply_that_is_meant_for_it(provider, make_agent, log):
    agent = make_agent(say(WRONG), say(WRONG + "!"), {"corrected_answer": RIGHT}, context_paths=[log])
    assert [agent.chat_turn("Why?").reply for _ in range(2)] == [WRONG, RIGHT]
    assert agent.conversation.turns[-1].reply == RIGHT


def test_a_line_that_the_agent_changed_is_no_failure(provider, make_agent, log):
    edit = use_tool("run_python", code="open(CONTEXT_PATHS[0], 'w').write('No space')")
    result = make_agent(edit, say(WRONG), {"corrected_answer": RIGHT}, context_paths=[log]).chat_turn("?")
    assert (result.reply, result.citations[0].changed, result.citations[0].host_path) == (WRONG, True, str(log))


def test_files_are_known_by_the_users_own_paths(provider, log, tmp_path):
    (folder := tmp_path / "my old logs").mkdir()
    (folder / "b.log").write_text("b\n")
    with zipfile.ZipFile(bundle := tmp_path / "bundle.zip", "w") as archive:
        archive.writestr("c.log", "c\n")
    lm = ScriptedLM([submit(f"See {log}:2, {folder}/b.log:1, c.log:1 and /elsewhere/a.log:1")])
    cited = ask("?", log, folder, bundle, lm=lm, provider=provider).citations
    assert [each.host_path for each in cited] == [str(log), str(folder / "b.log"), str(bundle), None]
    assert [each.verified for each in cited] == [True, True, True, False]


def test_the_terminal_shows_three_states(provider, log):
    lm = ScriptedLM([submit(f'{RIGHT}, a.log:1-2, a.log:1 "Nope"')])
    console = Console(file=(out := io.StringIO()), force_terminal=True, color_system=None)
    show_citations(console, ask("?", log, lm=lm, provider=provider).to_dict()["citations"])
    for line in "a.log:2 (quote found)  ERROR", "a.log:1-2 (line exists)  start", 'a.log:1  WRONG QUOTE "Nope"':
        assert line in out.getvalue()


@pytest.mark.parametrize(("kept", "is_taken"), [('Began: a.log:1-2 "start". ', True), ("", False)])
def test_a_correction_keeps_what_was_right(provider, log, kept, is_taken):
    first = f'Began: a.log:1-2 "start". {WRONG}'
    lm = ScriptedLM([submit(first), {"corrected_answer": kept + RIGHT}])
    assert ask("Why?", log, lm=lm, provider=provider).answer == (kept + RIGHT if is_taken else first)


@pytest.mark.parametrize(("count", "expected"), [(1, RIGHT), (7, WRONG)])
def test_a_correction_keeps_figures_at_any_depth(provider, log, count, expected):
    lm = ScriptedLM(
        [submit({"n": {"a": [1]}, "why": WRONG}), {"corrected_answer": {"n": {"a": [count]}, "why": RIGHT}}]
    )
    answer = ask("Why?", log, output="n: dict[str, list[int]], why: str", lm=lm, provider=provider).answer
    assert answer == {"n": {"a": [1]}, "why": expected}
