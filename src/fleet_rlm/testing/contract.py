"""What every provider must do, as tests."""

import hashlib
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest
from dspy.primitives.code_interpreter import CodeInterpreterError

from fleet_rlm.errors import ExecutionCrashed, ExecutionTimeout, SandboxError
from fleet_rlm.interpreter.interpreter import DaytonaInterpreter
from fleet_rlm.interpreter.runtime import DaytonaSandboxRuntime
from fleet_rlm.sandbox.provider import Provider, Volumes
from fleet_rlm.sandbox.spec import Limits, SandboxSpec

Start = Callable[..., DaytonaInterpreter]
_EVERY_BYTE = random.Random(0).randbytes(1_500_000)


class ProviderContract:
    """Subclass it as `Test...`, with a fixture `provider` that gives a `Provider` or its name.

    It checks that a provider works, and not that it confines.
    """

    @pytest.fixture
    def start(self, provider: str | Provider) -> Iterator[Start]:
        """Starts interpreters on the provider, and shuts them down after the test."""
        with ExitStack() as started:
            yield lambda **keywords: started.enter_context(DaytonaInterpreter(provider=provider, **keywords))

    def test_state_lasts_and_is_not_shared(self, start: Start) -> None:
        one, other = start(), start()
        one.execute("x = 6; open('mine', 'w').close()")
        assert one.execute("print('é€😀'); x * 7") == "é€😀\n42"
        assert other.execute("import os; 'x' in globals(), os.path.exists('mine')") == "(False, False)"

    def test_large_values_travel_both_ways(self, start: Start) -> None:
        submitted: Any = start().execute("SUBMIT(back=data[::-1])", {"data": _EVERY_BYTE})
        assert hashlib.sha256(submitted.output["back"][::-1]).digest() == hashlib.sha256(_EVERY_BYTE).digest()

    def test_files_travel_both_ways_within_the_limit(self, provider: str | Provider, tmp_path: Path) -> None:
        (tmp_path / "up").write_bytes(_EVERY_BYTE)
        runtime = DaytonaSandboxRuntime(provider=provider)
        with runtime.create_session(limits=Limits(download_bytes=2_000_000)) as session:
            session.upload(tmp_path / "up", "both/one")
            session.download("both/one", tmp_path / "down")
            assert (tmp_path / "down").read_bytes() == _EVERY_BYTE
            (tmp_path / "large").write_bytes(random.Random(1).randbytes(3_000_000))
            session.upload(tmp_path / "large", "large")
            with pytest.raises((SandboxError, OSError)):
                session.download("large", tmp_path / "refused")

    def test_the_environment_is_set(self, start: Start) -> None:
        value = "a 'b' \"c\" $HOME; é"
        interpreter = start(sandbox_spec=SandboxSpec(env={"GREETING": value}))
        assert interpreter.execute("import os; print(os.environ.get('GREETING'), end='')") == value

    def test_tools_overlap(self, start: Start) -> None:
        barrier = threading.Barrier(3, timeout=30)
        interpreter = start(tools={"meet": lambda: barrier.wait()})
        interpreter.execute("from concurrent.futures import ThreadPoolExecutor as Pool")
        assert interpreter.execute("sorted(Pool(3).map(lambda _: meet(), range(3)))") == "[0, 1, 2]"

    def test_output_is_streamed_and_shutdown_ends_a_running_cell(self, start: Start) -> None:
        printed = threading.Event()
        interpreter = start(on_event=lambda event: printed.set() if event.kind == "cell_output" else None)
        with ThreadPoolExecutor(1) as pool:
            cell = pool.submit(interpreter.execute, "import time; print('begun', flush=True); time.sleep(60)")
            was_streamed = printed.wait(30)
            interpreter.shutdown()
            assert was_streamed
            assert isinstance(cell.exception(30), CodeInterpreterError)

    def test_a_time_out_and_a_crash_keep_the_variables(self, start: Start) -> None:
        interpreter = start()
        interpreter.execute("import os, time; kept = 1")
        with pytest.raises(ExecutionCrashed):
            interpreter.execute("kept = 2; os._exit(1)")
        limit, interpreter.execute_timeout = interpreter.execute_timeout, 0.2
        with pytest.raises(ExecutionTimeout):
            interpreter.execute("time.sleep(60)")
        interpreter.execute_timeout = limit
        assert interpreter.execute("kept") == "1"

    def test_a_fork_starts_with_the_variables(self, start: Start) -> None:
        interpreter = start()
        interpreter.execute("x = [1]")
        with interpreter.fork() as fork:
            assert fork.execute("x.append(2); x") == "[1, 2]"
        assert interpreter.execute("x") == "[1]"

    def test_a_deleted_sandbox_is_not_listed(self, provider: str | Provider) -> None:
        runtime = DaytonaSandboxRuntime(provider=provider)
        with runtime.create_session() as session:
            sandbox_id = session.sandbox_id
        assert sandbox_id not in [sandbox.id for sandbox in runtime.list_sandboxes()]
        runtime.provider.delete_sandbox(sandbox_id)

    def test_a_volume_lasts_or_is_refused(self, provider: str | Provider, start: Start) -> None:
        runtime, name = DaytonaSandboxRuntime(provider=provider), f"contract-{random.SystemRandom().getrandbits(48):x}"
        if not isinstance(runtime.provider, Volumes):
            with pytest.raises(Exception, match="has no volumes"):
                start(volume_name=name)
            return
        with start(volume_name=name) as writer:
            writer.execute("with open(f'{MEMORY_ROOT}/note', 'w') as file: file.write('kept')")
        try:
            with start(volume_name=name) as reader:
                assert reader.execute("print(open(f'{MEMORY_ROOT}/note').read(), end='')") == "kept"
            assert name in runtime.list_volumes()
        finally:
            runtime.delete_volume(name)
