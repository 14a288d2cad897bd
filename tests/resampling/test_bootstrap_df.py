"""The default bootstrap interval's degrees of freedom, against closed forms, NumPy and R."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxsmooth as js
from jaxsmooth.analysis import sandwich
from jaxsmooth.batch import sizes
from jaxsmooth.resampling.bootstrap_df import compute_variance_correction
from jaxsmooth.resampling.plan import ResamplingPlan

REFERENCE = json.loads((Path(__file__).parents[1] / "reference/bootstrap_df.json").read_text())
DATA = pd.DataFrame(REFERENCE["data"])
DESIGN = np.column_stack([np.ones(len(DATA)), DATA["x"], DATA["treated"]])
GROUP_INDICATORS = np.eye(6)[DATA["g"]]
WEIGHTS = np.random.default_rng(0).uniform(0.3, 3, len(DATA))


def get_critical_values(table):
    return ((table["upper"] - table["estimate"]) / table["se"]).to_numpy()


def get_correction(fit, plan):
    model = fit._fitted_model.build_replication()
    return compute_variance_correction(model, plan, model.coef_map)[:2]


def compute_dense_correction(design, covariance, units, corrects_leverage, penalty=0.0):
    """The df and the bias factor of each coefficient's sandwich, from n by n matrices."""
    precision = np.linalg.inv(covariance)
    posterior = np.linalg.inv(design.T @ precision @ design + penalty)
    influence = precision @ design @ posterior
    residual_covariance = covariance - design @ posterior @ design.T
    scale = (1 - np.diag(design @ influence.T)) ** (-0.5 * corrects_leverage)
    results = []
    for column, total in zip(influence.T, np.diag(posterior), strict=True):
        scores = units * (column * scale)[:, None]
        eigenvalues = np.linalg.eigvalsh(scores.T @ residual_covariance @ scores)
        factor = column @ covariance @ column / eigenvalues.sum()
        results.append([total**2 / np.sum((factor * eigenvalues) ** 2), factor])
    return np.transpose(results)


def test_parametric_df_match_lmertest():
    boot = js.fit("y ~ x + treated + (1 | g)", DATA).bootstrap(20)
    table = pd.concat([boot.interval(), boot.interval({"x": [6.0], "treated": [1]})])
    expected = stats.t.ppf(0.975, [*REFERENCE["df"], REFERENCE["curve_df"]])
    np.testing.assert_allclose(get_critical_values(table), expected, rtol=1e-3)


def test_zero_variance_estimate_limits_df_between_groups_only():
    data = DATA.assign(g=np.repeat(np.arange(4), 11))
    data[["x", "y"]] -= data.groupby("g")[["x", "y"]].transform("mean")
    fit = js.fit("y ~ x + treated + (1 | g)", data.assign(treated=data["g"] % 2))
    assert fit.status == "boundary"
    actual = get_correction(fit, ResamplingPlan("parametric"))[0]
    np.testing.assert_allclose(actual, [3, 41, 3], rtol=1e-3)


@pytest.mark.parametrize("estimator", [js.fit, js.ridge])
def test_level_mean_has_one_df_fewer_than_its_rows(estimator):
    row_counts = np.array([3, 5, 36])
    data = DATA.assign(f=np.repeat(["a", "b", "c"], row_counts))
    boot, new = estimator("y ~ f", data).bootstrap(4000), {"f": ["a", "b", "c", None]}
    table = boot.interval(new)
    np.testing.assert_allclose(get_critical_values(table)[:3], stats.t.ppf(0.975, row_counts - 1))
    np.testing.assert_allclose(table["se"][:3], data.groupby("f")["y"].sem(), rtol=0.05)
    assert table.iloc[3].isna().all()

    band = get_critical_values(boot.interval(new, kind="simultaneous"))[:3]
    tails = stats.t.sf(band, row_counts - 1)
    np.testing.assert_allclose(tails, tails[0])
    assert 2 * tails[0] == pytest.approx(1 - 0.95 ** (1 / 3), rel=0.2)  # Šidák's level


