"""What a model that is built from the settings sends, and where."""

import asyncio
import json
import socket

import dspy
import pytest
from dspy.clients.model_metadata import model_info
from support import refusal

from fleet_rlm import ask
from fleet_rlm.config import get_delegate_lm_from_env, get_planner_lm_from_env
from fleet_rlm.config.lms import EXAMPLE_MODEL
from fleet_rlm.errors import ConfigurationError, ModelError
from fleet_rlm.interpreter.diagnostics import diagnose, try_models
from fleet_rlm.runs.models import choose_models
from fleet_rlm.testing import ScriptedServer, cut_off, refuse

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GENERATE = "/v1beta/models/m:generateContent"


@pytest.fixture
def configure(env_file):
    def write(**variables):
        env_file.write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        return get_planner_lm_from_env()

    return write


def paths(server):
    return [request.path for request in server.received]


def test_dspy_knows_the_suggested_model_and_no_end_to_it():
    known = model_info(*EXAMPLE_MODEL.split("/"))
    assert known["supports_function_calling"] and not known.get("deprecation_date")


@pytest.mark.parametrize(("setting", "second", "stored"), [("", "two", 0), ("1", "one", 1)])
def test_replies_are_cached_only_on_request(configure, monkeypatch, tmp_path, setting, second, stored):
    cache = dspy.clients.Cache(enable_disk_cache=True, enable_memory_cache=True, disk_cache_dir=str(tmp_path / "cache"))
    monkeypatch.setattr(dspy, "cache", cache)
    with ScriptedServer(["one", "two"]) as server:
        planner = configure(DSPY_LM_MODEL="openai/m", DSPY_LM_API_BASE=server.url, DSPY_LM_CACHE=setting)
        assert planner("ping") + get_delegate_lm_from_env()("ping") == ["one", second]
    assert len(cache.disk_cache) == stored


@pytest.mark.parametrize(
    ("model", "variable", "value", "path"),
    [
        ("anthropic/m", "ANTHROPIC_BASE_URL", "http://{}", MESSAGES),
        ("anthropic/m", "ANTHROPIC_BASE_URL", "http://{}/v1/", MESSAGES),
        ("claude-m", "ANTHROPIC_API_BASE", "http://{}/", MESSAGES),
        ("anthropic/m", "DSPY_LM_API_BASE", "http://{}", MESSAGES),
        ("gemini/m", "GOOGLE_GEMINI_BASE_URL", "http://{}", GENERATE),
        ("gemini/m", "GEMINI_API_BASE", "http://{}/v1beta", GENERATE),
        ("ollama/m", "OLLAMA_API_BASE", "http://{}", CHAT),
        ("ollama/m", "DSPY_LM_API_BASE", "http://{}/v1", CHAT),
        ("ollama_chat/m", "OLLAMA_API_BASE", "http://{}", CHAT),
        ("ollama/m", "OLLAMA_HOST", "{}", CHAT),
        ("openai/m", "OPENAI_BASE_URL", "http://{}/v1", CHAT),
        ("openai/gpt-4o", "OPENAI_API_BASE", "http://{}/v1", CHAT),
        ("openai/gpt-oss-20b", "DSPY_LM_API_BASE", "http://{}/v1", CHAT),
        ("openai/gpt-35-turbo", "DSPY_LM_API_BASE", "http://{}/v1", CHAT),
        ("openai/gpt-5.6-sol", "OPENAI_BASE_URL", "http://{}/v1", RESPONSES),
        ("gpt-6-luna", "DSPY_LM_API_BASE", "http://{}/v1", RESPONSES),
        ("openai/o4-mini", "DSPY_LM_API_BASE", "http://{}/v1", RESPONSES),
    ],
)
def test_an_address_works_as_its_vendor_writes_it(configure, model, variable, value, path):
    with ScriptedServer(["pong"]) as server:
        lm = configure(DSPY_LM_MODEL=model, **{variable: value.format(server.url.split("/")[2])})
        assert lm.kwargs.get("api_base")  # Or the call would go to the vendor.
        assert lm("ping") == ["pong"]
    assert paths(server) == [path]


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("box", "http://box:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8080", "http://127.0.0.1:8080"),
        ("[::]:8080", "http://[::1]:8080"),
        ("https://me:pw@box.test/ollama/", "https://me:pw@box.test/ollama"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(configure, host, address):
    assert configure(DSPY_LM_MODEL="ollama/m", OLLAMA_HOST=host).dump_state()["api_base"] == f"{address}/v1"


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"DSPY_LM_MODEL": "ollama/m", "OLLAMA_HOST": "box:port"}, "OLLAMA_HOST"),
        ({"DSPY_LM_MODEL": "anthropic/m", "ANTHROPIC_BASE_URL": "http://[::1"}, "address for anthropic/m"),
        ({"DSPY_LM_MODEL": "anthropic/m", "DSPY_LM_MODEL_TYPE": "responses"}, "DSPY_LM_MODEL_TYPE"),
    ],
)
def test_what_cannot_work_is_named(configure, variables, named):
    with pytest.raises(ConfigurationError, match=named):
        configure(**variables)


