"""Derivatives of fits, including parameter selection, against central differences of refits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth import batch, core

pytestmark = pytest.mark.usefixtures("x64")

N = 60
rng = np.random.default_rng(0)
X, Z, NOISE = np.sort(rng.uniform(size=N)), rng.uniform(size=N), rng.normal(size=N)
Y = np.sin(6 * X) + 0.3 * NOISE
ROWS = {"weights": rng.uniform(0.5, 2, N), "counts": rng.uniform(0.5, 2, N)}
KNOTS, NEW = np.linspace(0, 1, 6), np.array([-0.1, 0.33, 0.71, 1.2])
GROUPS = np.arange(N) % 10
EFFECTS = rng.normal(size=(10, 2))[GROUPS]
COUNT_RESPONSE = rng.poisson(4 * np.exp(np.sin(6 * X))) + 1.0

# Two polynomials, each with a separate penalty. Perturbing a penalty's root preserves its rank.
DESIGN = np.column_stack([np.vander(2 * X - 1, 5), np.vander(2 * Z - 1, 4)[:, :3]])
ROOTS = np.stack([np.eye(8)[:3], np.eye(8)[5:] * [[1], [1], [0]]])
ADDITIVE = Y + np.sin(4 * Z)


def assert_differences_agree(function, arguments, step=1e-5):
    """Each output's reverse-mode derivative along a random direction in each argument."""
    rng = np.random.default_rng(1)

    @jax.jit
    def evaluate(arguments, cotangents):
        outputs, pullback = jax.vjp(lambda named: function(**named), arguments)
        return outputs, pullback({name: cotangents[name] + 0 * outputs[name] for name in outputs})

    shapes = jax.eval_shape(lambda named: function(**named), arguments)
    probes = {name: rng.normal(size=out.shape) for name, out in shapes.items()}
    zero_cotangents = {name: np.zeros(out.shape) for name, out in shapes.items()}
    gradients_by_output = {
        out: evaluate(arguments, zero_cotangents | {out: probes[out]})[1][0] for out in shapes
    }
    for name, value in arguments.items():
        direction = rng.normal(size=np.shape(value)) * (np.asarray(value) != 0)
        up, down = (
            evaluate(arguments | {name: value + sign * step * direction}, zero_cotangents)[0]
            for sign in (1, -1)
        )
        for out, probe in probes.items():
            difference = np.sum(probe * (np.asarray(up[out]) - np.asarray(down[out]))) / (2 * step)
            derivative = np.sum(np.asarray(gradients_by_output[out][name]) * direction)
            assert_allclose(derivative, difference, 1e-5, 1e-7, err_msg=f"{out} in {name}")


def get_numeric_fields(solution):
    names = ("coef", "fitted", "log_lam", "edf", "sigma", "loglik")
    return {name: getattr(solution, name) for name in names}


def test_gradients_of_smooth_curve_and_standard_errors():
    def fit(x, y, knots, new, **rows):
        solution = core.smooth(x, y, knots, **rows)
        columns = core.basis(new, knots)
        covariance = core.covariance(core.spline_model(x, knots), solution, y, **rows)
        se = jnp.sqrt(jnp.diag(columns @ covariance @ columns.T))
        return get_numeric_fields(solution) | {"curve": columns @ solution.coef, "se": se}

    assert_differences_agree(fit, {"x": X, "y": Y, "knots": KNOTS, "new": NEW, **ROWS})


def test_gradients_in_design_and_penalties():
    def fit(design, roots, y, **rows):
        return get_numeric_fields(
            core.solve(core.Model(design, roots.mT @ roots), y, method="ml", **rows)
        )

    roots = ROOTS + 0.1 * np.roll(ROOTS, 1, axis=2)
    assert_differences_agree(fit, {"design": DESIGN, "roots": roots, "y": ADDITIVE, **ROWS})


def test_gradients_of_criteria_at_fixed_lam():
    model = core.Model(DESIGN, ROOTS.mT @ ROOTS)

    def compute_scores(coef, log_lam, y, **rows):
        criteria = (core.reml, core.ml, core.gcv, core.loocv)
        return {
            "fitted": core.solve(model, y, log_lam=log_lam, **rows).fitted,
            "loss": core.penalized_loss(coef, log_lam, model, y, **rows),
            **{score.__name__: score(log_lam, model, y, **rows) for score in criteria},
        }

    arguments = {"coef": NOISE[:8], "log_lam": np.array([-2.0, 1.0]), "y": ADDITIVE, **ROWS}
    assert_differences_agree(compute_scores, arguments)


def test_gradients_of_huber_scale_and_threshold():
    model = core.spline_model(X, KNOTS)

    def fit(y, t, **rows):
        return get_numeric_fields(core.solve(model, y, family="huber", t=t, **rows))

    y = Y + 5 * (np.arange(N) % 13 == 5)
    assert_differences_agree(fit, {"y": y, "t": np.float64(1.5), **ROWS})


def test_gradients_with_estimated_dispersion():
    model = core.spline_model(X, KNOTS)

    def fit(y, **rows):
        return get_numeric_fields(core.solve(model, y, family="gamma", **rows))

    assert_differences_agree(fit, {"y": COUNT_RESPONSE, **ROWS})


def test_gradient_at_zero_count():
    model, absent = core.spline_model(X, KNOTS), 1.0 * (GROUPS == 3)

    @jax.jit
    @jax.value_and_grad
    def compute_objective(count):
        solution = core.solve(
            model, COUNT_RESPONSE, counts=1 - absent + count * absent, family="poisson"
        )
        return solution.edf + solution.fitted @ NOISE

    (center, derivative), (near, _), (far, _) = (
        compute_objective(0.0),
        compute_objective(1e-5),
        compute_objective(2e-5),
    )
    assert_allclose(derivative, (4 * near - 3 * center - far) / 2e-5, 1e-5)


