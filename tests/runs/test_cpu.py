"""Agents and prompts are built one at a time, and nothing else waits for that."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import wait

import dspy
import pydantic
from dspy.utils.callback import BaseCallback

from fleet_rlm import RLMReActChatAgent
from fleet_rlm.runs.adapter import tolerant_adapter
from fleet_rlm.runs.cpu import cpu_bound
from fleet_rlm.runs.redaction import Redactor
from fleet_rlm.runs.stream import EventStream
from fleet_rlm.testing import ScriptedLM, say, use_tool
from fleet_rlm.threads import spawn


def take_the_lock():
    with cpu_bound():
        pass


def is_free():
    return bool(wait([spawn(take_the_lock)], 5).done)


def test_an_agent_and_its_prompts_wait_for_their_turn():
    adapter, signature = tolerant_adapter(has_own_types=True), dspy.Signature("question -> answer")
    with cpu_bound():
        jobs = [
            spawn(lambda: RLMReActChatAgent(provider="offline")),
            spawn(lambda: adapter.format(signature, [], {"question": "Why?"})),
            spawn(lambda: adapter.parse(signature, "<answer>So.</answer>")),
        ]
        assert not wait(jobs, 0.3).done
    assert all(job.result(30) for job in jobs)


def test_models_tools_and_callbacks_run_outside_the_lock():
    seen, replies = [], iter([use_tool("look"), say("Done.")])

    class Watcher(BaseCallback):
        def note(self, **_):
            seen.append(("callback", is_free()))

        on_adapter_format_start = on_adapter_format_end = on_adapter_parse_start = on_adapter_parse_end = note

    def look() -> str:
        """Look around."""
        seen.append(("tool", is_free()))
        return "Nothing."

    def model(prompt):
        seen.append(("model", is_free()))
        return next(replies)

    agent = RLMReActChatAgent(lm=ScriptedLM(model), provider="offline", extra_tools=[look])
    with agent, dspy.context(callbacks=[Watcher()]):
        assert agent.chat_turn("Look.", on_event=lambda event: None).reply == "Done."
    assert set(seen) == {("callback", True), ("tool", True), ("model", True)}


def test_a_users_validator_runs_outside_the_lock():
    class Answer(pydantic.BaseModel):
        was_free: bool

        @pydantic.field_validator("was_free")
        def check(cls, _):
            return is_free()

    signature = dspy.Signature({"answer": (Answer, dspy.OutputField())})
    assert tolerant_adapter().parse(signature, "<answer><was_free>false</was_free></answer>")["answer"].was_free


def test_a_forked_child_does_not_inherit_the_lock():
    child = multiprocessing.get_context("fork").Process(target=take_the_lock, daemon=True)
    with cpu_bound():
        spawn(child.start).result(30)
    child.join(30)
    assert child.exitcode == 0


def test_async_readers_need_no_threads_and_may_leave():
    stream = EventStream("run", Redactor(), None)

    async def read():
        return [event.text async for event in stream.afollow()]

    async def leave():
        await asyncio.wait([asyncio.create_task(read())], timeout=0.01)

    async def stay():
        before = set(threading.enumerate())
        readers = asyncio.gather(read(), read())
        await asyncio.sleep(0)
        assert set(threading.enumerate()) <= before
        spawn(lambda: [stream.add(kind, kind, {}, None) for kind in ("status", "final")])
        return await asyncio.wait_for(readers, 30)

    asyncio.run(leave())
    assert asyncio.run(stay()) == [["status", "final"]] * 2
