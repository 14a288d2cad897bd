"""Tails and quantiles of the test statistics' distributions, for NumPy or JAX arrays."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.core.numerics.pytrees import AnyArray

MAX_DF = 1e18  # replaces infinite degrees of freedom
NODE_COUNT = 32
# The contour's asymptotes deviate from the vertical, so that the integrand does not oscillate.
CONTOUR_SLOPE = 0.6
SADDLE_GRID = np.exp(np.linspace(-5, 10, 32))
QUANTILE_STEPS = 4
ARCTAN_SERIES = np.array([(-1) ** k / (2 * k + 1) for k in range(15, -1, -1)])


def compute_weighted_chi_square_tail(
    x: AnyArray, weights: AnyArray, df: AnyArray = np.inf, multiplicities: AnyArray = 1.0
) -> AnyArray:
    """Compute P(Σ wᵢχ²(mᵢ) > x·χ²(df)/df) to at least six significant digits, even in the far tail.

    The moment generating function is inverted along a hyperbola through the integrand's saddle
    point. `x` and `df` broadcast with the leading axes of `weights` and `multiplicities`, (..., K).
    """
    xp = get_namespace(x, weights, df, multiplicities)
    weights = xp.where(multiplicities > 0, xp.maximum(weights, 0), 0)
    largest = xp.max(weights, axis=-1)
    is_certain = (x <= 0) | (largest <= 0)
    x, largest = xp.where(is_certain, 1, x), xp.where(largest > 0, largest, 1)
    x, df = xp.clip(x / largest, 1e-100, 1e100)[..., None], xp.minimum(df, MAX_DF)[..., None]
    # The last axis is for the points s, and the one before it for the weights.
    weights = (weights / largest[..., None])[..., None]
    halves = (multiplicities * xp.ones(weights.shape[-2]))[..., None] / 2

    def sum_terms(values: AnyArray) -> AnyArray:
        return xp.sum(halves * values, axis=-2)

    def compute_ratios(s: AnyArray) -> tuple[AnyArray, AnyArray]:
        """2ws/(1 − 2ws) for each weight w, and for the denominator's weight −x/df."""
        products = 2 * weights * s[..., None, :]
        return products / (1 - products), -2 * s * x / (df + 2 * s * x)

    # The smaller tail is computed: left of the pole at 0, the integral is the upper tail less 1.
    mean = xp.maximum(2 * sum_terms(weights), 1)
    is_upper = x > mean
    grid = xp.where(is_upper, 1 / (1 + 1 / SADDLE_GRID), -1 / (x / SADDLE_GRID + x / df)) / 2
    ratios, denominator_ratio = compute_ratios(grid)
    saddle = _interpolate_root(grid, sum_terms(ratios) + df / 2 * denominator_ratio - 1)
    ratios, denominator_ratio = compute_ratios(saddle)
    width = xp.abs(saddle) / xp.sqrt(sum_terms(ratios**2) + df / 2 * denominator_ratio**2 + 1)

    # The integrand decays more slowly with few degrees of freedom.
    step = (2.8 + 20 / (df + mean) + 2.8 / xp.sqrt(xp.minimum(df, mean))) / NODE_COUNT
    growth = xp.exp(step * (np.arange(NODE_COUNT) + 0.5))
    cosh, sinh = width * (growth + 1 / growth) / 2, width * (growth - 1 / growth) / 2
    slope = CONTOUR_SLOPE * (df - mean) / (df + mean)
    real, imaginary = saddle + slope * (cosh - width), sinh

    # XLA's complex functions are several times slower than this real arithmetic.
    log_moduli, angles = _compute_log1p(-2 * weights, real[..., None, :], imaginary[..., None, :])
    denominator_log_modulus, denominator_angle = _compute_log1p(2 * x / df, real, imaginary)
    modulus = xp.exp(-sum_terms(log_moduli) - df / 2 * denominator_log_modulus)
    angle = -sum_terms(angles) - df / 2 * denominator_angle
    # Im(exp(i·angle)·s′/s), for the derivative s′ = slope·sinh + i·cosh of the contour.
    sine_factor = slope * sinh * real + cosh * imaginary
    cosine_factor = cosh * real - slope * sinh * imaginary
    values = (xp.sin(angle) * sine_factor + xp.cos(angle) * cosine_factor) / (real**2 + sinh**2)
    tail = xp.sum(step / np.pi * modulus * values, axis=-1) + ~is_upper[..., 0]
    return xp.where(is_certain, 1, xp.clip(tail, 0, 1))


