"""Who gets in, and what they may name."""

import datetime
import json
import ssl
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from starlette.websockets import WebSocketDisconnect
from support import http_server

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.server import ServerRuntimeConfig, jwks
from fleet_rlm.server.access import Access
from fleet_rlm.server.auth import Identity
from fleet_rlm.server.errors import ApiError
from fleet_rlm.workspace import web
from fleet_rlm.workspace.repos import check_out

SOCKET = "ws://localhost/api/v1/ws/chat"
OIDC = {"iss": "https://login.test", "aud": "fleet"}


@contextmanager
def serving(answer, tls=None):
    """A loopback server. `answer(path)` gives a status, headers and a body; `server.seen` has the requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append((self.path, self.headers["Authorization"]))
            status, headers, body = answer(self.path)
            self.send_response(status)
            for header in (*headers.items(), ("Content-Length", len(body))):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with http_server(Handler, tls) as server:
        server.seen = []
        yield server


def close_code(client, url=SOCKET, **options):
    with client.websocket_connect(url, **options) as socket:
        socket.send_text("not JSON")
        try:
            return socket.receive_json()["type"] == "error" and f"open as {socket.accepted_subprotocol}"
        except WebSocketDisconnect as closed:
            return closed.code


def test_every_route_but_the_probes_and_the_page_needs_a_login(api):
    client = api()
    paths = client.get("http://localhost/openapi.json").json()["paths"] | {
        path: ["get", "post"] for path in ("/mcp", "/openapi.json", "/unknown")
    }
    del client.headers["Authorization"]
    statuses = {
        (path, client.request(method, f"http://localhost{path}").status_code)
        for path in paths
        for method in paths[path]
    }
    assert {path for path, status in statuses if status != 401} == {"/health", "/ready"}
    assert client.get("http://localhost/").status_code == 200


def test_the_local_token_is_random_and_counts_only_in_the_header(api):
    client, other = api(), api()
    token = client.config.token.get_secret_value()
    assert client.get("auth/me").json() == {"tenant": "local", "user": "local", "mode": "local"}
    for header in (
        other.headers["Authorization"],
        token,
        f"Basic {token}",
        "Bearer ",
        f"Bearer {token[:-1]}",
        b"Bearer \xe9",
    ):
        refused = client.get("auth/me", params={"token": token}, headers={"Authorization": header})
        assert (refused.status_code, refused.json()["code"]) == (401, "unauthorized")
        assert refused.headers["WWW-Authenticate"] == "Bearer"


def test_a_websocket_logs_in_by_header_or_subprotocol(api):
    client = api()
    token = client.config.token.get_secret_value()
    assert close_code(client) == "open as None"
    assert close_code(client, headers={"Origin": "http://other.test"}) == 1008
    assert close_code(client, "ws://other.test/api/v1/ws/chat") == 1008
    del client.headers["Authorization"]
    assert close_code(client, subprotocols=["fleet-rlm", f"bearer.{token}"]) == "open as fleet-rlm"
    assert close_code(client, subprotocols=["fleet-rlm", "bearer.wrong"]) == 1008
    assert close_code(client, f"{SOCKET}?token={token}&access_token={token}") == 1008


def test_hosts_and_origins(api):
    client = api(allowed_hosts="Fleet.test", allowed_origins="https://app.test/")
    for name, value, code in [
        ("Host", "127.0.0.1:8000", None),
        ("Host", "[::1]:8000", None),
        ("Host", "fleet.test:443", None),
        ("Host", "localhost.other.test", "forbidden_host"),
        ("Host", "127.0.0.1.other.test", "forbidden_host"),
        ("Origin", "http://localhost", None),
        ("Origin", "https://app.test", None),
        ("Origin", "http://localhost:3000", "forbidden_origin"),
        ("Origin", "https://app.test.other.test", "forbidden_origin"),
        ("Origin", "null", "forbidden_origin"),
    ]:
        assert client.get("auth/me", headers={name: value}).json().get("code") == code, value
    del client.headers["Authorization"]
    preflight = {"Origin": "https://app.test", "Access-Control-Request-Method": "PATCH"}
    assert client.options("auth/me", headers=preflight).headers["Access-Control-Allow-Origin"] == "https://app.test"


def test_hs256(api, login):
    client = api(shared=True, jwt_issuer=OIDC["iss"], jwt_audience=OIDC["aud"])
    me = client.get("auth/me", params={"user": "bob"}, headers=login(**OIDC) | {"X-User-Id": "bob"})
    assert me.json() == {"tenant": "acme", "user": "ann", "mode": "shared"}
    assert client.get("auth/me", headers=login(**OIDC, tid=None)).json()["tenant"] == "default"
    for change in [
        {"exp": time.time() - 120},
        {"exp": None},
        {"exp": "never"},
        {"nbf": time.time() + 120},
        {"aud": "other"},
        {"aud": None},
        {"iss": "https://other.test"},
        {"iss": None},
        {"sub": None},
        {"sub": ""},
        {"sub": "a\0"},
        {"tid": ["acme"]},
        {"key": "another secret of at least 32 characters"},
        {"algorithm": "HS512"},
        {"algorithm": "none", "key": None},
    ]:
        assert client.get("auth/me", headers=login(**OIDC | change)).status_code == 401, change
    for token in client.config.token.get_secret_value(), "a.b.c", "W10.W10.":
        assert client.get("auth/me", headers={"Authorization": f"Bearer {token}"}).status_code == 401


def test_oidc(api, login, monkeypatch):
    old, new = rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP256R1())
    shared = "a symmetric key that was published by mistake"
    keys = [
        jwt.algorithms.RSAAlgorithm.to_jwk(old.public_key(), as_dict=True) | {"kid": "old"},
        jwt.algorithms.HMACAlgorithm.to_jwk(shared, as_dict=True) | {"kid": "shared"},
    ]
    with serving(lambda _: (200, {}, json.dumps({"keys": keys}))) as provider:
        url = f"http://127.0.0.1:{provider.server_port}/keys"
        client = api(jwks_url=url, jwt_issuer=OIDC["iss"], jwt_audience=OIDC["aud"])
        monkeypatch.setattr(jwks, "RETRY_SECONDS", 1000)

        def status(**change):
            token = OIDC | {"key": old, "algorithm": "RS256", "kid": "old"} | change
            return client.get("auth/me", headers=login(**token)).status_code

        assert status() == 200
        assert status(aud="other") == status(iss="other") == status(exp=1) == status(kid=None) == 401
        assert status(key=shared, algorithm="HS256") == status(key=shared, algorithm="HS256", kid="shared") == 401
        assert status(key=new, algorithm="ES256") == status(key=new, algorithm="ES256", kid="new") == 401
        assert len(provider.seen) == 1

        monkeypatch.setattr(jwks, "RETRY_SECONDS", 0)
        keys[:] = [jwt.algorithms.ECAlgorithm.to_jwk(new.public_key(), as_dict=True) | {"kid": "new"}]
        assert status(key=new, algorithm="ES256", kid="new") == 200
        assert status() == 401
    monkeypatch.setattr(jwks, "KEEP_SECONDS", 0)
    assert status(key=new, algorithm="ES256", kid="new") == 200, "an outage locked users out"


@pytest.mark.parametrize("answer", [(500, {}, ""), (200, {}, "<html>"), (200, {}, "[]"), (200, {}, '{"keys": [1]}')])
def test_keys_that_cannot_be_fetched_are_the_servers_fault(api, login, answer):
    with serving(lambda _: answer) as provider:
        client = api(jwks_url=f"http://127.0.0.1:{provider.server_port}", jwt_issuer="i", jwt_audience="a")
        refused = client.get("auth/me", headers=login(kid="any"))
    assert (refused.status_code, refused.json()["code"]) == (503, "login_unavailable")


def test_users_never_share_a_folder_or_a_volume():
    config = ServerRuntimeConfig(jwt_secret="s")
    pairs = [("a", "b-c"), ("a-b", "c"), ("A", "b-c"), ("a/b", "c"), ("a", "b/c"), ("..", ".."), ('a", "b', "c")]
    users = [Access(config, Identity(*pair)) for pair in pairs]
    assert len({user.volume_name.lower() for user in users}) == len({user.runs_folder for user in users}) == len(pairs)
    assert {user.folder.resolve().parent for user in users} == {config.home / "users"}


@pytest.mark.parametrize("secret", [None, "shared"])
def test_only_what_is_offered_can_be_named(tmp_path, secret):
    (root := tmp_path / "a root").mkdir()
    (outside := tmp_path / "a root 2").mkdir()
    (root / ".env").touch()
    (root / "link").symlink_to(outside)
    access = Access(ServerRuntimeConfig(roots=[root], jwt_secret=secret), Identity("t", "u"))
    assert access.repo(root.as_uri()) == access.repo(str(root)) == str(access.path(".")) == str(root)
    refused = [outside, outside / "missing", f"{root}/../a root 2", "link", ".env", "a\0b", "~"]
    for check, names in (access.path, refused), (access.repo, [*refused, outside.as_uri(), f"FILE:{outside}"]):
        for name in names:
            with pytest.raises(ApiError) as raised:
                check(str(name))
            assert raised.value.code == "forbidden_path", name
    with pytest.raises(ApiError, match="There is no missing"):
        access.path("missing")


def test_a_shared_server_takes_only_public_https_repos(closed_url):
    place = closed_url.removeprefix("http://")
    local, shared = (Access(ServerRuntimeConfig(jwt_secret=secret), Identity("t", "u")) for secret in (None, "s"))
    for url in (
        f"https://{place}/r",
        f"https://me:hunter2@{place}/r",
        f"http://{place}/r",
        f"ssh://{place}/r",
        "me@localhost:r",
    ):
        assert local.repo(url) == url
        with pytest.raises(ApiError) as raised:
            shared.repo(url)
        assert raised.value.code == "forbidden_repo"
        assert "hunter2" not in raised.value.message


@pytest.fixture
def git_host(tmp_path, monkeypatch):
    """An HTTPS server that asks for a login, which this machine's git has in each place where it looks."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    pem = serialization.Encoding.PEM
    (certificate := tmp_path / "certificate").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, tmp_path / "key")
    (tmp_path / ".netrc").write_text("machine localhost login owner password netrc\n")
    (tmp_path / ".gitconfig").write_text("[http]\nextraHeader = Authorization: Bearer config\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_ASKPASS", "echo")
    monkeypatch.setenv("GIT_SSL_CAINFO", str(certificate))

    def answer(path):
        if path.startswith("/moved"):
            return 302, {"Location": path.replace("moved", "elsewhere")}, ""
        return 401, {"WWW-Authenticate": 'Basic realm="git"'}, ""

    with serving(answer, tls) as server:
        yield server


def test_a_shared_servers_git_has_no_credentials_and_follows_no_redirect(api, git_host, tmp_path_factory, monkeypatch):
    def fetch(name, user=""):
        git_host.seen.clear()
        with pytest.raises(WorkspaceError):
            check_out(
                f"https://{user}localhost:{git_host.server_port}/{name}", None, tmp_path_factory.mktemp("git"), 60
            )
        return {path.split("/")[1] for path, _ in git_host.seen}, {login for _, login in git_host.seen if login}

    assert fetch("moved")[0] == {"moved", "elsewhere"}
    assert fetch("private")[1]
    api(shared=True)
    assert fetch("private") == (set(), set())
    monkeypatch.setattr(web, "is_public", lambda address: True)
    assert fetch("private") == ({"private"}, set())
    assert fetch("moved") == ({"moved"}, set())
    assert fetch("private", "me:own@") == ({"private"}, {"Basic bWU6b3du"})
