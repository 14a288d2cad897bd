"""From data to arrays: designs, levels, rows and refits."""

import functools
import pickle
import re
import subprocess
import sys

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsmooth as js
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.serialization.encoder_state import dump_encoder, load_encoder

pytestmark = pytest.mark.filterwarnings("error")
N = 60
FULL_FORMULA = (
    "y ~ s(x, by=g) + te(x, z) + s(z, by=w) + g + scale(z) + offset(log(w)) + (1 + x | id)"
)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    numbers = {name: rng.uniform(1, 2, N) for name in "yxzw"}
    labels = {"g": rng.choice(list("abc"), N), "h": rng.choice(["u", "v"], N)}
    return pd.DataFrame({**numbers, **labels, "id": 10 * rng.integers(0, 6, N)})


def raises_message(message):
    return pytest.raises(ValueError, match=re.escape(message))


def stack_predictors(frame):
    """Stack every array of the right-hand side as columns."""
    parts = [frame.fixed, frame.offset]
    parts += [part for smooth in frame.smooths for part in (*smooth.x, *smooth[1:])]
    parts += [part for random in frame.randoms for part in random]
    return np.column_stack([part for part in parts if part is not None])


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "x + g + h",
        "0 + x + g + h",
        "x * z",
        "g * h * x",
        "0 + g:h",
        "g:h + g:x",
        "g / x + h / g",
        "C(id) + C(g, contr.sum) * x",
        "C(g, contr.helmert) + C(id, contr.poly)",
        "0 + C(g, contr.diff) + C(id, contr.diff)",
        "C(g, contr.treatment('b')) + C(h, levels=['v', 'u'])",
        "C(g, Treatment(reference='c')) + C(x > 1.5)",
        "log(x) + np.sqrt(z) + I(x ** 2 / (1 + z)) + I(g == 'a') + {x * w}",
        "poly(x, 3):h + scale(z) + center(log(w))",
        "scale(x, center=False) + scale(z, center=1, scale=2) + scale(w, ddof=0)",
        "C(g, contr.sum):C(id, contr.helmert):h",
    ],
)
def test_designs_and_names_match_formulaic(data, terms):
    encoder, frame = Encoder.from_data(f"y ~ {terms}", data)
    expected = formulaic.model_matrix(terms, data)
    assert encoder.fixed_names == list(expected.columns)
    assert list(encoder.fixed_terms.values()) == list(expected.model_spec.term_slices.values())
    assert_allclose(frame.fixed, expected.to_numpy(float), atol=1e-14)
    assert_allclose(encoder.encode(data[3:5]).fixed, frame.fixed[3:5], atol=1e-14)


@pytest.mark.parametrize("dtype", [bool, "boolean", "bool[pyarrow]", object])
@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("x * flag", ["Intercept", "x", "flag", "x:flag"]),
        ("0 + flag", ["flag[False]", "flag[True]"]),
        ("x:I(~flag)", ["Intercept", "x:I(~flag)[False]", "x:I(~flag)[True]"]),
        ("0 + I(1 * flag)", ["I(1 * flag)"]),
    ],
)
def test_booleans_are_coded_as_factors(data, dtype, terms, expected):
    flag = data.h == "u"
    encoder, frame = Encoder.from_data(f"y ~ {terms}", data.assign(flag=flag.astype(dtype)))
    assert encoder.fixed_names == expected
    assert_array_equal(encoder.encode(data.assign(flag=1 * flag)).fixed, frame.fixed)


@pytest.mark.parametrize("by", ["g", "C(g)"])
def test_ordered_by_factor_has_no_curve_for_its_first_level(data, by):
    ordered = data.assign(g=pd.Categorical(data.g, ["unused", "c", "a", "b"], ordered=True))
    encoder, frame = Encoder.from_data(f"y ~ te(x, z, by={by})", ordered)
    assert encoder.by_levels == (["a", "b"],)
    for encoded in (frame, encoder.encode(data), encoder.encode_for_refit(data)[1]):
        assert_array_equal(encoded.smooths[0].by_codes, data.g.map({"c": -1, "a": 0, "b": 1}))
    assert Encoder.from_data(f"y ~ s(x, by={by})", ordered[data.g == "a"])[0].by_levels == (["a"],)


