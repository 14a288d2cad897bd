"""`js.ridge` against R, the paper and closed forms.

Most tests use three predictors, since each column count and method is compiled separately.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

import jaxsmooth as js
from jaxsmooth.serialization.storage import load

R = json.loads((Path(__file__).parents[1] / "reference" / "ridge.json").read_text())
THREE_PREDICTOR_SETS = [name for name in R if name != "longley"]
ROBUST_OPTIONS = [("silvapulle", "hoerl-kennard"), ("huber", 0.05)]


def build_frame(X, y):
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


def load_reference_data(name):
    return pd.DataFrame(R[name]["data"])


def simulate_data(n=60, p=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 1)) + 0.3 * rng.normal(size=(n, p))
    return build_frame(X, 2 + X @ rng.normal(size=p) + rng.normal(size=n))


def solve_normal_equations(data, k):
    """The coefficients and hat matrix, from the normal equations."""
    X = data.drop(columns="y").to_numpy()
    C = np.column_stack([np.ones(len(X)), X])
    solver = np.linalg.solve(C.T @ C + k * np.diag([0, *(len(X) * X.var(axis=0))]), C.T)
    return solver @ data["y"].to_numpy(), C @ solver, solver


def build_tourism_data(beta, variance):
    """Twenty rows with the correlations of Şamkar, Alpu and Altan's example."""
    r12, r13, r23 = 0.952667, 0.937936, 0.873023
    correlation = np.array([[1, r12, r13], [r12, 1, r23], [r13, r23, 1]])
    noise = np.random.default_rng(0).normal(size=(20, 4))
    basis = np.linalg.qr(noise - noise.mean(axis=0))[0]
    X = basis[:, :3] @ np.linalg.cholesky(correlation).T
    return build_frame(X, X @ beta + np.sqrt(16 * variance) * basis[:, 3])


def test_tourism_example():
    fit = js.ridge("y ~ .", build_tourism_data([1.2606, -0.0292, -0.3022], 0.005487))
    collinearity = fit.collinearity()
    assert_allclose(collinearity.eigenvalues, [2.84284, 0.12769, 0.02946], rtol=2e-4)
    assert_allclose(collinearity.condition_number, 96.49, rtol=2e-4)
    assert_allclose(collinearity.vif, np.diag(np.linalg.inv(collinearity.correlation)))
    assert_allclose(fit.trace([0]).iloc[0], [1.2606, -0.0292, -0.3022], rtol=1e-3)
    steps = [0.00979, 0.0149, 0.0175, 0.0188, 0.0195, 0.0198]
    assert_allclose(fit.iterations(5)["k"], steps, rtol=0.01)
    assert_allclose(fit.k_path, [fit.iterations()["k"][0], fit.k])
    assert_allclose(fit.k, 0.0149, rtol=0.01)
    assert_allclose(fit.standardized_coef, [0.9488, 0.1301, -0.1466], rtol=0.01)


def test_tourism_errors_and_robust_rows():
    data = build_tourism_data([1.2606, -0.0292, -0.3022], 0.00517)
    unshrunk, shrunk = js.ridge("y ~ .", data, k=0), js.ridge("y ~ .", data, k=0.0149)
    assert_allclose(unshrunk.se[1:], [0.339, 0.241, 0.211], rtol=0.01)
    assert_allclose(unshrunk.coef_mse * 20 * data["y"].var(ddof=0), 0.2178, rtol=0.01)
    assert_allclose(shrunk.se[1:], [0.2261, 0.1802, 0.1675], rtol=0.01)
    # The robust rows are the dummy_fit formulas with β_M for β and s for σ.
    robust = js.ridge("y ~ .", build_tourism_data([1.1785, -0.0988, -0.1946], 0.0547**2))
    assert_allclose(robust.iterations(3)["k"], [0.0062, 0.0083, 0.0090, 0.0093], rtol=0.02)
    assert_allclose(
        robust.trace([0.00928], False).iloc[0, 1:], [0.9708, 0.0142, -0.0975], atol=5e-4
    )


@pytest.mark.parametrize("name", THREE_PREDICTOR_SETS)
def test_m_estimate_matches_rlm(name):
    fit = js.ridge("y ~ .", load_reference_data(name), 0, "huber", weights=R[name].get("weights"))
    expected = R[name]["rlm"]
    assert_allclose(fit.coef, expected["coef"], rtol=1e-7)
    assert_allclose(fit.se, expected["se"], rtol=1e-7)
    assert_allclose(fit.sigma, expected["scale"], rtol=1e-7)
    assert_allclose(fit.robust_weights, expected["weights"], rtol=1e-7)


