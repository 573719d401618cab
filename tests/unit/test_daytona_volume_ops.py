"""Volumes, from code in the sandbox."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from dspy.primitives.code_interpreter import CodeExecutionError

from fleet_rlm import ConfigurationError, DaytonaInterpreter, DaytonaSandboxRuntime


@pytest.mark.contract
def test_what_is_saved_outlives_the_sandbox_and_other_volumes_lack_it(provider, volume_name):
    with DaytonaInterpreter(volume_name=volume_name) as interp:
        assert (
            interp.execute("import os; sorted(os.listdir(MEMORY_ROOT))") == "['artifacts', 'buffers', 'memory', 'meta']"
        )
        interp.execute("for text in ('a long first version', 'é'): save_to_volume('memory/a/note.txt', text)")
        interp.execute("save_to_volume(MEMORY_ROOT + '/raw', b'\\xff')")
    with DaytonaInterpreter(volume_name=volume_name) as interp:
        assert interp.run_cell("load_from_volume('memory/a/note.txt'), load_from_volume('raw', binary=True)").value == (
            "é",
            b"\xff",
        )
        assert interp.execute("load_from_volume('meta/format.json')") == '{"version": 1}\n'
    with DaytonaInterpreter() as interp, pytest.raises(CodeExecutionError, match="volume_name"):
        interp.execute("assert MEMORY_ROOT is None; load_from_volume('raw')")


@pytest.mark.contract
def test_two_interpreters_that_make_the_same_volume_both_succeed(provider, volume_name):
    def use(n):
        with DaytonaInterpreter(volume_name=volume_name) as interp:
            interp.execute(f"save_to_volume('memory/{n}', '')")

    with ThreadPoolExecutor() as threads:
        list(threads.map(use, range(2)))
    with DaytonaSandboxRuntime().create_session(volume_name=volume_name) as session:
        assert [entry.path for entry in session.volume.list_files("memory")] == ["memory/0", "memory/1"]


def test_offline_a_reader_never_sees_half_a_write():
    code = """
from concurrent.futures import ThreadPoolExecutor
save_to_volume("f", "a" * 10**6)
writing = ThreadPoolExecutor().submit(lambda: [save_to_volume("f", letter * 10**6) for letter in "bc" * 30])
seen = {len(load_from_volume("f")) for _ in range(200)}
writing.result() and seen
"""
    with DaytonaInterpreter(volume_name="notes") as interp:
        assert interp.execute(code) == "{1000000}"


@pytest.mark.parametrize("name", ["", "..", "a/b", "-x", "a" * 64])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ConfigurationError, match="volume's name"):
        DaytonaInterpreter(volume_name=name)


def test_the_model_hears_of_the_volume_only_if_there_is_one():
    assert "save_to_volume" in DaytonaInterpreter.factory(volume_name="notes").execution_instructions
    assert "save_to_volume" not in DaytonaInterpreter.execution_instructions
