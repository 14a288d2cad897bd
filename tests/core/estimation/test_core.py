"""Each factorization against a dense NumPy reference, and the contract of `core`'s interface."""

import re

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from numpy_reference import (
    NumpyReferenceModel,
    build_hinge_design,
    build_indicator_design,
    build_line_design,
)

import jaxsmooth as js
from jaxsmooth import core

METHODS = ("reml", "ml", "gcv", "loocv")
KNOTS, GRID = np.arange(1, 9) / 9, np.linspace(-12, 12, 97)
SMOOTH = f's(x, bs="trunc", knots={KNOTS.tolist()})'


def generate_data(n):
    rng = np.random.default_rng(0)
    x, z, g, h = *rng.uniform(size=(2, n)), rng.integers(12, size=n), rng.integers(5, size=n)
    w = rng.uniform(0.5, 2, n)
    y = np.sin(6 * x) + 0.3 * rng.normal(size=n) / np.sqrt(w)
    u = rng.normal(size=(3, 12))
    grouped = y + u[0, g] + (u[1, g] + u[0, g] / 2) * z + u[2, h]
    responses = {"y": y, "additive": y + np.cos(5 * z), "grouped": grouped}
    return {"x": x, "z": z, "g": g, "h": h, "w": w, **responses}


DATA = generate_data(200)
X, Y, W = DATA["x"], DATA["y"], DATA["w"]
REFERENCE = NumpyReferenceModel(build_line_design(X), [build_hinge_design(X, KNOTS)], Y, W)
COUNTS = np.random.default_rng(1).multinomial(200, np.full(200, 1 / 200), 3).astype(float)


def assert_stationary(evaluate, method, parameters, step=1e-4):
    """The reference criterion has a minimum within 1e-4 along each coordinate."""
    for offset in step * np.eye(len(parameters)):
        down, center, up = (evaluate(parameters + sign * offset)[method] for sign in (-1, 0, 1))
        assert abs(up - down) / 2 < (up - 2 * center + down), (method, offset)


def assert_same_fit(fit, expected, method):
    assert_allclose(fit.fitted, expected["fitted"], atol=1e-8)
    assert_allclose(fit.edf, expected["edf"], 1e-8)
    assert_allclose(-fit.loglik, expected["ml" if method == "ml" else "reml"], 1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_diagonalized_matches_reference(method):
    fit = js.fit(f"y ~ {SMOOTH}", DATA, method, weights="w")
    log_lam = np.log(fit.lam.iloc[0])
    assert_allclose(log_lam, REFERENCE.find_optimal_log_lam(method, GRID), atol=1e-5)
    assert_same_fit(fit, REFERENCE.evaluate(log_lam), method)


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_of_counts_equals_repeated_rows(x64, method):
    """The banded factorization, except for leave-one-out CV, which diagonalizes each element."""
    solutions = jax.vmap(lambda c: core.smooth(X, Y, KNOTS, W, "trunc", method, counts=c))(COUNTS)
    for i, counts in enumerate(COUNTS):
        solution = jax.tree.map(lambda a, i=i: np.asarray(a)[i], solutions)
        reference = REFERENCE.repeat_rows(counts)
        assert_allclose(solution.log_lam, reference.find_optimal_log_lam(method, GRID), atol=1e-5)
        repeated = solution._replace(fitted=np.repeat(solution.fitted, counts.astype(int)))
        assert_same_fit(repeated, reference.evaluate(solution.log_lam), method)


def build_additive_reference(data):
    x, z = data["x"], data["z"]
    randoms = [build_hinge_design(x, KNOTS), build_hinge_design(z, KNOTS)]
    return NumpyReferenceModel(
        np.column_stack([build_line_design(x), z]), randoms, data["additive"], data["w"]
    )


@pytest.mark.parametrize(
    "n, method",
    [*((200, method) for method in METHODS), (8000, "loocv"), (17_000, "reml")],
    ids=[*METHODS, "unformed", "chunked"],
)
def test_dense_matches_reference(n, method):
    data = generate_data(n)
    fit = js.fit(f"additive ~ {SMOOTH} + {SMOOTH.replace('x', 'z')}", data, method, weights="w")
    reference, log_lam = build_additive_reference(data), np.log(fit.lam.to_numpy())
    assert_stationary(reference.evaluate, method, log_lam, 1e-2 if n > 200 else 1e-4)
    assert_same_fit(fit, reference.evaluate(log_lam), method)


MIXED = f"grouped ~ {SMOOTH} + z + (1 + z | g) + (1 | h)"


def evaluate_mixed_reference(parameters):
    (a, b, c), groups, z = parameters[2:], build_indicator_design(DATA["g"]), DATA["z"][:, None]
    slopes = np.hstack([groups * (a + b * z), groups * c * z])
    randoms = [build_hinge_design(X, KNOTS), build_indicator_design(DATA["h"]), slopes]
    return NumpyReferenceModel(
        np.hstack([build_line_design(X), z]), randoms, DATA["grouped"], W
    ).evaluate([*parameters[:2], 0])


@pytest.fixture(scope="module")
def mixed():
    return js.fit(MIXED, DATA, weights="w")


def test_blocked_matches_reference(mixed):
    parameters = np.concatenate([np.log(mixed.lam), mixed.theta])
    assert_stationary(evaluate_mixed_reference, "reml", parameters)
    assert_same_fit(mixed, evaluate_mixed_reference(parameters), "reml")


@pytest.mark.parametrize("method", METHODS)
def test_blocked_criteria_match_reference(x64, mixed, method):
    parameters = np.array([-1.0, 0.5, 2, -1, 1.5])
    score = getattr(core, method)(
        parameters[:2], mixed.model, DATA["grouped"], W, theta=parameters[2:]
    )
    assert_allclose(score, evaluate_mixed_reference(parameters)[method], 1e-10)


def test_core_solve_reproduces_fit_from_its_model(x64, mixed):
    log_lam, rows = np.log(mixed.lam.to_numpy()), (mixed.model, DATA["grouped"], W)
    solution = core.solve(*rows, log_lam=log_lam, theta=mixed.theta)
    assert_allclose(solution.coef, mixed.coef, 1e-8)
    assert_allclose(solution.fitted, mixed.fitted, atol=1e-9)
    assert_allclose(core.reml(log_lam, *rows, theta=mixed.theta), -mixed.loglik, 1e-11)
    gradient = jax.grad(core.penalized_loss)(
        mixed.coef.to_numpy(), log_lam, *rows, theta=mixed.theta
    )
    assert_allclose(gradient, 0, atol=1e-8)


def test_zero_weight_rows_ignore_nan_responses(x64):
    model, is_absent = core.spline_model(X, KNOTS, "trunc"), np.arange(200) % 7 == 0
    rows = (model, np.where(is_absent, np.nan, Y), W * ~is_absent)
    expected = REFERENCE.repeat_rows(~is_absent).evaluate(-3.0)
    assert_allclose(core.reml(-3.0, *rows), expected["reml"], 1e-11)
    assert_allclose(
        core.solve(*rows, log_lam=-3.0).fitted[~is_absent], expected["fitted"], atol=1e-10
    )


def test_gcv_selects_the_global_minimum():
    knots = np.arange(1, 31) / 31
    y = np.sin(4 * X) + 0.12 * np.sin(60 * X) + 0.3 * np.random.default_rng(3).normal(size=200)
    fit = js.fit(f'y ~ s(x, bs="trunc", knots={knots.tolist()})', {"x": X, "y": y}, "gcv")
    boot = fit.bootstrap(24, "wild")
    samples = [y, *(boot.sample(i)["y"].to_numpy() for i in range(24))]
    two_minima = []
    for y, lam in zip(samples, [*fit.lam, *boot.lam.iloc[:, 0]], strict=True):
        reference = NumpyReferenceModel(
            build_line_design(X), [build_hinge_design(X, knots)], y, np.ones(200)
        )
        scores = np.array([reference.evaluate(log_lam)["gcv"] for log_lam in GRID[:60]])
        assert reference.evaluate(np.log(lam))["gcv"] <= scores.min() * (1 + 1e-9)
        if np.sum((scores[1:-1] < scores[:-2]) & (scores[1:-1] < scores[2:])) > 1:
            two_minima.append(np.log(lam))
    assert len(two_minima) >= 5 and np.ptp(two_minima) > 3  # each is global in some sample


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.adam(0.05)], ids=["lbfgs", "adam"])
def test_optax_optimizers_match_reference(optimizer):
    fit = js.fit(f"y ~ {SMOOTH}", DATA, weights="w", optimizer=optimizer)
    assert fit.status == "converged"
    assert_allclose(np.log(fit.lam), REFERENCE.find_optimal_log_lam("reml", GRID), atol=1e-5)


