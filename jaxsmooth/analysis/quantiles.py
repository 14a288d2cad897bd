"""Critical values of simultaneous intervals, and response-scale intervals."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.batch.sizes import iterate_blocks
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.numerics.distributions import compute_t_quantile
from jaxsmooth.core.numerics.matrix_root import compute_matrix_root
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.fitting.compiled_functions import apply_elementwise
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.runtime.compilation import compile_function
from jaxsmooth.runtime.padding import pad_rows

BAND_DRAWS = 20_000
RESPONSE_DRAWS = 8192
RESPONSE_ROWS = 32
DELTA_METHOD_STEP = 1e-5  # of the central difference, relative to |η| + se

# estimate, se, lower, upper
IntervalColumns = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def simulate_max_errors(columns: np.ndarray, covariance: np.ndarray, df: float) -> np.ndarray:
    """Return seeded draws of the rows' maximum standardized error, (BAND_DRAWS,)."""
    scale = np.sqrt(np.diag(covariance))
    root = columns * scale @ compute_matrix_root(covariance / np.outer(scale, scale))
    root /= np.linalg.norm(root, axis=1, keepdims=True).clip(1e-300)
    generator = np.random.default_rng(0)
    draws, max_errors = (
        generator.standard_normal((len(covariance), BAND_DRAWS)),
        np.zeros(BAND_DRAWS),
    )
    for rows in iterate_blocks(len(root), BAND_DRAWS):
        max_errors = np.maximum(max_errors, np.abs(root[rows] @ draws).max(axis=0, initial=0))
    if df < np.inf:
        max_errors /= np.sqrt(generator.chisquare(df, BAND_DRAWS) / df)
    return max_errors


def compute_simultaneous_quantile(max_errors: np.ndarray, df: float, level: float) -> np.ndarray:
    """Return the `level` quantile of `max_errors`, or the pointwise quantile if that is larger."""
    return np.maximum(np.quantile(max_errors, level), compute_t_quantile(df, level))


def transform_to_response_scale(
    inverse_link: Callable[[np.ndarray], np.ndarray],
    eta: np.ndarray,
    se: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
) -> IntervalColumns:
    """Map `eta` and its limits through `inverse_link`, and `se` by the delta method."""
    mean, derivative, lower, upper = linearize_inverse_link(inverse_link, eta, se, lower, upper)
    return mean, se * np.abs(derivative), np.minimum(lower, upper), np.maximum(lower, upper)


def linearize_inverse_link(
    inverse_link: Callable[[np.ndarray], np.ndarray],
    eta: np.ndarray,
    se: np.ndarray,
    *other_points: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the value and derivative of `inverse_link` at `eta`, then its values at the others.

    `inverse_link` is a NumPy function, so its derivative is a central difference. Calling it once
    on all the points compiles at most one program.
    """
    step = DELTA_METHOD_STEP * (np.abs(eta) + se) + 1e-300
    points = np.stack([eta, eta - step, eta + step, *other_points])
    mean, below, above, *other_values = inverse_link(points)
    return mean, (above - below) / (points[2] - points[1]), *other_values


def simulate_prediction_interval(
    estimate: Estimate, eta: np.ndarray, se: np.ndarray, level: float, precision: np.ndarray
) -> IntervalColumns:
    """Return the prediction interval of a family without additive errors, by seeded simulation."""
    family = estimate.settings.family
    dispersion, probabilities = estimate.dispersion, [(1 - level) / 2, (1 + level) / 2]
    inputs = np.nan_to_num(np.stack(np.broadcast_arrays(eta, se, precision), axis=1))
    result = np.empty((3, len(eta)))
    for start in range(0, len(eta), RESPONSE_ROWS):
        rows = inputs[start : start + RESPONSE_ROWS]
        padded = pad_rows(rows, RESPONSE_ROWS, rows[0])
        draws = np.asarray(_draw_responses(family, padded, dispersion))[: len(rows)]
        limits = np.quantile(draws, probabilities, axis=1, method="inverted_cdf")
        result[:, start : start + len(rows)] = [draws.std(axis=1), *limits]
    deviation, lower, upper = result + 0 * eta
    return apply_elementwise(family.link_function.inverse, eta), deviation, lower, upper


@partial(compile_function, max_fast_compile_rows=0)
def _draw_responses(family: Family, rows: AnyArray, dispersion: AnyArray) -> Array:
    curve_key, noise_key = jax.random.split(jax.random.key(0))
    errors = jax.random.normal(curve_key, (RESPONSE_DRAWS,))

    def draw_row_responses(row: Array) -> Array:
        mean = family.link_function.inverse(row[0] + row[1] * errors)
        return family.sample(noise_key, mean, jnp.full(RESPONSE_DRAWS, row[2]), dispersion)

    return jax.lax.map(draw_row_responses, rows)
