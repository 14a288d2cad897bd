"""Ill-conditioned inputs: units, exact fits, limits, gaps, weights and redundant terms."""

import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpy_reference import (
    NumpyReferenceModel,
    build_hinge_design,
    build_indicator_design,
    build_line_design,
)
from scipy.interpolate import CubicSpline

import jaxsmooth as js

pytestmark = pytest.mark.filterwarnings("error")

N = 200
rng = np.random.default_rng(0)
X, Z, NOISE = *rng.uniform(size=(2, N)), rng.normal(size=N)
GROUPS, TRUTH = np.arange(N) % 10, np.sin(6 * X)
EFFECTS = rng.normal(size=(10, 2))[GROUPS]
DATA = pd.DataFrame({"x": X, "z": Z, "g": GROUPS, "w": 1.0, "y": TRUTH + 0.3 * NOISE})
GROUPED = DATA.assign(y=DATA.y + EFFECTS[:, 0] + 2 * EFFECTS[:, 1] * X)
SMOOTH, INTERCEPTS, SLOPES = "y ~ s(x, k=10)", "y ~ x + (1 | g)", "y ~ x + (1 + x | g)"
KNOTS = np.arange(1, 9) / 9
TRUNC = f'y ~ s(x, bs="trunc", knots={KNOTS.tolist()})'

MODELS = {
    "cr": (SMOOTH, DATA, {}),
    "ps": ('y ~ s(x, k=10, bs="ps", degree=2)', DATA, {}),
    "cc": ('y ~ s(x, k=11, bs="cc")', DATA, {}),
    "trunc": ('y ~ s(x, k=10, bs="trunc")', DATA, {}),
    "cubic": ('y ~ s(x, k=10, bs="trunc", degree=3)', DATA, {}),
    "ml": (SMOOTH, DATA, {"method": "ml"}),
    "gcv": (SMOOTH, DATA, {"method": "gcv"}),
    "huber": (SMOOTH, DATA, {"family": "huber"}),
    "intercepts": (INTERCEPTS, GROUPED, {}),
    "slopes": (SLOPES, GROUPED, {}),
    "gamma": (SMOOTH, DATA.assign(y=np.exp(DATA.y)), {"family": "gamma"}),
}


def fit_model(name, data=None, **columns):
    formula, default_data, options = MODELS[name]
    data = (default_data if data is None else data).assign(**columns)
    return js.fit(formula, data, weights="w", **options)


