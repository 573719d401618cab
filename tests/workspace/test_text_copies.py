"""A text copy is its own document's, and says what it lacks."""

import openpyxl
import pptx
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from PIL import Image

from fleet_rlm import RLMReActChatAgent
from fleet_rlm.workspace.documents import to_text

pytestmark = pytest.mark.slow


def save_pdf(path, *pages):
    with PdfPages(path) as pdf:
        for words, is_scan in pages:
            figure = Figure()
            if is_scan:
                figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[]).imshow([[0, 1]], aspect="auto")
            figure.text(0.1, 0.5, words)
            pdf.savefig(figure)


def test_scanned_pages_are_named(tmp_path, caplog):
    save_pdf(path := tmp_path / "a.pdf", ("Total: 7", False), ("", True), ("", True), ("Page 4", True), ("", False))
    first, second = to_text(path).split("\n")[:2]
    assert "page 2-4 of 5" in first and "page 2-4 of 5" in caplog.text and second == "Total: 7"


def test_what_an_office_file_loses_is_named(tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "scan.png")
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[6]).shapes.add_picture(str(tmp_path / "scan.png"), 0, 0)
    deck.save(tmp_path / "a.pptx")
    assert to_text(tmp_path / "a.pptx").startswith("[Not in this text copy: its pictures.]\n")
    book = openpyxl.Workbook()
    book.active.append(["north", 41])
    book.save(tmp_path / "a.xlsx")
    assert "Not in" not in to_text(tmp_path / "a.xlsx")
    book.active.append(["all", "=B1*2"])
    book.save(tmp_path / "a.xlsx")
    assert "never calculated" in to_text(tmp_path / "a.xlsx")


def test_a_file_with_the_copys_name_is_not_taken_for_it(provider, tmp_path):
    (docs := tmp_path / "docs").mkdir()
    save_pdf(docs / "spec.pdf", ("The spec", False), ("", True))
    (docs / "bad.pdf").write_bytes(b"%PDF-1.4\n\xff\0")
    (docs / "bad.pdf.txt").write_text("unrelated")
    with RLMReActChatAgent(roots=[tmp_path]) as agent:

        def read(path):
            agent.workspace.configure(None, None, [docs])
            return agent.execute_command("read_file", {"path": path})["text"]

        assert "2: The spec" in read("docs/spec.pdf") and "could not be read" in read("docs/bad.pdf")
        (docs / "spec.pdf.txt").write_text("unrelated")
        assert "2: The spec" in read("docs/spec.pdf") and read("docs/spec.pdf.txt") == "1: unrelated"
        found = agent.execute_command("search_files", {"pattern": "spec", "path": ["docs"], "glob": ["s*.pdf"]})
        assert [match["path"] for match in found["matches"]] == ["docs/spec.pdf.fleet-rlm.txt"]
        assert "scans" in found["left_out"]
        code = "print(read_file(CONTEXT_PATHS[0] + '/spec.pdf'))"
        assert "The spec" in agent.execute_command("run_python", {"code": code})["output"]
        (docs / "spec.pdf.txt").unlink()
        assert "2: The spec" in read("docs/spec.pdf.txt")
        assert "docs/spec.pdf.fleet-rlm.txt" not in agent.execute_command("list_files", {"path": "docs"})["paths"]
        for name in "own.pdf", "own.pdf.txt":
            agent.execute_command("write_file", {"path": name, "content": name})
        assert read("own.pdf") == "1: own.pdf"
