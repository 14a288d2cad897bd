"""Convert Python, NumPy and pandas values to and from JSON plus a list of plain arrays.

JSON scalars are stored unchanged. Everything else is a list, `[tag, *parts]`, and only the
tags in `_DECODERS` can be read: a file cannot name a class or a function.
"""

import datetime
import decimal
import math
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

_MASKED_ARRAY_TYPES = pd.arrays.IntegerArray | pd.arrays.FloatingArray | pd.arrays.BooleanArray


class Packer:
    """Encodes values. `dump_object` returns the kind and state of any other object, or raises."""

    def __init__(self, dump_object: Callable[[Any], tuple[str, Any]]) -> None:
        self.dump_object = dump_object
        self.arrays: list[np.ndarray] = []

    def pack(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
            self.arrays.append(np.asarray(value))
            return ["array", len(self.arrays) - 1]
        tag, *parts = (
            _encode_container(value)
            or _encode_extension_array(value)
            or _encode_scalar(value)
            or ("saved", *self.dump_object(value))
        )
        return [tag, *map(self.pack, parts)]


class Unpacker:
    """Decodes values. `read_array` takes an array's index; `load_object` inverts `dump_object`."""

    def __init__(
        self, read_array: Callable[[int], np.ndarray], load_object: Callable[[str, Any], Any]
    ) -> None:
        self.decoders: dict[str, Callable[..., Any]] = {
            **_DECODERS,
            "array": read_array,
            "saved": load_object,
        }

    def unpack(self, packed: Any) -> Any:
        if not isinstance(packed, list):
            return packed
        return self.decoders[packed[0]](*map(self.unpack, packed[1:]))


def _encode_container(value: Any) -> tuple[Any, ...] | None:
    match value:
        case list():
            return "list", *value
        case tuple():
            return "tuple", *value
        case dict():
            return "dict", *value.items()
        case slice():
            return "slice", value.start, value.stop, value.step
        case np.ndarray():
            return "objects", value.shape, *value.ravel()
        case pd.DataFrame():
            return "frame", value.index, value.columns, *(_get_values(v) for _, v in value.items())
        case pd.Series():
            return "series", _get_values(value), value.index, value.name
        case pd.RangeIndex():
            return "range", value.start, value.stop, value.step, value.name
        case pd.MultiIndex():
            return "multi", list(value.levels), list(value.codes), list(value.names)
        case pd.DatetimeIndex() | pd.TimedeltaIndex() if _has_standard_frequency(value):
            return "regular", type(value)(value, freq=None), value.freqstr
        case pd.Index():
            return "index", _get_values(value), value.name
    return None


def _encode_extension_array(value: Any) -> tuple[Any, ...] | None:
    if not isinstance(value, pd.api.extensions.ExtensionArray):
        return None
    dtype = value.dtype
    if isinstance(value, _MASKED_ARRAY_TYPES):
        return "masked", value.to_numpy(dtype.numpy_dtype, na_value=0), value.isna()
    match dtype:
        case pd.CategoricalDtype():
            return "categorical", value.codes, value.categories, bool(value.ordered)
        case pd.StringDtype():
            codes, distinct = value.factorize()
            return "strings", codes, distinct.tolist(), dtype.na_value, dtype.storage == "python"
        case pd.DatetimeTZDtype():
            return "zoned", value.tz_convert(None).to_numpy(), value.tz
        case pd.PeriodDtype():
            return "periods", value.asi8, value.freqstr
        case pd.IntervalDtype():
            return "intervals", value.left, value.right, value.closed
        case pd.SparseDtype():
            return "sparse", value.to_dense(), value.fill_value
        case pd.ArrowDtype():
            return "arrow", _encode_arrow(value)
    return None


def _encode_scalar(value: Any) -> tuple[Any, ...] | None:
    if value is pd.NA or value is pd.NaT:
        return (str(value),)
    match value:
        case np.datetime64() | np.timedelta64():
            return "time64", value.dtype.str, int(value.view(np.int64))
        case np.bool_() | np.integer() | np.floating():
            return "number", value.dtype.str, value.item()
        case float():
            return "float", repr(value)
        case str():
            return "str", str.__str__(value)
        case bytes():
            return "bytes", value.hex()
        case decimal.Decimal():
            return "decimal", str(value)
        case uuid.UUID():
            return "uuid", str(value)
        case pd.Timestamp():
            return "timestamp", value.to_datetime64(), value.tz
        case pd.Timedelta():
            return "duration", value.to_timedelta64()
        case pd.Period():
            return "period", value.ordinal, value.freqstr
        case pd.Interval():
            return "interval", value.left, value.right, value.closed
        case datetime.datetime():
            return "datetime", value.isoformat()
        case datetime.date():
            return "date", value.isoformat()
        case datetime.time():
            return "time", value.isoformat()
        case datetime.timedelta():
            return "timedelta", value.days, value.seconds, value.microseconds
        case datetime.tzinfo():
            # zoneinfo and pytz name their zones. An unnamed one keeps its instants, in UTC.
            name = getattr(value, "key", None) or getattr(value, "zone", None)
            offset = value.utcoffset(None) or datetime.timedelta(0)
            return ("zone", name) if name else ("offset", offset)
    return None


def _get_values(container: pd.Series | pd.Index) -> Any:
    return container.to_numpy() if isinstance(container.dtype, np.dtype) else container.array


def _has_standard_frequency(index: pd.Index) -> bool:
    """A custom calendar or a `DateOffset` cannot be rebuilt from its name."""
    name = index.freqstr
    return bool(name) and name[0] != "<" and pd.tseries.frequencies.to_offset(name) == index.freq


def _encode_arrow(values: pd.arrays.ArrowExtensionArray) -> np.ndarray:
    import pyarrow as pa

    table, sink = pa.table({"values": pa.array(values)}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _decode_arrow(content: np.ndarray) -> pd.arrays.ArrowExtensionArray:
    import pyarrow as pa

    table = pa.ipc.open_stream(content.tobytes()).read_all()
    table.validate(full=True)
    return pd.arrays.ArrowExtensionArray(table["values"])


def _decode_masked(values: np.ndarray, mask: np.ndarray) -> pd.api.extensions.ExtensionArray:
    kinds = {"f": pd.arrays.FloatingArray, "b": pd.arrays.BooleanArray}
    return kinds.get(values.dtype.kind, pd.arrays.IntegerArray)(values, mask)


def _decode_frame(index: pd.Index, columns: pd.Index, *values: Any) -> pd.DataFrame:
    series = {i: pd.Series(v, dtype=v.dtype, copy=False) for i, v in enumerate(values)}
    frame = pd.DataFrame(series, index=pd.RangeIndex(len(index)), copy=False)
    return frame.set_axis(index).set_axis(columns, axis=1)


def _decode_timestamp(instant: np.datetime64, zone: datetime.tzinfo | None) -> pd.Timestamp:
    return pd.Timestamp(instant, tz="UTC").tz_convert(zone)


def _decode_zone(name: str) -> datetime.tzinfo:
    """The zone in pandas' default class, pytz before 3.0. `ZoneInfo` rejects paths as names."""
    return pd.DatetimeTZDtype(tz=zoneinfo.ZoneInfo(name).key).tz


def _decode_strings(
    codes: np.ndarray, distinct: list[str], na_value: object, in_python: bool
) -> Any:
    # Arrow's storage is left to pandas' default, so that the file also loads without pyarrow.
    storage = "python" if in_python else None
    if na_value is pd.NA:
        dtype = pd.StringDtype(storage)
    elif pd.__version__.startswith("2.2."):  # it stores text with NaN as objects
        return np.array([*distinct, np.nan], object)[codes]
    else:
        dtype = pd.StringDtype(storage, na_value)
    return pd.array(distinct, dtype).take(codes, allow_fill=True)


_DECODERS: dict[str, Callable[..., Any]] = {
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "dict": lambda *items: dict(items),
    "slice": slice,
    "objects": lambda shape, *items: np.fromiter(items, object, len(items)).reshape(shape),
    "frame": _decode_frame,
    "series": lambda values, index, name: pd.Series(values, index, values.dtype, name, copy=False),
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "multi": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "regular": lambda index, frequency: type(index)(index, freq=frequency),
    "index": lambda values, name: pd.Index(values, values.dtype, name=name, tupleize_cols=False),
    "masked": _decode_masked,
    "categorical": pd.Categorical.from_codes,
    "strings": _decode_strings,
    "zoned": lambda instants, zone: pd.DatetimeIndex(instants, tz="UTC").tz_convert(zone).array,
    "periods": lambda ordinals, freq: pd.PeriodIndex.from_ordinals(ordinals, freq=freq).array,
    "intervals": pd.arrays.IntervalArray.from_arrays,
    "sparse": lambda values, fill: pd.arrays.SparseArray(values, fill_value=fill),
    "arrow": _decode_arrow,
    "<NA>": lambda: pd.NA,
    "NaT": lambda: pd.NaT,
    "time64": lambda dtype, ticks: np.int64(ticks).view(dtype),
    "number": lambda dtype, value: np.dtype(dtype).type(value),
    "float": float,
    "str": str,
    "bytes": bytes.fromhex,
    "decimal": decimal.Decimal,
    "uuid": uuid.UUID,
    "timestamp": _decode_timestamp,
    "duration": pd.Timedelta,
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "interval": pd.Interval,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "zone": _decode_zone,
    "offset": datetime.timezone,
}