@pytest.mark.parametrize(("host", "api"), [("eu.api.openai.com", "auto"), ("api.openai.com.example", "chat")])
def test_openais_own_host_is_called_as_with_no_address(configure, host, api):
    assert configure(DSPY_LM_MODEL="openai/gpt-4o", OPENAI_BASE_URL=f"https://{host}/v1").model_type == api


@pytest.mark.parametrize(
    "call", [lambda lm: lm.copy()("ping"), lambda lm: asyncio.run(lm.acall("ping"))], ids=["sync", "async"]
)
def test_a_proxy_that_lacks_responses_is_called_through_chat_from_then_on(configure, call):
    with ScriptedServer([refusal(404), "one", "two"]) as server:
        lm = configure(DSPY_LM_MODEL="openai/gpt-5", DSPY_LM_API_BASE=server.url)
        assert call(lm) + call(lm) == ["one", "two"]
    assert paths(server) == [RESPONSES, CHAT, CHAT]
    loaded = dspy.BaseLM.load_state(json.loads(json.dumps(lm.dump_state())))
    assert (type(loaded), loaded.model_type) == (dspy.LM, "chat")


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422, 500])
def test_ask_works_through_a_proxy_that_lacks_responses(configure, status):
    with ScriptedServer([refusal(status), {"code": "SUBMIT(answer='42', citations=[])"}]) as server:
        configure(DSPY_LM_MODEL="openai/gpt-5", DSPY_LM_API_BASE=server.url)
        assert ask("What is 6 * 7?").answer == "42"
    assert paths(server) == [RESPONSES, CHAT]


def test_one_unrelated_refusal_does_not_rule_out_responses(configure):
    with ScriptedServer([refusal(400), "one", refusal(400), "two"]) as server:
        lm = configure(DSPY_LM_MODEL="openai/gpt-5", DSPY_LM_API_BASE=server.url)
        assert lm("ping") and lm("ping")
    assert paths(server) == [RESPONSES, CHAT, CHAT, RESPONSES]


def test_an_address_is_also_tried_as_it_was_written(configure):
    with ScriptedServer([]) as server, pytest.raises(dspy.LMError):
        configure(DSPY_LM_MODEL="anthropic/m", ANTHROPIC_BASE_URL=server.url.replace("/v1", "/claude"))("ping")
    assert paths(server) == ["/claude/v1/messages", "/claude/messages"]


@pytest.mark.parametrize("replies", [[refusal(402, "first")], [refusal(400, "first"), refusal(400, "second")]])
def test_another_failure_is_reported_as_it_is(configure, replies):
    with ScriptedServer(replies) as server, pytest.raises(dspy.LMError, match="first"):
        configure(DSPY_LM_MODEL="openai/gpt-5", DSPY_LM_API_BASE=server.url)("ping")
    assert len(server.received) == len(replies)