@pytest.mark.parametrize("name", R)
def test_least_squares_matches_lm_and_lm_ridge(name):
    data, expected = load_reference_data(name), R[name]["lm"]
    fit = js.ridge("y ~ .", data, 0, weights=R[name].get("weights"))
    assert_allclose([*fit.coef, fit.sigma], [*expected["coef"], expected["sigma"]], rtol=1e-9)
    assert_allclose(fit.se, expected["se"], rtol=1e-8)
    shrunk = js.ridge("y ~ .", data, 0.3, weights=R[name].get("weights"))
    assert_allclose(shrunk.interval()[["lower", "upper"]], expected["confint"], rtol=1e-8)
    interval = shrunk.interval(data.head(3), "prediction")
    assert_allclose(interval.drop(columns="se"), expected["prediction"], rtol=1e-8)
    if path := R[name].get("ridge"):
        assert_allclose(fit.trace(path["k"], standardized=False), path["coef"], rtol=1e-8)
        assert_allclose(js.ridge("y ~ .", data, path["k"][1]).coef, path["coef"][1], rtol=1e-8)


@pytest.mark.parametrize("name", ["stackloss", "trees", "rock", "air"])
def test_rules_match_lm_ridge_which_has_p_minus_two_for_p(name):
    data, expected = load_reference_data(name), R[name]["ridge"]
    actual = js.ridge("y ~ .", data).k_path[0], js.ridge("y ~ .", data, "lawless-wang").k
    assert_allclose(np.multiply(actual, len(data) / 3), [expected["hkb"], expected["lawless_wang"]])


def test_huber_fits_solve_their_equations_on_small_heavy_tailed_samples():
    rng = np.random.default_rng(0)
    for _ in range(60):
        n, k, t = rng.integers(12, 40), rng.choice([0, 0.01, 1]), rng.choice([0.8, 1.5, 3])
        X = rng.standard_t(3, (n, 3))
        data = build_frame(X, X @ rng.normal(size=3) + rng.standard_cauchy(n))
        fit = js.ridge("y ~ .", data, k, "huber", t)
        psi = np.clip(fit.residuals, -t * fit.sigma, t * fit.sigma)
        assert_allclose(fit.sigma, np.median(np.abs(fit.residuals)) / 0.6745, atol=1e-9)
        penalty_gradient = np.append(0, k * n * X.var(axis=0) * fit.coef[1:])
        assert_allclose([psi.sum(), *(psi @ X)], penalty_gradient, atol=1e-8)


def test_errors_and_leave_one_out_match_the_hat_matrix():
    data = simulate_data()
    fit, (_, hat, solver) = js.ridge("y ~ .", data, 0.1), solve_normal_equations(data, 0.1)
    assert_allclose(fit.se, fit.sigma * np.linalg.norm(solver, axis=1))
    assert_allclose(fit.edf, np.trace(hat))
    assert_allclose(fit.loo_mse, np.mean((fit.residuals / (1 - np.diag(hat))) ** 2))
    bias = fit.standardized_coef - fit.trace([0]).iloc[0]
    assert_allclose(fit.coef_mse, np.sum(fit.standardized_se**2 + bias**2))
    assert_allclose(fit.predict(data), hat @ data["y"])


def test_silvapulle_shrinks_the_m_estimate_by_the_robust_rule():
    data, expected = load_reference_data("stackloss"), R["stackloss"]["rlm"]
    fit = js.ridge("y ~ .", data, estimator="silvapulle")
    X = data.drop(columns="y").to_numpy()
    norms, correlation = np.sqrt(21 * X.var(axis=0)), np.corrcoef(X.T)

    def shrink_slopes(k):
        return np.linalg.solve(
            correlation + k * np.eye(3), correlation @ (norms * expected["coef"][1:])
        )

    first = 3 * expected["scale"] ** 2 / np.sum(shrink_slopes(0) ** 2)
    assert_allclose(
        fit.k_path, [first, 3 * expected["scale"] ** 2 / np.sum(shrink_slopes(first) ** 2)]
    )
    assert_allclose(fit.coef[1:], shrink_slopes(fit.k) / norms)
    assert_allclose(fit.interval()["se"], expected["se"])
    flags = fit.outliers()
    assert list(flags.index[flags["beyond_fences"]]) == [0, 1, 2]  # as R's boxplot.stats
    assert list(flags["downweighted"]) == [weight < 1 for weight in expected["weights"]]


def test_a_diverging_iteration_falls_back_to_its_first_value():
    data = simulate_data().assign(y=np.random.default_rng(3).normal(size=60))
    fit = js.ridge("y ~ .", data)
    assert fit.status == "k-fallback" and "diverged" in str(fit.summary())
    assert_allclose(fit.k, fit.iterations()["k"][0])
    assert fit.iterations(12)["growth"].min() > 20 * fit.collinearity().vif.mean() ** -1.3


