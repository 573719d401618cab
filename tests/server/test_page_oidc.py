"""Signing in on the page with the tokens of an identity provider."""

import json
import time
from http.server import BaseHTTPRequestHandler

import jwt
import pytest
from browsing import button, message, send
from cryptography.hazmat.primitives.asymmetric import rsa
from playwright.sync_api import expect
from support import http_server

from fleet_rlm.server import jwks
from fleet_rlm.testing import say, use_tool


@pytest.fixture
def issuer():
    """It publishes the public half of its `keys`, and is down while it has none."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if keys else 503)
            self.end_headers()
            public = [
                jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": kid, "use": "sig"}
                for kid, key in keys.items()
            ]
            self.wfile.write(json.dumps({"keys": public}).encode())

    keys = {}
    with http_server(Handler) as server:
        server.url, server.keys = f"http://127.0.0.1:{server.server_port}", keys
        yield server


def test_a_turn_waits_through_a_new_sign_in_and_is_its_users_alone(page, visit, issuer, monkeypatch):
    monkeypatch.setattr(jwks, "RETRY_SECONDS", 0)
    old, new = (rsa.generate_private_key(65537, 2048) for _ in range(2))

    def token(user, kid, key, audience="fleet"):
        claims = {"iss": issuer.url, "aud": [audience, "account"], "sub": user, "exp": time.time() + 600}
        groups = [f"/departments/engineering/team-{number}" for number in range(100)]  # Real tokens are long.
        return jwt.encode(claims | {"groups": groups}, key, "RS256", {"kid": kid})

    def sign_in(token):
        page.get_by_label("Link or token").fill(token)
        page.get_by_label("Link or token").press("Enter")

    page.expected += ["401", "503"]
    options = {"jwks_url": f"{issuer.url}/keys", "jwt_issuer": issuer.url, "jwt_audience": "fleet"}
    visit(use_tool("run_command", command="rm -rf old"), say("Tidied."), token=token("ann", "old", old), **options)
    expect(page.get_by_text("cannot be fetched")).to_be_visible()
    issuer.keys["old"] = old
    button(page, "Try again").click()
    send(page, "Tidy up")
    expect(button(page, "Approve")).to_be_visible()

    issuer.keys.clear()
    issuer.keys["new"] = new
    monkeypatch.setattr(jwks, "KEEP_SECONDS", 0)
    page.evaluate("dispatchEvent(new Event('focus'))")  # The user comes back to the tab.
    expect(page.get_by_text("not accepted: its signing key is unknown")).to_be_visible()
    sign_in(token("ann", "new", new, audience="another app"))
    expect(page.get_by_text("Audience doesn't match")).to_be_visible()
    sign_in(token("ann", "new", new))
    button(page, "Approve").click()
    expect(page.locator(".prose")).to_have_text("Tidied.")

    button(page, "Sign out").click()
    sign_in(token("bob", "new", new))
    expect(page.locator(".who")).to_contain_text("bob")
    expect(message(page)).to_be_visible()
    expect(page.get_by_text("None yet.")).to_be_visible()
    expect(page.get_by_text("Tidy up")).to_have_count(0)