def test_float32_and_integer_input(x64):
    x, y = X.astype(np.float32), np.round(10 * Y).astype(np.int32)
    solution = core.smooth(x, y, KNOTS.tolist(), bs="trunc", log_lam=-3)
    reference = NumpyReferenceModel(
        build_line_design(x), [build_hinge_design(x.astype(float), KNOTS)], y, np.ones(200)
    )
    assert solution.fitted.dtype == np.float64
    assert_allclose(solution.fitted, reference.evaluate(-3.0)["fitted"], atol=1e-9)


def test_core_raises_without_x64(mixed):
    for call in (
        lambda: core.smooth(X, Y, KNOTS),
        lambda: core.basis(X, KNOTS),
        lambda: core.Model(build_line_design(X), np.eye(2)),
        lambda: core.solve(mixed.model, Y),
        lambda: core.gcv(0.0, mixed.model, Y),
    ):
        with pytest.raises(RuntimeError, match=r'jax.config.update\("jax_enable_x64", True\)'):
            call()


def test_large_balanced_design_matches_anova_estimates():
    rng = np.random.default_rng(0)
    y = 100 + rng.normal(size=(35_000, 1)) + rng.normal(size=(35_000, 4))
    fit = js.fit("y ~ (1 | g)", {"y": y.ravel(), "g": np.arange(y.size) // 4})
    within, mean_variance = y.var(1, ddof=1).mean(), y.mean(1).var(ddof=1)
    expected = [y.mean(), np.sqrt(mean_variance / len(y)), np.sqrt(within)]
    assert_allclose([*fit.coef, *fit.se, fit.sigma], expected, 1e-7)


def test_fifty_sizes_compile_at_most_three_times(caplog):
    sizes = np.linspace(200, 400, 50).astype(int)
    with jax.log_compiles():
        for n in sizes:
            js.fit("y ~ s(x)", generate_data(n))
    assert 1 <= sum(record.getMessage().startswith("Compiling") for record in caplog.records) <= 3


@pytest.mark.parametrize("family", ["gaussian", "huber", "poisson"])
def test_batched_programs_lower_for_cuda(x64, family):
    def compute_edf(counts):
        return core.smooth(X, np.abs(Y), KNOTS, family=family, counts=counts).edf

    program = jax.jit(jax.vmap(jax.grad(compute_edf) if family == "gaussian" else compute_edf))
    module = jax.export.export(program, platforms=["cuda"])(COUNTS).mlir_module()
    assert "@cusolver" in module or "stablehlo.cholesky" in module
    assert not re.search(r"custom_call @\w*(lapack|callback)", module)
