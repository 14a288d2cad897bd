"""Reading users' columns: dtypes, names, indexes, times and misparsed CSV files."""

import datetime
import decimal
import io
import re

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from jaxsmooth.data.encoder import Encoder

pytestmark = pytest.mark.filterwarnings("error")
X = [3, 1, 0, 2]
Y = [1.0, 2.0, 4.0, 8.0]
TIMES = pd.to_datetime(["2021-03-27", "2021-03-28", "2021-03-29", "2021-04-01"])
SECONDS = 1616803200 + 86400 * np.array([0, 1, 2, 5])


def raises_message(message):
    return pytest.raises(ValueError, match=re.escape(message))


def encode_smooth_input(values):
    return Encoder.from_data("y ~ s(x)", {"y": Y, "x": values})[1].smooths[0].x[0]


@pytest.mark.parametrize(
    "dtype",
    [
        "int8",
        "uint64",
        "float16",
        "float32",
        "Int64",
        "Float32",
        "double[pyarrow]",
        "O",
        "category",
    ],
)
def test_numeric_dtypes_become_float64(dtype):
    values = pd.Series(X).astype(dtype)
    _, frame = Encoder.from_data("y ~ s(x) + I(x * 100)", pd.DataFrame({"y": values, "x": values}))
    for array in (frame.y, frame.smooths[0].x[0], frame.fixed[:, 1] / 100):
        assert array.dtype == np.float64
        assert_array_equal(array, X)


@pytest.mark.parametrize("dtype", [bool, "boolean", "bool[pyarrow]", object])
def test_booleans_are_zero_and_one(dtype):
    flags = pd.Series([True, False, False, True], dtype=dtype)
    encoder, frame = Encoder.from_data("y ~ x + (1 | x)", {"y": Y, "x": flags})
    assert encoder.fixed_names == ["Intercept", "x"]
    assert_array_equal(frame.fixed[:, 1], [1, 0, 0, 1])
    assert_array_equal(encoder.encode({"x": [1, 0]}).randoms[0].codes, [1, 0])


@pytest.mark.parametrize(
    "dtype",
    [object, "str", "string[python]", "string[pyarrow]", pd.ArrowDtype(pa.string())]
    + [pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))],
    ids=str,
)
def test_text_dtypes_are_factors(dtype):
    labels = pd.Series(["b", "__a", None, "b"], dtype=dtype)
    with pytest.warns(UserWarning, match="1 in 'g'"):
        encoder, frame = Encoder.from_data("y ~ 0 + g + I(g == 'b')", {"y": Y, "g": labels})
    assert encoder.fixed_names[:2] == ["g[__a]", "g[b]"]
    assert_array_equal(frame.fixed, [[0, 1, 1], [1, 0, 0], [0, 1, 1]])
    assert_array_equal(encoder.encode({"g": ["b"]}).fixed, [[0, 1, 1]])


def test_array_like_columns_are_accepted():
    decimals = [decimal.Decimal(x) for x in X]
    for values in (
        tuple(X),
        jnp.array(X),
        np.array(X)[:, None],
        pa.array(X),
        pd.Index(X),
        decimals,
    ):
        assert_array_equal(encode_smooth_input(values), X)
    encoder, _ = Encoder.from_data("y ~ x + z", {"y": Y, "x": X, "z": X})
    assert_array_equal(encoder.encode({"x": 5, "z": [6, 7]}).fixed, [[1, 5, 6], [1, 5, 7]])
    assert_array_equal(encoder.encode({"x": np.array(5), "z": 6}).fixed, [[1, 5, 6]])
    with pytest.raises(TypeError, match="DataFrame or a dict"):
        encoder.encode(np.ones(3))


@pytest.mark.parametrize(
    "values",
    [
        np.ma.array(X, mask=[0, 1, 0, 0]),
        [3, None, 0, 2],
        [3, pd.NA, 0, 2],
        pd.arrays.ArrowExtensionArray(pa.array([3, np.nan, 0, 2])),
        pd.array([3, None, 0, 2], "int64[pyarrow]"),
        pd.Categorical([3, None, 0, 2]),
        pd.to_timedelta([3, None, 0, 2], unit="s"),
    ],
)
def test_missing_value_markers_are_dropped(values):
    with pytest.warns(UserWarning, match="Dropped 1 of 4"):
        assert_array_equal(encode_smooth_input(values), [3, 0, 2])


