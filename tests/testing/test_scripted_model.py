import asyncio
import copy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import dspy
import pydantic
import pytest

from fleet_rlm.config import get_planner_lm_from_env
from fleet_rlm.testing import ScriptedLM, ScriptedServer, cut_off, rate_limit, refuse

PIXEL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


@pytest.fixture(params=["in-process", "served"])
def script(request, monkeypatch):
    """Makes a model from replies, and returns it with the list of its requests."""
    with ExitStack() as stack:

        def make(replies):
            if request.param == "in-process":
                lm = ScriptedLM(replies)
                return lm, lm.requests
            server = stack.enter_context(ScriptedServer(replies))
            for name, value in server.environment.items():
                monkeypatch.setenv(name, value)
            lm = get_planner_lm_from_env().copy(cache=False, num_retries=0)
            stack.callback(lm.close)
            return lm, server.requests

        yield make


def run_async(lm, coroutine):
    async def main():
        try:
            return await coroutine
        finally:
            if isinstance(lm, dspy.LM):
                await lm.aclose()

    with dspy.context(lm=lm):
        return asyncio.run(main())


def test_text_comes_back_verbatim_and_in_order(script):
    lm, requests = script([" żółw 🙂\n", "two"])
    assert lm("same") + lm("same") == [" żółw 🙂\n", "two"]
    assert requests == ["same", "same"]


def test_fields_are_parsed_back_with_their_types(script):
    class Point(pydantic.BaseModel):
        x: int

    class Typed(dspy.Signature):
        question: str = dspy.InputField()
        code: str = dspy.OutputField()
        count: int = dspy.OutputField()
        names: list[str] = dspy.OutputField()
        scores: dict[str, float] = dspy.OutputField()
        point: Point = dspy.OutputField()
        note: str | None = dspy.OutputField()

    fields = {"code": "if a < b:\n    c = '&'", "count": 3, "names": ["a", "b"], "scores": {"a b": 0.5}}
    fields |= {"point": Point(x=1), "note": None}
    lm, requests = script([fields])
    assert dict(dspy.Predict(Typed)(question="why?", lm=lm).items()) == fields
    assert len(requests) == 1


def test_a_function_sees_instructions_inputs_and_images(script):
    lm, _ = script(lambda prompt: {"seen": [word for word in ("Be brief", "why?", "[image]") if word in prompt]})
    look = dspy.Predict(dspy.Signature("question, photo: dspy.Image -> seen: list[str]", "Be brief"))
    assert look(question="why?", photo=dspy.Image(PIXEL), lm=lm).seen == ["Be brief", "why?", "[image]"]


def test_an_exception_is_raised_and_the_script_goes_on(script):
    lm, _ = script([RuntimeError("no luck"), dspy.lm15.RateLimitError("slow down", status=429), "fine"])
    with pytest.raises(dspy.LMError, match="no luck"):
        lm("a")
    with pytest.raises(dspy.LMRateLimitError, match="slow down"):
        lm("b")
    assert lm("c") == ["fine"]


def test_running_out_says_so(script):
    lm, _ = script(["only"])
    lm("first")
    with pytest.raises(dspy.LMError, match=r"ran out of replies: it has 1, and this is request 2.*llm_query.*second"):
        lm("second")


def test_usage_is_reported(script):
    lm, _ = script(["one two three"])
    with dspy.track_usage() as tracker:
        lm("a question")
    usage = tracker.get_total_tokens()[lm.model]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (2, 3, 5)


def test_threads_get_each_reply_once(script):
    replies = [str(number) for number in range(40)]
    lm, _ = script(replies)
    with ThreadPoolExecutor(8) as pool:
        assert sorted((reply for [reply] in pool.map(lm, ["?"] * 40)), key=int) == replies


def test_async_calls_overlap(script):
    both_asked = threading.Barrier(2, timeout=20)

    def reply(prompt):
        both_asked.wait()
        return prompt.upper()

    async def ask():
        return await asyncio.gather(lm.acall("a"), lm.acall("b"))

    lm, _ = script(reply)
    assert run_async(lm, ask()) == [["A"], ["B"]]


