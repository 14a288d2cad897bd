"""Huber's loss, its robust scale, and the exact median of counted rows."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsmooth.core.numerics.derivatives import attach_surrogate_jvp

NORMAL_MAD = 0.6745  # rounded as in MASS::rlm
LINEAR_SEARCH_STEPS = 5  # between adjacent values from an initial value, before bisection


def huber_psi(u: Array, t: ArrayLike) -> Array:
    """ψ(u) = ρ′(u): u clipped to [−t, t]."""
    return jnp.where(jnp.abs(u) <= t, u, jnp.where(u < 0, jnp.negative(t), t))


def huber_loss(u: Array, t: ArrayLike) -> Array:
    """ρ(u): u²/2 within ±t, and t·|u| − t²/2 beyond."""
    psi = huber_psi(u, t)
    return psi * (u - psi / 2)


def huber_weights(u: Array, t: ArrayLike) -> Array:
    """ψ(u)/u: 1 within ±t, and t/|u| beyond."""
    is_inlier = jnp.abs(u) <= t
    return jnp.where(is_inlier, 1, huber_psi(u, t) / jnp.where(is_inlier, 1, u))


def compute_robust_scale(residuals: Array, counts: Array, initial: Array | None = None) -> Array:
    """median |r| / 0.6745, which estimates the standard deviation of normal errors."""
    initial_median = None if initial is None else initial * NORMAL_MAD
    return compute_weighted_median(jnp.abs(residuals), counts, initial_median) / NORMAL_MAD


def compute_scale_and_gradient(
    residuals: Array, counts: Array, initial: Array
) -> tuple[Array, Array]:
    """`compute_robust_scale` and its gradient in `residuals`, for use inside a solver's loop."""
    magnitudes = jnp.abs(residuals)
    median, low, high = _select_median(magnitudes, counts, initial * NORMAL_MAD)
    median_weights = _compute_median_weights(magnitudes, counts, low, high)
    return median / NORMAL_MAD, jnp.sign(residuals) * median_weights / NORMAL_MAD


def compute_huber_error_scale(u: Array, counts: Array, t: ArrayLike, edf: ArrayLike) -> Array:
    """A/s, where an M-estimate's covariance is A²(X'X)⁻¹ and u = residuals/s.

    A²/s² = κ²·[Σψ²/(n − edf)]/(mean ψ′)², and κ = 1 + edf·var(ψ′)/(n·(mean ψ′)²) is Huber's
    small-sample factor, as in `MASS::summary.rlm`.
    """
    n = jnp.sum(counts)
    inlier_fraction = compute_inlier_fraction(u, counts, t)
    psi_variance = counts @ huber_psi(u, t) ** 2 / (n - edf)
    kappa = 1 + edf * (1 - inlier_fraction) / (inlier_fraction * (n - 1))
    return safe_sqrt(psi_variance) * kappa / inlier_fraction


def compute_inlier_fraction(u: Array, counts: Array, t: ArrayLike) -> Array:
    """The mean of ψ′: the fraction of rows with |u| ≤ t, counting at least one row."""
    return jnp.maximum(jnp.sum(jnp.where(jnp.abs(u) <= t, counts, 0)), 1) / jnp.sum(counts)


def safe_sqrt(value: Array) -> Array:
    """A square root whose derivative at 0 is 0."""
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))


def compute_weighted_median(values: Array, counts: Array, initial: Array | None = None) -> Array:
    """The median of `values` with row i repeated `counts[i]` times. Rows of count 0 are ignored.

    It is the mean over the middle unit of cumulative count: the usual median for integer counts,
    continuous in fractional ones, and differentiable in both arguments. Tied rows share their
    derivative. An `initial` value near the median shortens the search and never changes its result.
    """
    selection = _select_median(*lax.stop_gradient((values, counts, initial)))
    return attach_surrogate_jvp(_recompute_median, selection, (values, counts))[0]


def _compute_middle_interval(counts: Array) -> tuple[Array, Array]:
    """The start and end of the middle unit, in cumulative count."""
    total = jnp.sum(counts)
    half_width = jnp.minimum(0.5, total / 4)
    return total / 2 - half_width, total / 2 + half_width


