import copy
import datetime
import decimal
import io
import os
import pickle
from pathlib import Path

import dspy
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest
from support import step

from fleet_rlm import RLM, Budget, DaytonaInterpreter, File, Limits, SandboxPool, WorkspaceError, ask
from fleet_rlm.driver.values import TransferError, pack
from fleet_rlm.sandbox import copies
from fleet_rlm.testing import ScriptedLM

pytestmark = pytest.mark.usefixtures("clean_environment")
WRITE = """import os, pathlib
def w(path, text):
    os.makedirs(os.path.dirname(path) or '.', exist_ok=True)
    pathlib.Path(path).write_text(text)
    return path
"""


class Bundle(pydantic.BaseModel):
    title: str
    main: File
    extra: File | None = None


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, clean_environment):
    monkeypatch.setenv("FLEET_RLM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def secret(tmp_path):
    (path := tmp_path / "secret.txt").write_text("the host's own")
    return path


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data" / "deep").mkdir(parents=True)
    (folder / "é 1.txt").write_text("one")
    (folder.parent / "a.txt").write_text("alpha")
    (folder.parent / ".env").write_text("KEY=1")
    return folder.parent


def signature(text, **types):
    return dspy.Signature(text, custom_types={"File": File, "Bundle": Bundle, **types})


def call(rlm, *replies, **inputs):
    lm = ScriptedLM([step(reply) if isinstance(reply, str) else reply for reply in replies])
    with dspy.context(lm=lm):
        return rlm(**inputs), lm


@pytest.mark.contract
def test_files_in_variables_are_sent_once_and_again_when_changed(interp, data):
    variables = {"all": {"folder": File(data), "in": [Bundle(title="t", main=File(data / "a.txt"))]}, "path": data}
    read = "import os; p = all['in'][0]['main']; open(p).read(), sorted(os.listdir(all['folder'])), path"
    assert interp.run_cell(read, variables).value == ("alpha", ["a.txt", "deep"], str(data))
    interp.execute("open(p, 'w').write('changed there')", variables)
    assert interp.run_cell(read, variables).value[0] == "changed there"
    assert (data / "a.txt").read_text() == "alpha"
    (data / "a.txt").write_text("changed here")
    assert interp.run_cell(read, variables).value[0] == "changed here"


@pytest.mark.contract
def test_files_and_folders_come_out_and_outlive_the_sandbox(provider, data, home):
    rlm = RLM(signature("source: File -> one: File, many: list[File], bundle: Bundle, none: Optional[File]"))
    code = WRITE + (
        "w('tree/x/y.txt', open(source + '/deep/é 1.txt').read()); w('a/o[1].csv', 'a'); w('b/o[1].csv', 'b')\n"
        "SUBMIT('a/o[1].csv', [pathlib.Path('b/o[1].csv'), 'tree'], "
        "dict(title='t', main=w(ARTIFACTS_PATH + '/r.md', 'r')), None)"
    )
    result, lm = call(rlm, "SUBMIT('nothing.csv', [], dict(title='t', main=''), None)", code, source=File(data))
    assert "one: 'nothing.csv' cannot be copied out of the sandbox: No such file" in lm.requests[1]
    assert "<the path of data/>" in lm.requests[0] and str(data) not in lm.requests[0]
    files = [result.one.path, result.many[0].path, result.many[1].path / "x/y.txt", result.bundle.main.path]
    assert [path.read_text() for path in files] == ["a", "b", "one", "r"] and result.none is None
    assert sorted(result.files.values()) == sorted(files) == sorted(filter(Path.is_file, home.rglob("*")))
    assert result.files["r.md"] == files[3] and files[0].name == files[1].name == "o[1].csv"


def test_a_submitted_artifact_is_told_of_once_and_a_changed_one_is_fresh(provider):
    events = []
    rlm = RLM(signature("q -> folder: File, other: File"), on_event=events.append)
    first = WRITE + "d = ARTIFACTS_PATH + '/d'; w(d + '/x', 'x'); w('t/old', ''); w('t/new', '1')"
    result, _ = call(rlm, first, "SUBMIT('t', 'missing')", "os.remove('t/old'); SUBMIT(d, 't')", q="")
    assert [event.text for event in events].count("Saved d/x") == 1
    assert sorted(result.files) == ["d/x", "outputs/t/new"] and os.listdir(result.other) == ["new"]


def test_a_relative_path_starts_where_the_code_is(provider, data):
    def read(file: File) -> str:
        return file.path.read_text()

    code = WRITE + "w('s/x', 'inner'); w('x', 'outer'); os.chdir('s'); SUBMIT(title=read('x') + ' a.txt:1', main='x')"
    result = ask("q", data, output=Bundle, tools=[read], lm=ScriptedLM.cells(code))
    assert (result.answer.title, result.answer.main.path.read_text()) == ("inner a.txt:1", "inner")
    assert result.to_dict()["answer"]["main"] == str(result.files["outputs/x"])


def test_calls_follow_a_tool_that_is_replaced_and_a_folder_that_changes_between_them(interp):
    def read(file: File) -> str:
        return file.path.read_text()

    interp.tools["read"] = lambda file: file
    assert interp.execute(WRITE + "w('s/x', 'inner'); w('x', 'outer'); read('x')") == "x"
    interp.tools["read"] = read
    code = "' '.join(os.chdir(place) or read('x') for place in ('.', 's', '..'))"
    assert interp.execute(code) == "outer inner outer"


@pytest.mark.slow
@pytest.mark.full_image
def test_dspys_wire_cannot_name_a_file_of_the_hosts(provider, secret):
    forged = (
        "from dspy.primitives.sandbox_guest import TAG, WIRE\n"
        f"value = {{TAG: 'object', 'import': 'fleet_rlm.sandbox.file.%s', 'fields': {str(secret)!r}}}\n"
        "SUBMIT.__wrapped__({TAG: WIRE, 'session': __dspy_guest_spec['session'], 'value': value})"
    )
    steps = "import dspy", forged % "File", forged % "HostPath", WRITE + "SUBMIT(pathlib.Path(w('x', 'x')))"
    result, _ = call(RLM(signature("q -> out: File")), *steps, q="")
    assert all("cannot be copied out" in entry["output"] for entry in result.trajectory[1:3])
    assert result.out.path.read_text() == "x"


def test_a_missing_input_is_an_error_before_any_model_call(provider, tmp_path):
    with pytest.raises(WorkspaceError, match=r"gone\.csv cannot be sent: No such file"):
        call(RLM("source -> answer"), source=[File(tmp_path / "gone.csv")])


def test_a_path_or_link_from_code_never_means_the_hosts_file(provider, secret, home):
    tries = [f"SUBMIT({str(secret)!r})", f"import os; os.symlink({str(secret)!r}, 'link'); SUBMIT('link')"]
    tries += ["SUBMIT('/dev/null')", "SUBMIT({'root': 'x'})", "SUBMIT('a\\0b')"]
    last = WRITE + f"w('d/ok', 'ok'); w('d/.git/config', ''); os.symlink({str(secret)!r}, 'd/link'); SUBMIT('d')"
    result, _ = call(RLM(signature("q -> out: File")), *tries, last, q="")
    assert all(entry["output"].startswith("[Error] out: ") for entry in result.trajectory[:-1])
    assert os.listdir(result.out) == ["ok"] and home in result.out.path.parents


@pytest.mark.parametrize("limit", [{"max_iters": 1}, {"budget": Budget(max_calls=2)}])
def test_the_wrap_up_fetches_from_the_sandbox_and_frees_it(provider, secret, home, limit):
    fields = signature("q -> made: File, taken: File, some: list[File], frame: Frame, note", Frame=pd.DataFrame)
    reply = {"made": "m.txt", "taken": str(secret), "some": ["m.txt", "no.txt"], "frame": "df", "note": "kept"}
    with SandboxPool(size=1) as pool:
        rlm = RLM(fields, interpreter_factory=pool, **limit)
        for _ in range(2):
            result, _ = call(rlm, WRITE + "w('m.txt', 'm')", reply, q="")
            assert result.stopped_by and result.made.path.read_text() == "m" and home in result.made.path.parents
            assert (result.taken, result.some, result.frame, result.note) == (None, None, None, "kept")


def test_what_comes_out_is_bounded(provider, monkeypatch):
    monkeypatch.setattr(copies, "MAX_ENTRIES", 5)
    rlm = RLM(signature("q -> out: list[File]"), limits=Limits(download_bytes=1000))
    tries = ["[w('big', 'x' * 1001)]", "[w(f'd/{n}', '') for n in range(5)] and ['d']", "[w('a', 'x' * 600), 'a']"]
    result, _ = call(rlm, *(f"{WRITE}SUBMIT({code})" for code in [*tries, "[w('small', 'x')]"]), q="")
    assert ["may still come out" in entry["output"] for entry in result.trajectory] == [True, True, True, False]


@pytest.mark.parametrize("start", ["", pytest.param("import dspy", marks=pytest.mark.slow)])
def test_a_plain_rlm_takes_files_and_has_tools_that_take_and_return_them(provider, data, secret, start):
    seen = []

    def shout(source: File, others: "list[File] | None" = None) -> File:
        seen.append(source.path)
        (loud := source.path.with_suffix(".loud")).write_text("".join(Path(f).read_text() for f in [source, *others]))
        return File(loud)

    rlm = dspy.RLM(signature("source: File -> text"), tools=[shout], interpreter_factory=DaytonaInterpreter.factory())
    steps = start + "\n0", f"shout({str(secret)!r}, [])", "SUBMIT(open(shout(source, others=[source])).read())"
    result, _ = call(rlm, *steps, source=File(data / "a.txt"))
    assert result.text == "alphaalpha" and "cannot be copied out" in result.trajectory[1]["output"]
    assert [path.name for path in seen] == ["a.txt"] and not seen[0].exists()


def test_text_is_no_file_under_a_plain_rlm_or_predict_or_in_a_saved_demo(provider, secret, tmp_path):
    fields = signature("q -> out: File")
    rlm = dspy.RLM(fields, max_iters=1, interpreter_factory=DaytonaInterpreter.factory())
    named = {"out": str(secret)}
    with pytest.raises(dspy.AdapterParseError, match="Text is never taken"):
        call(rlm, f"SUBMIT({str(secret)!r})", named, named, q="")
    with pytest.raises(dspy.AdapterParseError, match="Text is never taken"):
        call(dspy.Predict(fields), named, named, q="")
    with pytest.raises(pydantic.ValidationError):
        Bundle.model_validate_json(Bundle(title="", main=File(secret)).model_dump_json())
    predict = dspy.Predict(fields)
    predict.demos = [dspy.Example(q=dspy.History(messages=[{"in": File(secret)}]), out=[File(secret)])]
    predict.save(tmp_path / "saved.json")
    predict.load(tmp_path / "saved.json")
    assert predict.demos[0]["out"] == [str(secret)]


def test_a_file_is_a_value(secret):
    file = File(secret)
    assert {file, copy.deepcopy(file), pickle.loads(pickle.dumps(file))} == {File(str(secret))}
    assert Bundle(**Bundle(title="", main=file).model_dump()).main == file
    assert pydantic.TypeAdapter(list[File | int]).dump_python([file, 1], mode="json") == [str(secret), 1]


COLUMNS = {"n": [1, None], "day": [datetime.date(2020, 1, 2)] * 2, "cost": [decimal.Decimal("1.50")] * 2}
FRAMES = {
    "pandas": pd.DataFrame(COLUMNS),
    "polars": pl.DataFrame(COLUMNS | {"e": pl.Series(["a", "b"], dtype=pl.Enum(["b", "a"])), "l": [[{"x": "y"}], []]}),
    "arrow": pa.table(COLUMNS | {"d": pa.array(["a", "b"]).dictionary_encode()}),
}


@pytest.mark.slow
@pytest.mark.full_image
def test_frames_are_inputs_and_outputs(provider, tmp_path):
    class Echo(dspy.Signature):
        pandas: pd.DataFrame = dspy.InputField()
        polars: pl.DataFrame = dspy.InputField()
        arrow: pa.Table = dspy.InputField()
        first: pd.DataFrame = dspy.OutputField()
        second: list[pl.DataFrame] = dspy.OutputField()
        third: pa.Table | None = dspy.OutputField()

    RLM(Echo).save(tmp_path / "program", save_program=True)
    rlm = dspy.load(tmp_path / "program", allow_pickle=True)
    result, lm = call(rlm, "import dspy", "SUBMIT(polars, [], None)", "SUBMIT(pandas, [polars], arrow)", **FRAMES)
    assert "Pass the pandas.DataFrame itself" in lm.requests[2] and "2020-01-02" in lm.requests[0]
    assert result.first.equals(FRAMES["pandas"]) and result.third.equals(FRAMES["arrow"])
    assert result.second[0].equals(FRAMES["polars"]) and result.second[0].schema == FRAMES["polars"].schema
    plain = dspy.RLM("arrow -> rows: int", interpreter_factory=DaytonaInterpreter.factory())
    assert call(plain, "SUBMIT(arrow.num_rows)", arrow=FRAMES["arrow"])[0].rows == 2


@pytest.mark.parametrize("columns", [["n"], ["d"]])
def test_a_table_that_is_compressed_or_cut_is_refused(columns):
    table, stream = FRAMES["arrow"].select(columns), io.BytesIO()
    with pa.ipc.new_stream(stream, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    packed = pack(table, 2**20, 10)
    assert packed.unpack(10).equals(table)
    for data in stream.getvalue(), packed.leaves[0][:-20]:
        packed.leaves = [data]
        with pytest.raises(TransferError, match="malformed"):
            packed.unpack(10)


@pytest.mark.slow
@pytest.mark.full_image
def test_a_tool_needs_no_annotation_even_once_code_has_imported_dspy(provider, data):
    def both(frame):
        return {"file": File(data / "a.txt"), "frame": frame.head(1)}

    def picture() -> dspy.Image:
        return dspy.Image("data:image/png;base64,AAAA")

    events = []
    rlm = RLM("q -> a", tools=[both, picture], on_event=events.append)
    code = "got = both(q); SUBMIT(f\"{open(got['file']).read()} {got['frame'].shape} {type(picture()).__name__}\")"
    assert call(rlm, "import dspy", code, q=FRAMES["pandas"])[0].a == "alpha (1, 3) Image"
    assert [event.text for event in events if event.kind == "tool_call"] == ["both", "picture"]


def test_only_a_signature_with_a_frame_is_changed():
    assert signature("frames: list[Frame] -> a", Frame=pa.Table).model_config["arbitrary_types_allowed"]
    assert "arbitrary_types_allowed" not in signature("q -> a").model_config | dspy.Signature.model_config
    with pytest.raises(pydantic.PydanticSchemaGenerationError):
        signature("stream: Stream -> a", Stream=io.BytesIO)
