import json

import pytest

from fleet_rlm.interpreter.smoke import run_smoke

PHASES = {"config", "sandbox_create", "repo_clone", "driver_start", "exec_step_1", "exec_step_2", "cleanup"}


@pytest.mark.contract
def test_the_smoke_completes(provider, cli, repo, git):
    done = cli("daytona-smoke", "--repo", repo, "--ref", "main")
    report = json.loads(done.stdout)
    assert (done.returncode, report["termination_phase"], report["error_category"]) == (0, "completed", None)
    assert (report["commit"], report["file_count"], report["ref"]) == (git(repo, "rev-parse", "HEAD"), 3, "main")
    assert report["provider"] == provider.replace("live", "daytona")
    assert report["sandbox_id"] and report["isolation"] != "none"
    assert report["phase_timings_ms"].keys() == PHASES


def test_a_failure_names_its_phase_and_exits_1(cli, repo):
    done = cli("daytona-smoke", "--repo", repo, "--ref", "nope")
    report = json.loads(done.stdout)
    assert (done.returncode, report["termination_phase"], report["error_category"]) == (
        1,
        "repo_clone",
        "workspace_error",
    )
    assert "nope" in report["error_message"] and "cleanup" in report["phase_timings_ms"]


@pytest.mark.parametrize("arguments", [[], ["--repo", ""], ["--repo", ".", "--provider", "nowhere"]])
def test_bad_usage_exits_2(cli, arguments):
    assert cli("daytona-smoke", *arguments).returncode == 2


def test_a_missing_key_fails_in_config(repo):
    report = run_smoke(str(repo), provider="daytona")
    assert (report.termination_phase, report.error_category) == ("config", "configuration_error")


def test_a_wrong_key_fails_in_sandbox_create(emulator, repo, monkeypatch):
    monkeypatch.setenv("DAYTONA_API_KEY", "wrong")
    report = run_smoke(str(repo))
    assert (report.termination_phase, report.error_category) == ("sandbox_create", "authentication_error")


@pytest.mark.parametrize(("ref", "phase"), [("main", "cleanup"), ("nope", "repo_clone")])
def test_a_failed_cleanup_is_reported_but_hides_no_earlier_error(emulator, repo, ref, phase):
    emulator.faults.fail("DELETE /sandboxes/", 403, times=None)
    assert run_smoke(str(repo), ref).termination_phase == phase
    emulator.faults.clear()
