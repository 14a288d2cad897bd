"""Tests, intervals and diagnostics of a fit, against R, closed forms and finite differences."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import jaxsmooth as js
from jaxsmooth.core.numerics.distributions import compute_weighted_chi_square_tail

R = json.loads((Path(__file__).parents[1] / "reference" / "inference.json").read_text())
MCYCLE, SLEEP = js.datasets.load("mcycle"), js.datasets.load("sleepstudy")
GROUP_COUNT, GROUP_SIZE = 6, 5
LIMITS = ["lower", "upper"]


@pytest.fixture(scope="module")
def spline():
    return js.fit("accel ~ s(times, k=20)", MCYCLE)


@pytest.fixture(scope="module")
def random_slope_fit():
    return js.fit("Reaction ~ Days + (Days | Subject)", SLEEP, "ml")


def fit_one_way_design(sd, seed=0):
    """Return a balanced design's data, fit, and between- and within-group sums of squares."""
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(GROUP_COUNT), GROUP_SIZE)
    noise = rng.normal(size=(GROUP_COUNT, GROUP_SIZE))
    y = noise - 0.7 * noise.mean(axis=1, keepdims=True) + rng.normal(0, sd, (GROUP_COUNT, 1))
    data = pd.DataFrame({"y": y.ravel(), "g": g})
    between, within = y.size * y.mean(axis=1).var(), GROUP_SIZE * y.var(axis=1).sum()
    return data, js.fit("y ~ (1 | g)", data), between, within


@pytest.mark.parametrize(("x", "count"), [(1e-6, 1), (3, 1), (300, 4), (50, 150), (5e3, 2)])
def test_equal_weights_give_chi_squared_and_f_tails(x, count):
    assert_allclose(
        compute_weighted_chi_square_tail(x, np.ones(count)), stats.chi2.sf(x, count), rtol=1e-8
    )
    assert_allclose(
        compute_weighted_chi_square_tail(x, np.ones(count), 9),
        stats.f.sf(x / count, count, 9),
        rtol=1e-8,
    )


def test_unequal_weights_give_the_convolution():
    expected = integrate.quad(
        lambda z: 2 * stats.norm.pdf(z) * stats.chi2.sf(4 - z * z / 5, 1), 0, 12
    )
    assert_allclose(compute_weighted_chi_square_tail(4, np.array([1, 0.2])), expected[0], rtol=1e-7)


def test_summary_agrees_with_gam(spline):
    summary, (edf, ref_df, f, _) = spline.summary(), R["mcycle_terms"]
    assert_allclose(spline.terms.loc["s(times)"].iloc[:2], [edf, ref_df], rtol=1e-5)
    assert_allclose(spline.terms["statistic"], f * ref_df, rtol=1e-3)
    parametric = summary.tables["Parametric coefficients"].drop(columns="df")
    assert_allclose(parametric.loc["Intercept"], R["mcycle_parametric"], rtol=1e-4)
    assert_allclose(summary.facts["AIC"], R["mcycle_aic"], rtol=1e-7)
    assert "s(times)" in str(summary) and "s(times)" in summary._repr_html_()


def test_term_tests_are_scale_invariant(spline):
    data = MCYCLE.assign(accel=np.random.default_rng(1).normal(np.sin(MCYCLE["times"] / 6) / 3))
    rescaled = js.fit(
        spline.formula, data.assign(times=data["times"] * 1e9, accel=data["accel"] / 1e9)
    )
    assert_allclose(rescaled.terms, spline.refit(data).terms, rtol=1e-5)


def test_criterion_is_minimal_at_the_fit(spline):
    curve, optimal_log_lam = spline.criterion(), np.log(spline.lam.iloc[0])
    assert curve.name == "reml" and abs(curve.idxmin() - optimal_log_lam) < np.diff(curve.index)[0]
    assert_allclose(spline.criterion([optimal_log_lam]), -spline.loglik, rtol=1e-10)
    with pytest.raises(ValueError, match=r"s\(times\)"):
        spline.criterion(term="times")


def test_profile_intervals_agree_with_lme4(random_slope_fit):
    table = random_slope_fit.variance_components()
    assert_allclose(table[LIMITS], R["sleepstudy_profile"], rtol=1e-4)
    first, second, corr, residual = table["estimate"]
    assert_allclose(table["variance"], [first**2, second**2, corr * first * second, residual**2])
    assert "lower" not in random_slope_fit.variance_components(level=None)


def test_binomial_profile_is_near_glmers():
    """glmer's default also optimizes the coefficients in the Laplace approximation."""
    data = js.datasets.load("cbpp")
    fit = js.fit(
        "I(incidence / size) ~ period + (1 | herd)", data, "ml", "binomial", weights="size"
    )
    assert_allclose(fit.variance_components()[LIMITS], R["cbpp_profile"], rtol=5e-3)


@pytest.mark.parametrize("sd", [0, 0.4, 30])
def test_restricted_profile_has_the_closed_form(sd):
    _, fit, between, within = fit_one_way_design(sd)

    def compute_profile_deviance(sd):
        def compute_deviance(log_noise):
            variances = np.exp(log_noise) + np.array([GROUP_SIZE * sd**2, 0])
            return [GROUP_COUNT - 1, GROUP_COUNT * (GROUP_SIZE - 1)] @ np.log(variances) + [
                between,
                within,
            ] @ (1 / variances)

        return optimize.minimize_scalar(compute_deviance).fun

    estimate, lower, upper = fit.variance_components(0.9).loc[0, ["estimate", *LIMITS]]
    limit = compute_profile_deviance(estimate) + stats.chi2.ppf(0.9, 1)
    assert (lower == 0) == (compute_profile_deviance(0) < limit) and lower <= estimate < upper
    assert_allclose(
        [compute_profile_deviance(bound) for bound in (lower, upper) if bound], limit, atol=1e-5
    )


