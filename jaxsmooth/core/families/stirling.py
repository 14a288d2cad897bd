"""The remainder of Stirling's formula, in which densities keep their digits at large shapes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

SHIFTS = np.arange(8.0)  # of the recurrence that moves x to where the series has an error of 2e-13
SERIES = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)  # in x⁻², highest power first


@jax.custom_jvp
@jax.jit
def compute_stirling_error(x: Array) -> Array:
    """log Γ(x) − (x − ½)·log x + x − ½·log 2π, for x > 0.

    Its derivatives are rational but for one logarithm, and so much faster than XLA's polygamma.
    """
    count, shifted = len(SHIFTS), x + len(SHIFTS)
    ratios = 1 + jnp.multiply.outer(1 / x, SHIFTS)
    recurrence = (shifted - 0.5) * jnp.log1p(count / x) - jnp.log(jnp.prod(ratios, -1)) - count
    return _evaluate_polynomial(SERIES, shifted**-2) / shifted + recurrence


@jax.jit
def compute_stirling_derivative(x: Array) -> Array:
    """The derivative of `compute_stirling_error`: ψ(x) − log x + 1/(2x)."""
    shifted = x + len(SHIFTS)
    terms = tuple(c * (1 + 2 * (i - len(SERIES))) for i, c in enumerate(SERIES))
    reciprocals = jnp.sum(1 / jnp.add.outer(x, SHIFTS), -1)
    recurrence = jnp.log1p(len(SHIFTS) / x) + (1 / x - 1 / shifted) / 2 - reciprocals
    return _evaluate_polynomial(terms, shifted**-2) / shifted**2 + recurrence


compute_stirling_error.defjvps(lambda tangent, _, x: tangent * compute_stirling_derivative(x))


def _evaluate_polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value
