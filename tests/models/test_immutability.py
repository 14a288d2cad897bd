"""A fit shares no mutable memory with its inputs or with its results."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxsmooth as js
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.runtime.padding import get_padded_size, pad_rows

FITTERS = {
    "fit": lambda data, w: js.fit("y ~ s(x, k=5) + f + (1 + x | g)", data, weights=w),
    "ridge": lambda data, w: js.ridge("y ~ x + f + g", data, weights=w),
}
ATTRIBUTES = {
    "fit": "coef se covariance lam theta fitted residuals deviance_residuals leverage terms",
    "ridge": "coef se standardized_coef fitted residuals robust_weights k_path",
}


def make_arrays():
    rng, groups = np.random.default_rng(5), np.arange(80) % 8
    x = rng.normal(size=80)
    y = np.sin(x) + rng.normal(size=8)[groups] * (1 + x) + rng.normal(size=80)
    return {"x": x, "y": y, "g": groups, "f": rng.choice(["a", "b"], 80).astype(object)}


def collect_results(fit, kind):
    results = [getattr(fit, name) for name in ATTRIBUTES[kind].split()]
    results += [fit.predict(), fit.interval(), *fit.summary().tables.values()]
    if kind == "fit":
        results += [fit.blup("g"), fit.blup("s(x)"), fit.variance_components(None)]
        return [*results, fit.interval(kind="prediction")]
    diagnostics = fit.collinearity()
    return [
        *results,
        fit.trace(),
        diagnostics.eigenvalues,
        diagnostics.vif,
        diagnostics.correlation,
    ]


def overwrite(value):
    """Reverse the underlying buffers in place, bypassing copy-on-write."""
    if isinstance(value, pd.Series | pd.DataFrame):
        for axis in value.axes:
            axis.names = ["changed"] * axis.nlevels
            overwrite(np.asarray(axis))
        for column in [value] if value.ndim == 1 else [value[name] for name in set(value)]:
            overwrite(np.asarray(column))
    else:
        value.flags.writeable = True
        value[...] = value[::-1].copy() if value.dtype.kind != "f" else -7.0


def take_snapshot(fit, kind):
    return [pd.DataFrame(result).to_csv() for result in collect_results(fit, kind)]


@pytest.mark.parametrize("kind", FITTERS)
@pytest.mark.parametrize("container", ["dict", "frame", "arrow", "arrow frame"])
def test_modifying_the_input_changes_no_result(kind, container):
    def fit_arrays(arrays, weights, labels):
        index = pd.Index(labels, copy=False)
        build = {
            "dict": dict,
            "frame": lambda arrays: pd.DataFrame(arrays, index, copy=False),
            "arrow": pa.table,
            "arrow frame": lambda arrays: pa.table(arrays).to_pandas(types_mapper=pd.ArrowDtype),
        }
        return FITTERS[kind](build[container](arrays), weights)

    expected = take_snapshot(fit_arrays(make_arrays(), np.arange(1.0, 81), np.arange(80)), kind)
    arrays, weights, labels = make_arrays(), np.arange(1.0, 81), np.arange(80)
    fit = fit_arrays(arrays, weights, labels)
    for array in (*arrays.values(), weights, labels):
        overwrite(array)
    assert take_snapshot(fit, kind) == expected


@pytest.mark.parametrize("kind", FITTERS)
def test_modifying_a_result_changes_no_later_result(kind):
    fit = FITTERS[kind](pd.DataFrame(make_arrays(), np.arange(80) ** 2), None)
    expected, pickled = take_snapshot(fit, kind), pickle.dumps(fit)
    for result in collect_results(fit, kind):
        overwrite(result)
    for name in ("coef", "residuals", "sigma", "mse"):
        with pytest.raises(AttributeError, match=f"cannot assign to '{name}'"):
            setattr(fit, name, 0.0)
    assert take_snapshot(fit, kind) == expected
    assert pickle.dumps(fit) == pickled


def test_resampled_frames_are_copies():
    data = pd.DataFrame(make_arrays(), np.arange(80) ** 2)
    _, table = Encoder.from_data("y ~ x + f + g", data)
    overwrite(table.with_response(table.y))
    pd.testing.assert_frame_equal(table.frame, data, check_like=True)


def test_padding_reuses_the_private_copy_only_if_it_is_equal():
    y = Encoder.from_data("y ~ x", make_arrays())[1].y
    assert np.shares_memory(pad_rows(y, get_padded_size(80), y[0]), y)
    for values, fill in [(y, 0.0), (y[1:], y[0]), (y[:70], y[0]), (y[::2], y[0])]:
        expected = np.append(values, np.full(get_padded_size(80) - len(values), fill))
        np.testing.assert_array_equal(pad_rows(values, get_padded_size(80), fill), expected)
