"""Inputs on which a search can stop at a wrong solution and still report convergence."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxsmooth as js
from jaxsmooth import core

REFERENCE = json.loads((Path(__file__).parents[2] / "reference/solvers.json").read_text())


@pytest.mark.parametrize("case", REFERENCE["ratings"])
def test_huber_fit_of_tied_ratings_matches_rlm(case):
    data = pd.DataFrame(case["data"])
    assert data["y"].value_counts(normalize=True).max() > 0.5
    fits = js.fit("y ~ x + f", data, family="huber"), js.ridge("y ~ x + f", data, 0, "huber")
    for fit in fits:
        assert_allclose(fit.coef, case["coef"], atol=1e-8)
        assert_allclose(fit.se, case["se"], rtol=1e-6)
        assert_allclose(fit.sigma, case["scale"], rtol=1e-7)


def test_huber_smooth_of_tied_ratings_follows_the_trend():
    rng = np.random.default_rng(3)
    x = rng.uniform(size=250)
    mean = 3 + 0.6 * np.sin(6 * x)
    data = {"x": x, "y": np.round(rng.normal(mean, 0.4))}
    assert np.mean(data["y"] == 3) > 0.5
    fit = js.fit("y ~ s(x, k=8)", data, family="huber")
    assert fit.status == "converged"
    assert np.sqrt(np.mean((fit.fitted - mean) ** 2)) < 0.12
    assert fit.bootstrap(50, "pairs").status_counts.get("not-converged", 0) == 0


def test_huber_fit_with_zero_scale_reports_no_significant_slope():
    rng = np.random.default_rng(4)
    x = rng.uniform(size=120)
    data = {"x": x, "f": np.tile(["a", "b"], 60), "y": 3.0 + (rng.random(120) < 0.2 * x)}
    with pytest.warns(RuntimeWarning, match="robust scale is 0"):
        js.ridge("y ~ x + f", data, 0, "huber")
    with pytest.warns(RuntimeWarning, match="robust scale is 0"):
        fit = js.fit("y ~ x + f", data, family="huber")
    assert (fit.status, fit.sigma) == ("boundary", 0)
    assert_allclose(fit.coef, [3, 0, 0], atol=1e-12)
    assert fit.summary().tables["Parametric coefficients"]["p_value"]["x"] > 0.5


def compute_spectral_criterion(method, kinship, y):
    """The least criterion over λ, limit λ → 0 included, for y ~ N(μ, σ²(I + K/λ))."""
    n = len(y)
    contrasts = np.linalg.qr(np.ones((n, 1)), mode="complete")[0][:, 1:]
    values, vectors = np.linalg.eigh(contrasts.T @ kinship @ contrasts)
    squares = (y @ contrasts @ vectors) ** 2
    residual_shares = 1 / (1 + values / np.exp(np.linspace(-30, 15, 9001))[:, None])
    if method == "gcv":
        return np.min(n * residual_shares**2 @ squares / residual_shares.sum(axis=1) ** 2)
    variance = residual_shares @ squares / (n - 1)
    logdet = np.log(n) - np.log(residual_shares).sum(axis=1)
    return np.min((n - 1) * (1 + np.log(2 * np.pi * variance)) + logdet) / 2


@pytest.mark.parametrize("method", ["reml", "gcv"])
@pytest.mark.usefixtures("x64")
def test_square_model_reaches_the_optimum_in_any_parameterization(method):
    n = 50

    @jax.jit
    def solve(columns, penalty, y):
        model = core.Model(jnp.c_[jnp.ones(n), columns], jnp.pad(penalty, (1, 0)))
        return core.solve(model, y, method=method)

    statuses = set()
    for seed in range(24):
        rng = np.random.default_rng(seed)
        markers = rng.normal(size=(n, [60, 400][seed % 2]))
        kinship = markers @ markers.T / markers.shape[1]
        root = np.linalg.cholesky(kinship)
        y = 10 + root @ rng.normal(size=n) + [0.1, 1, 3][seed % 3] * rng.normal(size=n)
        expected = compute_spectral_criterion(method, kinship, y)
        for form in (np.eye(n), np.linalg.inv(kinship)), (root, np.eye(n)), (kinship, kinship):
            solution = solve(*form, y)
            statuses.add(core.Status(int(solution.status)))
            assert solution.edf < n
            if method == "reml":
                assert_allclose(-solution.loglik, expected, atol=2e-4)
            else:
                score = n * np.sum((y - solution.fitted) ** 2) / (n - solution.edf) ** 2
                assert_allclose(score, expected, rtol=1e-3)
    assert statuses == {core.Status.CONVERGED, core.Status.BOUNDARY}


@pytest.mark.parametrize("index, case", list(enumerate(REFERENCE["slopes"])))
def test_random_slope_on_a_skewed_covariate_reaches_the_likelihood_of_lmer(index, case):
    data = pd.read_csv(Path(__file__).parents[2] / "reference/data/skewed_slopes.csv")
    fit = js.fit(case["formula"], data[data["data_set"] == index])
    assert fit.loglik > case["loglik"] - 1e-5


def test_search_leaves_a_plateau_where_smooths_matter_only_together():
    data = pd.read_csv(Path(__file__).parents[2] / "reference/data/airquality.csv")
    fit = js.fit("log(Ozone) ~ s(Wind, k=10) + s(Temp, k=10) + te(Wind, Temp)", data, "ml")
    assert fit.loglik > REFERENCE["overlapping_loglik"] - 1e-5


def test_formula_with_as_many_columns_as_rows_stops_before_interpolating():
    x = np.arange(12.0)
    for seed in range(10):
        y = np.cumsum(np.cumsum(np.cumsum(np.random.default_rng(seed).normal(size=12))))
        fit = js.fit("y ~ s(x, k=12)", {"x": x, "y": y})
        assert fit.edf < 12 and np.isfinite(fit.se).all()
        nearby = js.fit("y ~ s(x, k=12)", {"x": x, "y": y}, lam=max(2 * fit.lam.iloc[0], 1e-5))
        assert nearby.loglik - 1e-6 < fit.loglik < nearby.loglik + 0.5


@pytest.mark.parametrize("case", REFERENCE["links"], ids=lambda case: case["family"])
def test_link_that_can_leave_the_range_matches_glm(case):
    fit = js.fit("y ~ x", case["data"], family=case["family"], link=case["link"])
    assert fit.status == "converged"
    assert_allclose(fit.coef, case["coef"], atol=2e-6)


@pytest.mark.parametrize("family, link", [("poisson", "identity"), ("binomial", "log")])
def test_maximum_on_the_edge_of_the_range_has_boundary_status(family, link):
    boundary_count = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = np.append(0, rng.uniform(size=79))
        if family == "poisson":
            y = rng.poisson(5 * x)
            edge_slope = y.sum() / x.sum()
        else:
            y = rng.binomial(1, np.exp(-2 * x))
            edge_slope = optimize.brentq(
                lambda b, x=x[1:], y=y[1:]: x @ (y - (1 - y) / np.expm1(-b * x)), -20, -1e-6
            )
        fit = js.fit("y ~ x", {"x": x, "y": y}, family=family, link=link)
        if fit.status == "boundary":
            boundary_count += 1
            assert_allclose(fit.coef, [0, edge_slope], atol=1e-5)
        else:
            mean = fit.fitted.to_numpy()
            residuals = (y - mean) / (mean if family == "poisson" else 1 - mean)
            assert fit.status == "converged"
            assert_allclose([residuals.sum(), x @ residuals], 0, atol=1e-4)
        assert np.isfinite(fit.interval()).all(axis=None)
    assert boundary_count >= 3


def test_smooth_with_identity_link_keeps_the_mean_in_range():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=120)
    mean = 6 * np.maximum(np.sin(6 * x), 0)
    data = {"x": x, "y": rng.poisson(mean)}
    fit = js.fit("y ~ s(x, k=8)", data, family="poisson", link="identity")
    assert fit.status == "boundary" and 0 < fit.fitted.min() < 1e-6
    assert np.sqrt(np.mean((fit.fitted - mean) ** 2)) < 0.6


STUDENT = core.Family(
    lambda y, mean, scale: jax.scipy.stats.t.logpdf(y, 4, mean, scale), dispersion=1.0
)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e8])
def test_student_family_reaches_the_maximum_likelihood_in_any_unit(unit):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=100)
        y = 1 + x + 0.5 * rng.standard_t(4, 100)
        expected = optimize.minimize(
            lambda b, x=x, y=y: -stats.t.logpdf(y, 4, b[0] + b[1] * x, np.exp(b[2])).sum(),
            [1, 1, -0.7],
        ).x
        fit = js.fit("y ~ x", {"x": x, "y": unit * y}, "ml", STUDENT)
        assert fit.status == "converged"
        assert_allclose([*fit.coef / unit, np.log(fit.dispersion / unit)], expected, atol=1e-4)


def test_student_family_errors_match_the_fisher_information():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(100):
        x = rng.normal(size=100)
        fit = js.fit("y ~ x", {"x": x, "y": x + 0.5 * rng.standard_t(4, 100)}, "ml", STUDENT)
        information = (4 + 1) / (4 + 3) / 0.5**2 * np.sum((x - x.mean()) ** 2)
        ratios.append(fit.se["x"] * np.sqrt(information))
    assert_allclose(np.mean(ratios), 1, atol=0.05)


@pytest.mark.parametrize(
    "options", [{"family": "poisson", "link": "sqrt"}, {"family": "huber", "t": 0.9}]
)
@pytest.mark.usefixtures("x64")
def test_covariance_uses_the_family_of_the_solution(options):
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(60), rng.uniform(size=60)]
    y, model = rng.poisson((design @ [3, 2]) ** 2) * 1.0, core.Model(design, [])
    solution = core.solve(model, y, **options)
    if options["family"] == "poisson":
        expected = np.diag(np.linalg.inv(4 * design.T @ design))
    else:
        ridge = core.ridge(design[:, 1:], y, 0.0, "huber", options["t"])
        expected = np.square([ridge.intercept_se, ridge.se[0]])
    assert_allclose(np.diag(core.covariance(model, solution, y)), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="differ from those that the solution"):
        core.covariance(model, solution, y, family="gaussian")


@pytest.mark.parametrize("estimator", ["smooth", "ridge"])
@pytest.mark.usefixtures("x64")
def test_core_gradients_ignore_strict_promotion_settings(estimator):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(size=(2, 40))
    counts = rng.integers(1, 3, (2, 40)) * 1.0

    def compute_total(y, counts):
        if estimator == "ridge":
            return counts @ core.ridge(np.c_[x, x**2], y, estimator="huber", counts=counts).fitted
        return counts @ core.smooth(x, y, np.linspace(0, 1, 5), counts=counts).fitted

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        gradient = jax.jit(jax.vmap(jax.grad(compute_total), (None, 0)))(y, counts)
    # Adding a constant to y adds it to every fitted value.
    assert_allclose(gradient.sum(axis=1), counts.sum(axis=1))
