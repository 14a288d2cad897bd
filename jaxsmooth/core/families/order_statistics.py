"""Quantiles of rows with counts, for the starting values of robust location families."""

import jax.numpy as jnp
from jax import Array, lax

TAIL_PROBABILITY, MAX_EXCESS = 0.02, 1.0  # the excess is in units of the central range


def compute_order_statistics(values: Array, counts: Array, probabilities: Array) -> Array:
    """The order statistics at `probabilities`, where each value occurs `counts` times."""
    order = jnp.argsort(lax.stop_gradient(values))
    cumulative = jnp.cumsum(counts[order])
    # The factor breaks ties between a rank and a cumulative count, which rounding would decide.
    ranks = probabilities * cumulative[-1] * (1 - 1e-5)
    return values[order[jnp.sum(cumulative[None] < ranks[:, None], axis=1)]]


def clip_outliers(values: Array, counts: Array) -> Array:
    """`values`, clipped at a distance from their central range that is proportional to it."""
    probabilities = jnp.array([TAIL_PROBABILITY, 1 - TAIL_PROBABILITY])
    lower, upper = compute_order_statistics(values, counts, probabilities)
    excess = MAX_EXCESS * (upper - lower)
    return jnp.clip(values, lower - excess, upper + excess)
