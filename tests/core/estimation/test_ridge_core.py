"""`core.ridge`: rules for k, the joint estimator, counts, batches and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

import jaxsmooth as js
from jaxsmooth import core, datasets
from jaxsmooth.core.estimation.ridge.design import RidgeSystem
from jaxsmooth.core.estimation.ridge.rules import RULES
from jaxsmooth.core.numerics.status import Status

pytestmark = pytest.mark.usefixtures("x64")
N = 40
RNG = np.random.default_rng(1)
X = RNG.normal(size=(N, 1)) + 0.4 * RNG.normal(size=(N, 3))
Y = X @ [1, 0.5, -0.3] + 0.5 * RNG.normal(size=N) + 8 * (np.arange(N) < 3)
STANDARDIZED = (X - X.mean(axis=0)) / np.sqrt(N * X.var(axis=0))
ARGUMENTS = X, Y, RNG.uniform(0.5, 2, N), RNG.uniform(0.5, 2, N), 0.05, 1.5
DIRECTIONS = [0.1 * RNG.normal(size=np.shape(argument)) for argument in ARGUMENTS]


def test_longley_has_ten_digits():
    certified = [-3482258.63459582, 15.0618722713733, -0.358191792925910e-1, -2.02022980381683]
    certified += [-1.03322686717359, -0.511041056535807e-1, 1829.15146461355]
    data = (datasets.load("longley") * [1, 1000, 10, 10, 1000, 1, 1000]).round(1)  # NIST's units
    solution = core.ridge(data.to_numpy()[:, :6], data["Employed"].to_numpy(), 0.0)
    assert_allclose([solution.intercept, *solution.coef], certified, rtol=1e-11)
    fit = js.ridge("Employed ~ .", data, 0)
    assert_allclose(fit.coef, certified, rtol=1e-11)
    assert_allclose([fit.sigma, fit.se["Intercept"]], [304.854073561965, 890420.383607373], 1e-10)


@pytest.mark.parametrize("rule", ["hkb", "lawless-wang", "kibria"])
def test_closed_form_rules(rule):
    gram = np.eye(4)
    gram[1:, 1:] = R = np.corrcoef(X.T)
    beta = np.array([0.7, -0.2, 0.4])
    alpha = beta @ np.linalg.eigh(R)[1]
    expected = {
        "hkb": 3 * 0.01 / (beta @ beta),
        "lawless-wang": 3 * 0.01 / (beta @ R @ beta),
        "kibria": 0.01 / np.prod(alpha**2) ** (1 / 3),
    }

    @jax.jit
    @jax.value_and_grad
    def select_k(a, gram):
        perturbed = gram + a * (np.eye(4)[:, [0, 2, 1, 3]] - np.eye(4))
        return RULES[rule](RidgeSystem(perturbed, perturbed, 0.0), np.append(5, beta) + a, 0.01).k

    k, gradient = select_k(0.0, gram)
    assert_allclose(k, expected[rule])
    assert_allclose(
        gradient, (select_k(1e-6, gram)[0] - select_k(-1e-6, gram)[0]) / 2e-6, rtol=1e-6
    )
    assert np.isfinite(select_k(0.0, np.eye(4))[1])  # an orthogonal design ties every eigenvalue


@pytest.mark.parametrize("rule", ["loocv", "reml"])
def test_criteria_with_counts_match_dense_formulas_on_repeated_rows(rule):
    counts = np.arange(N) % 3
    x, y = np.repeat(X, counts, axis=0), np.repeat(Y, counts)
    C = np.column_stack([np.ones(len(y)), (x - x.mean(axis=0)) / np.sqrt(len(y) * x.var(axis=0))])

    def compute_criterion(log_k):
        A = C.T @ C + np.exp(log_k) * np.diag([0, 1, 1, 1])
        residual_maker = np.eye(len(y)) - C @ np.linalg.solve(A, C.T)
        if rule == "loocv":
            return np.mean((residual_maker @ y / np.diag(residual_maker)) ** 2)
        return (len(y) - 1) * np.log(y @ residual_maker @ y) + np.linalg.slogdet(A)[1] - 3 * log_k

    select_k = jax.jit(lambda y: (lambda s: (s.k, s.status))(core.ridge(X, y, rule, counts=counts)))
    optimum = minimize_scalar(compute_criterion, bounds=(-8, 5), options={"xatol": 1e-9})
    assert_allclose(select_k(Y)[0], np.exp(optimum.x), rtol=1e-5)
    line, constant = select_k(X @ [1, 2, 3]), select_k(np.ones(N))
    assert line[0] < 1e-7 and np.isfinite(constant[0]) and line[1] == constant[1] == Status.BOUNDARY


def test_the_joint_estimator_minimizes_its_loss():
    fit = js.ridge("y ~ .", dict(zip("abcy", [*STANDARDIZED.T, Y], strict=True)), 0.05, "huber")
    assert_allclose(fit.sigma, np.median(np.abs(fit.residuals)) / 0.6745)
    optimizer = optax.sgd(0.02, momentum=0.9)

    def take_step(_, carry):
        gradient = jax.grad(core.huber_ridge_loss)(carry[0], 0.05, STANDARDIZED, Y, fit.sigma)
        update, state = optimizer.update(gradient, carry[1])
        return carry[0] + update, state

    actual = jax.lax.fori_loop(0, 3000, take_step, (jnp.zeros(4), optimizer.init(jnp.zeros(4))))[0]
    assert_allclose(fit.coef, actual, rtol=1e-9)


def sum_outputs(steps, estimator, rule, data=(X, Y)):
    """A scalar function of every output, with each argument perturbed by its entry of `steps`."""
    x, y, weights, counts, k, t = (
        a + steps[i] * DIRECTIONS[i] for i, a in enumerate((*data, *ARGUMENTS[2:]))
    )
    solution = core.ridge(x, y, rule or k, estimator, t, weights, counts)
    return sum(jnp.sum(jnp.sin(output)) for output in solution._replace(status=0.0))


def compute_central_differences(function):
    return np.array([(function(h) - function(-h)) / 2e-5 for h in 1e-5 * np.eye(6)])


@pytest.mark.parametrize(
    ("estimator", "rule"), [("silvapulle", "hoerl-kennard"), ("least-squares", "gcv")]
)
def test_gradients_match_differences_of_the_whole_fit(estimator, rule):
    value_and_grad = jax.jit(
        jax.value_and_grad(lambda steps, data: sum_outputs(steps, estimator, rule, data))
    )
    expected = compute_central_differences(lambda steps: value_and_grad(steps, (X, Y))[0])
    assert_allclose(value_and_grad(np.zeros(6), (X, Y))[1], expected, rtol=1e-6, atol=1e-9)
    orthogonal = np.tile([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]], (N // 4, 1))
    line, unrelated = orthogonal @ [1, 2, 3], np.repeat(Y[: N // 4], 4)
    for y in (Y, line, line + 50 * (np.arange(N) == 0), np.ones(N), unrelated):
        assert np.isfinite(value_and_grad(np.zeros(6), (orthogonal, y))[1]).all()


def test_second_derivatives_of_the_joint_estimator():
    @jax.jit
    def compute_derivatives(steps):
        value_and_grad = jax.value_and_grad(lambda steps: sum_outputs(steps, "huber", None))
        (value, gradient), (_, curvature) = jax.jvp(value_and_grad, (steps,), (np.ones(6),))
        return jnp.concatenate([value[None], gradient, curvature])

    actual = np.asarray(compute_derivatives(np.zeros(6)))
    expected = compute_central_differences(compute_derivatives)
    assert_allclose(actual[1:7], expected[:, 0], rtol=1e-6)
    assert_allclose(actual[7:], expected[:, 1:7].sum(axis=0), rtol=1e-6)


def test_failed_and_degenerate_fits_do_not_affect_the_batch_gradient():
    ys, counts = np.tile(Y, (6, 1)), np.ones((6, N))
    ys[1, 0], counts[2], counts[3, 2:], ys[4] = np.nan, 0, 0, 7.0
    ys[5, 0], counts[5, 0] = np.inf, 0

    @jax.jit
    @jax.grad
    def compute_gradient(x, is_used):
        fits = jax.vmap(lambda y, c: core.ridge(x, y, "hkb", counts=c))(ys, counts)
        jax.debug.callback(statuses.append, fits.status)
        return jnp.sum(jnp.where(is_used, fits.coef[:, 0] + fits.sigma, 0))

    statuses = []
    actual = compute_gradient(X, np.array([1, 0, 0, 0, 1, 0], bool))
    assert list(statuses[0]) == [0, 6, 6, 5, 1, 0]

    def fit_first_member(x):
        centered, y = x - x.mean(axis=0), Y - Y.mean()
        beta, squares = np.linalg.lstsq(centered, y)[:2]
        variance, squared_norms = squares[0] / (N - 4), N * x.var(axis=0)
        penalty = np.diag(squared_norms) * 3 * variance / (squared_norms @ beta**2)
        return np.linalg.solve(centered.T @ centered + penalty, centered.T @ y)[0] + variance**0.5

    step = 1e-5 * DIRECTIONS[0]
    assert_allclose(
        np.sum(actual * step), (fit_first_member(X + step) - fit_first_member(X - step)) / 2, 1e-6
    )


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="choose from"):
        core.ridge(X, Y, "GCV")
    with pytest.raises(ValueError, match=r"shape \(n, p\)"):
        core.ridge(Y, Y)
    with pytest.raises(ValueError, match="jax.vmap"):
        core.ridge(X, Y, [0.1, 0.2])


def test_gcv_resolves_k_for_a_nearly_exact_fit():
    y = X @ [1, 0.5, -0.3] + 1e-2 * np.random.default_rng(2).normal(size=N)
    left, singular_values, _ = np.linalg.svd(STANDARDIZED, full_matrices=False)
    projections = (y - y.mean()) @ left
    unshrunk_rss = np.sum((y - y.mean() - left @ projections) ** 2)

    def compute_log_gcv(log_k):
        shrinkage = np.exp(log_k) / (singular_values**2 + np.exp(log_k))
        rss = unshrunk_rss + np.sum((shrinkage * projections) ** 2)
        return np.log(rss / unshrunk_rss) - 2 * np.log1p(shrinkage.sum() / (N - 4))

    optimum = minimize_scalar(compute_log_gcv, bounds=(-25, -5), options={"xatol": 1e-9})
    solution = core.ridge(X, y, "gcv")
    assert_allclose(solution.k, np.exp(optimum.x), rtol=1e-3)


def test_gcv_selects_the_lower_bound_for_an_exact_fit():
    solution = core.ridge(X, X @ [1, 0.5, -0.3], "gcv")
    assert solution.k < 1e-7 and solution.status == Status.BOUNDARY
    assert_allclose(solution.coef, [1, 0.5, -0.3], rtol=1e-6)
