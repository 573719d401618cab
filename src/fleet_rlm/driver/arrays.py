"""numpy's and pandas' values as plain data, and back. No pickle is involved, so the host can read them safely."""

from __future__ import annotations

import datetime
import importlib
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def reduce_numpy(value: Any) -> tuple[str, Any] | None:
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.generic):
        # A count or a mean is wanted as the ordinary number.
        plain = value.item() if value.dtype.kind in "biufcSU" else value
        return (
            ("numpy", [*_array_parts(numpy.asarray(value)), True]) if isinstance(plain, numpy.generic) else ("", plain)
        )
    if isinstance(value, numpy.ndarray) and not (
        hasattr(value, "mask") or (value.dtype.names and value.dtype.hasobject)
    ):
        return "numpy", [*_array_parts(numpy.asarray(value)), False]
    return None


def _array_parts(array: Any) -> list[Any]:
    numpy = sys.modules["numpy"]
    if array.dtype.hasobject or array.dtype.kind == "T":
        return [array.dtype.kind, array.shape, array.ravel().tolist()]
    data = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data if array.nbytes else b""
    return [numpy.lib.format.dtype_to_descr(array.dtype), array.shape, data]


def revive_numpy(description: Any, shape: Any, data: Any, is_scalar: bool) -> Any:
    numpy = importlib.import_module("numpy")
    if description in ("O", "T"):
        array = numpy.fromiter(data, object, len(data)).astype(description)
    else:
        array = numpy.frombuffer(data, numpy.lib.format.descr_to_dtype(description)).copy()
    return array.reshape(shape)[()] if is_scalar else array.reshape(shape)


def reduce_pandas(value: Any) -> tuple[str, Any] | None:
    parts = _pandas_parts(sys.modules["pandas"], value)
    return ("pandas", parts) if parts else None


def _pandas_parts(pandas: Any, value: Any) -> list[Any] | None:
    if value is pandas.NA or value is pandas.NaT:
        return ["NA" if value is pandas.NA else "NaT"]
    if isinstance(value, pandas.Timestamp | pandas.Timedelta | pandas.Period | pandas.Interval):
        return ["scalar", pandas.array([value])]
    if isinstance(value, pandas.DataFrame):
        return ["frame", value.columns, value.index, [_values(column) for _, column in value.items()]]
    if isinstance(value, pandas.Series):
        return ["series", value.name, value.index, _values(value)]
    if isinstance(value, pandas.RangeIndex):
        return ["range", value.name, value.start, value.stop, value.step]
    if isinstance(value, pandas.MultiIndex):
        return ["levels", list(value.levels), list(value.codes), list(value.names)]
    if isinstance(value, pandas.Index):
        is_regular = isinstance(value, pandas.DatetimeIndex | pandas.TimedeltaIndex)
        return ["index", value.name, _values(value), value.freqstr if is_regular else None]
    if isinstance(value, pandas.Categorical):
        return ["categorical", value.codes, value.categories, value.ordered]
    if isinstance(value, pandas.arrays.IntervalArray):
        return ["intervals", value.left, value.right, value.closed]
    if isinstance(value, pandas.arrays.PeriodArray):
        return ["periods", value.asi8, str(value.dtype)]
    if isinstance(value, pandas.arrays.DatetimeArray) and value.tz:
        zone = getattr(value.tz, "key", None) or getattr(value.tz, "zone", None) or value.tz.utcoffset(None)
        return ["times", value.tz_convert(None).to_numpy(), zone]
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        if isinstance(value.dtype, sys.modules["numpy"].dtype):
            return ["array", value.to_numpy(), str(value.dtype)]
        return ["array", value.to_numpy(dtype=object, na_value=None), str(value.dtype)]
    return None


def _values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, sys.modules["numpy"].dtype) else column.array


def revive_pandas(kind: str, *parts: Any) -> Any:
    pandas = importlib.import_module("pandas")
    whole: Any = [kind, *parts]
    match whole:
        case ["NA" | "NaT"]:
            return pandas.NA if kind == "NA" else pandas.NaT
        case "scalar", array:
            return array[0]
        case "frame", columns, index, arrays:
            series = {
                number: _series(pandas, None, pandas.RangeIndex(len(index)), a) for number, a in enumerate(arrays)
            }
            frame = pandas.DataFrame(series, index=pandas.RangeIndex(len(index)))
            frame.columns, frame.index = columns, index
            return frame
        case "series", name, index, array:
            return _series(pandas, name, index, array)
        case "range", name, start, stop, step:
            return pandas.RangeIndex(start, stop, step, name=name)
        case "levels", levels, codes, names:
            return pandas.MultiIndex(levels=levels, codes=codes, names=names)
        case "index", name, array, frequency:
            index = pandas.Index(array, name=name, dtype=array.dtype, tupleize_cols=False)
            if frequency:
                try:
                    index.freq = frequency
                except ValueError:  # One with holidays cannot be rebuilt from its name. The times are all there.
                    return index
            return index
        case "categorical", codes, categories, ordered:
            return pandas.Categorical.from_codes(codes, categories, ordered)
        case "intervals", left, right, closed:
            return pandas.arrays.IntervalArray.from_arrays(left, right, closed)
        case "periods", ordinals, str(dtype):
            return pandas.arrays.PeriodArray(ordinals, dtype=pandas.api.types.pandas_dtype(_safe(dtype)))
        case "times", utc, zone:
            return pandas.DatetimeIndex(utc).tz_localize("UTC").tz_convert(_zone(zone)).array
        case "array", values, str(dtype):
            return pandas.array(values, dtype=_safe(dtype))
    raise ValueError(kind)


def _series(pandas: Any, name: Any, index: Any, array: Any) -> Any:
    if len(array) != len(index):  # pandas would repeat one value to fill an index of any length.
        raise ValueError("lengths differ")
    return pandas.Series(array, index=index, name=name, dtype=array.dtype, copy=False)


def _safe(dtype: str) -> str:
    if "dateutil" in dtype:  # That names a file to read a time zone from.
        raise ValueError(dtype)
    return dtype


def _zone(zone: Any) -> datetime.tzinfo:
    import zoneinfo

    if zone is None or zone == "UTC":
        return datetime.timezone.utc
    return datetime.timezone(zone) if isinstance(zone, datetime.timedelta) else zoneinfo.ZoneInfo(zone)
