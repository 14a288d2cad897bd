"""polars and pyarrow data, and weights for prediction intervals."""

import datetime
import decimal
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsmooth as js
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.sklearn import AdditiveRegressor, RidgeRegressor

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(4)
COLUMNS = {"x": RNG.normal(size=40), "f": list("abba") * 10, "y": RNG.normal(size=40)}
COLUMNS["w"] = RNG.uniform(0.5, 2, 40)
DESIGN = np.column_stack([np.ones(40), COLUMNS["x"], np.equal(COLUMNS["f"], "b")])
LIBRARIES = pytest.mark.parametrize("convert", [lambda frame: frame, pl.DataFrame.to_arrow])


def solve_weighted_least_squares(weights):
    return np.linalg.solve(DESIGN.T * weights @ DESIGN, DESIGN.T * weights @ COLUMNS["y"])


@LIBRARIES
def test_every_interface_accepts_the_frame(convert):
    data = convert(pl.DataFrame(COLUMNS | {"unused": [[1, 2]] * 40}))
    expected = DESIGN @ solve_weighted_least_squares(COLUMNS["w"])
    fits = js.fit("y ~ x + f", data, weights="w"), js.ridge("y ~ x + f", data, 0, weights=data["w"])
    for fit in fits:
        assert_allclose(fit.predict(data), expected)
        assert_allclose(fit.interval(data).estimate, expected)
        assert_allclose(fit.refit(data, pa.array(COLUMNS["w"])).fitted, expected)
    features = data.select(["x", "f"])
    model = AdditiveRegressor(k=2).fit(features, data["y"], data["w"])
    assert_allclose(model.predict(features), expected)
    features = convert(pl.DataFrame({"x": COLUMNS["x"], "flag": DESIGN[:, 2] > 0}))
    model = RidgeRegressor(0.0).fit(features, data["y"], data["w"])
    assert_allclose(model.predict(features), expected)
    assert list(model.feature_names_in_) == ["x", "flag"]


@LIBRARIES
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pl.Series([3, None, 1], dtype=pl.UInt8), [3, 1]),
        (pl.Series([0.5, float("nan"), 1], dtype=pl.Float32), [0.5, 1]),
        (pl.Series([True, None, False]), [1, 0]),
        (pl.Series([decimal.Decimal("1.5"), None, decimal.Decimal("2.5")]), [1.5, 2.5]),
        (pl.Series([1, None, 2]).cast(pl.Date), [86400, 172800]),
        (pl.Series([1000, None, 2500]).cast(pl.Datetime("ms", "Asia/Tokyo")), [1, 2.5]),
        (pl.Series([datetime.timedelta(0, 3), None, datetime.timedelta(1)]), [3, 86400]),
        (pl.Series(["b", None, "a"]), [1, 0]),
        (pl.Series(["1", None, "2"], dtype=pl.Categorical), [0, 1]),
        (pl.Series(["a", None, "b"], dtype=pl.Enum(["unused", "b", "a"])), None),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_dtypes_are_converted_and_nulls_dropped(convert, values, expected):
    with pytest.warns(UserWarning, match="Dropped 1 of 3"):
        encoder, frame = Encoder.from_data("y ~ .", convert(pl.DataFrame({"y": 1.0, "x": values})))
    if expected is None:
        assert list(encoder.state.levels["x"]) == ["b", "a"]
    else:
        assert_array_equal(frame.fixed[:, 1], expected)


@pytest.mark.parametrize("build_array", [pl.Series, pa.array, lambda v: pa.chunked_array([v, []])])
def test_large_identifiers_with_nulls_stay_distinct(build_array):
    labels = [2**60, None, 2**60 + 1]
    with pytest.warns(UserWarning, match="Dropped 1 of 3"):
        encoder, _ = Encoder.from_data("y ~ (1 | g)", {"y": [1, 2, 3], "g": build_array(labels)})
    assert list(encoder.random_levels[0]) == [2**60, 2**60 + 1]


def test_lazy_frames_and_missing_columns_name_the_remedy():
    with pytest.raises(TypeError, match="collect"):
        js.fit("y ~ x", pl.LazyFrame(COLUMNS))
    with pytest.raises(TypeError, match="collect"):
        AdditiveRegressor().fit(pl.LazyFrame(COLUMNS), COLUMNS["y"])
    with pytest.raises(ValueError, match="Did you mean 'x'"):
        js.fit("y ~ xx", pa.table(COLUMNS))


def test_pandas_needs_no_narwhals_and_polars_no_pyarrow():
    script = """
import sys
sys.modules["pyarrow"] = None
import numpy, pandas
from jaxsmooth.data.encoder import Encoder
Encoder.from_data("y ~ x", pandas.DataFrame({"y": [1, 2], "x": [1, 3]}), numpy.ones(2))
print("narwhals" in sys.modules)
import polars as pl
text, number = pl.Series(["a", "b"]), pl.Series([1, 2])
dtypes = {"e": pl.Enum(["a", "b"]), "c": pl.Categorical, "s": pl.String}
columns = {name: text.cast(dtype) for name, dtype in dtypes.items()}
frame = pl.DataFrame(columns | {"y": number, "t": number.cast(pl.Datetime("ms", "UTC"))})
print(Encoder.from_data("y ~ .", frame)[1].fixed.shape)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "False\n(2, 5)\n", result.stderr


def test_interval_matches_weights_by_index_name_or_position():
    data = pd.DataFrame(COLUMNS, np.arange(40)[::-1])
    fit = js.fit("y ~ x + f", data, weights=data["w"].where(data.index > 0, 0).rename(None))
    expected = np.sqrt(fit.interval(data).se ** 2 + fit.sigma**2 / data["w"])
    for weights in ("w", data["w"].sort_index(), data["w"].to_numpy(), pl.Series(COLUMNS["w"])):
        assert_allclose(fit.interval(data, "prediction", weights=weights).se, expected)
    at_fitted_rows = fit.interval(kind="prediction", weights=data["w"].sort_index())
    assert_allclose(at_fitted_rows.se, expected.drop(0))
    incomplete = fit.interval(data, "prediction", weights=data["w"].astype("Float64").shift())
    assert_array_equal(incomplete.upper.isna(), np.arange(40) == 0)
    with pytest.raises(ValueError, match="index does not match"):
        fit.interval(data, "prediction", weights=data["w"].rename(str))
    with pytest.raises(ValueError, match="positive"):
        fit.interval(data, "prediction", weights=-data["w"])