@pytest.mark.parametrize("effects", ["1 + g", "0 + g", "g * x", "poly(x, 2)", "0 + I(x > 1.5)"])
def test_double_bar_gives_one_term_for_each_column(data, effects):
    joint_encoder, joint = Encoder.from_data(f"y ~ ({effects} | id)", data)
    encoder, frame = Encoder.from_data(f"y ~ ({effects} || id)", data)
    assert encoder.random_names == tuple([name] for name in joint_encoder.random_names[0])
    assert len({term.label for term in encoder.formula.randoms}) == len(encoder.random_names)
    for encoded in (frame, encoder.encode(data), encoder.encode_for_refit(data)[1]):
        assert_array_equal(np.hstack([r.values for r in encoded.randoms]), joint.randoms[0].values)


def test_cbind_gives_proportions_and_trials():
    data = {"yes": [1, 0, np.nan, 3], "no": [3, 0, 1, 0], "x": [1.0, 2, 3, 4]}
    with pytest.warns(UserWarning, match="Dropped 1 of 4"):
        encoder, frame = Encoder.from_data("cbind(yes, no) ~ .", data, response="binary")
    assert encoder.fixed_names == ["Intercept", "x"]
    assert_array_equal([frame.y, frame.weights], [[0.25, 1], [4, 3]])
    _, resampled = encoder.encode_for_refit(frame.with_response([0.5, 0]))
    assert_array_equal([resampled.y, resampled.weights], [[0.5, 0], [4, 3]])


def test_invalid_cbind_models_raise():
    formula, data = "cbind(yes, no) ~ x", {"yes": [1, 2], "no": [3, 0], "x": [1.0, 2]}
    for fit_model in (js.fit, js.ridge, functools.partial(js.fit, family="poisson")):
        with raises_message('family="binomial"'):
            fit_model(formula, data)
    with raises_message("weights= cannot be combined"):
        js.fit(formula, data, family="binomial", weights="x")
    with raises_message("negative count -1.0 in row 1"):
        js.fit(formula, data | {"no": [3, -1]}, family="binomial")
    with raises_message("zero trials in every row"):
        js.fit(formula, data | {"yes": [0, 0], "no": [0, 0]}, family="binomial")


@pytest.mark.parametrize("convert", [np.asarray, pd.Series, list])
def test_refit_requires_weights_after_fit_with_array(data, convert):
    encoder, frame = Encoder.from_data("y ~ x", data, convert(data.w))
    with raises_message("Pass weights="):
        encoder.encode_for_refit(data)
    assert_array_equal(encoder.encode_for_refit(frame.frame)[1].weights, data.w)
    assert_array_equal(encoder.encode_for_refit(data, "z")[1].weights, data.z)
    assert_array_equal(encoder.encode_for_refit(data, 1)[1].weights, np.ones(N))


def test_smooth_and_random_inputs(data):
    encoder, frame = Encoder.from_data(FULL_FORMULA, data, "w")
    assert encoder.by_levels == (["a", "b", "c"], None, None)
    assert encoder.random_names == (["Intercept", "x"],)
    assert encoder.has_intercept and encoder.weights_name == "w"
    assert_array_equal(np.array(list("abc"))[frame.smooths[0].by_codes], data.g)
    assert_array_equal(np.column_stack(frame.smooths[1].x), data[["x", "z"]])
    assert_array_equal(frame.smooths[2].by, data.w)
    assert_array_equal(frame.offset, np.log(data.w))
    assert_array_equal(encoder.random_levels[0][frame.randoms[0].codes], data.id)
    assert_array_equal(frame.randoms[0].values, np.column_stack([np.ones(N), data.x]))
    assert frame.randoms[0].codes.dtype == frame.smooths[0].by_codes.dtype == np.int32
    pd.testing.assert_frame_equal(frame.frame, data.drop(columns="h"), check_like=True)
    assert encoder.encode(data.drop(columns=["y", "id"]), random=False).randoms == ()


def test_dot_excludes_response_and_weights(data):
    encoder, _ = Encoder.from_data("log(y) ~ . - g - h", data, "w")
    assert encoder.fixed_names == ["Intercept", "x", "z", "id"]
    assert encoder.encode_for_refit(data.assign(extra=1.0))[0].fixed_names == encoder.fixed_names
    with raises_message("Did you mean 'id'"):
        Encoder.from_data("y ~ . - idd", data)


