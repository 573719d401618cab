"""What `help` says of the interpreter."""

import inspect
import pydoc
import re

import pytest

from fleet_rlm import DaytonaInterpreter, SandboxPool
from fleet_rlm.interpreter.session import DaytonaSandboxSession


def test_help_explains_each_keyword_and_no_other():
    arguments = inspect.getdoc(DaytonaInterpreter).partition("Args:\n")[2]
    explained = re.findall(r"^    (\w+): \S", arguments, re.MULTILINE)
    assert explained == list(inspect.signature(DaytonaInterpreter).parameters)
    assert arguments.splitlines()[-1] in pydoc.plain(pydoc.render_doc(DaytonaInterpreter))


@pytest.mark.parametrize("kind", [DaytonaInterpreter, DaytonaSandboxSession, SandboxPool])
def test_each_public_method_has_a_docstring(kind):
    members = inspect.getmembers(kind, lambda member: callable(member) or isinstance(member, property))
    assert [name for name, member in members if not name.startswith("_") and not inspect.getdoc(member)] == []