def test_correlated_random_effects():
    y = Y + EFFECTS[:, 0] + 2 * EFFECTS[:, 1] * X
    model = js.fit("y ~ x + (1 + x | g)", {"x": X, "y": y, "g": GROUPS}).model

    def fit(y, **rows):
        solution = core.solve(model, y, **rows)
        return {"theta": solution.theta, "fitted": solution.fitted, "edf": solution.edf}

    assert_differences_agree(fit, {"y": y, **ROWS})


def test_a_bootstrap_standard_error():
    model = core.spline_model(X, KNOTS)

    def compute_standard_error(y):
        def estimator(y, counts):
            return core.solve(model, y, counts=counts, method="gcv").fitted[::20]

        curves = batch.bootstrap(jax.random.key(0), estimator, batch.pairs(y), 8)
        return {"se": jnp.std(curves, axis=0)}

    assert_differences_agree(compute_standard_error, {"y": Y})


@pytest.fixture(scope="module")
def scalar_fit_function():
    """A scalar function of a complete fit, with few enough columns to need no LAPACK."""
    with jax.enable_x64(True):
        model = core.Model(DESIGN[:, 1:5], np.diag([1.0, 1, 0, 0]))

    def function(y):
        solution = core.solve(model, y)
        return solution.edf + solution.fitted[7] ** 2

    return jax.jit(function)


def test_second_order_in_both_modes(scalar_fit_function):
    check_grads(
        scalar_fit_function, (Y,), order=2, modes=("fwd", "rev"), atol=1e-5, rtol=1e-5, eps=1e-5
    )


def test_transforms_compose(scalar_fit_function):
    def evaluate_perturbed(y, scale):
        return scalar_fit_function(y + scale * NOISE)

    def sum_with_scan(scale):
        steps = np.stack([Y, 2 * Y])
        return lax.scan(lambda total, y: (total + evaluate_perturbed(y, scale), None), 0.0, steps)[
            0
        ]

    step = 1e-4
    down, center, up = (
        evaluate_perturbed(Y, scale) + evaluate_perturbed(2 * Y, scale)
        for scale in (-step, 0.0, step)
    )
    curvature = jax.jit(jax.vmap(jax.hessian(sum_with_scan)))(np.zeros(2))
    assert_allclose(curvature, (up - 2 * center + down) / step**2, 1e-4)

    def sum_with_vmap(scale):
        return jnp.sum(jax.vmap(evaluate_perturbed, (0, None))(np.stack([Y, 2 * Y]), scale))

    assert_allclose(jax.jit(jax.jacfwd(sum_with_vmap))(0.0), (up - down) / (2 * step), 1e-5)


def test_degenerate_and_failed_batch_elements_have_finite_gradients():
    def compute_loss(x, y, weights):
        solution = core.smooth(x, y, KNOTS, weights)
        return solution.fitted @ NOISE + solution.edf + solution.sigma, solution.status

    ones, linear_response = np.ones(N), X + 0.1 * (-1.0) ** np.arange(N)
    cases = {
        "plain": (X, Y, ones),
        "zero residuals": (X, 1 + 2 * X, ones),
        "zero response": (X, 0 * X, ones),
        "tied x": (np.round(X * 4) / 4, Y, ones),
        "lam on its bound": (X, linear_response, ones),
        "NaN in y": (X, np.where(GROUPS == 3, np.nan, Y), ones),
        "NaN in x": (np.where(GROUPS == 3, np.nan, X), Y, ones),
        "negative weights": (X, Y, -ones),
        "constant x": (ones / 2, Y, ones),
    }
    x, y, weights = map(np.stack, zip(*cases.values(), strict=True))

    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1, 2, 3), has_aux=True)
    def compute_total_loss(shift, x, y, weights):
        values, status = jax.vmap(compute_loss)(x, y + shift * NOISE**2, weights)
        return jnp.nansum(values), (values, status)

    (_, (_, status)), gradients = compute_total_loss(0.0, x, y, weights)
    assert [core.Status(code).label for code in np.asarray(status)] == (
        ["converged", "boundary", "boundary", "converged", "boundary"]
        + ["invalid-input"] * 3
        + ["rank-deficient"]
    )
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    up, down = (
        np.asarray(compute_total_loss(shift, x, y, weights)[0][1][0]) for shift in (1e-5, -1e-5)
    )
    differentiable_indices = [0, 3, 4]
    derivatives = np.asarray(gradients[2]) @ NOISE**2
    assert_allclose(
        derivatives[differentiable_indices], (up - down)[differentiable_indices] / 2e-5, 1e-5
    )


def test_repeated_eigenvalues():
    def fit(design, y):
        return get_numeric_fields(core.solve(core.Model(design, np.eye(4)), y))

    orthonormal = np.linalg.qr(DESIGN[:, :4])[0]
    assert_differences_agree(fit, {"design": orthonormal, "y": Y})


def test_a_large_batch_of_gradients_does_not_hang():
    model = core.Model(DESIGN, ROOTS.mT @ ROOTS)
    gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda y: core.solve(model, y).edf)))
    y = ADDITIVE + 0.05 * np.random.default_rng(2).normal(size=(256, N))
    for _ in range(50):
        gradient_values = np.asarray(gradients(y)[1])
    up, down = (np.asarray(gradients(y + step * NOISE)[0]) for step in (1e-5, -1e-5))
    assert_allclose(gradient_values @ NOISE, (up - down) / 2e-5, 1e-5, 1e-7)
