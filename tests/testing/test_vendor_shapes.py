"""The product and the real `dspy.LM` against each vendor's wire shapes, and how strict those are."""

import json
import urllib.error
import urllib.request
from contextlib import ExitStack

import dspy
import pytest

from fleet_rlm import ask
from fleet_rlm.config import get_planner_lm_from_env
from fleet_rlm.testing import ScriptedServer, cut_off, rate_limit, refuse, say, use_tool

MODELS = {"chat": "gpt-4.1", "responses": "gpt-5.6", "anthropic": "claude-opus-5-5", "gemini": "gemini-3.5-flash"}
PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/gemini-3.5-flash:generateContent",
}
HEADERS = {"Authorization": "Bearer k", "anthropic-version": "2023-06-01"}


@pytest.fixture(params=MODELS)
def api(request):
    return request.param


@pytest.fixture
def serve(api, monkeypatch):
    """Starts a server, and returns it with the model that the settings then give."""
    monkeypatch.setattr(dspy, "cache", dspy.clients.cache.Cache(False, False, None))
    with ExitStack() as stack:

        def start(*replies):
            server = stack.enter_context(ScriptedServer(replies, api=api, model=MODELS[api]))
            for name, value in server.environment.items():
                monkeypatch.setenv(name, value)
            lm = get_planner_lm_from_env()
            stack.callback(lm.close)
            return server, lm

        yield start


def double(number: int) -> int:
    return 2 * number


def test_ask(api, serve):
    server, lm = serve(
        {"plan": "Multiply.", "code": "print(llm_query('Which number?'), 6 * 7)"},
        "żółw",
        {"plan": "Answer.", "code": "SUBMIT('42')"},
    )
    result = ask("How many?", lm=lm)
    assert result.answer == "42"
    assert [step["reasoning"] for step in result.trajectory] == ["Multiply.", "Answer."]
    assert "żółw 42" in server.requests[2]
    assert [request.path.replace("streamG", "g").partition("?")[0] for request in server.received] == [PATHS[api]] * 3


@pytest.mark.parametrize("streams", [False, True])
def test_a_chat_turn_calls_a_tool_natively(serve, make_agent, streams):
    server, lm = serve(use_tool("double", number=617), say('It is "1234", żółw.'), say("Still."))
    agent = make_agent(lm=lm, extra_tools=[double])
    if streams:
        events = list(agent.iter_chat_turn_stream("Go"))
        pieces = [event.text for event in events if event.kind == "assistant_token"]
        assert "".join(pieces) == events[-1].text == 'It is "1234", żółw.'
    else:
        assert agent.chat_turn("Go").reply == 'It is "1234", żółw.'
    assert len(server.received) == 2
    for request in server.received:
        assert "double" in json.dumps(request.body["tools"])
        assert bool(request.body.get("stream") or "stream" in request.path) == streams
    assert "[tool_call]\n\n1234" in server.requests[1]
    assert agent.chat_turn("And now?").reply == "Still."


