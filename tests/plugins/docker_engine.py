"""Tests use only the Docker engine that they are given, never the developer's own."""

import os

import pytest
from support import eventually

from fleet_rlm.sandbox.labels import owner_labels

GIVEN_ENGINE = os.environ.get("FLEET_RLM_TEST_DOCKER_HOST")


@pytest.fixture(autouse=True)
def no_docker_engine(monkeypatch, closed_url):
    monkeypatch.setenv("DOCKER_HOST", closed_url.replace("http", "tcp"))
    for name in "DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def docker_engine(no_docker_engine, monkeypatch, unavailable):
    """The address of a real engine that has the default image. Other tests use it at the same time."""
    if not GIVEN_ENGINE:
        unavailable("needs a Docker engine in FLEET_RLM_TEST_DOCKER_HOST, such as .ci/with-docker starts")
    monkeypatch.setenv("DOCKER_HOST", GIVEN_ENGINE)
    yield GIVEN_ENGINE
    assert_no_container_is_left()


def assert_no_container_is_left():
    import docker

    of_this_process = {"label": [f"{name}={value}" for name, value in owner_labels().items()]}
    with docker.APIClient(GIVEN_ENGINE) as api:
        try:
            eventually(lambda: not api.containers(all=True, filters=of_this_process), within=10)
        finally:  # Or the tests that follow would fail for it too.
            for container in api.containers(all=True, filters=of_this_process):
                api.remove_container(container, force=True)
