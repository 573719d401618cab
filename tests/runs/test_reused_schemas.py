"""What is worked out once, for all agents and prompts, is what DSPy would work out each time."""

from typing import Literal

import dspy
import pydantic
import pytest

from fleet_rlm import RLMReActChatAgent
from fleet_rlm.runs.adapter import tolerant_adapter


class Nested(pydantic.BaseModel):
    counts: dict[str, int | None]


@pytest.mark.parametrize("kind", [str, int, dspy.ToolCalls, Nested, list[int], Literal["a", "b"], Literal["b", "a"]])
def test_the_output_format_is_dspys_own(kind):
    signature = dspy.Signature({"question": (str, dspy.InputField()), "answer": (kind, dspy.OutputField())})
    expected = dspy.XMLAdapter().format(signature, [], {"question": "Why?"})
    for _ in range(2):
        assert tolerant_adapter().format(signature, [], {"question": "Why?"}) == expected


def test_each_agent_has_tools_of_its_own_with_dspys_schemas():
    first, second = (RLMReActChatAgent(provider="offline", volume_name="notes") for _ in range(2))
    for tool in first.tools.values():
        tool.args["tuned"] = {}
    for name, tool in second.tools.items():
        fresh = dspy.Tool(tool.func)
        assert (tool.args, tool.arg_types, tool.has_kwargs) == (fresh.args, fresh.arg_types, fresh.has_kwargs)
        assert tool.func != first.tools[name].func or name == "ask_user"


def test_a_signature_that_is_edited_in_place_is_not_mistaken_for_its_old_self():
    signature = dspy.Signature("history: dspy.History, question -> answer", "Be brief.")
    inputs = {"history": dspy.History(messages=[{"question": "Who?", "answer": "Ann."}]), "question": "Why?"}

    def prompt():
        ours = tolerant_adapter(has_own_types=True).format(signature, [], inputs)
        assert ours == dspy.XMLAdapter().format(signature, [], inputs)
        return ours.system

    assert prompt() == prompt()
    signature.instructions = "Be thorough."
    assert "Be thorough." in prompt()
    signature.fields["question"].json_schema_extra["desc"] = "A riddle"
    assert "A riddle" in prompt()
