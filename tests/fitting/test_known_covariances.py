"""`covariances=` against generalized least squares on the covariance of the rows."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.stats import chi2

import jaxsmooth as js

OBSERVED_COUNT, LEVEL_COUNT, MARKER_COUNT = 170, 200, 180
FORMULA = "y ~ x + (1 | id)"


def generate_data():
    """A singular, shuffled kinship matrix, and one row for each of some of its levels."""
    rng = np.random.default_rng(0)
    markers = rng.normal(size=(LEVEL_COUNT, MARKER_COUNT))
    markers += rng.normal(size=(20, MARKER_COUNT))[np.arange(LEVEL_COUNT) % 20]
    markers = (markers - markers.mean(axis=0)) / np.sqrt(MARKER_COUNT)
    labels = np.array([f"line{i}" for i in rng.permutation(LEVEL_COUNT)])
    kinship = pd.DataFrame(markers @ markers.T, labels, labels)
    x, noise = rng.normal(size=(2, LEVEL_COUNT))
    y = 2 + x + 0.8 * markers @ rng.normal(size=MARKER_COUNT) + noise
    data = pd.DataFrame({"id": labels, "x": x, "y": y, "block": np.arange(LEVEL_COUNT) % 7})
    return kinship.iloc[:, ::-1], data[:OBSERVED_COUNT], data[OBSERVED_COUNT:]


KINSHIP, DATA, NEW = generate_data()


def get_kinship(rows, columns):
    return KINSHIP.loc[rows["id"], columns["id"]].to_numpy()


def evaluate_reml(covariance, data):
    """The restricted log-likelihood of a covariance that is known up to σ², and its matrix P."""
    fixed, precision = np.c_[np.ones(len(data)), data["x"]], np.linalg.inv(covariance)
    information, df = fixed.T @ precision @ fixed, len(data) - 2
    projection = precision - precision @ fixed @ np.linalg.solve(information, fixed.T @ precision)
    scale = data["y"] @ projection @ data["y"] / df
    logdet = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(information)[1]
    return -(logdet + df * (1 + np.log(2 * np.pi * scale))) / 2, projection


def compute_profile(ratio, weights=1):
    noise = np.eye(OBSERVED_COUNT) / np.asarray(weights)
    return evaluate_reml(ratio * get_kinship(DATA, DATA) + noise, DATA)[0]


@pytest.fixture(scope="module")
def fit():
    return js.fit(FORMULA, DATA, covariances={"id": KINSHIP})


def test_fit_is_the_reml_optimum(fit):
    optimum = minimize_scalar(lambda t: -compute_profile(np.exp(t)), (-2, 0), tol=1e-10)
    assert_allclose(fit.loglik, -optimum.fun, rtol=1e-11)
    assert_allclose(1 / fit.lam, np.exp(optimum.x), rtol=1e-5)


def test_levels_without_data_get_blups_errors_and_predictions(fit):
    ratio, everyone = 1 / fit.lam.item(), pd.concat([DATA, NEW])
    covariance = ratio * get_kinship(DATA, DATA) + np.eye(OBSERVED_COUNT)
    cross, prior = ratio * get_kinship(everyone, DATA), ratio * get_kinship(everyone, everyone)
    effects = cross @ evaluate_reml(covariance, DATA)[1] @ DATA["y"]
    regression = cross @ np.linalg.inv(covariance)
    variances = fit.sigma**2 * np.diag(prior - regression @ cross.T)
    assert_allclose(fit.blup().loc[everyone["id"], "Intercept"], effects)
    assert_allclose(fit.blup(se=True).loc[everyone["id"], "Intercept"] ** 2, variances)
    fixed = np.c_[np.ones(LEVEL_COUNT), everyone["x"]]
    remainder = fixed - regression @ fixed[:OBSERVED_COUNT]
    variances += np.sum(remainder @ fit.covariance.to_numpy() * remainder, axis=1)
    interval = fit.interval(everyone)
    assert_allclose(interval["estimate"], fixed @ fit.coef + effects)
    assert_allclose(interval["se"] ** 2, variances)


def test_heritability_limits_are_on_the_likelihood_contour(fit):
    heritability, mean_variance = fit.heritability(), np.diag(get_kinship(DATA, DATA)).mean()
    ratios = heritability / (1 - heritability) / mean_variance
    assert_allclose(ratios["estimate"], 1 / fit.lam)
    deviances = [2 * (fit.loglik - compute_profile(ratios[name])) for name in ("lower", "upper")]
    assert_allclose(deviances, chi2.ppf(0.95, 1), atol=1e-3)
    assert ratios["lower"] < ratios["estimate"] < ratios["upper"]


def test_saved_fit_and_refit_reuse_the_decomposition(fit, tmp_path):
    fit.save(tmp_path / "fit.jaxsmooth")
    loaded = js.load(tmp_path / "fit.jaxsmooth")
    assert_allclose(loaded.predict(NEW), fit.predict(NEW), rtol=1e-13)
    refit = loaded.refit(DATA.assign(y=2 * DATA["y"])[::-1])
    assert_allclose(refit.blup(), 2 * fit.blup(), rtol=1e-6)
    roots = [each._estimate.builder.encoder.covariances["id"].root for each in (loaded, refit)]
    assert roots[0] is roots[1]


def test_bootstrap_replicate_equals_a_refit(fit):
    bootstrap = fit.bootstrap(20, seed=1)
    refit = fit.refit(bootstrap.sample(2))
    assert_allclose(bootstrap.predict(NEW)[2], refit.predict(NEW), atol=1e-6)
    for resample in (lambda: fit.bootstrap(5, scheme="cluster"), fit.jackknife):
        with pytest.raises(ValueError, match="not independent"):
            resample()


def test_many_traits_match_single_fits(fit):
    traits = pd.DataFrame({"first": DATA["y"], "second": DATA["y"] + np.sin(9 * DATA["x"])})
    fits = js.fit_many("~ x + (1 | id)", DATA, responses=traits, covariances={"id": KINSHIP})
    expected = fit.refit(DATA.assign(y=traits["second"]))
    assert_allclose(fits.se.loc["second"], expected.se, rtol=1e-6)
    p_value = expected.summary().tables["Parametric coefficients"]["p_value"]["x"]
    assert_allclose(fits.p_value.loc["second", "x"], p_value, rtol=1e-3)
    assert_allclose(fits.predict(NEW).loc["second"], expected.predict(NEW), atol=1e-6)


@pytest.mark.usefixtures("x64")
def test_other_weights_and_their_gradient(fit):
    def compute_outputs(data):
        solution = js.core.solve(fit.model, data[0], data[1])
        return solution.log_lam[0] + solution.fitted[0], solution

    rng = np.random.default_rng(1)
    data = np.array([DATA["y"], rng.uniform(0.5, 2, OBSERVED_COUNT)])
    step = 1e-4 * rng.normal(size=data.shape)
    evaluate = jax.jit(jax.value_and_grad(compute_outputs, has_aux=True))
    (_, solution), gradient = evaluate(data)
    assert_allclose(solution.loglik, compute_profile(np.exp(-solution.log_lam[0]), data[1]))
    change = evaluate(data + step)[0][0] - evaluate(data - step)[0][0]
    assert_allclose(np.vdot(gradient, step), change / 2, rtol=1e-5)


def test_repeated_rows_with_weights_and_another_factor():
    rng = np.random.default_rng(2)
    data = DATA.sample(400, replace=True, random_state=0).reset_index(drop=True)
    data["block"], data["w"] = rng.integers(0, 7, 400), rng.uniform(0.5, 2, 400)
    data["y"] += rng.normal(size=7)[data["block"]] + rng.normal(size=400)
    fit = js.fit("y ~ x + (1 | block) + (1 | id)", data, weights="w", covariances={"id": KINSHIP})
    parts = [data[["block"]].to_numpy() == data["block"].to_numpy(), get_kinship(data, data)]

    def compute_loglik(lam):
        covariance = np.diag(1 / data["w"]) + parts[0] / lam[0] + parts[1] / lam[1]
        return evaluate_reml(covariance, data)[0]

    lam = fit.lam.to_numpy()
    assert_allclose(fit.loglik, compute_loglik(lam), rtol=1e-11)
    assert all(compute_loglik(lam * (1 + 1e-3 * e)) < fit.loglik for e in [*np.eye(2), *-np.eye(2)])


def test_identity_matrix_gives_independent_levels():
    data = js.datasets.load("sleepstudy")
    levels, formula = data["Subject"].unique(), "Reaction ~ Days + (Days | Subject)"
    identity = pd.DataFrame(np.eye(len(levels)), levels, levels.astype(str))
    fit, expected = js.fit(formula, data, covariances={"Subject": identity}), js.fit(formula, data)
    assert_allclose(fit.loglik, expected.loglik)
    assert_allclose(fit.blup(), expected.blup(), atol=1e-5)
    assert_allclose(fit.blup(se=True), expected.blup(se=True), rtol=1e-6)


def replace_entries(value, *positions):
    matrix = KINSHIP.copy()
    for row, column in positions:
        matrix.loc[row, column] = value
    return matrix


FIRST, SECOND, UNOBSERVED = DATA["id"][0], DATA["id"][1], NEW["id"].iloc[0]


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (replace_entries(0.5, (FIRST, SECOND)), f"not symmetric: .*{FIRST}"),
        (replace_entries(9.0, (FIRST, SECOND), (SECOND, FIRST)), "not positive semi-definite"),
        (replace_entries(0.0, (UNOBSERVED, UNOBSERVED)), "not positive semi-definite"),
        (replace_entries(np.nan, (FIRST, FIRST)), f"must be finite, but is nan at .*{FIRST}"),
        (KINSHIP.drop(index=FIRST, columns=FIRST), f"lacks 1 of the 170 levels .*{FIRST}"),
        (KINSHIP.drop(index=FIRST), "must be square"),
        (KINSHIP.rename(columns={FIRST: "other"}), f"no column for '{FIRST}'"),
        (KINSHIP.rename(index={FIRST: SECOND}), f"repeats the level '{SECOND}'"),
        (KINSHIP.to_numpy(), "must be a pandas DataFrame"),
        (0 * KINSHIP, "is zero"),
        (0 * KINSHIP + np.eye(LEVEL_COUNT)[::-1], "confounded with the residual variance"),
    ],
)
def test_invalid_matrix_is_refused(matrix, message):
    with pytest.raises((ValueError, TypeError), match=message):
        js.fit(FORMULA, DATA, covariances={"id": matrix})


def test_unknown_factor_is_refused():
    with pytest.raises(ValueError, match="covariances.*'id'"):
        js.fit(FORMULA, DATA, covariances={"Id": KINSHIP})