def _select_median(
    values: Array, counts: Array, initial: Array | None
) -> tuple[Array, Array, Array]:
    """The median, and the smallest and largest value that contribute to it."""
    start, end = _compute_middle_interval(counts)
    is_present = counts > 0
    is_invalid = jnp.any(is_present & jnp.isnan(values)) | ~(start > 0)
    values = jnp.where(is_present & ~is_invalid, values, jnp.inf)
    linear_step_count = 0 if initial is None else LINEAR_SEARCH_STEPS

    def count_up_to(bound: Array) -> Array:
        return jnp.sum(jnp.where(values <= bound, counts, 0))

    def find_next_value(bound: Array) -> Array:
        return jnp.min(jnp.where(values > bound, values, jnp.inf))

    def shrink_bracket(state: tuple) -> tuple:
        # The updated end is one of `values`, so the search stops when one distinct value is left.
        low, high, pivot, step = state
        is_above = count_up_to(pivot) > start
        sign = jnp.where(is_above, -1.0, 1.0)
        nearest = sign * jnp.min(jnp.where((values <= pivot) == is_above, sign * values, jnp.inf))
        low, high = jnp.where(is_above, low, nearest), jnp.where(is_above, nearest, high)
        adjacent = jnp.where(is_above, jnp.nextafter(high, low), low)
        pivot = jnp.where(step < linear_step_count, adjacent, _compute_float_midpoint(low, high))
        return low, high, jnp.where(pivot < high, pivot, low), step + 1

    pivot = jnp.zeros(()) if initial is None else jnp.nan_to_num(initial)
    initial_state = jnp.where(is_invalid, jnp.inf, -jnp.inf), jnp.array(jnp.inf), pivot, 0
    low = lax.while_loop(lambda state: state[0] < state[1], shrink_bracket, initial_state)[0]

    def accumulate_value(value: Array, previous_count: Array, total: Array) -> tuple:
        count = jnp.minimum(count_up_to(value), end)
        return value, count, total + value * ((count - previous_count) / (end - start))

    high, _, median = lax.while_loop(
        lambda state: (state[1] < end) & (state[0] < jnp.inf),
        lambda state: accumulate_value(find_next_value(state[0]), *state[1:]),
        accumulate_value(low, start, jnp.zeros_like(low)),
    )
    return jnp.where(is_invalid, jnp.nan, median), low, high


def _compute_float_midpoint(low: Array, high: Array) -> Array:
    """The middle float in rank between `low` and `high`, so that 64 bisections always suffice."""

    def order_bits(bits: Array) -> Array:
        return jnp.where(bits < 0, jnp.iinfo(jnp.int64).min - bits, bits)

    a, b = (order_bits(lax.bitcast_convert_type(end, jnp.int64)) for end in (low, high))
    return lax.bitcast_convert_type(order_bits((a >> 1) + (b >> 1) + (a & b & 1)), jnp.float64)


def _compute_median_weights(values: Array, counts: Array, low: Array, high: Array) -> Array:
    """Each row's fraction of the middle unit of count, whose values run from `low` to `high`."""
    start, end = _compute_middle_interval(counts)
    below_low, up_to_low = counts @ (values < low), counts @ (values <= low)
    below_high, up_to_high = counts @ (values < high), counts @ (values <= high)
    low_fraction = (jnp.where(low == high, end, up_to_low) - start) / (up_to_low - below_low)
    high_fraction = (end - below_high) / (up_to_high - below_high)
    fractions = jnp.where(values == high, high_fraction, (low < values) & (values < high))
    return counts * jnp.where(values == low, low_fraction, fractions) / (end - start)


def _recompute_median(selection: tuple, inputs: tuple) -> tuple[Array, Array, Array]:
    """The median as a differentiable formula in the rows from `selection`'s low to its high."""
    (_, low, high), (values, counts) = selection, inputs
    start, end = _compute_middle_interval(counts)

    def compute_mean(low: Array, high: Array) -> Array:
        excess = jnp.where((low <= values) & (values <= high), values - low, 0)
        return low + _compute_median_weights(values, counts, low, high) @ excess

    # At an odd total the median is not differentiable in `counts`: average the one-sided limits.
    fixed_values, is_present = lax.stop_gradient(values), counts > 0
    is_below, is_above = is_present & (fixed_values < low), is_present & (fixed_values > high)
    previous_value = jnp.max(jnp.where(is_below, fixed_values, -jnp.inf))
    next_value = jnp.min(jnp.where(is_above, fixed_values, jnp.inf))
    lower = jnp.where(counts @ is_below == start, previous_value, low)
    upper = jnp.where(counts @ ~is_above == end, next_value, high)
    return (compute_mean(lower, high) + compute_mean(low, upper)) / 2, low, high
