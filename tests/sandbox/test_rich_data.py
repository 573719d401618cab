import datetime
import decimal
import io

import numpy as np
import pandas as pd
import pytest

from fleet_rlm import CellResult, DaytonaInterpreter, Limits
from fleet_rlm.driver.values import Packed, TransferError, pack

TIMES = pd.date_range("2026-03-28", periods=3, tz="Europe/Paris")
FRAME = pd.DataFrame(
    {
        "int": np.array([1, 2, 3], "int8"),
        "float": [0.5, np.nan, np.inf],
        "nullable": pd.array([1, None, 2**62 + 1], "Int64"),
        "flag": pd.array([True, None, False], "boolean"),
        "text": ["é", None, ""],
        "string": pd.array(["a", None, "c"], "string"),
        "objects": [decimal.Decimal("1.5"), datetime.date(2026, 1, 1), (1, None)],
        "strings as objects": pd.Series(["a", "b", None], dtype=object),
        "category": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
        "bins": pd.cut([1, 5, 9], 2),
        "zoned": TIMES,
        "naive": pd.to_datetime(["2026-01-01 00:00:00.000000001", None, "2026-01-02 00:00:00.000000000"]),
        "delta": pd.to_timedelta([1, None, 3], "s"),
        "period": pd.period_range("2026-01", periods=3, freq="M"),
    }
)


def round_trip(value):
    return Packed.from_file(io.BytesIO(b"".join(pack(value, 2**30, 50).to_chunks())), 2**30).unpack(50)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=">i4").reshape(2, 3, 4).T[::2],
        np.array(1.5, "float16"),
        np.zeros((0, 3)),
        np.array(["é", "abc"]),
        np.array(["é", "abc"], "T"),
        np.array([[1, "a"], [None, (2,)]], object),
        np.array(["2026-01-01", "NaT"], "datetime64[ns]"),
        np.array([(1, (2.0, 3.0))], [("a", "u1"), ("b", "f8", (2,))]),
    ],
    ids=lambda array: str(array.dtype),
)
def test_arrays_keep_their_type_and_shape_and_can_be_changed(array):
    copy = round_trip(array)
    np.testing.assert_array_equal(copy, array, strict=True)
    assert copy.flags.writeable


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.iloc[:0],
        FRAME[[]],
        FRAME.set_index(["category", "zoned"]),
        FRAME.set_index(TIMES),
        FRAME[["int", "int"]].set_axis([7, 7, 7]),
        FRAME.groupby("text")[["int", "float"]].agg(["min", "max"]),
    ],
)
def test_frames_keep_their_types_and_indexes(frame):
    pd.testing.assert_frame_equal(round_trip(frame), frame, check_index_type=True, check_column_type=True)


def test_series_and_scalars():
    pd.testing.assert_series_equal(round_trip(FRAME["bins"].value_counts()), FRAME["bins"].value_counts())
    scalars = [TIMES[0], pd.Timestamp(1), pd.Timedelta(1), pd.Period("2026"), np.datetime64(1, "ns"), pd.NA, pd.NaT]
    assert list(map(repr, round_trip(scalars))) == list(map(repr, scalars))
    assert repr(round_trip([np.int64(1), np.float32(0.5), np.True_, np.str_("a")])) == "[1, 0.5, True, 'a']"


def test_a_masked_array_is_refused_rather_than_unmasked():
    with pytest.raises(TransferError, match="MaskedArray"):
        round_trip(np.ma.array([1], mask=[True]))


@pytest.mark.parametrize(
    "line",
    [
        '{"$":"numpy","v":["|O8",[1],{"$":"leaf","v":0},false]}\t[["AQEBAQEBAQE="]]',
        '{"$":"numpy","v":["<f8",[99999999999],{"$":"leaf","v":0},false]}\t[["AQEBAQEBAQE="]]',
        '{"$":"pandas","v":["series",null,{"$":"pandas","v":["range",null,0,99999999999,1]},[1]]}',
        '{"$":"pandas","v":["times",[],"../../etc/passwd"]}',
    ],
)
def test_a_sandbox_cannot_forge_pointers_or_ask_for_more_memory_than_it_sent(line):
    with pytest.raises(TransferError):
        Packed.from_line(line).unpack(50)


def test_they_go_in_pristine_follow_the_host_and_come_out(interp):
    variables = {"frame": FRAME, "array": np.zeros(100_000)}
    interp.execute("array += 1; del frame['int']", variables)
    variables["array"][0] = 5
    result = interp.execute("SUBMIT(frame=frame, total=array.sum())", variables)
    pd.testing.assert_frame_equal(result.frame, FRAME)
    assert result.total == 5


def test_run_cell_returns_each_cells_own_figures_and_artifacts(interp):
    first = interp.run_cell("""
import matplotlib.pyplot as plt
plt.plot([1, 2]); plt.figure(); plt.show()
open(ARTIFACTS_PATH + "/a.csv", "w").write("1")
1 / 0
""")
    second = interp.run_cell("run(f'cd {ARTIFACTS_PATH}; mkdir sub; echo 2 > sub/b'); print('<script>'); plt.Figure()")
    assert [png[:4] for png in first.figures] == [b"\x89PNG"] * 2 and len(second.figures) == 1
    assert (first.artifacts, second.artifacts) == ({"a.csv": b"1"}, {"sub/b": b"2\n"})
    page = second._repr_html_()
    assert "&lt;script&gt;" in page and page.count("data:image/png;base64,iVBOR") == 1 and "sub/b" in page
    assert CellResult.from_json(second.to_json()) == second


def test_an_artifact_past_the_limit_is_named():
    with DaytonaInterpreter(limits=Limits(artifact_bytes=5)) as interp:
        result = interp.run_cell("for n in (3, 9): open(f'{ARTIFACTS_PATH}/{n}', 'w').write('x' * n)")
    assert result.artifacts == {"3": b"xxx"} and "artifact 9 is not in the result" in result.stderr