def post(server, api, body, headers=HEADERS):
    """The status, headers and JSON of the answer."""
    address = server.url.partition("/v1")[0] + PATHS[api]
    try:
        response = urllib.request.urlopen(urllib.request.Request(address, json.dumps(body).encode(), headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, json.load(response)


def user(content):
    return {"role": "user", "content": content}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def marked(words):
    return text(words, cache_control={"type": "ephemeral"})


def dig(value, path):
    for key in path.split("."):
        value = value[int(key)] if key.isdigit() else value.get(key)
    return value


ASKED = {"role": "user", "parts": [{"text": "one two"}]}
BODIES = {
    "chat": {"model": "gpt-4.1", "messages": [user("one two")]},
    "responses": {"model": "gpt-5.6", "input": "one two"},
    "anthropic": {"model": "claude-opus-5-5", "max_tokens": 99, "messages": [user("one two")]},
    "gemini": {"contents": [ASKED]},
}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "write"}}],
    "responses": [{"type": "function", "name": "write"}],
    "anthropic": [{"name": "write", "input_schema": {"type": "object"}}],
    "gemini": [{"functionDeclarations": [{"name": "write"}]}],
}
HALF = '{"path": "a", "text": "1234'
CUT_OFF = {
    "chat": {"choices.0.finish_reason": "length", "choices.0.message.tool_calls.0.function.arguments": HALF},
    "responses": {"incomplete_details.reason": "max_output_tokens", "output.1.arguments": HALF},
    "anthropic": {"stop_reason": "max_tokens", "content.1.input": {"path": "a", "text": "1234"}},
    "gemini": {"candidates.0.finishReason": "MAX_TOKENS", "candidates.0.content.parts.0.functionCall": None},
}
REFUSED = {
    "chat": {"choices.0.message.refusal": "No.", "choices.0.message.content": None},
    "responses": {"output.0.content.0.refusal": "No."},
    "anthropic": {"stop_reason": "refusal", "stop_details.explanation": "No.", "content": []},
    "gemini": {"candidates.0.finishReason": "SAFETY", "candidates.0.finishMessage": "No."},
}


@pytest.mark.parametrize(
    ("reply", "shapes"), [(cut_off(use_tool("write", path="a", text="12345678")), CUT_OFF), (refuse("No."), REFUSED)]
)
def test_a_reply_ends_as_the_vendor_ends_it(api, reply, shapes):
    with ScriptedServer([reply]) as server:
        status, _, body = post(server, api, BODIES[api] | {"tools": TOOLS[api]})
    assert status == 200
    assert {path: dig(body, path) for path in shapes[api]} == shapes[api]


def test_a_rate_limit_says_how_long_to_wait(api):
    with ScriptedServer([rate_limit(7)]) as server:
        status, headers, body = post(server, api, BODIES[api])
    assert status == 429
    assert "token" in body["error"]["message"]
    if api == "gemini":
        assert (headers["retry-after"], dig(body, "error.details.1.retryDelay")) == (None, "7s")
    else:
        assert headers["retry-after"] == "7"


def test_a_prompt_seen_before_is_cached_unless_it_needs_a_mark(api):
    path, expected = {
        "chat": ("usage.prompt_tokens_details.cached_tokens", [0, 2]),
        "responses": ("usage.input_tokens_details.cached_tokens", [0, 2]),
        "anthropic": ("usage.cache_read_input_tokens", [0, 0]),
        "gemini": ("usageMetadata.cachedContentTokenCount", [None, 2]),
    }[api]
    with ScriptedServer(["a", "b"]) as server:
        assert [dig(post(server, api, BODIES[api])[2], path) for _ in range(2)] == expected


def test_anthropic_reads_a_marked_prefix_from_a_later_mark():
    def usage(*parts):
        counts = post(server, "anthropic", BODIES["anthropic"] | {"messages": [user(parts)]})[2]["usage"]
        return [counts[f"{kind}input_tokens"] for kind in ("cache_read_", "cache_creation_", "")]

    with ScriptedServer(lambda prompt: "Yes.") as server:
        assert usage(marked("a b c"), text("d")) == [0, 3, 1]
        assert usage(text("a b c"), marked("e f"), text("g")) == [3, 2, 1]
        assert usage(text("a b c"), text("e f")) == [0, 0, 5]
        assert usage(text("changed"), marked("e f")) == [0, 3, 0]
        assert usage(text("a b c"), *[text("far")] * 20, marked("off")) == [0, 24, 0]


CHAT_CALL = {"role": "assistant", "tool_calls": [{"id": "c1"}]}
TOOL_USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "write", "input": {}}]}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "c1"}
UNSIGNED = {"role": "model", "parts": [{"functionCall": {"name": "write"}}]}
ANSWERED = {"role": "user", "parts": [{"functionResponse": {"name": "write", "response": {}}}]}


