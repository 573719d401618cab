import os
import pickle

import pytest

from fleet_rlm import ConfigurationError, DaytonaInterpreter, DaytonaSandboxRuntime, SandboxSpec
from fleet_rlm.sandbox.labels import is_orphan, owner_labels


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"memory": 2}, "memory"),
        ({"cpu": 0}, "cpu"),
        ({"env": {"A": 1}}, "env"),
        ({"env": {"A=B": ""}}, "env"),
        ({"env": {"A": "\0"}}, "env"),
        ({"network": [""]}, "network"),
        ({"network": ["a.invalid, b.invalid"]}, "network"),
        ({"image": "a", "snapshot": "b"}, "not both"),
    ],
)
def test_a_bad_spec_names_its_field(keywords, cause):
    with pytest.raises(ConfigurationError, match=cause):
        SandboxSpec(**keywords)


def test_a_spec_pickles():
    spec = SandboxSpec(network=["example.com"], labels={"a": "b"})
    assert pickle.loads(pickle.dumps(spec)) == spec


@pytest.mark.contract
def test_environment_and_labels_reach_the_sandbox(provider):
    spec = SandboxSpec(env={"GREETING": "it's $HOME; é"}, labels={"team": "a"})
    with DaytonaInterpreter(sandbox_spec=spec) as interp:
        assert interp.execute("import os; os.environ['GREETING']") == "it's $HOME; é"
        labels = {info.id: info.labels for info in DaytonaSandboxRuntime().list_sandboxes()}
        assert labels[interp.session.sandbox_id]["team"] == "a"


@pytest.mark.parametrize("keywords", [{"image": "python:3.12"}, {"cpu": 1}, {"disk_mib": 100}, {"network": True}])
def test_offline_refuses_what_it_cannot_do(keywords):
    with pytest.raises(ConfigurationError, match=next(iter(keywords))):
        DaytonaInterpreter(sandbox_spec=SandboxSpec(**keywords)).start()


def test_daytona_refuses_what_it_cannot_do(emulator):
    with pytest.raises(ConfigurationError, match="file_size_mib"):
        DaytonaInterpreter(sandbox_spec=SandboxSpec(file_size_mib=1)).start()
    assert emulator.created == 0


def test_on_windows_no_owner_is_signalled(mocker):
    host = mocker.patch("fleet_rlm.sandbox.labels.os", wraps=os)
    host.name = "nt"
    assert not is_orphan(owner_labels()) and not host.kill.called