@pytest.mark.parametrize(
    ("model", "variables", "expected"),
    [
        ("openai/gpt-5", {"DSPY_LM_MODEL_TYPE": "chat"}, [CHAT, CHAT]),
        ("openai/m", {"DSPY_LM_MODEL_TYPE": "responses"}, [RESPONSES, RESPONSES]),
        ("openai/m", {"DSPY_DELEGATE_LM_MODEL_TYPE": "responses"}, [CHAT, RESPONSES]),
        ("anthropic/m", {"DSPY_LM_MODEL_TYPE": "chat"}, [MESSAGES, MESSAGES]),
    ],
)
def test_the_api_can_be_chosen(configure, model, variables, expected):
    with ScriptedServer(["one", "two"]) as server:
        configure(DSPY_LM_MODEL=model, DSPY_LM_API_BASE=server.url, **variables)("ping")
        get_delegate_lm_from_env()("ping")
    assert paths(server) == expected


@pytest.mark.parametrize(("model", "is_sent"), [("openai/other", True), ("other", True), ("anthropic/m", False)])
def test_a_model_that_is_chosen_by_name_gets_only_its_own_vendors_key(configure, model, is_sent):
    configure(DSPY_LM_MODEL="openai/m", DSPY_LLM_API_KEY="sk-for-openai", DSPY_LM_API_BASE="http://127.0.0.1:9/v1")
    planner, delegate = choose_models(planner_name=model)
    assert planner is delegate and planner.model.endswith(model)
    assert (planner.kwargs.get("api_key") == "sk-for-openai") == ("api_base" in planner.kwargs) == is_sent


def test_another_vendors_delegate_keeps_its_own_api(configure):
    configure(DSPY_LM_MODEL="openai/m", DSPY_LM_MODEL_TYPE="responses", DSPY_DELEGATE_LM_MODEL="anthropic/m")
    assert get_delegate_lm_from_env().model_type == "auto"


@pytest.mark.parametrize("model", ["openai/m", "openai/gpt-5", "anthropic/m", "gemini/m"])
def test_the_wait_for_a_silent_model_is_bounded(configure, model):
    assert configure(DSPY_LM_MODEL=model).kwargs["timeout"] == 300
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        lm = configure(DSPY_LM_MODEL=model, DSPY_LM_API_BASE=address, DSPY_LM_TIMEOUT=0.05)
        with pytest.raises(dspy.LMError, match=r"no bytes for 0\.05s"):
            lm.copy(num_retries=0)("ping")
        with pytest.raises(ModelError, match="DSPY_LM_TIMEOUT"):
            try_models()  # This one streams.


@pytest.mark.parametrize(("model", "has_tools"), [(EXAMPLE_MODEL, True), ("openai/m", False)])
def test_the_trial_is_one_call_such_as_a_turn_makes(configure, model, has_tools):
    with ScriptedServer(["ready"]) as server:
        configure(DSPY_LM_MODEL=model, DSPY_LM_API_BASE=server.url)
        assert try_models() == f"{model} answered."
    (request,) = server.received
    assert (request.body["stream"], "tools" in request.body) == (True, has_tools)
    assert "submit" in json.dumps(request.body)


@pytest.mark.parametrize(("reply", "said"), [("", "empty"), (refuse("No."), "refused"), (cut_off("re"), "cut off")])
def test_the_trial_fails_on_a_reply_that_no_turn_could_use(configure, reply, said):
    with ScriptedServer([reply]) as server, pytest.raises(ModelError, match=said):
        configure(DSPY_LM_MODEL=EXAMPLE_MODEL, DSPY_LM_API_BASE=server.url)
        try_models()


@pytest.mark.parametrize(("chosen", "advised"), [("chat", "responses"), ("", "chat")])
def test_doctor_fails_on_a_refused_call_and_says_what_to_set(configure, chosen, advised):
    with ScriptedServer(lambda _: refusal(400, "Function tools are not supported.")) as server:
        configure(DSPY_LM_MODEL=EXAMPLE_MODEL, DSPY_LM_API_BASE=server.url, DSPY_LM_MODEL_TYPE=chosen)
        (found,) = (finding for finding in diagnose("offline", call_models=True) if finding.subject == "model")
    assert found.status == "failed"
    assert "Function tools" in found.detail and f"DSPY_LM_MODEL_TYPE={advised}" in found.detail
