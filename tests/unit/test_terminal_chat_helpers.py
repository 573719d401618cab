import io
import json
from typing import get_args

import dspy
import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from rich.console import Console

from fleet_rlm import ConfigurationError
from fleet_rlm.cli.chat import Approvals, Mode, arguments, mentions, store
from fleet_rlm.cli.chat.keyboard import Words
from fleet_rlm.cli.chat.markdown import Reply


def sample(text: str, count: int | None = None, loud: bool = False, paths: list[str] | None = None):
    pass


TOOL = dspy.Tool(sample)


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    for name in "src/app.py", "my notes.txt", ".env":
        (tmp_path / name).write_text("x")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("typed", "args"),
    [
        ("text=007 count=7 loud=yes", {"text": "007", "count": 7, "loud": True}),
        (r"text=\d+\.py count=null", {"text": r"\d+\.py", "count": None}),
        ("""text='say "a=b" twice' paths=a,b""", {"text": 'say "a=b" twice', "paths": ["a", "b"]}),
        ('paths=["a b", "c"] text=""', {"paths": ["a b", "c"], "text": ""}),
        ('text="two\nlines"', {"text": "two\nlines"}),
        ("it's all one value", {"text": "it's all one value"}),
    ],
)
def test_values_take_the_tools_types(typed, args):
    assert arguments.parse(TOOL, typed) == args


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "text is missing"),
        ("txt=a", "no argument txt"),
        ("text=a count=many", "count='many' does not fit"),
        ("text=a paths=[1", "does not fit"),
        ('text="open', "pair of quotes"),
        ("text=two words", "pair of quotes"),
        ("text=a text=b", "twice"),
    ],
)
def test_bad_arguments_get_the_cause_and_the_usage(typed, cause):
    with pytest.raises(ConfigurationError, match=rf"{cause}.*Usage: /sample text=\.\.\. \[count=null\]"):
        arguments.parse(TOOL, typed)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("/mod", ["model", "mode"]),
        ("/sam", ["sample"]),
        ("/sample text=a co", ["count="]),
        ("/mode t", ["tools_only"]),
        ("/load src/", ["src/app.py"]),
        ("look at @", ['"my notes.txt"', "src/"]),
        ('look at @"my n', ['"my notes.txt"']),
        ("@absent/", []),
        ("me@s", []),
        ("and/or", []),
    ],
)
def test_completion(here, typed, offered):
    found = Words({"sample": TOOL}).get_completions(Document(typed), CompleteEvent())
    assert [completion.text for completion in found] == offered


@pytest.mark.parametrize(
    ("message", "sent", "missing"),
    [
        ('Is @src/app.py:3, like (@"my notes.txt")?', "Is <src/app.py>:3, like (<my notes.txt>)?", []),
        ("Ask me@src about @property and the sign @.", None, []),
        ("See @src/ap.py.", None, ["src/ap.py"]),
        ("@app.route\ndef index(): ...", None, []),
    ],
)
def test_mentions(here, message, sent, missing):
    assert mentions.replace_mentions(message, "<{}>".format, (told := []).append) == (sent or message)
    assert told == missing


def test_a_path_that_the_context_has_is_not_sent_twice(here, make_agent):
    agent = make_agent(context_paths=[here])
    assert mentions.load(agent, "src/app.py") == f"{here.name}/src/app.py"
    assert agent.workspace.context_paths == [str(here)]
    assert mentions.load(agent, ".env") == ".env"


def shown(text):
    console = Console(file=io.StringIO(), width=40, soft_wrap=True)
    console.print(Reply(text), soft_wrap=False)
    return console.file.getvalue()


@pytest.mark.parametrize(
    "text",
    ["List<int> <b>x</b>", "<div>", "&#13;", "[red]a[/red]", "[a](b)", "[a]: b", r"a\.b", "__init__.py", "x**2 + y**2"],
)
def test_markdown_hides_and_changes_nothing(text):
    assert shown(text).strip() == text


def test_markdown_is_rendered_without_control_codes_or_cuts():
    assert shown("**Bold** `__x__`\nnext \x1b[2J").split() == ["Bold", "__x__", "next", "\\x1b[2J"]
    assert shown(f"| a | b |\n|-|-|\n| {'x' * 90} | 1 |\n\n```\n{'x' * 90}\n```").count("x") == 180


def test_the_options_offer_what_the_agent_takes(make_agent):
    for mode, approvals in zip(get_args(Mode), get_args(Approvals), strict=True):
        assert make_agent(mode=mode, approvals=approvals).mode == mode


@pytest.fixture
def path(make_agent):
    conversation = store.Conversation()
    conversation.save(make_agent().export_state(), "notes")
    conversation.close()
    return conversation.path


def test_a_conversation_is_private_and_open_in_one_chat_at_a_time(path):
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    first = store.Conversation(store.find(path.stem[:10]))
    with pytest.raises(ConfigurationError, match="open in another chat"):
        store.Conversation(path)
    first.close()
    store.Conversation(path).close()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda saved: b"", "not JSON"),
        (lambda saved: b"\xff\x00{", "not JSON"),
        (lambda saved: b"{}", "damaged"),
        (lambda saved: json.dumps(saved | {"agent": saved["agent"] | {"history": None}}).encode(), "history"),
        (lambda saved: json.dumps(saved | {"version": 2}).encode(), "Upgrade"),
    ],
)
def test_damage_is_reported_and_left_alone(path, damage, cause):
    path.write_bytes(content := damage(json.loads(path.read_text())))
    with pytest.raises(ConfigurationError, match=f"{path.name}.*{cause}"):
        store.Conversation(store.find(""))
    assert path.read_bytes() == content
    assert [(row["id"], row["turns"]) for row in store.summaries()] == [(path.stem, None)]