@pytest.mark.parametrize("estimator", [js.fit, js.ridge])
@pytest.mark.parametrize("scheme", ["wild", "cluster", "wild-cluster", "block"])
def test_correction_matches_dense_algebra(estimator, scheme, monkeypatch):
    monkeypatch.setattr(sizes, "BLOCK_FLOATS", 64)  # several blocks of rows and of targets
    design = DESIGN.copy()
    design[0, 1] = 25  # leverage above 0.9
    fit = estimator("y ~ x + treated", DATA.assign(x=design[:, 1]), weights=WEIGHTS)
    codes = {"wild": np.arange(44), "block": np.arange(44) // 15}.get(scheme, DATA["g"].to_numpy())
    plan = ResamplingPlan(
        scheme, codes if "cluster" in scheme else None, None, 15 if scheme == "block" else None
    )
    units = np.eye(codes.max() + 1)[codes]
    expected = compute_dense_correction(design, np.diag(1 / WEIGHTS), units, "wild" in scheme)
    np.testing.assert_allclose(get_correction(fit, plan), expected, rtol=1e-8)


def test_cluster_correction_uses_the_random_effect_covariance():
    fit = js.fit("y ~ x + treated + (1 | g)", DATA)
    covariance = np.eye(44) + GROUP_INDICATORS @ GROUP_INDICATORS.T / fit.lam.iloc[0]
    expected = compute_dense_correction(DESIGN, covariance, GROUP_INDICATORS, False)
    actual = get_correction(fit, ResamplingPlan("cluster", DATA["g"].to_numpy()))
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


def test_smooth_df_count_the_bias_term_as_known():
    fit = js.fit("y ~ s(x, k=6)", DATA, lam=1.0)
    model = fit._fitted_model.build_replication()
    design = fit._fitted_model.build_linear_map(DATA).matrix
    to_parameters = np.linalg.pinv(model.coef_map)
    posterior = to_parameters @ fit.covariance.to_numpy() @ to_parameters.T / fit.sigma**2
    penalty = np.linalg.inv(posterior) - design.T @ design
    df, factor = compute_dense_correction(design, np.eye(44), np.eye(44), True, penalty)
    actual = compute_variance_correction(model, ResamplingPlan("wild"), np.eye(len(posterior)))[:2]
    np.testing.assert_allclose(actual, [df.clip(max=44 - fit.edf), factor], rtol=1e-6)


def test_wild_cluster_interval_is_the_t_test_of_cluster_means():
    g = np.repeat(np.arange(4), 11)
    data = DATA.assign(g=g, treated=g % 2, y=DATA["y"] + 3 * (g > 1))
    table = js.fit("y ~ treated + (1 | g)", data).bootstrap(4000, "wild-cluster").interval()
    means = data.groupby("g")["y"].mean()
    lower, upper = stats.ttest_ind(means[1::2], means[::2]).confidence_interval()
    np.testing.assert_allclose(get_critical_values(table)[1], stats.t.ppf(0.975, 2))
    assert table["upper"].iloc[1] - table["lower"].iloc[1] == pytest.approx(upper - lower, 0.03)


@pytest.mark.parametrize("cluster_size", [1, 2])
def test_sampled_units_keep_a_rare_level_exact(cluster_size):
    unit_counts = np.array([3, 20_000])
    design = np.eye(2)[np.repeat([0, 1], cluster_size * unit_counts)]
    inverse = np.diag(1 / design.sum(axis=0))
    fit = sandwich.Linearization(
        len(design), np.sqrt(inverse), lambda rows: (design[rows], design[rows] @ inverse)
    )
    if cluster_size == 1:
        moments = sandwich.compute_row_moments(fit, np.eye(2))
    else:
        codes = np.arange(len(design)) // cluster_size
        moments = sandwich.compute_cluster_moments(fit, np.eye(2), codes, False)
    assert len(sandwich.sample_units(fit.leverage)[0]) <= sandwich.MIN_SAMPLED_UNITS
    df = moments.mean**2 / moments.square_trace
    assert df[0] == pytest.approx(2) and df[1] == pytest.approx(19_999, rel=0.02)


@pytest.mark.parametrize("estimator", [js.fit, js.ridge])
def test_level_with_one_row_uses_the_pooled_variance(estimator):
    data = DATA.assign(f=np.repeat(["a", "b", "c"], [1, 5, 38]))
    fit = estimator("y ~ f", data, **({"k": 0.0} if estimator is js.ridge else {}))
    table = fit.bootstrap(20).interval({"f": ["a", "b", "c"]})
    residuals = data["y"] - data.groupby("f")["y"].transform("mean")
    assert table["se"][0] == pytest.approx(np.sqrt(residuals @ residuals / 41))
    np.testing.assert_allclose(get_critical_values(table), stats.t.ppf(0.975, [41, 4, 37]))