@pytest.mark.parametrize("is_async_program", [False, True])
def test_a_reply_streams_in_pieces(script, is_async_program):
    answer = "one two three four five"
    lm, _ = script([{"answer": answer}])
    program = dspy.streamify(
        dspy.Predict("question -> answer"),
        stream_listeners=[dspy.streaming.StreamListener("answer")],
        is_async_program=is_async_program,
    )

    async def collect():
        return [item async for item in program(question="count")]

    *pieces, prediction = run_async(lm, collect())
    assert len(pieces) > 1
    assert "".join(piece.chunk for piece in pieces) == prediction.answer == answer


def test_cells_script_an_rlm():
    lm = ScriptedLM.cells("n = len(text)\nprint('size', n)", "SUBMIT(answer=n)")
    with dspy.context(lm=lm):
        result = dspy.RLM("text -> answer: int", interpreter_factory=dspy.LocalInterpreter)(text="abcd")
    assert result.answer == 4
    assert "size 4" in lm.requests[1]


def test_copies_share_the_script():
    lm = ScriptedLM(["a", "b", "c"])
    assert lm.copy(temperature=1)("1") + copy.deepcopy(lm)("2") + lm("3") == ["a", "b", "c"]
    assert lm.requests == ["1", "2", "3"]


def test_a_lone_reply_is_refused():
    with pytest.raises(TypeError, match="in a list"):
        ScriptedLM({"answer": "x"})


def test_each_server_has_its_own_cache_entries():
    with ScriptedServer([]) as first, ScriptedServer([]) as second:
        assert first.environment["DSPY_LM_MODEL"] != second.environment["DSPY_LM_MODEL"]


@pytest.mark.parametrize("adapter", [dspy.XMLAdapter(), dspy.JSONAdapter(), dspy.ChatAdapter()])
def test_fields_are_written_as_the_prompt_asks_whatever_it_quotes(script, adapter):
    signature = dspy.Signature("question -> names: list[str], count: int")
    others = dspy.XMLAdapter(), dspy.JSONAdapter(), dspy.ChatAdapter()
    quoted = "\n".join(other.user_message_output_requirements(signature) for other in others)
    lm, requests = script([{"names": ["a", "b"], "count": 2}])
    with dspy.context(adapter=adapter):
        result = dspy.Predict(signature)(question=quoted, lm=lm)
    assert (result.names, result.count, len(requests)) == (["a", "b"], 2, 1)


def test_gepa_gets_its_new_instructions(script):
    def reply(prompt):
        if "new_instruction" in prompt:
            return {"new_instruction": "Answer in French."}
        return {"answer": "oui" if "in French" in prompt else "yes"}

    def metric(example, prediction, trace=None, pred_name=None, pred_trace=None):
        return float(prediction.answer == "oui")

    lm, _ = script(reply)
    gepa = dspy.GEPA(metric, max_metric_calls=4, reflection_minibatch_size=1, reflection_lm=lm)
    with dspy.context(lm=lm):
        examples = [dspy.Example(question="Well?").with_inputs("question")]
        better = gepa.compile(dspy.Predict("question -> answer"), trainset=examples)
    assert better.signature.instructions == "Answer in French."


def test_a_cut_off_a_refusal_and_a_rate_limit(script):
    lm, _ = script([cut_off("one two"), refuse("Not that."), rate_limit(7)])
    request = dspy.lm15.Request(model=lm.model, messages=(dspy.lm15.Message.user("Go"),))
    cut = lm(request)
    assert (cut.text, cut.finish_reason) == ("one two", "length")
    assert lm(request).message.parts == (dspy.lm15.RefusalPart("Not that."),)
    with pytest.raises(dspy.LMRateLimitError) as caught:
        lm(request)
    assert caught.value.retry_after == 7


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: cut_off(refuse("No.")), "Only text or output fields"),
        (lambda: refuse(""), "needs a reason"),
        (lambda: rate_limit(-1), "from 0"),
        (lambda: ScriptedLM(refuse("No.")), "in a list"),
        (lambda: ScriptedServer([], api="claude"), "chat, responses, anthropic, gemini"),
    ],
)
def test_a_bad_script_says_why(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make()


def test_a_client_that_hangs_up_prints_no_traceback(capsys):
    ours, theirs = socket.socketpair()
    theirs.sendall(b"GET / HTTP/1.0\r\n\r\n")
    theirs.close()
    with ScriptedServer([]) as server:
        server._server.process_request_thread(ours, ("127.0.0.1", 0))
    assert len(server.received) == 1 and not capsys.readouterr().err