def compute_f_tail(statistic: AnyArray, num_df: AnyArray, den_df: AnyArray) -> AnyArray:
    """Compute P(F > `statistic`). With `num_df` = 1 it is the two-sided tail of t = √F."""
    multiplicities = get_namespace(num_df).asarray(num_df)[..., None]
    return compute_weighted_chi_square_tail(statistic * num_df, np.ones(1), den_df, multiplicities)


def compute_t_quantile(df: AnyArray, level: AnyArray) -> AnyArray:
    """Compute the t for which P(|T| < t) = `level`, with `df` ≥ 1 degrees of freedom."""
    if get_namespace(df, level) is np:
        from scipy.special import stdtrit

        return stdtrit(df, (1 + level) / 2)
    df, z = jnp.minimum(df, MAX_DF), special.ndtri((1 + level) / 2)
    log_constant = np.log(2) - jnp.log(df) / 2 - special.betaln(df / 2, 0.5)

    def take_newton_step(_: Array, t: Array) -> Array:
        """The step is in log t, in which the log tail is nearly linear."""
        tail = compute_f_tail(t**2, 1, df)
        gradient = t / tail * jnp.exp(log_constant - (df + 1) / 2 * jnp.log1p(t**2 / df))
        return t * jnp.exp(jnp.log(tail / (1 - level)) / lax.stop_gradient(gradient))

    start = jnp.sqrt(df * jnp.expm1(z**2 / (df - 0.3)))
    return lax.fori_loop(0, QUANTILE_STEPS, take_newton_step, lax.stop_gradient(start))


def _interpolate_root(grid: AnyArray, values: AnyArray) -> AnyArray:
    """The point (..., 1) at which `values` turn positive, or else the nearer end of `grid`."""
    xp = get_namespace(grid, values)
    lower, upper = values[..., :-1], values[..., 1:]
    is_crossing = (lower < 0) & (upper >= 0)
    fractions = xp.where(is_crossing, lower / xp.where(is_crossing, lower - upper, 1), upper < 0)
    return grid[..., :1] + xp.sum(fractions * xp.diff(grid, axis=-1), axis=-1, keepdims=True)


def _compute_log1p(factor: AnyArray, real: AnyArray, imaginary: AnyArray) -> tuple:
    """The real and imaginary parts of log(1 + factor·s)."""
    xp, real, imaginary = get_namespace(real), factor * real, factor * imaginary
    return xp.log1p(real * (2 + real) + imaginary**2) / 2, _compute_angle(1 + real, imaginary)


def _compute_angle(real: AnyArray, imaginary: AnyArray) -> AnyArray:
    """arctan2, off the negative real axis. A series vectorizes, whereas XLA would call libm."""
    xp = get_namespace(real)
    if xp is np:
        return np.arctan2(imaginary, real)
    # The tangent of half the angle from the nearer real half-axis, and then of a quarter.
    tangent = imaginary / (xp.sqrt(real**2 + imaginary**2) + xp.abs(real))
    tangent = tangent / (1 + xp.sqrt(1 + tangent**2))
    angle = 4 * tangent * xp.polyval(ARCTAN_SERIES, tangent**2)
    return xp.where(real >= 0, angle, xp.copysign(np.pi, imaginary) - angle)
