"""Convert columns to float64: numbers of any dtype, and times as seconds."""

import re
from typing import TypeAlias

import numpy as np
import pandas as pd

from jaxsmooth.formula.operators import NAME

_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_DATETIME_TYPES = ("datetime", "datetime64", "date")
_TIMEDELTA_TYPES = ("timedelta", "timedelta64")
_NUMBER_PATTERN = re.compile(
    r"[\s'\"(<>=$€£₺]*[-+−–]?[\s$€£₺]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[-\s%)$€£₺'\"]*"
)
_MAX_LEVELS_WITH_UNITS = 20
_DATE_PATTERN = re.compile(r"\s*\d{1,4}([-/.])\d{1,2}\1\d{1,4}([T\s].*)?")

# An empty index with a time column's dtype, or None for a numeric column.
TimeDtype: TypeAlias = pd.DatetimeIndex | pd.TimedeltaIndex | None


def is_numeric_or_time(values: pd.Series) -> bool:
    """Whether a column holds numbers or times, rather than labels."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return False
    if values.dtype.kind in "fiubcMm" or isinstance(values.dtype, pd.PeriodDtype):
        return True
    return pd.api.types.infer_dtype(values) in (
        *_NUMERIC_TYPES,
        *_DATETIME_TYPES,
        *_TIMEDELTA_TYPES,
    )


def as_numbers(name: str, values: pd.Series) -> tuple[np.ndarray, TimeDtype]:
    """Convert a complete column to float64, with times in seconds (datetimes since 1970 UTC)."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Series(values.cat.categories.take(values.cat.codes), copy=False)
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.start_time
    kind = values.dtype.kind
    if kind == "c":
        raise ValueError(f"Column {name!r} holds complex numbers; use their real part or modulus")
    inferred = None if kind in "fiubMm" else pd.api.types.infer_dtype(values)
    if kind in "fiub" or inferred in _NUMERIC_TYPES:
        return np.ascontiguousarray(values.to_numpy(np.float64)), None
    if kind == "m" or inferred in _TIMEDELTA_TYPES:
        times = pd.TimedeltaIndex(values)
    elif kind == "M" or inferred in _DATETIME_TYPES:
        # Datetime objects may differ in UTC offset, as across a daylight saving transition.
        has_zones = kind != "M" and all(getattr(value, "tzinfo", None) for value in values)
        times = pd.DatetimeIndex(pd.to_datetime(values, utc=True) if has_zones else values)
    else:
        raise _build_text_error(name, pd.Index(values.unique()), may_be_factor=False)
    ticks_per_second = _get_ticks_per_second(times)
    # Integer division first, so that the result does not depend on the unit.
    seconds, remainder = np.divmod(times.asi8, ticks_per_second)
    return seconds + remainder / ticks_per_second, times[:0].copy(deep=True).rename(None)


def as_times(seconds: np.ndarray, time_dtype: TimeDtype) -> np.ndarray | pd.Index:
    """The inverse of `as_numbers`, to the microsecond."""
    if time_dtype is None:
        return seconds
    durations = np.round(seconds * 1e6).astype("timedelta64[us]")
    if isinstance(time_dtype, pd.TimedeltaIndex):
        return durations
    instants = np.datetime64(0, "us") + durations
    if time_dtype.tz is None:
        return instants
    return pd.DatetimeIndex(instants, tz="UTC").tz_convert(time_dtype.tz)


def describe_time_dtype(time_dtype: TimeDtype) -> str:
    """Describe the dtype. Two columns are comparable if and only if their descriptions match."""
    if time_dtype is None:
        return "numbers"
    if isinstance(time_dtype, pd.TimedeltaIndex):
        return "timedeltas"
    return (
        "datetimes without a time zone" if time_dtype.tz is None else "datetimes with a time zone"
    )


def check_labels(name: str, levels: pd.Index) -> None:
    """Raise ValueError if at least half of the text `levels` look like numbers or dates."""
    sample = [str(level) for level in levels[:: 1 + len(levels) // 1000]]
    # A few levels such as "10 mg" are doses; many are measurements with their unit.
    is_number = (
        _NUMBER_PATTERN.match if len(levels) > _MAX_LEVELS_WITH_UNITS else _NUMBER_PATTERN.fullmatch
    )
    match_count = sum(bool(is_number(text) or _DATE_PATTERN.fullmatch(text)) for text in sample)
    if 2 * match_count >= len(sample):
        raise _build_text_error(name, levels, may_be_factor=True)


def _get_ticks_per_second(times: pd.Index) -> int:
    return int(np.timedelta64(1, "s") / np.timedelta64(1, times.unit))


def _build_text_error(name: str, distinct: pd.Index, *, may_be_factor: bool) -> ValueError:
    unparsed = distinct[pd.isna(pd.to_numeric(distinct.astype(str), errors="coerce"))]
    example = [*unparsed[:1].tolist(), *distinct[:1].tolist()][0]
    if _DATE_PATTERN.fullmatch(str(example)):
        remedy = "Convert dates with pandas.to_datetime"
    elif _NUMBER_PATTERN.fullmatch(str(example)) and "," in str(example):
        remedy = "Read the file with decimal=',' (or thousands=',') in pandas.read_csv"
    elif unparsed.empty:
        remedy = (
            "Convert it with pandas.to_numeric; if the file has a row of units below its header, "
            "use pandas.read_csv(..., skiprows=[1])"
        )
    else:
        remedy = (
            "Convert it with pandas.to_numeric, or list the missing-value markers in "
            "pandas.read_csv(..., na_values=[...])"
        )
    reference = name if re.fullmatch(NAME, name) else f"`{name}`"
    offers_factor = may_be_factor or len(distinct) <= _MAX_LEVELS_WITH_UNITS
    factor = f". If it is a factor, write C({reference})" if offers_factor else ""
    return ValueError(
        f"Column {name!r} holds text, such as {example!r}, rather than numbers. {remedy}{factor}"
    )