def test_missing_values_share_one_mask_and_one_warning(data):
    incomplete = data.astype({"z": "Float64", "g": object}).set_axis([7] * N)
    weights = np.arange(1.0, N + 1)
    weights[4] = np.nan
    for row, (name, marker) in enumerate({"y": np.nan, "z": pd.NA, "g": None, "x": np.nan}.items()):
        incomplete.iloc[row, incomplete.columns.get_loc(name)] = marker
    incomplete["h"] = None
    with pytest.warns(UserWarning, match="Dropped 5 of 60 rows") as records:
        encoder, frame = Encoder.from_data(FULL_FORMULA, incomplete, weights)
    _, expected = Encoder.from_data(FULL_FORMULA, data[5:], weights[5:])
    assert len(records) == 1
    assert_array_equal(stack_predictors(frame), stack_predictors(expected))
    assert_array_equal(frame.weights, expected.weights)
    assert_array_equal(frame.frame["y"], expected.y)

    new = encoder.encode(incomplete)
    assert_array_equal(np.flatnonzero(new.missing), [1, 2, 3])
    assert_array_equal(stack_predictors(new)[5:], stack_predictors(frame))
    all_missing = encoder.encode(incomplete[1:4])
    assert all_missing.missing.all() and stack_predictors(all_missing).shape == (
        3,
        stack_predictors(frame).shape[1],
    )
    assert (
        np.isfinite(stack_predictors(new)).all()
        and np.isfinite(stack_predictors(all_missing)).all()
    )


def test_levels_come_from_the_rows_used(data):
    data["g"] = pd.Categorical(data.g, ["unused", "c", "b", "a"])
    keep = (data.g != "b") & (data.id != 0)
    data.loc[~keep, "x"] = np.inf
    encoder, frame = Encoder.from_data("y ~ g + x + (1 | id)", data, keep.astype(float))
    assert encoder.fixed_names == ["Intercept", "g[T.a]", "x"]
    assert list(encoder.random_levels[0]) == [10, 20, 30, 40, 50]
    assert frame.index.equals(data.index[keep])


@pytest.mark.parametrize("terms", ["g", "x:g", "C(g, contr.sum)", "s(x, by=g)", "(0 + g | id)"])
def test_unseen_fixed_level_is_an_error(data, terms):
    encoder, _ = Encoder.from_data(f"y ~ {terms}", data)
    data.loc[2, "g"] = "d"
    for encode in (encoder.encode, encoder.encode_for_refit):
        with raises_message("unseen level 'd' in row 2"):
            encode(data)


LABEL_TYPES = ["int64", "uint8", "float32", "Int64", "Float64", "int32[pyarrow]", "category", "O"]


@pytest.mark.parametrize("training_dtype", LABEL_TYPES)
def test_labels_match_by_value(data, training_dtype):
    encoder, _ = Encoder.from_data(
        "y ~ C(id) + (1 | id) + (1 | id:h)", data.astype({"id": training_dtype})
    )
    new = pd.DataFrame({"id": [50, 0, 50], "h": ["u", "v", "new"]})
    for dtype in LABEL_TYPES:
        frame = encoder.encode(new.astype({"id": dtype}))
        assert_array_equal(frame.fixed[:, -1], [1, 0, 1])
        assert_array_equal(frame.randoms[0].codes, [5, 0, 5])
        assert list(encoder.random_levels[1][frame.randoms[1].codes[:2]]) == [(50, "u"), (0, "v")]
        assert frame.randoms[1].codes[2] == -1


def test_unseen_groups_get_minus_one_and_equivalent_labels_match(data):
    encoder, _ = Encoder.from_data("y ~ (1 | id)", data)
    assert_array_equal(encoder.encode({"id": [10.0, 10.5, 99]}).randoms[0].codes, [1, -1, -1])
    assert_array_equal(encoder.encode({"id": ["new"]}).randoms[0].codes, [-1])
    assert_array_equal(encoder.encode({"id": ["10"]}).randoms[0].codes, [1])


