"""Fits with many nested or crossed levels, against dense evaluations and finite differences."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth import core
from jaxsmooth.core.factorizations.dense import build_dense_factorization
from jaxsmooth.core.factorizations.expansion import ExpandedFactorization
from jaxsmooth.fitting.preparation import prepare_model

ROW_COUNT = 900
NESTED = "y ~ x + (1 | parent) + (1 | a)"


def generate_data():
    rng = np.random.default_rng(0)
    a, b = rng.permutation(ROW_COUNT) % 360, rng.permutation(ROW_COUNT) % 270
    parent, x = np.r_[np.arange(135), rng.integers(0, 135, 225)][a], rng.normal(size=ROW_COUNT)
    effects = rng.normal(size=(3, 360))
    y = x + effects[0, a] + 0.7 * effects[1, b] + effects[2, parent] + rng.normal(size=ROW_COUNT)
    weights = rng.uniform(0.5, 2, ROW_COUNT)
    return pd.DataFrame({"a": a, "b": b, "parent": parent, "x": x, "y": y, "w": weights})


DATA = generate_data()


def create_builder(formula, data=DATA):
    return prepare_model(formula, data)[0]


@pytest.fixture(scope="module")
def fit():
    """`a` is nested in `parent`, and crossed with `b`."""
    return js.fit(f"{NESTED} + (1 | b)", DATA, weights="w")


def build_indicators(fit, data):
    factors = [label.removeprefix("(1 | ")[:-1] for label in fit.lam.index]
    return {name: 1.0 * (data[[name]].to_numpy() == np.unique(DATA[name])) for name in factors}


def compute_reml(log_lam, indicators):
    """The restricted log-likelihood, from the covariance of the rows."""
    terms = zip(np.exp(-log_lam), indicators.values(), strict=True)
    covariance = np.diag(1 / DATA["w"]) + sum(ratio * z @ z.T for ratio, z in terms)
    root = np.linalg.cholesky(covariance)
    columns = np.linalg.solve(root, np.c_[np.ones(ROW_COUNT), DATA[["x", "y"]]])
    pivots, df = np.abs(np.diag(np.linalg.qr(columns, mode="r"))), ROW_COUNT - 2
    logdet = np.log(np.diag(root)).sum() + np.log(pivots[:2]).sum()
    return -logdet - df / 2 * (1 + np.log(2 * np.pi * pivots[2] ** 2 / df))


@pytest.mark.parametrize("is_crossed", [True, False])
def test_fit_maximizes_the_dense_likelihood(fit, is_crossed):
    fit = fit if is_crossed else js.fit(NESTED, DATA, weights="w")
    indicators, log_lam = build_indicators(fit, DATA), np.log(fit.lam.to_numpy())
    assert_allclose(fit.loglik, compute_reml(log_lam, indicators), rtol=1e-11)
    for step in 1e-4 * np.eye(len(log_lam)):
        change = compute_reml(log_lam + step, indicators) - compute_reml(log_lam - step, indicators)
        assert abs(change) / 2e-4 < 1e-4


def test_errors_match_the_mixed_model_equations(fit):
    new = DATA[:20].assign(b=DATA["b"][20:40].to_numpy(), parent=DATA["parent"][10:30].to_numpy())
    columns, new_columns = (
        np.column_stack([np.ones(len(data)), data["x"], *build_indicators(fit, data).values()])
        for data in (DATA, new)
    )
    level_counts = {name: DATA[name].nunique() for name in build_indicators(fit, DATA)}
    penalty = np.diag(np.r_[0, 0, np.repeat(fit.lam, list(level_counts.values()))])
    system = columns.T * DATA["w"].to_numpy() @ columns + penalty
    inverse = np.linalg.inv(system)
    coef = inverse @ (columns.T @ (DATA["w"] * DATA["y"]))
    interval = fit.interval(new)
    assert_allclose(interval["estimate"], new_columns @ coef)
    variances = np.sum(new_columns @ inverse * new_columns, axis=1)
    assert_allclose(interval["se"], fit.sigma * np.sqrt(variances))
    assert_allclose(fit.leverage, DATA["w"] * np.sum(columns @ inverse * columns, axis=1))
    assert_allclose(np.concatenate([fit.blup(name) for name in level_counts])[:, 0], coef[2:])
    errors = np.concatenate([fit.blup(name, se=True) for name in level_counts])[:, 0]
    assert_allclose(errors, fit.sigma * np.sqrt(np.diag(np.linalg.inv(system[2:, 2:]))))


def test_bootstrap_replicate_equals_a_refit(fit):
    bootstrap = fit.bootstrap(3, seed=1)
    assert_allclose(bootstrap.lam.iloc[2], fit.refit(bootstrap.sample(2)).lam, rtol=1e-5)
    assert np.isfinite(bootstrap.interval().to_numpy()).all()


@pytest.mark.usefixtures("x64")
def test_gradient_matches_finite_differences(fit):
    def compute_output(data):
        solution = core.solve(fit.model, data[0], data[1])
        return solution.coef[1] + solution.log_lam.sum() + solution.fitted[0]

    data = DATA[["y", "w"]].to_numpy().T
    direction = np.random.default_rng(0).normal(size=data.shape)
    change = compute_output(data + 1e-4 * direction) - compute_output(data - 1e-4 * direction)
    assert_allclose(np.vdot(jax.grad(compute_output)(data), direction), change / 2e-4, rtol=1e-4)


@pytest.mark.usefixtures("x64")
def test_expansion_approximates_the_derivatives_of_autodiff():
    builder = create_builder("y ~ s(x, k=5) + (1 | a) + (1 | parent) + (1 | b)")
    model, rows = builder.build_model(), builder.build_observations()
    rows = jax.tree.map(lambda values: values[:ROW_COUNT], rows)

    @jax.jit
    def differentiate(model, params):
        factor, results = build_dense_factorization(model, rows)[0], []
        for candidate in (factor, ExpandedFactorization(factor)):
            summarize = lambda x: jax.numpy.stack(candidate.summarize(x, True))  # noqa: E731, B023
            jacobian = jax.jacfwd(summarize)
            results.append((summarize(params), jacobian(params), jax.jacfwd(jacobian)(params)))
        return results

    expected, actual = differentiate(model, np.array([-3, 0.2, 1, -0.5]))
    for order in (0, 1):
        assert_allclose(actual[order], expected[order], rtol=1e-8, atol=1e-9)
    assert_allclose(actual[2][1], expected[2][1], rtol=1e-8, atol=1e-9)
    # The Hessian of the log-determinant is estimated.
    units = np.sqrt(np.abs(np.diag(expected[2][0])))
    assert np.abs((actual[2][0] - expected[2][0]) / units / units[:, None]).max() < 0.02


def test_only_crossed_levels_count_towards_the_column_limit():
    index = np.arange(24_000)
    data = pd.DataFrame({"y": np.sin(index), "a": index // 2, "b": index // 4, "c": index % 6001})
    assert create_builder("y ~ (1 | a) + (1 | b)", data).build_model().design.sizes == [1, 6000]
    # `b` has more effects than `a` here, but is still eliminated after it.
    builder = create_builder("y ~ (1 | a) + (u + v | b)", data.assign(u=index % 4, v=index % 3))
    assert builder.build_model().design.dense_block_indices == [0]
    with pytest.raises(ValueError, match="6,002 columns to factor"):
        js.fit("y ~ (1 | a) + (1 | c)", data)