@pytest.mark.parametrize(("estimator", "k"), ROBUST_OPTIONS)
def test_fit_is_invariant_to_outlier_magnitude(estimator, k):
    for seed in range(10):
        data = simulate_data(25, seed=seed)
        moderate, extreme = (
            js.ridge("y ~ .", data.assign(y=data["y"] + size * (data.index == 4)), k, estimator)
            for size in (1e3, 1e9)
        )
        assert_allclose(
            [*extreme.coef, *extreme.se, extreme.k],
            [*moderate.coef, *moderate.se, moderate.k],
            rtol=1e-9,
        )


@pytest.mark.parametrize(("estimator", "k"), [("least-squares", "hoerl-kennard"), *ROBUST_OPTIONS])
def test_fit_is_invariant_to_units_shifts_and_row_order(estimator, k):
    data = simulate_data().assign(w=np.linspace(1, 3, 60))
    fit = js.ridge("y ~ .", data, k, estimator, weights="w")
    for x_unit, y_unit, shift in [(1e9, 1e-9, 0), (1e-9, 1e9, 0), (1, 1, 1e9)]:
        transformed = data.assign(x0=data["x0"] * x_unit + shift, y=data["y"] * y_unit + shift)
        refitted = fit.refit(transformed.assign(w=data["w"] * 1e7).iloc[::-1])
        assert_allclose((refitted.fitted.sort_index() - shift) / y_unit, fit.fitted, atol=1e-5)
        assert_allclose([refitted.k, refitted.edf], [fit.k, fit.edf], rtol=1e-5)


def test_weights_spanning_many_orders_of_magnitude():
    data, weights = simulate_data(), np.append(np.logspace(-6, 11, 59), 0)
    C = np.column_stack([np.ones(60), data.drop(columns="y")]) * np.sqrt(weights)[:, None]
    expected = np.linalg.lstsq(C, data["y"] * np.sqrt(weights))[0]
    assert_allclose(js.ridge("y ~ .", data, 0, weights=weights).coef, expected, rtol=1e-9)


@pytest.mark.parametrize(("estimator", "k"), [("silvapulle", "hoerl-kennard"), ("huber", 0)])
@pytest.mark.parametrize("slope", [0, 2])
@pytest.mark.parametrize("outlier_shift", [0, 5, 1e9])
def test_an_exact_line_with_an_outlier(estimator, k, slope, outlier_shift):
    data = simulate_data()
    data["y"] = 3 + slope * data["x0"] + outlier_shift * (data.index == 7)
    fit = js.ridge("y ~ .", data, k, estimator)
    assert_allclose(fit.coef, [3, slope, 0, 0], atol=1e-9)
    assert (fit.sigma, fit.k, fit.status) == (0, 0, "boundary")
    assert np.isfinite(fit.summary().tables["Coefficients"].iloc[1:]).all(axis=None)


def test_limits_of_k():
    data = simulate_data()
    assert_allclose(js.ridge("y ~ .", data, 1e30).coef, [data["y"].mean(), 0, 0, 0], atol=1e-20)
    assert_allclose(js.ridge("y ~ .", data.assign(y=4.0)).coef, [4, 0, 0, 0])
    unbounded = js.ridge("y ~ .", data, 0.05, "huber", t=np.inf)
    assert_allclose(unbounded.coef, solve_normal_equations(data, 0.05)[0])


def test_collinear_and_constant_columns():
    data = simulate_data()
    collinear, constant = data.assign(x2=data["x0"] - 2 * data["x1"]), data.assign(x2=0.1)
    fit = js.ridge("y ~ .", collinear, 0.01)
    coef, _, solver = solve_normal_equations(collinear, 0.01)
    assert_allclose([fit.coef, fit.se], [coef, fit.sigma * np.linalg.norm(solver, axis=1)])
    assert fit.interval().attrs["method"] == "bayesian" and np.isinf(fit.collinearity().vif).all()
    assert_allclose(js.ridge("y ~ .", collinear, 0.01, "huber", np.inf).coef, coef)
    expected = solve_normal_equations(constant.drop(columns="x2"), 0.01)[0]
    assert_allclose(js.ridge("y ~ .", constant, 0.01).coef, [*expected, 0])
    with pytest.raises(
        ValueError, match="needs the fit at k = 0.*collinear: 'x0', 'x1', 'x2'.*gcv"
    ):
        js.ridge("y ~ .", collinear, estimator="silvapulle")
    with pytest.raises(ValueError, match="constant: 'x2'.*positive k"):
        js.ridge("y ~ .", constant, 0)
    with pytest.raises(ValueError, match='4 rows exactly. Use estimator="huber"'):
        js.ridge("y ~ .", data.head(4), estimator="silvapulle")