@pytest.mark.parametrize(
    "values",
    [
        *(TIMES.as_unit(unit) for unit in ("s", "ms", "us", "ns")),
        TIMES.to_numpy().astype("datetime64[D]"),
        TIMES.tz_localize("UTC").tz_convert("Europe/Istanbul"),
        TIMES.to_period("D"),
        list(TIMES.date),
        pd.Series(TIMES).astype("timestamp[ms][pyarrow]"),
        pd.Series(TIMES.date, dtype="date32[pyarrow]"),
        [
            datetime.datetime.fromtimestamp(t, datetime.timezone(datetime.timedelta(hours=i)))
            for i, t in enumerate(SECONDS.tolist())
        ],
        pd.to_timedelta(SECONDS, unit="s").as_unit("ms"),
        pd.Series(pd.to_timedelta(SECONDS, unit="s")).astype("duration[ms][pyarrow]"),
    ],
)
def test_times_are_seconds(values):
    assert_array_equal(encode_smooth_input(values), SECONDS)


def test_prediction_converts_time_zones_and_units():
    local = TIMES.tz_localize("UTC").tz_convert("Europe/Berlin")
    encoder, frame = Encoder.from_data("y ~ t + (1 | t)", {"y": Y, "t": local.as_unit("ns")})
    new = encoder.encode({"t": local.tz_convert("Asia/Tokyo").as_unit("s")})
    assert_array_equal(new.fixed, frame.fixed)
    assert_array_equal(new.randoms[0].codes, range(4))
    for mismatched in (TIMES, SECONDS, TIMES - TIMES[0]):
        with raises_message("but the model was fitted to datetimes with a time zone"):
            encoder.encode({"t": mismatched}, random=False)


@pytest.mark.parametrize("values", [TIMES, TIMES.tz_localize("Asia/Tokyo"), TIMES - TIMES[1], X])
def test_restore_dtype_inverts_conversion(values):
    encoder, frame = Encoder.from_data("y ~ s(x)", {"y": Y, "x": values})
    assert list(pd.Index(encoder.restore_dtype("x", frame.smooths[0].x[0]))) == list(values)


@pytest.mark.parametrize("formula", ["x ~ y", "y ~ s(x)", "y ~ x", "y ~ log(x)", "y ~ s(y2, by=x)"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,5", "2,5", "3", "4"], "'1,5', rather than numbers. Read the file with decimal=','"),
        ([" 2.0", " 3.0", " 4.0", " 5.0"], "' 2.0'"),
        (["1", "n/a", "3", "4"], "'n/a'"),
        ([1.0, 2.0, "?", 4.0], "'?'"),
        (["5%", "6%", "7%", "8%"], "'5%'"),
        (list(TIMES.astype(str)), "'2021-03-27', rather than numbers. Convert dates"),
    ],
)
def test_numbers_stored_as_text_raise(formula, values, message):
    data = {"y": Y, "y2": Y, "x": values}
    with raises_message(f"Column 'x' holds text, such as {message}"):
        Encoder.from_data(formula, data)
    assert len(Encoder.from_data("y ~ C(x) + (1 | x)", data)[0].fixed_names) == 4


def test_values_with_units_are_a_factor_only_when_few():
    data = pd.DataFrame({"y": 1.0, "x": [f"{i} mg" for i in range(50)]})
    assert Encoder.from_data("y ~ x", data[:3])[0].fixed_names[1:] == ["x[T.1 mg]", "x[T.2 mg]"]
    with raises_message("write C(x)"):
        Encoder.from_data("y ~ x", data)


def test_text_in_numeric_column_raises_at_prediction():
    encoder, _ = Encoder.from_data("y ~ x", {"y": Y, "x": X})
    with raises_message("Column 'x' holds text, such as '1,5'"):
        encoder.encode({"x": ["1,5"]})


