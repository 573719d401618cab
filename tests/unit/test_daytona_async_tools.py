import asyncio

import pytest

from fleet_rlm import DaytonaSandboxRuntime


@pytest.mark.contract
def test_fifty_commands_run_at_once_and_the_loop_stays_free(provider):
    async def main():
        async with await DaytonaSandboxRuntime().acreate_session() as session:
            await session.arun("mkfifo gate; mkdir waiting")
            # None can end until this loop has seen that all fifty have begun.
            script = "exec 3<>gate; : > waiting/{0}; read -u 3; echo {0}"
            commands = asyncio.gather(*(session.arun(script.format(n), 60) for n in range(50)))
            while len(await session.alist_files("waiting")) < 50:
                assert not commands.done()
                await asyncio.sleep(0.1)
            await session.arun("seq 50 > gate")
            assert [int(done["stdout"]) for done in await commands] == list(range(50))

    asyncio.run(main())


def test_async_file_helpers(provider, tmp_path):
    (tmp_path / "in").write_text("up")

    async def main():
        async with await DaytonaSandboxRuntime().acreate_session() as session:
            await asyncio.gather(session.awrite_file("a", "written"), session.aupload(tmp_path / "in", "b"))
            await session.adownload("a", tmp_path / "out")
            assert (await session.aread_file("b"), (tmp_path / "out").read_text()) == ("up", "written")

    asyncio.run(main())


@pytest.mark.contract
def test_cancelling_a_command_kills_it(provider):
    async def main():
        async with await DaytonaSandboxRuntime().acreate_session() as session:
            running = asyncio.create_task(session.arun("echo $$ > tmp; mv tmp pid; sleep 60"))
            await session.arun("until [ -e pid ]; do sleep 0.01; done", 20)
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running
            assert not (await session.arun("kill -0 $(cat pid)"))["ok"]

    asyncio.run(main())
