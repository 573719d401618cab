"""What goes into starting a sandbox: the choice of provider, and the repo."""

import subprocess
import sys

import pytest

from fleet_rlm import AuthenticationError, DaytonaInterpreter, WorkspaceError
from fleet_rlm.workspace.repos import check_out


@pytest.mark.slow
def test_auto_says_once_that_it_is_offline_and_a_named_provider_says_nothing():
    def notices(provider):
        run = f"fleet_rlm.DaytonaInterpreter(provider={provider!r}).execute('1')"
        return subprocess.run([sys.executable, "-c", f"import fleet_rlm; {run}; {run}"], capture_output=True).stderr

    assert notices("auto").count(b"offline sandbox") == 1
    assert notices("offline") == b""


def test_a_daytona_failure_does_not_fall_back_to_offline(emulator, monkeypatch):
    monkeypatch.delenv("FLEET_RLM_PROVIDER")
    monkeypatch.setenv("DAYTONA_API_KEY", "wrong")
    with pytest.raises(AuthenticationError, match="DAYTONA_API_KEY"):
        DaytonaInterpreter().execute("1")


@pytest.mark.contract
@pytest.mark.full_image
def test_the_workspace_is_a_clean_checkout_of_the_commit(provider, repo, git):
    (repo / "version.txt").write_text("not committed")
    with DaytonaInterpreter(repo_url=repo) as interp:
        assert interp.execute("open(REPO_PATH + '/link').read()") == "two"
        assert (
            interp.execute("run('./run.sh; git status --short; git log --format=%s')['stdout']")
            == "ran\nsecond\nfirst\n"
        )
        assert interp.session.commit == git(repo, "rev-parse", "HEAD")


@pytest.mark.parametrize("as_url", [False, True])
@pytest.mark.parametrize("ref", ["old", "v1", "commit", "short"])
def test_a_ref_is_a_branch_a_tag_or_a_commit(repo, git, tmp_path, ref, as_url):
    first = git(repo, "rev-parse", "old")
    (checkout := tmp_path / "checkout").mkdir()
    ref = {"commit": first, "short": first[:8]}.get(ref, ref)
    assert check_out(repo.as_uri() if as_url else str(repo), ref, checkout, 60) == first
    assert (checkout / "version.txt").read_text() == "one"


@pytest.mark.contract
def test_a_missing_repo_or_ref_is_named_and_leaves_no_sandbox(provider, repo, tmp_path):
    for url, ref, cause in [
        (tmp_path / "absent", None, "absent.*not found"),
        (tmp_path, None, "not a git repository"),
        (repo, "nope", "no branch, tag or commit 'nope'"),
        (repo.as_uri(), "nope", "no branch, tag or commit 'nope'"),
        (repo.as_uri(), "abcdef12", "no branch, tag or commit 'abcdef12'"),
        (repo, "--upload-pack=true", "is not a branch"),
    ]:
        with pytest.raises(WorkspaceError, match=cause):
            DaytonaInterpreter(repo_url=url, repo_ref=ref).start()
