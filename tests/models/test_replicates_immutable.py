"""Edits to what a bootstrap or jackknife returns change no later result."""

from contextlib import suppress

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxsmooth as js

_rng = np.random.default_rng(5)
DATA = pd.DataFrame({"x": _rng.normal(size=30), "y": _rng.normal(size=30)})
LABELS = list("abcde") * 6
ATTRIBUTES = ["coef", "lam", "edf", "sigma", "status", "failed", "status_counts"]


@pytest.fixture(scope="module")
def fit():
    return js.ridge("y ~ x", DATA)


@pytest.mark.parametrize("method", ["bootstrap", "jackknife"])
def test_edits_change_no_later_result(fit, method):
    result = getattr(fit, method)()
    names = ATTRIBUTES + ["groups"] * (method == "jackknife")

    def format_results():
        values = [getattr(result, name) for name in names]
        return str([*values, result.summary(), result.sample(0), result.predict(DATA[:2])])

    expected = format_results()
    for name in names:
        values = getattr(result, name)
        with suppress(ValueError):  # read-only
            getattr(values, "iloc", values)[0] = 7
        if hasattr(values, "index"):
            values.index.name = "edited"
            values.index = values.index[::-1]
        with pytest.raises(AttributeError):
            setattr(result, name, values)
    assert format_results() == expected


def test_access_does_not_copy(fit):
    boot = fit.bootstrap()
    for name in ("coef", "lam", "edf", "sigma", "status"):
        assert np.shares_memory(np.asarray(getattr(boot, name)), np.asarray(getattr(boot, name)))


@pytest.mark.parametrize(
    "convert",
    [
        pl.Series,
        lambda labels: pl.Series(labels, dtype=pl.Categorical),
        pa.array,
        lambda labels: pa.array(labels).dictionary_encode(),
        lambda labels: pa.chunked_array([labels[:7], labels[7:]]),
        lambda labels: pa.chunked_array([labels[:7], labels[7:]]).dictionary_encode(),
    ],
)
def test_cluster_and_strata_accept_polars_and_pyarrow(fit, convert):
    for keyword in ("cluster", "strata"):
        actual, expected = (fit.bootstrap(5, **{keyword: v}) for v in (convert(LABELS), LABELS))
        pd.testing.assert_frame_equal(actual.coef, expected.coef)
        with pytest.raises(ValueError, match="no label for row 29"):
            fit.bootstrap(5, **{keyword: convert([*LABELS[:-1], None])})
    assert fit.jackknife(convert(LABELS)).groups.tolist() == [0, 1, 2, 3, 4] * 6