@pytest.mark.parametrize(
    ("api", "change", "complaint"),
    [
        ("chat", {"model": "gpt-5.6", "tools": TOOLS["chat"]}, "use /v1/responses"),
        ("chat", {"model": "gpt-5.4", "tools": TOOLS["chat"], "reasoning_effort": "low"}, "use /v1/responses"),
        ("chat", {"model": "gpt-5.4", "tools": TOOLS["chat"]}, None),
        ("chat", {"model": "gpt-5.6", "tools": TOOLS["chat"], "reasoning_effort": "none"}, None),
        ("chat", {"model": "o3", "max_tokens": 99}, "max_completion_tokens"),
        ("chat", {"tool_choice": "auto"}, "only allowed"),
        ("chat", {"messages": [CHAT_CALL, user("Well?")]}, "c1"),
        ("chat", {"messages": [{"role": "tool", "tool_call_id": "c1"}]}, "preceding message"),
        ("chat", {"messages": None}, "lacks a field"),
        ("responses", {"temperature": 0, "reasoning": {"effort": "low"}}, "temperature"),
        ("responses", {"tools": [{"type": "function", "name": "a.b"}]}, "pattern"),
        ("responses", {"max_tokens": 99}, "max_tokens"),
        ("responses", {"max_output_tokens": 15}, "16"),
        ("responses", {"input": [{"type": "function_call", "call_id": "c1"}]}, "No tool output"),
        ("responses", {"input": [{"type": "function_call_output", "call_id": "c1", "output": ""}]}, "No tool call"),
        ("anthropic", {"max_tokens": None}, "max_tokens"),
        ("anthropic", {"system": [marked("a")] * 4}, None),
        ("anthropic", {"system": [marked("a")] * 4, "cache_control": {"type": "ephemeral"}}, "Found 5"),
        ("anthropic", {"tool_choice": {"type": "any"}}, "not supported"),
        ("anthropic", {"tool_choice": {"type": "any"}, "model": "claude-opus-5"}, None),
        ("anthropic", {"tool_choice": {"type": "any"}, "model": "claude-opus-5-20260101"}, None),
        ("anthropic", {"thinking": {"type": "disabled"}}, "not supported"),
        ("anthropic", {"messages": [user("")]}, "non-whitespace"),
        ("anthropic", {"messages": [user("Go"), TOOL_USE, user([text("Here."), TOOL_RESULT])]}, "immediately after"),
        ("anthropic", {"messages": [user("Go"), TOOL_USE, user([TOOL_RESULT]), user("Well?")]}, None),
        ("anthropic", {"messages": [user([TOOL_RESULT])]}, "unexpected"),
        ("gemini", {"contents": [ASKED | {"role": "assistant"}]}, "valid role"),
        ("gemini", {"contents": [ASKED, UNSIGNED, ASKED]}, "function response parts"),
        ("gemini", {"contents": [ASKED, UNSIGNED, ANSWERED]}, "thought_signature"),
        ("gemini", {"contents": [ASKED, UNSIGNED, ANSWERED, ASKED]}, None),
    ],
)
def test_what_the_vendor_refuses_is_recorded_and_uses_no_reply(api, change, complaint):
    body = {name: value for name, value in (BODIES[api] | change).items() if value is not None}
    with ScriptedServer(["Yes."]) as server:
        status, _, answer = post(server, api, body)
    assert [(request.path, request.body) for request in server.received] == [(PATHS[api], body)]
    assert (status, len(server.requests)) == ((400, 0) if complaint else (200, 1))
    assert complaint is None or complaint in answer["error"]["message"]


@pytest.mark.parametrize(
    ("api", "header", "status"),
    [
        ("anthropic", "anthropic-version", 400),
        ("anthropic", "Authorization", 401),
        ("responses", "Authorization", 401),
        ("gemini", "Authorization", 403),
    ],
)
def test_a_header_is_needed(api, header, status):
    with ScriptedServer([]) as server:
        assert post(server, api, BODIES[api], {name: HEADERS[name] for name in HEADERS.keys() - {header}})[0] == status
    assert server.requests == []