@pytest.mark.parametrize(
    ("formula", "overrides", "weights", "message"),
    [
        ("y ~ s(x)", {"x": [1, 2, np.inf, np.inf]}, None, "'x' is infinite (inf) in row 2"),
        ("y ~ x", {"y": [1, -np.inf, 1, 1]}, None, "'y' is infinite (-inf) in row 1"),
        ("y ~ x", {"x": pd.Series([1, np.inf, 1, 1], list("abcd"))}, [0, 1, 1, 1], "1 (index 'b')"),
        ("y ~ log(x)", {}, None, "log(x) is infinite (-inf) in row 2"),
        ("y ~ poly(sqrt(x - 2), 2)", {}, None, "sqrt(x - 2) is undefined (NaN) in row 1"),
        ("y ~ poly(x, 4)", {}, None, "needs at least 5 distinct"),
        ("y ~ s(poly(x, 2))", {}, None, "several columns"),
        ("y ~ x", {}, [1, 1, 1, np.inf], "'(weights)' is infinite (inf) in row 3"),
        ("y ~ x", {"w": [1, 0, -2, -3]}, "w", "'w' is -2.0 in row 2"),
        ("y ~ x", {}, [0, 0, 0, 0], "are zero"),
        ("y ~ x", {}, [1, 1], "'(weights)' has 2 values, but the data has 4"),
        ("y ~ x", {"x": [1, 2, 3]}, None, "'x' has 3 values, but the data has 4"),
        ("y ~ x", {"x": np.ones((4, 2))}, None, "'x' must be a vector"),
        ("y ~ x", {"x": [], "y": []}, None, "no rows"),
        ("y ~ x", {"x": [None] * 4}, None, "every row has a missing value (4 in 'x')"),
        ("y ~ x", {"x": [1j] * 4}, None, "complex"),
        ("y ~ Intercept", {"Intercept": X}, None, "would be named 'Intercept'"),
        ("y ~ s(tmes)", {"times": X}, None, "no column 'tmes'. Did you mean 'times'?"),
        ("y ~ my_col", {"my col": X}, None, "Did you mean `my col`?"),
        ("y ~ x", {"weight": X}, "wieght", "Did you mean 'weight'?"),
        ("y ~ I(x * SECONDS)", {}, None, "no column 'SECONDS'"),
    ],
)
def test_invalid_data_error_names_column_and_row(formula, overrides, weights, message):
    with raises_message(message):
        Encoder.from_data(formula, {"y": Y, "x": X, **overrides}, weights)


def test_unusual_column_names_do_not_collide():
    names = ["my col", "my_col", "my.col", "İşçi", "class", "s", "k", "C", "log", "True", 0]
    data = pd.DataFrame(np.arange(1.0, 45).reshape(4, 11), columns=names).assign(y=Y)
    _, frame = Encoder.from_data("y ~ 0 + " + "+".join(f"log(`{name}`)" for name in names), data)
    assert_array_equal(frame.fixed, np.log(data[names]))
    assert_array_equal(Encoder.from_data("y ~ 0 + .", data)[1].fixed, data[names])


def test_duplicate_column_names_raise_only_if_used():
    data = pd.DataFrame(np.eye(4), columns=["y", "x", "z", "z"])
    assert Encoder.from_data("y ~ x", data)[1].n == 4
    with raises_message("2 columns named 'z'"):
        Encoder.from_data("y ~ z", data)


def test_series_are_matched_by_label():
    data = pd.DataFrame({"y": Y, "x": X}, list("abcd"))
    reversed_data = data[::-1]
    _, frame = Encoder.from_data("y ~ x", {"y": data.y, "x": reversed_data.x}, reversed_data.y)
    assert frame.index.equals(data.index)
    assert_array_equal(frame.fixed[:, 1], X)
    assert_array_equal(frame.weights, Y)
    with raises_message("index does not match"):
        Encoder.from_data("y ~ x", data, pd.Series(Y))
    with raises_message("reset_index"):
        Encoder.from_data("y ~ x", data.set_index("x"))


CSV = "times,accel\n2.4,0.0\n2.6,-1.3\n3.2,-2.7\n"


def encode_csv(text):
    return Encoder.from_data("accel ~ s(times)", pd.read_csv(io.StringIO(text)))[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace(",", ";"), "sep=';'"),
        (CSV.replace(",", ";").replace(".", ","), "decimal=','"),
        (CSV.replace(",", "\t"), r"sep='\t'"),
        ('times,accel\n"2,4","0,0"\n"2,6","-1,3"\n', "decimal=','"),
        ("Motorcycle data\n" + CSV, "title above its header"),
        ("Motorcycle data,\n,\n" + CSV, "title above its header"),
        ("Motorcycle data\n" + CSV.replace(",", ";"), "title above its header"),
        ("times,accel\n2.4,0.0,\n2.6,-1.3,\n", "index_col=False"),
        (CSV + "Total,-4\n", "'Total'"),
    ],
)
def test_misparsed_csv_error_names_cause(text, message):
    with raises_message(message):
        encode_csv(text)


def test_csv_whitespace_and_empty_rows_are_ignored():
    padded = encode_csv(CSV.replace(",", " , "))
    with pytest.warns(UserWarning, match="Dropped 2 of 5"):
        with_empty_rows = encode_csv(CSV + "\n,\n,\n")
    for frame in (padded, with_empty_rows):
        assert_array_equal(frame.y, [0.0, -1.3, -2.7])
        assert_array_equal(frame.smooths[0].x[0], [2.4, 2.6, 3.2])