def test_more_predictors_than_rows():
    data = simulate_data(14, 40)
    data["y"] = data["x0"] + np.random.default_rng(1).normal(size=14)
    fit = js.ridge("y ~ .", data, "gcv")

    def compute_gcv(log_k):
        hat = solve_normal_equations(data, np.exp(log_k))[1]
        return np.sum((data["y"] - hat @ data["y"]) ** 2) / (14 - np.trace(hat)) ** 2

    assert compute_gcv(np.log(fit.k)) <= minimize_scalar(compute_gcv, bounds=(-5, 10)).fun * (
        1 + 1e-9
    )
    coef, hat, solver = solve_normal_equations(data, fit.k)
    assert_allclose([fit.coef, fit.se], [coef, fit.sigma * np.linalg.norm(solver, axis=1)])
    assert_allclose(fit.sigma**2, np.sum(fit.residuals**2) / (14 - np.trace(hat)))
    C = np.column_stack([np.ones(14), data.drop(columns="y")])
    posterior = np.linalg.inv(C.T @ C + fit.k * np.diag(14 * C.var(axis=0)))
    assert_allclose(fit.interval()["se"], fit.sigma * np.sqrt(np.diag(posterior)))
    replication = fit._fitted_model.build_replication()
    bias = replication.coef_map @ replication.bias_covariance @ replication.coef_map.T
    assert_allclose(bias / fit.sigma**2, posterior - solver @ solver.T, atol=1e-10)


def test_factors_offsets_missing_rows_and_saving(tmp_path):
    data = simulate_data().assign(g=list("abc") * 20).set_axis(np.arange(60) // 2)
    fit = js.ridge("y ~ x0 + g + offset(x1)", data, 0.1, weights=np.arange(1, 61))
    dummies = build_frame(np.column_stack([data["g"] == "b", data["g"] == "c", data["x0"]]), 0)
    dummies["y"] = (data["y"] - data["x1"]).to_numpy()
    dummy_fit = js.ridge("y ~ .", dummies, 0.1, weights=np.arange(1, 61))
    assert_allclose(fit.fitted - data["x1"], dummy_fit.fitted)
    new = data.head(3).assign(x0=[0, np.nan, 1])
    assert list(np.isnan(fit.predict(new))) == [False, True, False]
    assert fit.interval(new).iloc[1].isna().all()
    fit.save(tmp_path / "fit")
    for copy in (load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert str(copy.summary()) == str(fit.summary())
        assert_allclose(copy.refit(copy._fitted_model.frame.frame).coef, fit.coef)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x0", {"k": "hbk"}, "choose from.*'hkb'"),
        ("y ~ x0", {"k": -1}, "at least 0"),
        ("y ~ x0", {"k": np.nan}, "finite number"),
        ("y ~ x0", {"estimator": "m"}, "choose from.*'silvapulle'"),
        ("y ~ x0", {"t": 0}, "positive"),
        ("y ~ s(x0)", {}, "js.fit"),
        ("y ~ 0 + x0", {}, "intercept"),
        ("y ~ 1", {}, "at least one predictor"),
    ],
)
def test_invalid_options_raise(formula, options, message):
    with pytest.raises(ValueError, match=message):
        js.ridge(formula, simulate_data(), **options)


def test_warm_started_replicates_equal_cold_refits():
    data = simulate_data(128, seed=4)
    data.loc[:12, "y"] += 20
    fit = js.ridge("y ~ .", data, estimator="silvapulle")
    assert fit._fitted_model.build_replication().refit.args[0].warm_start is not None
    boot = fit.bootstrap(30, "pairs")
    for i in range(30):
        refitted = fit.refit(boot.sample(i))
        actual = [*boot.coef.iloc[i], boot.lam["k"][i], boot.sigma[i], boot.edf[i]]
        assert_allclose(
            actual, [*refitted.coef, refitted.k, refitted.sigma, refitted.edf], rtol=1e-7
        )


def test_replicate_without_a_level_is_rank_deficient():
    data = simulate_data(30).assign(g=["rare"] + ["usual"] * 29)
    with pytest.warns(UserWarning, match="rank-deficient"):
        boot = js.ridge("y ~ x0 + x1 + g", data, 0.1).bootstrap(30, "pairs")
    assert list(boot.failed) == [boot.counts(i)[0] == 0 for i in range(30)]


def test_influence_at_k_zero_is_the_sandwich():
    data = simulate_data()
    fit, solver = js.ridge("y ~ .", data, 0), solve_normal_equations(data, 0)[2]
    influence, effects = fit.influence(data.head(2)), (solver * fit.residuals.to_numpy()).T
    assert_allclose(influence.coef, effects, atol=1e-12)
    assert_allclose(influence.se, np.linalg.norm(effects, axis=0))
    assert_allclose(influence.curve[0], effects @ [1, *data.iloc[0, :3]], atol=1e-12)