@pytest.mark.parametrize("label_range", [1, 3, 10**6, 10**18])
def test_integer_groups_are_coded_in_sorted_order(label_range):
    labels = np.random.default_rng(1).integers(-9, 10, 50) * (label_range // 2 + 1)
    encoder, frame = Encoder.from_data("y ~ (1 | g)", {"y": np.ones(50), "g": labels})
    levels, codes = np.unique(labels, return_inverse=True)
    assert_array_equal(encoder.random_levels[0], levels)
    assert_array_equal(frame.randoms[0].codes, codes)


def test_refit_preserves_columns_and_transforms_but_not_groups(data):
    encoder, frame = Encoder.from_data(FULL_FORMULA, data, "w")
    keep = (data.g != "a").to_numpy()
    refit_encoder, subset = encoder.encode_for_refit(
        data[keep].assign(id=lambda d: d.id.astype(str) + "x")
    )
    assert (
        refit_encoder.fixed_names == encoder.fixed_names
        and refit_encoder.by_levels == encoder.by_levels
    )
    assert_array_equal(subset.fixed, frame.fixed[keep])
    assert_array_equal(subset.weights, data.w[keep])
    assert (refit_encoder.random_levels[0][0], encoder.random_levels[0][0]) == ("0x", 0)
    assert_array_equal(encoder.encode_for_refit(data, data.z)[1].weights, data.z)


@pytest.mark.parametrize("response", ["y", "id", "log(y)", "I(y - x)", "I(x - z)", "scale(y)"])
def test_with_response_round_trips_exactly(data, response):
    encoder, frame = Encoder.from_data(f"{response} ~ x + z", data.set_axis([0] * N), np.arange(N))
    y = np.random.default_rng(2).normal(size=frame.n)
    _, refit_frame = encoder.encode_for_refit(frame.with_response(y))
    assert_array_equal(refit_frame.y, y)
    assert_array_equal(refit_frame.weights, np.arange(1, N))
    assert_array_equal(refit_frame.fixed, frame.fixed)
    assert_array_equal(encoder.encode_for_refit(refit_frame.with_response(-y))[1].y, -y)


@pytest.mark.parametrize("convert", [lambda h: h, pd.Categorical, lambda h: h == "v"])
def test_binary_responses(data, convert):
    encoder, frame = Encoder.from_data("b ~ x", data.assign(b=convert(data.h)), response="binary")
    assert_array_equal(frame.y, data.h == "v")
    for y in (1 - frame.y, np.ones(N)):
        assert_array_equal(encoder.encode_for_refit(frame.with_response(y))[1].y, y)


def test_invalid_factor_responses_raise(data):
    with raises_message("must have two levels, but has 3"):
        Encoder.from_data("g ~ x", data, response="binary")
    with raises_message("Column 'h' holds text"):
        Encoder.from_data("h ~ x", data)


@pytest.mark.parametrize(("n", "levels", "size"), [(6000, 6000, "6,000"), (10**5, 2500, "2.0 GB")])
def test_designs_above_size_limit_raise(n, levels, size):
    with pytest.raises(ValueError, match=f"{size}.*limit is 5,000 columns and 200,000,000.*C.g."):
        Encoder.from_data("y ~ C(g)", {"y": np.ones(n), "g": np.arange(n) % levels})


def test_huge_powers_overflow_without_hanging(data):
    with raises_message("is infinite"):
        Encoder.from_data("y ~ I(x * 9**9**9**9)", data)


def test_mutating_input_does_not_change_model_frame(data):
    arrays = {name: data[name].to_numpy(copy=True) for name in data}
    for source, weights in ((data, data.w.copy()), (arrays, arrays["w"])):
        _, frame = Encoder.from_data(FULL_FORMULA, source, weights)
        before = stack_predictors(frame), frame.y.copy(), frame.weights.copy(), frame.frame.copy()
        for name in "yxzw":
            if source is data:
                data.loc[:, name] = 0.0
            else:
                arrays[name][:] = 0.0
        weights[:] = 0.0
        exported = frame.frame
        exported.loc[:, "x"] = 0.0
        after = stack_predictors(frame), frame.y, frame.weights, frame.frame
        for old, new in zip(before, after, strict=True):
            assert_array_equal(old, new)


def test_loaded_state_rebuilds_encoder_and_is_validated(data):
    encoder, frame = Encoder.from_data(FULL_FORMULA + " + poly(w, 2) + .", data)
    state = pickle.loads(pickle.dumps(dump_encoder(encoder)))
    assert_array_equal(
        stack_predictors(load_encoder(state).encode(data[:2])), stack_predictors(frame)[:2]
    )
    state["formula"]["text"] = "y ~ 1"
    assert load_encoder(state).encode_for_refit(data)[0].fixed_names == encoder.fixed_names
    state["formula"]["variables"]["open('file')"] = False
    with raises_message("open is not allowed"):
        load_encoder(state)


def test_formulas_do_not_import_formulaic():
    program = (
        "import sys; from jaxsmooth.data.encoder import Encoder;"
        "Encoder.from_data('y ~ poly(x, 1) * C(g, Sum)', "
        "{'y': [1, 2], 'x': [3, 4], 'g': ['a', 'b']});"
        "print('formulaic' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