def test_summary_notes_a_boundary_variance():
    assert "boundary" in fit_one_way_design(0)[1].summary().notes[0]


def test_the_mean_of_few_groups_gets_the_t_interval_of_their_means():
    data, fit, *_ = fit_one_way_design(2)
    expected = stats.ttest_1samp(data.groupby("g")["y"].mean(), 0)
    assert_allclose(fit.interval()[LIMITS], [expected.confidence_interval()], rtol=1e-3)
    assert_allclose(
        fit.summary().tables["Parametric coefficients"]["df"], GROUP_COUNT - 1, rtol=1e-3
    )


def test_a_new_groups_response_gets_satterthwaites_interval():
    _, fit, between, within = fit_one_way_design(2)
    df = np.array([GROUP_COUNT - 1, GROUP_COUNT * (GROUP_SIZE - 1)])
    parts = np.array([between * (1 + 1 / GROUP_COUNT), within * (GROUP_SIZE - 1)]) / GROUP_SIZE / df
    half_width = stats.t.ppf(0.975, parts.sum() ** 2 / (parts**2 / df).sum()) * parts.sum() ** 0.5
    with pytest.warns(UserWarning, match="No label of 'g'"):
        interval = fit.interval({"g": [99]}, "prediction")
    assert_allclose(interval["upper"] - interval["estimate"], half_width, rtol=1e-3)


def test_group_interval_accounts_for_estimated_shrinkage():
    data, fit, between, within = fit_one_way_design(0.7)
    df = np.array([GROUP_COUNT - 1, GROUP_COUNT * (GROUP_SIZE - 1)])
    deviation = data["y"][:GROUP_SIZE].mean() - data["y"].mean()
    shrinkage, noise = within / df[1] / (between / df[0]), within / df[1] / GROUP_SIZE
    pooled = noise * shrinkage * (1 - 1 / GROUP_COUNT)
    variance, gradients = noise - pooled, np.array([pooled, noise - 2 * pooled])
    shrinkage_variance = (deviation * shrinkage) ** 2 * np.sum(2 / df)
    t = stats.t.ppf(
        0.975, np.clip(variance**2 / np.sum(gradients**2 / df), df[0], len(data) - fit.edf)
    )
    interval = fit.interval({"g": [0]})
    assert_allclose(interval["se"], variance**0.5, rtol=1e-6)
    assert_allclose(
        interval["upper"] - interval["estimate"],
        t * (variance + 2 * shrinkage_variance) ** 0.5,
        rtol=1e-3,
    )


def test_check_k_detects_an_insufficient_basis(spline):
    rng, x = np.random.default_rng(0), np.linspace(2.4, 57.6, 200)
    sufficient, small = (
        spline.refit({"times": x, "accel": rng.normal(np.sin(x * rate), 0.3)})
        for rate in (0.2, 2.5)
    )
    assert (
        sufficient.check_k()["p_value"].item() > 0.05 and small.check_k()["p_value"].item() < 0.01
    )
    errors = small.residuals.to_numpy()
    expected = [19, small.edf - 1, np.mean(np.diff(errors) ** 2) / 2 / np.mean(errors**2)]
    assert_allclose(small.check_k().iloc[0, :3], expected)
    assert spline.check_k(seed=3).equals(spline.check_k(seed=3))


def test_variance_test_is_the_f_test_in_a_balanced_layout():
    _, fit, between, within = fit_one_way_design(0.7)
    a, b = GROUP_COUNT - 1, GROUP_COUNT * (GROUP_SIZE - 1)
    f, result = between / a / (within / b), fit.test_variance(simulations=4000)
    assert_allclose(
        result.statistic, (a + b) * np.log((a * f + b) / (a + b)) - a * np.log(f), rtol=1e-6
    )
    for actual, expected in [
        (result.p_value, stats.f.sf(f, a, b)),
        (np.mean(result.simulated == 0), stats.f.cdf(1, a, b)),
    ]:
        assert abs(actual - expected) < 4 * np.sqrt(expected * (1 - expected) / 4000)
    assert fit_one_way_design(0)[1].test_variance("1 | g", 100).p_value == 1


def test_variance_test_rejects_invalid_arguments(random_slope_fit, spline):
    with pytest.raises(ValueError, match="correlated"):
        random_slope_fit.test_variance()
    with pytest.raises(ValueError, match="simulations"):
        spline.test_variance(simulations=0)


def test_influence_matches_finite_differences_in_row_count(spline):
    new, row = pd.DataFrame({"times": [20, 30, np.nan]}), 70
    influence = spline.influence(new)
    refits = [
        spline.refit(pd.concat([MCYCLE.drop(row), MCYCLE.loc[[row] * copies]]))
        for copies in range(4)
    ]
    for actual, get_value in [
        (influence.curve, lambda fit: fit.predict(new)),
        (influence.log_lam, lambda fit: np.log(fit.lam)),
        (influence.sigma, lambda fit: fit.sigma),
    ]:
        derivative_at_one = np.array([-2, -3, 6, -1]) / 6 @ [get_value(fit) for fit in refits]
        assert_allclose(actual.loc[row], derivative_at_one, rtol=0.01)
    assert_allclose(influence.se, np.linalg.norm(influence.coef - influence.coef.mean(), axis=0))


def test_influence_errors_treat_groups_as_the_units():
    data, fit, *_ = fit_one_way_design(2)
    assert_allclose(fit.influence().se, data.groupby("g")["y"].mean().sem(ddof=0), rtol=1e-6)
