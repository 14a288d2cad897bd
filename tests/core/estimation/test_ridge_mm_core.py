"""`core.ridge` with `estimator="mm"`: counts, batches and derivatives."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsmooth import core

pytestmark = pytest.mark.usefixtures("x64")
N = 40
RNG = np.random.default_rng(1)
IS_BAD = np.arange(N) < 8
X = RNG.normal(size=(N, 1)) + 0.4 * RNG.normal(size=(N, 2))
Y = X @ [1, 0.5] + 0.5 * RNG.normal(size=N) - 20 * IS_BAD
X[:, 0] += 8 * IS_BAD
ARGUMENTS = X, Y, RNG.uniform(0.5, 2, N), RNG.uniform(0.5, 2, N)


@jax.jit
@jax.value_and_grad
def evaluate_fit(arguments):
    X, y, weights, counts = arguments
    solution = core.ridge(X, y, "hkb", "mm", weights=weights, counts=counts)
    return solution.coef[0] + solution.intercept + solution.k + solution.sigma + solution.se[1]


@pytest.mark.parametrize("index", range(len(ARGUMENTS)))
def test_gradient_matches_finite_differences(index):
    direction, step = np.random.default_rng(index).normal(size=ARGUMENTS[index].shape), 1e-5

    def evaluate_shifted(shift):
        shifted = ARGUMENTS[index] + shift * direction
        return evaluate_fit((*ARGUMENTS[:index], shifted, *ARGUMENTS[index + 1 :]))[0]

    expected = (evaluate_shifted(step) - evaluate_shifted(-step)) / (2 * step)
    assert_allclose(np.sum(evaluate_fit(ARGUMENTS)[1][index] * direction), expected, rtol=1e-6)


def test_gradient_is_zero_at_rejected_rows_and_finite_at_an_exact_fit():
    assert (evaluate_fit(ARGUMENTS)[1][1][IS_BAD] == 0).all()
    gradients = evaluate_fit((X, X @ [1, 2] + 5 * IS_BAD, *ARGUMENTS[2:]))[1]
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_counts_equal_repeated_rows_in_a_batch_with_an_invalid_member():
    counts = np.bincount(rows := np.random.default_rng(0).integers(N, size=N), minlength=N)
    solutions = jax.vmap(lambda X, y, counts: core.ridge(X, y, 0.1, "mm", counts=counts))(
        np.stack([X, X[rows], X]),
        np.stack([Y, Y[rows], Y * np.nan]),
        np.stack([counts, np.ones(N), counts]),
    )
    assert list(solutions.status) == [0, 0, core.Status.INVALID_INPUT]
    assert_allclose(solutions.coef[0], solutions.coef[1])
    assert_allclose(solutions.se[0], solutions.se[1])
