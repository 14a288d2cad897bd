"""AR(1) errors: nlme's fits, dense algebra, resampling, gradients and refusals."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference.compare import parametrize_cases, read_table

import jaxsmooth as js

AR1 = "ar1(t | id)"


def generate_panel(seed=0, series_count=12, length=10, rho=0.6):
    """Shuffled rows at unequal integer gaps, with a random intercept for each series."""
    rng, parts = np.random.default_rng(seed), []
    for index in range(series_count):
        t = np.cumsum(rng.integers(1, 4, length))
        errors = np.linalg.cholesky(rho ** np.abs(t[:, None] - t)) @ rng.normal(size=length)
        parts.append(pd.DataFrame({"id": index, "t": t, "error": errors + rng.normal()}))
    data = pd.concat(parts, ignore_index=True)
    data = data.assign(x=rng.random(len(data)), w=rng.uniform(0.5, 2, len(data)))
    data = data.assign(y=2 * data.x + data.error, item=rng.integers(20, size=len(data)))
    return data.sample(frac=1, random_state=seed)


DATA = generate_panel()


def build_covariance(fit, data, group=None, weights=1.0):
    t, series = data.t.to_numpy(), data.id.to_numpy()
    correlation = (series[:, None] == series) * fit.residual_correlation ** np.abs(t[:, None] - t)
    deviations = fit.sigma / np.sqrt(np.broadcast_to(weights, len(t)))
    covariance = correlation * np.outer(deviations, deviations)
    if group is not None:
        codes = data[group].to_numpy()
        covariance += (codes[:, None] == codes) * fit.sigma**2 / fit.lam.iloc[0]
    return covariance


@pytest.fixture(scope="module")
def fit():
    return js.fit("y ~ x + (1 | id)", DATA, correlation=AR1)


@parametrize_cases("correlation")
def test_matches_nlme(case):
    data = read_table({"data": f"ar1_{case['data']}"})
    fit = js.fit(case["formula"], data, correlation=case["correlation"], **case["options"])
    assert fit.status == "converged"
    assert fit.residual_correlation == pytest.approx(case["rho"], rel=2e-3)
    assert_allclose(fit.fitted, case["fitted"], atol=1e-3 * np.std(case["fitted"]))
    assert fit.sigma == pytest.approx(case["sigma"], rel=1e-3)
    assert_allclose(fit.deviance_residuals / fit.sigma, case["normalized"], atol=5e-3)
    if not len(fit.terms):  # gamm rescales a smooth's fixed column, which shifts REML by a constant
        assert fit.loglik == pytest.approx(case["loglik"], abs=1e-5)
    if not len(fit.terms) and fit.method == "reml":
        assert_allclose(fit.se, case["se"], rtol=1e-3)


@pytest.mark.parametrize("group", ["id", "item"], ids=["nested", "crossed"])
def test_matches_a_dense_evaluation(group):
    data = DATA.assign(y=DATA.y + np.sin(DATA["item"]))
    fit = js.fit(f"y ~ x + (1 | {group})", data, "ml", weights="w", correlation=AR1)
    covariance = build_covariance(fit, data, group, data.w.to_numpy())
    design, precision = np.c_[np.ones(len(data)), data.x], np.linalg.inv(covariance)
    inverse = np.linalg.inv(design.T @ precision @ design)
    coef = inverse @ design.T @ precision @ data.y
    errors = data.y.to_numpy() - design @ coef
    loglik = -(np.linalg.slogdet(2 * np.pi * covariance)[1] + errors @ precision @ errors) / 2
    assert_allclose(fit.coef, coef, rtol=1e-7)
    assert_allclose(fit.covariance, inverse, rtol=1e-6)
    assert fit.loglik == pytest.approx(loglik, abs=1e-7)
    assert fit.aic == pytest.approx(2 * (5 - loglik))
    assert fit.leverage.sum() == pytest.approx(fit.edf)


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t * 1e-9,
        lambda t: 86_400 * t + 1e9,
        lambda t: pd.Timestamp("2020-01-01") + pd.to_timedelta(t, unit="D"),
    ],
)
def test_the_unit_of_time_and_the_row_order_change_nothing(fit, convert):
    other = js.fit(fit.formula, DATA.assign(t=convert(DATA.t)).sort_index(), correlation=AR1)
    assert other.loglik == pytest.approx(fit.loglik, abs=1e-7)
    assert_allclose(other.fitted[DATA.index], fit.fitted, atol=1e-6)


def test_a_missing_row_lengthens_the_gap(fit):
    is_missing = np.arange(len(DATA)) % 7 == 0
    expected = fit.refit(DATA[~is_missing])
    with pytest.warns(UserWarning, match="missing"):
        dropped = js.fit(fit.formula, DATA.assign(t=DATA.t.mask(is_missing)), correlation=AR1)
    assert dropped.loglik == pytest.approx(expected.loglik)
    with jax.enable_x64(True):
        result = fit.spec.solve({}, counts=1.0 * ~is_missing)
    assert_allclose(result.coef, expected.coef, rtol=1e-6)


def test_reports_and_saved_files_include_the_correlation(fit, tmp_path):
    row = fit.variance_components().iloc[-1]
    assert (row["kind"], row["estimate"]) == ("corr", pytest.approx(fit.residual_correlation))
    assert 0 < row["lower"] < row["estimate"] < row["upper"] < 1
    assert "AR(1)" in str(fit.summary())
    fit.save(tmp_path / "fit.jaxsmooth")
    loaded = js.load(tmp_path / "fit.jaxsmooth")
    assert loaded.residual_correlation == fit.residual_correlation
    assert_allclose(loaded.interval(DATA[["x", "id"]]), fit.interval(DATA[["x", "id"]]))


def test_the_default_bootstrap_simulates_the_correlation():
    fit = js.fit("y ~ x", DATA, correlation=AR1)
    boot = fit.bootstrap(1000)
    assert_allclose(boot.coef.std(), fit.se, rtol=0.08)
    assert boot.variance_components().iloc[-1]["lower"] > 0.5
    assert_allclose(fit.refit(boot.sample(3)).coef, boot.coef.iloc[3], rtol=1e-6)
    by_series = fit.bootstrap(4, scheme="cluster")
    assert_allclose(fit.refit(by_series.sample(1)).coef, by_series.coef.iloc[1], rtol=1e-6)


@pytest.mark.usefixtures("x64")
def test_gradients_match_finite_differences():
    spec = js.specify("y ~ s(x, k=5) + (1 | id)", DATA, weights="w", correlation=AR1)
    columns = {name: DATA[name].to_numpy(float) for name in ("x", "y", "w")}
    columns["y"] = columns["y"] + np.sin(6 * columns["x"])
    directions = dict(
        zip(columns, np.random.default_rng(1).normal(size=(3, len(DATA))), strict=True)
    )

    def compute_output(step):
        result = spec.solve({name: columns[name] + step * directions[name] for name in columns})
        return result.fitted[0] + result.residual_correlation + result.sigma + result.loglik / 100

    evaluate = jax.jit(jax.value_and_grad(compute_output))
    expected = float(evaluate(1e-5)[0] - evaluate(-1e-5)[0]) / 2e-5
    assert float(evaluate(0.0)[1]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"correlation": "ar1(t)"}, "rows .* have the same 't'"),
        ({"correlation": "ar1(1 | id)"}, "column of times"),
        ({"correlation": "ar2(t | id)"}, "must be"),
        ({"correlation": "ar1(t | id + item)"}, "one factor"),
        ({"correlation": "ar1(tt | id)"}, "'tt'"),
        ({"correlation": "ar1(t | id:t)"}, "one row"),
        ({"correlation": AR1, "method": "gcv"}, "independent errors"),
        ({"correlation": AR1, "family": "huber"}, "gaussian"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        js.fit("y ~ x", DATA, **options)


def test_two_rows_cannot_identify_both_a_random_intercept_and_rho():
    pairs = DATA.groupby("id").head(2).assign(t=lambda data: data.groupby("id").cumcount())
    with pytest.raises(ValueError, match="cannot be told apart"):
        js.fit("y ~ x + (1 | id)", pairs, correlation=AR1)


def test_methods_for_independent_rows_are_refused():
    fit = js.fit("y ~ x", DATA, correlation=AR1)
    for call in (lambda: fit.bootstrap(scheme="wild"), fit.influence):
        with pytest.raises(ValueError, match="independent"):
            call()
