"""The agent on a model that calls tools natively, as most hosted ones do."""

import json

import dspy
import pytest
from dspy import lm15


class NativeLM(dspy.BaseLM):
    """Each reply is text, or a list of (tool, arguments). A tuple of them was cut off."""

    supports_function_calling = True

    def __init__(self, *replies):
        self.replies, self.requests = iter(replies), []
        super().__init__("native", cache=False, num_retries=0, engine=Engine(self))


class Engine:
    def __init__(self, lm):
        self.lm = lm

    def complete(self, request):
        self.lm.requests.append(request)
        if isinstance(reply := next(self.lm.replies), str):
            parts, reason = [lm15.TextPart(reply)], "stop"
        else:
            step = len(self.lm.requests)
            parts = [lm15.ToolCallPart(f"id-{step}-{n}", name, args) for n, (name, args) in enumerate(reply)]
            reason = "length" if isinstance(reply, tuple) else "tool_call"
        usage = lm15.Usage(input_tokens=1, output_tokens=1, total_tokens=2)
        return lm15.Response(None, "native", lm15.Message.assistant(parts), reason, usage)

    def stream(self, request):
        response = self.complete(request)
        yield lm15.StreamStartEvent(model="native")
        if response.text:
            yield lm15.StreamDeltaEvent(lm15.TextDelta(response.text))
        for index, call in enumerate(response.tool_calls):
            text = json.dumps(call.input)
            for start in range(0, len(text), 7):
                head = {} if start else {"id": call.id, "name": call.name}
                yield lm15.StreamDeltaEvent(lm15.ToolCallDelta(text[start : start + 7], part_index=index, **head))
                if "BREAK" in text[: start + 7]:
                    raise lm15.ServerError("Overloaded")
        yield lm15.StreamEndEvent(finish_reason=response.finish_reason, usage=response.usage)


def double(number: int) -> int:
    return 2 * number


def submit(text):
    return [("submit", {"assistant_response": text})]


@pytest.fixture(autouse=True, params=[dspy.JSONAdapter(), None])
def adapter(request):
    with dspy.context(adapter=request.param):
        yield


def test_calls_are_answered_by_their_ids_and_the_reply_is_streamed(make_agent):
    lm = NativeLM([("double", {"number": 4}), ("dubble", {})], submit('It is "8", żółw.'))
    events = list(make_agent(lm=lm, extra_tools=[double]).iter_chat_turn_stream("Go"))
    tokens = [event.text for event in events if event.kind == "assistant_token"]
    assert "".join(tokens) == events[-1].text == 'It is "8", żółw.'
    assert {"double", "run_python", "submit"} <= {tool.name for tool in lm.requests[0].tools}
    results = [part for message in lm.requests[1].messages for part in message.parts if part.type == "tool_result"]
    assert [(part.id, part.is_error) for part in results] == [("id-1-0", False), ("id-1-1", True)]
    assert results[0].content[0].text == "8"


def test_the_step_limit_asks_for_the_reply(make_agent):
    lm = NativeLM([("double", {"number": 4})], submit("So far, 8."))
    result = make_agent(lm=lm, extra_tools=[double], max_iters=1).chat_turn("Go")
    assert (result.reply, result.stopped_by) == ("So far, 8.", "max_iters")
    assert "Call `submit` now" in repr(lm.requests[1].messages[-1])


@pytest.mark.parametrize("reasons", [False, True])
def test_plain_text_is_the_reply(make_agent, monkeypatch, reasons):
    monkeypatch.setattr(NativeLM, "supports_reasoning", reasons)
    lm = NativeLM([("double", {"number": 4})], "It is 8.")
    result = make_agent(lm=lm, extra_tools=[double]).chat_turn("Go")
    assert (result.reply, result.stopped_by, len(lm.requests)) == ("It is 8.", None, 2)


def test_a_plan_without_a_call_is_asked_for_again(make_agent):
    lm = NativeLM("<plan>I will look.</plan>", submit("It is 8."))
    assert make_agent(lm=lm).chat_turn("Go").reply == "It is 8."


def test_a_call_that_was_cut_off_is_not_run(make_agent):
    lm = NativeLM((("double", {"number": 4}),), submit("Done."))
    result = make_agent(lm=lm, extra_tools=[double]).chat_turn("Go")
    assert (result.reply, result.trajectory) == ("Done.", [])


def test_a_retry_does_not_run_on_from_a_broken_stream(make_agent):
    lm = NativeLM(submit("It is BREAK and never arrives."), submit("It is 8."))
    lm.num_retries = 1
    events = list(make_agent(lm=lm).iter_chat_turn_stream("Go"))
    draft = "".join(event.text for event in events if event.kind == "assistant_token")
    assert draft and "It is BREAK and never arrives.".startswith(draft) and events[-1].text == "It is 8."
