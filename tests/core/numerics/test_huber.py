import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxsmooth.core.numerics.huber import (
    compute_weighted_median,
    huber_loss,
    huber_psi,
    huber_weights,
)

pytestmark = pytest.mark.usefixtures("x64")
N = 24
compute_medians = jax.jit(jax.vmap(compute_weighted_median))
compute_gradients = jax.jit(jax.grad(compute_weighted_median, (0, 1)))

VALUES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "tied": lambda rng, shape: rng.integers(-2, 3, shape).astype(float),
    "mostly zero": lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.4),
    "all magnitudes": lambda rng, shape: 10 ** rng.uniform(-300, 300, shape),
    "both signs": lambda rng, shape: rng.normal(size=shape) * 10 ** rng.uniform(-300, 300, shape),
    "adjacent floats": lambda rng, shape: 1 + 2.0**-52 * rng.integers(0, 4, shape),
}


def test_loss_psi_and_weights_agree_with_scipy():
    u = jnp.array([-1e9, -2.0, -1.5, 0.0, 0.3, 1.5, 40.0])
    np.testing.assert_allclose(huber_loss(u, 1.5), special.huber(1.5, u))
    np.testing.assert_allclose(huber_psi(u, 1.5), np.clip(u, -1.5, 1.5))
    np.testing.assert_allclose(huber_weights(u, 1.5), 1.5 / np.maximum(np.abs(u), 1.5))
    assert jax.grad(huber_weights, (0, 1))(0.0, 1.5) == (0, 0)
    np.testing.assert_allclose(huber_loss(u, np.inf), u**2 / 2)


@pytest.mark.parametrize("kind", VALUES)
def test_median_equals_that_of_repeated_rows(kind):
    rng = np.random.default_rng(0)
    values, counts = VALUES[kind](rng, (2 * N, N)), rng.poisson(1, (2 * N, N))
    counts[0] = np.arange(N) == 3
    expected = [np.median(np.repeat(*pair)) for pair in zip(values, counts, strict=True)]
    actual = compute_medians(np.where(counts > 0, values, np.nan), counts.astype(float))
    np.testing.assert_array_equal(actual, expected)
    initial_values = np.concatenate([values[:-3, 0], [np.nan, np.inf, -np.inf]])
    np.testing.assert_array_equal(
        compute_medians(values, counts.astype(float), initial_values), expected
    )


def test_median_of_fractional_counts_is_the_mean_of_the_middle_unit():
    rng = np.random.default_rng(1)
    values, eighths = rng.normal(size=(2 * N, N)), 2 * rng.integers(0, 5, (2 * N, N))
    repeated = [np.sort(np.repeat(*pair)) for pair in zip(values, eighths, strict=True)]
    expected = [row[len(row) // 2 - 4 : len(row) // 2 + 4].mean() for row in repeated]
    np.testing.assert_allclose(compute_medians(values, eighths / 8), expected, atol=1e-15)


def test_median_of_nan_or_of_zero_counts_is_nan():
    values, counts = np.tile(np.arange(N, dtype=float), (2 * N, 1)), np.ones((2 * N, N))
    values[0, 5], counts[1], counts[2, 0] = np.nan, 0, np.nan
    actual = np.asarray(compute_medians(values, counts))
    assert np.isnan(actual[:3]).all() and (actual[3:] == 11.5).all()


@pytest.mark.parametrize("total", ["even", "odd", "fractional"])
def test_median_derivatives_match_central_differences(total):
    rng = np.random.default_rng(2)
    values, counts = rng.normal(size=N), np.ones(N)
    counts[0] += total == "odd"
    counts *= rng.exponential(0.5, N) if total == "fractional" else 1
    steps = 2.0**-20 * np.vstack([np.eye(N), -np.eye(N)])
    perturbed = (
        compute_medians(values + steps, counts + 0 * steps),
        compute_medians(values + 0 * steps, counts + steps),
    )
    for gradient, medians in zip(compute_gradients(values, counts), perturbed, strict=True):
        np.testing.assert_allclose(gradient, (medians[:N] - medians[N:]) * 2.0**19, atol=1e-8)
