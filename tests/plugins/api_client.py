"""The HTTP application in this process, with a client that is logged in."""

import os
import secrets
import time
from contextlib import ExitStack
from pathlib import Path

import jwt
import pytest

SECRET = secrets.token_hex(32)


@pytest.fixture
def login():
    """The header of a user of `api(shared=True)`. A claim that is `None` is left out."""

    def header(sub="ann", *, key=SECRET, algorithm="HS256", kid=None, **more):
        claims = {"sub": sub, "tid": "acme", "exp": time.time() + 600} | more
        claims = {name: value for name, value in claims.items() if value is not None}
        return {"Authorization": f"Bearer {jwt.encode(claims, key, algorithm, kid and {'kid': kid})}"}

    return header


@pytest.fixture
def api(login):
    """Starts applications. Each client's paths are under `/api/v1`, and `client.config` is its configuration."""
    from fastapi.testclient import TestClient

    from fleet_rlm.server import ServerRuntimeConfig, create_app

    with ExitStack() as clients:

        def start(*, shared=False, **options):
            config = ServerRuntimeConfig(jwt_secret=SECRET if shared else None, **options)
            headers = login() if shared else {"Authorization": f"Bearer {config.token.get_secret_value()}"}
            client = TestClient(create_app(config), "http://localhost/api/v1", headers=headers)
            client.config = config
            return clients.enter_context(client)

        yield start


@pytest.fixture
def env_file(clean_environment):
    return Path(os.environ["FLEET_RLM_ENV_PATH"])