def assert_fits_equal(actual, baseline, scale=1.0, shift=0.0):
    assert actual.status == baseline.status
    assert_allclose((actual.fitted - shift) / scale, baseline.fitted, atol=1e-5 * DATA.y.std())
    assert_allclose(actual.edf, baseline.edf, 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_fit_is_invariant_to_scale_and_shift(name):
    baseline, data = fit_model(name), MODELS[name][1]
    expected_se = baseline.interval(data).se
    for x in (X * 1e9, X * 1e-9, X * 1e3 + 1e9):
        assert_fits_equal(actual := fit_model(name, x=x), baseline)
        assert_allclose(actual.interval(data.assign(x=x)).se, expected_se, 1e-5)
    for scale in (1e9, 1e-9):
        assert_fits_equal(actual := fit_model(name, y=data.y * scale), baseline, scale)
        assert_allclose(actual.interval(data).se / scale, expected_se, 1e-5)
        assert_fits_equal(actual := fit_model(name, w=scale), baseline)
        assert_allclose(actual.interval(data).se, expected_se, 1e-5)
    if name != "gamma":
        assert_fits_equal(fit_model(name, y=data.y + 1e9), baseline, shift=1e9)


def test_bootstrap_is_invariant_to_scale_and_shift():
    baseline = fit_model("cr").bootstrap(6, "pairs")
    transformed = DATA.assign(x=X * 1e3 + 1e9, y=DATA.y * 1e-9 + 1, w=1e9)
    boot = fit_model("cr", transformed).bootstrap(6, "pairs")
    assert_allclose((boot.predict(transformed) - 1) * 1e9, baseline.predict(DATA), atol=1e-5)


@pytest.mark.parametrize("name", ["cr", "huber", "slopes", "gamma"])
def test_row_order_is_preserved_and_dropped_rows_are_ignored(name):
    data = MODELS[name][1].assign(x=X.round(2)).set_axis(GROUPS)
    order = np.random.default_rng(1).permutation(N)
    baseline, shuffled = fit_model(name, data), fit_model(name, data.iloc[order])
    assert_allclose(shuffled.fitted, baseline.fitted.iloc[order], atol=1e-7)
    assert shuffled.fitted.index.equals(data.index[order])

    extra = data.iloc[:3].assign(x=[np.nan, 0.5, 1e6], y=[1, np.nan, 1e9], w=[1, 1, 0])
    longer = pd.concat([extra, data])
    with pytest.warns(UserWarning, match="2") as records:
        assert_fits_equal(actual := fit_model(name, longer), baseline)
    assert len(records) == 1
    assert np.flatnonzero(np.isnan(actual.predict(longer))).tolist() == [0]


@pytest.mark.parametrize("name", MODELS)
def test_constants_and_lines_are_fitted_exactly(name):
    exact = [3.3 + 0 * X, np.exp(X)] if name == "gamma" else [3.3 + 0 * X, 0 * X, 1 + 2 * X]
    for y in exact[:2] if name == "cc" else exact:
        result = fit_model(name, y=y)
        assert result.status == "boundary"
        assert_allclose(result.interval(DATA)[["estimate", "lower", "upper"]].T, [y] * 3, atol=1e-9)
        assert np.isfinite([result.loglik, result.edf, *result.coef, *result.se]).all()


def test_huber_and_bootstrap_recover_an_exact_line():
    y = 1 + 2 * X
    assert_allclose(fit_model("huber", y=y + 100 * (DATA.index == 3)).fitted, y, atol=1e-10)
    assert_allclose(fit_model("cr", y=y).bootstrap(6, "pairs").predict(DATA), [y] * 6, atol=1e-10)


@pytest.mark.parametrize("lam", [0, 1e30, np.inf])
def test_limits_of_lam_are_least_squares(lam):
    columns = (
        np.hstack([build_line_design(X), build_hinge_design(X, KNOTS)])
        if lam == 0
        else build_line_design(X)
    )
    result = js.fit(TRUNC, DATA, lam=lam)
    assert_allclose(result.fitted, columns @ np.linalg.lstsq(columns, DATA.y)[0], atol=1e-9)
    assert_allclose(result.edf, columns.shape[1], 1e-9)
    assert np.isfinite([result.loglik, *result.se]).all()


@pytest.mark.parametrize("x", [X + 1e4 * (X > 0.5), np.exp(20 * X)], ids=["gap", "skew"])
@pytest.mark.parametrize("name", ["cr", "cubic", "huber"])
def test_gaps_and_skew(name, x):
    result = fit_model(name, x=x)
    assert result.status == "converged"
    assert np.std(result.fitted - TRUTH) < 0.3
    if name != "huber":
        assert_allclose(result.sigma**2, np.sum(result.residuals**2) / (N - result.edf), 1e-6)


@pytest.mark.parametrize("is_shifted", [X > 0.5, X.max() == X], ids=["two clusters", "one row"])
def test_fit_converges_as_a_gap_widens(x64, is_shifted):
    """The fit changes by about 1/gap, so it has converged at a gap of 1e6."""
    expected = fit_model("cr", x=X + 1e4 * is_shifted)
    for gap in (1e6, 1e9):
        x = X + gap * is_shifted
        assert_allclose(fit_model("cr", x=x).fitted, expected.fitted, atol=1e-4)
        knots = np.quantile(x, np.linspace(0, 1, 10))
        assert_allclose(
            js.core.smooth(x, DATA.y.to_numpy(), knots).fitted, expected.fitted, atol=1e-4
        )


@pytest.mark.parametrize("name, code", [("cr", 1e12), ("cubic", 999_999)])
def test_fit_raises_when_gap_exceeds_limit(name, code):
    with pytest.raises(ValueError, match="'x' has no value between .* missing values"):
        fit_model(name, x=np.where(DATA.index == 0, code, X))


@pytest.mark.parametrize("name", ["intercepts", "slopes"])
def test_fit_raises_when_variance_ratio_exceeds_limit(name):
    def fit_scaled(size):
        return fit_model(
            name, y=DATA.y + size * (EFFECTS[:, 0] + (name == "slopes") * EFFECTS[:, 1] * X)
        )

    assert_allclose(fit_scaled(1e4).sigma, fit_scaled(1e2).sigma, 1e-4)
    with pytest.raises(ValueError, match="hardly varies within groups of 'g'"):
        fit_scaled(1e9)


def test_resamples_may_leave_knot_intervals_empty():
    data = DATA.assign(x=X**0.3)  # one row lies below the second knot
    boot = js.fit(TRUNC, data).bootstrap(12, "pairs")
    samples = [boot.sample(i) for i in range(12)]
    assert any(sample.x.min() > KNOTS[1] for sample in samples)
    for i, sample in enumerate(samples):
        x = sample.x.to_numpy()
        reference = NumpyReferenceModel(
            build_line_design(x), [build_hinge_design(x, KNOTS)], sample.y.to_numpy(), np.ones(N)
        )
        expected = reference.evaluate(np.log(boot.lam.iloc[i, 0]))["fitted"]
        assert_allclose(boot.predict(sample)[i], expected, atol=1e-8)


@pytest.mark.parametrize(
    "weights, noise",
    [(10 ** (17 * Z - 6), 1e3), (np.where(DATA.index == 0, 1e9, 1), 0.3), (np.ones(N), 1e-5)],
    ids=["1e-6 to 1e11", "one large weight", "nearly no noise"],
)
def test_extreme_weights_and_noise(weights, noise):
    y = build_hinge_design(X, KNOTS) @ np.sin(9 * KNOTS) * 9 + noise * NOISE / np.sqrt(weights)
    data, reference = (
        DATA.assign(y=y, w=weights),
        NumpyReferenceModel(build_line_design(X), [build_hinge_design(X, KNOTS)], y, weights),
    )
    result = js.fit(TRUNC, data, weights="w")
    expected = reference.evaluate(reference.find_optimal_log_lam("reml", np.linspace(-30, 30, 61)))
    assert_allclose(result.fitted, expected["fitted"], atol=1e-5 * y.std())
    assert_allclose([result.edf, result.sigma], [expected["edf"], expected["sigma"]], 1e-4)
    assert js.fit(TRUNC, data, weights="w", family="huber").status == "converged"


def test_few_distinct_values():
    data = DATA.assign(x=np.floor(4 * X))
    means = data.groupby("x").y.transform("mean")
    assert_allclose(js.fit("y ~ s(x)", data).fitted, means, atol=0.05)
    with pytest.raises(ValueError, match="'x' has only 4 distinct"):
        js.fit(SMOOTH, data)
    with pytest.raises(ValueError, match="'x' is constant"):
        js.fit("y ~ s(x)", DATA.assign(x=2.0))


@pytest.mark.parametrize("name", ["cr", "ps", "trunc", "cubic", "huber"])
def test_extrapolation_is_linear_with_increasing_standard_errors(name):
    for side in (1, -1):
        band = fit_model(name).interval({"x": 0.5 + side * np.array([1.0, 2, 3])})
        assert abs(np.diff(band.estimate, 2)) < 1e-9 < np.diff(band.se).min()


def test_natural_spline_extrapolates_its_end_derivative_and_cyclic_spline_is_periodic():
    result, knots = fit_model("cr"), np.quantile(X, np.linspace(0, 1, 10))
    spline = CubicSpline(knots, result.predict({"x": knots}), bc_type="natural")
    assert_allclose(result.predict({"x": [X.max() + 2]}), spline(X.max()) + 2 * spline(X.max(), 1))
    curve = fit_model("cc").predict({"x": 0.3 + np.ptp(X) * np.array([0, 1, -3])})
    assert_allclose(curve, curve[0])


@pytest.mark.parametrize("ratio", [1e-4, 1.0, 1e8])
def test_a_balanced_design_has_the_anova_variances(ratio):
    within = NOISE - pd.Series(NOISE).groupby(GROUPS).transform("mean").to_numpy()
    between = (EFFECTS[:, 0] - EFFECTS[:, 0].mean()) / EFFECTS[:10, 0].std(ddof=1)
    variance = within @ within / (N - 10)
    y = within + between * np.sqrt(variance * (ratio + 1 / 20))
    result = js.fit("y ~ 1 + (1 | g)", {"y": y, "g": GROUPS})
    assert result.status == "converged"
    assert_allclose([result.sigma**2, 1 / result.lam.iloc[0]], [variance, ratio], 1e-4)


def test_a_variance_of_zero_gives_least_squares():
    codes = np.arange(N) % 3
    columns = np.column_stack([build_indicator_design(codes), X])
    y = X + NOISE - columns @ np.linalg.lstsq(columns, NOISE)[0]
    result = js.fit(INTERCEPTS, {"x": X, "y": y, "g": codes})
    assert result.status == "boundary"
    assert result.variance_components(level=None).estimate.iloc[0] == 0
    assert_allclose(result.coef, [0, 1], atol=1e-9)


def test_an_unseen_group_gets_the_population_curve_and_a_wider_interval():
    result, new = fit_model("intercepts"), {"x": [0.5, 0.5], "g": [3, 99]}
    band, population = result.interval(new), result.interval(new, random=False)
    assert_allclose(band.estimate[1], result.coef @ [1, 0.5])
    assert_allclose(band.se[1] ** 2, population.se[1] ** 2 + result.sigma**2 / result.lam.iloc[0])


def test_replicate_without_a_level_is_rank_deficient():
    data = DATA.assign(f=np.where(DATA.index == 0, "rare", "common"))
    result = js.fit("y ~ f + s(x, k=9)", data)
    with pytest.warns(match="rank-deficient"):
        boot = result.bootstrap(12, "pairs")
    lacks_level = np.array(["rare" not in set(boot.sample(i).f) for i in range(12)])
    assert lacks_level.any() and np.array_equal(boot.status == "rank-deficient", lacks_level)
    assert np.array_equal(boot.coef.isna().all(axis=1), lacks_level)
    with pytest.warns(match="rank-deficient.*omits them"):
        boot.interval()
    with pytest.raises(ValueError, match="'f'.*other"):
        result.predict({"x": [0.5], "f": ["other"]})


@pytest.mark.parametrize("formula", ["y ~ x + s(x, k=10)", "y ~ 0 + w + s(x, k=10)"])
def test_columns_aliased_with_a_smooth_do_not_change_the_fit(formula):
    assert_fits_equal(js.fit(formula, DATA), fit_model("cr"))


def test_overlapping_smooths_span_the_expected_null_space():
    data = DATA.assign(f=np.where(GROUPS < 5, "a", "b"))
    result = js.fit("y ~ f + s(x, k=6) + s(x, k=6, by=f) + te(x, z, k=3)", data, lam=1e30)
    columns = np.column_stack(
        [build_line_design(X), build_line_design(X) * (GROUPS < 5)[:, None], Z, X * Z]
    )
    assert_allclose(result.fitted, columns @ np.linalg.lstsq(columns, DATA.y)[0], atol=1e-8)
    assert_allclose(result.edf, 6)


def test_datetime_predictor_matches_numeric():
    timestamps = pd.Timestamp("2024-01-01") + pd.to_timedelta(X * 1e6, "s")
    predicted = fit_model("cr", x=timestamps).predict({"x": timestamps[:5]})
    assert_allclose(predicted, fit_model("cr").fitted[:5], atol=1e-7)


@pytest.mark.parametrize(
    "formula, options, message",
    [
        ("y ~ s(x, k=100000)", {}, "100,000 columns.*limit is 5,000"),
        ("y ~ te(x, z, k=100)", {}, "10,001 columns.*limit is 5,000"),
        (SMOOTH, {"method": "REML"}, "choose from 'reml', 'ml'"),
        (SMOOTH, {"family": "normal"}, "choose from 'gaussian'"),
        (SMOOTH, {"family": "poisson", "link": "logit"}, "choose from 'log'"),
        (SMOOTH, {"family": "poisson"}, "'y' must be at least 0.* in row"),
        (SMOOTH, {"lam": -1}, "lam must be"),
        (SMOOTH, {"lam": np.nan}, "lam must be"),
        (SMOOTH, {"lam": [1, 2]}, "lam has 2 values"),
        (SMOOTH, {"weights": -X}, "weights.*row 0"),
        ("y ~ x + w", {}, "'w' is constant"),
        ("y ~ x + (1 | w)", {}, "'w' has 1 level"),
    ],
)
def test_invalid_arguments_raise_within_a_second(formula, options, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        js.fit(formula, DATA, **options)
    assert time.process_time() - start < 1
