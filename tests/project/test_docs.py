import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from fleet_rlm.config.lms import EXAMPLE_MODEL

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, ROOT / "tests/README.md", *sorted(ROOT.glob("src/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def text(page):
    return page.read_text(encoding="utf-8")


def tokens(page):
    return MarkdownIt().enable("table").parse(text(page))


def python_blocks(page):
    return [token.content for token in tokens(page) if token.info.startswith("python")]


def links(page):
    """The file and the anchor of each link or image that stays in the project."""
    for inline in (child for token in tokens(page) for child in token.children or ()):
        if (target := inline.attrGet("href") or inline.attrGet("src")) and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    parsed = tokens(page)
    titles = (parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    assert not [(path, name) for path, name in links(page) if not path.exists() or (name and name not in anchors(path))]


@each_page
def test_imports_in_examples_work(page):
    for statement in re.findall(r"^from fleet_rlm\S* import .+", "".join(python_blocks(page)), re.MULTILINE):
        exec(statement, {})


def test_the_readme_links_to_every_page():
    assert set(MANUAL) <= {path for path, _ in links(ROOT / "README.md")}


def test_no_install_line_takes_the_name_from_an_index():
    files = [*PAGES, *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.py")]
    by_name = re.compile(r"""(install|uv add|uvx) ["'`]?fleet-rlm(?!\S* @ )""")
    assert not [file for file in files if by_name.search(text(file))]


def test_one_hosted_model_is_named_and_the_source_names_it_once():
    files = [*PAGES, *ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.js"), *ROOT.glob("examples/*.py")]
    hosted = re.compile(r"(?:openai/gpt|anthropic/claude|gemini/gemini)-[\w.-]*\w")
    named = {
        (file.name, model) for file in files if "testing" not in file.parts for model in hosted.findall(text(file))
    }
    assert named == {("lms.py", EXAMPLE_MODEL), ("README.md", EXAMPLE_MODEL)}


def test_every_example_is_run_by_a_test():
    runners = "".join(source for source in map(text, ROOT.glob("tests/**/test_*.py")) if '"__main__")' in source)
    examples = [path.name for path in ROOT.glob("examples/*.*")]
    assert examples and not [name for name in examples if f'"examples/{name}"' not in runners]
