"""What holds for every route: the errors' shape, the limits, and the OpenAPI document."""

import httpx
import pytest
import schemathesis
from chat_server import serving
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.strategies import one_of
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from fleet_rlm.server import ServerRuntimeConfig
from fleet_rlm.testing import ScriptedLM

JSON = {"Content-Type": "application/json"}


def test_the_probes(api):
    client = api()
    assert (
        client.get("http://localhost/health").json() == client.get("http://localhost/ready").json() == {"status": "ok"}
    )

    async def broken():
        raise OSError("postgresql://me:hunter2@localhost is down")

    client.app.state.services.conversations.store.ping = broken
    unready = client.get("http://localhost/ready")
    assert (unready.status_code, unready.json()["code"]) == (503, "not_ready")
    assert "hunter2" not in unready.text
    assert client.get("http://localhost/health").status_code == 200


def test_errors_have_one_shape_and_quote_no_values(api):
    client = api(max_body_bytes=100_000)
    for method, path, content, status, code in [
        ("GET", "nowhere", None, 404, "not_found"),
        ("PUT", "auth/me", None, 405, "method_not_allowed"),
        ("GET", "runtime/volume/tree?depth=0", None, 422, "invalid_request"),
        ("PATCH", "runtime/settings", b'{"hunter2', 422, "invalid_request"),
        ("PATCH", "runtime/settings", b'{"updates": {"DAYTONA_API_KEY": ["hunter2"]}}', 422, "invalid_request"),
        ("PATCH", "runtime/settings", b'{"updates": {"\\ud800": ""}}', 422, "unknown_setting"),
        ("PATCH", "runtime/settings", b"\xff", 400, "bad_request"),
        ("PATCH", "runtime/settings", b"[" * 100_000, 400, "bad_request"),
        ("PATCH", "runtime/settings", b" " * 100_001, 413, "too_large"),
        ("PATCH", "runtime/settings", iter([b" " * 60_000] * 2), 413, "too_large"),
    ]:
        response = client.request(method, path, content=content, headers=JSON)
        assert (response.status_code, response.json()["code"]) == (status, code), response.text
        assert response.json().keys() == {"code", "message"}
        assert "hunter2" not in response.text
        assert response.headers["Cache-Control"] == "no-store"


def test_a_fault_tells_the_client_nothing():
    with serving(config := ServerRuntimeConfig()) as server:
        server.app.get("/fault")(lambda: {}["hunter2"])
        headers = {"Authorization": f"Bearer {config.token.get_secret_value()}"}
        response = httpx.get(f"http://127.0.0.1:{server.port}/fault", headers=headers)
    assert (response.status_code, response.json()["code"]) == (500, "internal_error")
    assert "hunter2" not in response.text


def test_the_document_says_which_routes_need_a_login(api):
    paths = api().get("http://localhost/openapi.json").json()["paths"]
    assert {path for path in paths for route in paths[path].values() if "security" not in route} == {
        "/health",
        "/ready",
    }


@pytest.mark.slow
def test_generated_requests_get_what_the_document_says():
    # The model and the provider are fixed, so no generated setting can make the server contact anything.
    config = ServerRuntimeConfig(lm=ScriptedLM(lambda _: "ready"), provider="offline")
    checks = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
    headers = {"Authorization": f"Bearer {config.token.get_secret_value()}"}
    with serving(config) as server:
        schema = schemathesis.openapi.from_url(f"http://127.0.0.1:{server.port}/openapi.json", headers=headers)
        schema.config.generation.update(with_security_parameters=False)
        session = httpx.post(f"{schema.get_base_url()}api/v1/sessions", headers=headers).json()["id"]
        operations = [result.ok() for result in schema.get_all_operations()]
        for operation in sorted(operations, key=lambda operation: operation.method == "delete"):
            has_input = operation.query or operation.body or operation.path_parameters
            if not has_input:
                operation.Case().call_and_validate(headers=headers, checks=checks)
                continue

            @seed(1)
            @settings(max_examples=20, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
            @given(one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode))
            def send(case):
                case.call_and_validate(headers=headers, checks=checks)
                if "session_id" in case.path_parameters:
                    case.path_parameters["session_id"] = session
                    case.call_and_validate(headers=headers, checks=checks)

            send()
