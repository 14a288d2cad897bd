"""Tukey's adjustment: the distribution of the largest |t| among all pairs of k means.

Its tail is that of one pair's t, times the mean of a bounded ratio, so the relative error is below
1e-4 even in the far tail. `scipy.stats.studentized_range` takes seconds for the same table.
"""

from functools import lru_cache

import numpy as np

from jaxsmooth.batch.sizes import iterate_blocks
from jaxsmooth.core.numerics.distributions import compute_t_quantile

Z_GRID = np.linspace(0, 16, 2001)  # the ratio is constant beyond it
MAXIMUM_OFFSETS = np.linspace(-7, 7, 57)  # of the largest mean from half of the range
SCALE_NODES = np.linspace(0, 1, 160)
MAX_DF = 1e9
SECANT_STEPS = 6


def compute_tukey_p_value(statistic: np.ndarray, mean_count: int, df: np.ndarray) -> np.ndarray:
    """P(the largest |t| of the pairs > |statistic|). The arrays have shape (m,)."""
    from scipy.special import log_ndtr, stdtr

    t, df = np.abs(statistic).clip(max=1e100), np.minimum(df, MAX_DF)
    ratios = np.empty(len(t))
    for part in iterate_blocks(len(t), 4 * len(SCALE_NODES)):
        part_t, part_df = t[part, None], df[part, None]
        # The nodes cover the density of log(σ̂/σ), given that one pair's |t| exceeds the statistic.
        lower = -8 - 14 / np.sqrt(part_df)
        log_scale = (lower + (7 - lower) * SCALE_NODES) / np.sqrt(2 * part_df)
        log_scale -= np.log1p(part_t**2 / part_df) / 2
        z = part_t * np.exp(log_scale)
        log_weights = part_df * (log_scale - np.expm1(2 * log_scale) / 2) + log_ndtr(-z)
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        values = np.exp(np.interp(z, Z_GRID, _tabulate_log_ratio(mean_count)))
        ratios[part] = np.average(values, axis=1, weights=weights)
    return np.minimum(2 * stdtr(df, -t) * ratios, 1)


def compute_tukey_quantile(mean_count: int, df: np.ndarray, level: float) -> np.ndarray:
    """The `level` quantile of the largest |t|, (m,), by secant steps from its two bounds."""
    df, inverse = np.unique(df, return_inverse=True)

    def compute_error(log_t: np.ndarray) -> np.ndarray:
        tail = compute_tukey_p_value(np.exp(log_t), mean_count, df)
        return np.log(-np.log1p(-tail.clip(1e-300, 1 - 1e-15)) / -np.log(level))

    pair_count = mean_count * (mean_count - 1) / 2
    previous = np.log(compute_t_quantile(df, level))
    current = np.log(compute_t_quantile(df, 1 - (1 - level) / pair_count))
    bounds, previous_error = (previous, current), compute_error(previous)
    for _ in range(SECANT_STEPS):
        error = compute_error(current)
        change = np.where(error == previous_error, np.inf, error - previous_error)
        step = error * (current - previous) / change
        previous, previous_error, current = current, error, np.clip(current - step, *bounds)
    return np.exp(current)[inverse]


@lru_cache(maxsize=16)
def _tabulate_log_ratio(mean_count: int) -> np.ndarray:
    """log P(range > √2·z) − log P(|Z| > z) on `Z_GRID`, for standard normal means."""
    from scipy.special import ndtr

    half_range = Z_GRID[:, None] / np.sqrt(2)
    maximum = half_range + MAXIMUM_OFFSETS
    below_maximum = ndtr(maximum)
    outside = (ndtr(MAXIMUM_OFFSETS - half_range) / below_maximum).clip(max=1 - 1e-16)
    density = mean_count * np.exp(-(maximum**2) / 2) * below_maximum ** (mean_count - 1)
    integrand = density * -np.expm1((mean_count - 1) * np.log1p(-outside))
    tail = np.trapezoid(integrand, MAXIMUM_OFFSETS) / np.sqrt(2 * np.pi)
    return np.log(tail / (2 * ndtr(-Z_GRID)))
