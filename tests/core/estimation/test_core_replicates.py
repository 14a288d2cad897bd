"""A replicate equals the refit of its sample; the robustness and efficiency of Huber's loss."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.factorizations.dense import DenseFactorization, build_dense_factorization
from jaxsmooth.core.factorizations.schur import SchurFactorization

N = 200
rng = np.random.default_rng(0)
X, Z, NOISE = *rng.uniform(size=(2, N)), rng.normal(size=N)
TRUTH, GROUPS = np.sin(6 * X), np.arange(N) % 10
DATA = pd.DataFrame({"x": X, "z": Z, "g": GROUPS, "y": TRUTH + 0.3 * NOISE})
DATA["grouped"] = DATA.y + rng.normal(size=10)[GROUPS]
DATA["count"] = rng.poisson(3 * np.exp(TRUTH))
DATA["amount"], DATA["event"] = rng.gamma(4, np.exp(TRUTH)), rng.logistic(size=N) < 2 * TRUTH
SMOOTH = "y ~ s(x, k=10)"


def assert_replicates_are_refits(fit, scheme, count=6, **options):
    boot = fit.bootstrap(count, scheme, **options)
    curves = boot.predict(DATA, random=False)
    for i in range(count):
        refit = fit.refit(boot.sample(i))
        assert_allclose(curves[i], refit.predict(DATA, random=False), atol=1e-5 * DATA.y.std())
        assert_allclose([boot.edf[i], boot.sigma[i]], [refit.edf, refit.sigma], 1e-4)
        assert boot.status[i] == refit.status


@pytest.mark.filterwarnings("ignore:.*repeats rows")
@pytest.mark.parametrize(
    "formula, options, scheme",
    [
        (SMOOTH, {}, "pairs"),
        (SMOOTH, {}, "wild"),
        (SMOOTH, {"method": "ml"}, "bayesian"),
        (SMOOTH, {"method": "gcv"}, "pairs"),
        (SMOOTH, {"method": "loocv"}, "residual"),
        (SMOOTH, {"family": "huber"}, "wild"),
        ("count ~ s(x, k=10)", {"family": "poisson"}, "pairs"),
        ("amount ~ s(x, k=10)", {"family": "gamma"}, "pairs"),
        ("event ~ s(x, k=10)", {"family": "binomial"}, "pairs"),
        ("y ~ s(x, k=10) + s(z, k=10)", {}, "wild"),
        ("y ~ s(x, k=20) + s(z, k=16)", {}, "pairs"),
        ("grouped ~ x + (1 | g)", {}, "cluster"),
        ("grouped ~ x + (1 | g)", {}, "parametric"),
    ],
)
def test_a_replicate_is_the_refit_of_its_sample(formula, options, scheme):
    assert_replicates_are_refits(js.fit(formula, DATA, **options), scheme)


def test_schur_factorization_matches_dense_along_one_penalty():
    model = js.fit("y ~ g + s(x, k=20) + s(z, k=16)", DATA).model.working
    with jax.enable_x64(True):
        rows = Observations(DATA.y.to_numpy(), np.ones(N), np.arange(N) % 3.0)
        dense = jax.jit(build_dense_factorization)(model, rows)[0]
        start = np.array([-3.0, 2.0])
        for j, partition in enumerate(zip(*model.schur_partitions, strict=True)):
            schur = jax.jit(SchurFactorization.from_dense)(dense, start, *partition)
            for step in (-15, 0, 25):
                params = start + step * np.eye(2)[j]
                expected = jax.jit(DenseFactorization.summarize)(dense, params)
                assert_allclose(
                    jax.jit(SchurFactorization.summarize)(schur, params), expected, 1e-9, 1e-9
                )


def compute_mean_squared_errors(outlier_shift):
    """The mean squared errors of the Huber and the Gaussian spline, over 40 data sets."""
    rng, totals = np.random.default_rng(1), np.zeros(2)
    for _ in range(40):
        y = TRUTH + 0.3 * (rng.normal(size=N) + outlier_shift * (rng.permutation(N) < N // 10))
        fits = (js.fit(SMOOTH, {"x": X, "y": y}, family=name) for name in ("huber", "gaussian"))
        totals += [np.mean((fit.fitted - TRUTH) ** 2) for fit in fits]
    return totals / 40


def test_huber_is_robust_to_outliers_and_efficient_without_them():
    huber, gaussian = compute_mean_squared_errors(outlier_shift=20)
    assert huber < gaussian / 16  # a quarter, in root mean squares
    huber, gaussian = compute_mean_squared_errors(outlier_shift=0)
    assert huber < 1.15 * gaussian


@pytest.mark.parametrize("row", [3, X.argmax()])
def test_huber_fit_is_invariant_to_outlier_magnitude(row):
    near, far = (
        js.fit(SMOOTH, DATA.assign(y=DATA.y + 0.3 * size * (row == DATA.index)), family="huber")
        for size in (1e3, 1e9)
    )
    assert_allclose(far.fitted, near.fitted, atol=1e-8)
    assert_allclose([*far.lam, far.sigma, *far.se], [*near.lam, near.sigma, *near.se], 1e-6)
