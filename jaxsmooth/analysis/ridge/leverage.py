"""Robust leverage: each row's distance from the bulk of the predictors.

Hat values miss a cluster of outlying rows, which inflates the covariance that they use. Here the
center and covariance start from the half of the rows with the smallest covariance determinant.
"""

from typing import NamedTuple

import numpy as np

CONCENTRATION_STEPS, EXPANSION_STEPS = 10, 20
REWEIGHTING_LEVEL = 0.025  # the fraction of normal rows that the first expansion excludes
FAMILYWISE_LEVEL = 0.01  # the nominal probability that normal predictors have a flagged row
MIN_VARIANCE = 1e-10  # of a direction, in robust units; distances ignore those with less


class RobustLeverage(NamedTuple):
    values: np.ndarray  # 1/n + d²/(n − 1) for the robust distance d; NaN if n ≤ 2p + 2
    is_high: np.ndarray


def compute_robust_leverage(X: np.ndarray) -> RobustLeverage:
    """The leverage of each row of `X` (n, p), in the columns of which under half is one value."""
    from scipy.special import chdtri, fdtri

    centered = X - np.median(X, axis=0)
    ordered, half = np.sort(X, axis=0), (len(X) - 1) // 2
    is_continuous = (ordered[half:] > ordered[: len(X) - half]).all(axis=0)
    points = centered[:, is_continuous] / np.median(np.abs(centered[:, is_continuous]), axis=0)
    n, p = points.shape
    if p == 0 or n <= 2 * p + 2:
        return RobustLeverage(np.full(n, np.nan if p else 1 / n), np.zeros(n, bool))

    results = [_concentrate(points, distances) for distances in _compute_initial_distances(points)]
    distances = min(results, key=lambda result: result[1])[0]
    distances *= chdtri(p, 0.5) / max(np.median(distances), MIN_VARIANCE)
    is_high = distances > chdtri(p, REWEIGHTING_LEVEL)
    for _ in range(EXPANSION_STEPS):
        distances, count = _compute_distances(points, ~is_high)[0], n - is_high.sum()
        # The quantile of Hotelling's T² for a new row, given `count` rows.
        quantile = fdtri(p, count - p, 1 - FAMILYWISE_LEVEL / n)
        exceeds = is_high & (distances > p * (count**2 - 1) / (count * (count - p)) * quantile)
        if (exceeds == is_high).all():
            break
        is_high = exceeds
    return RobustLeverage(1 / n + distances / (n - 1), is_high)


def _compute_initial_distances(points: np.ndarray) -> list[np.ndarray]:
    """Squared distances on the columns' axes, and on the principal axes of the spatial signs."""
    signs = points / np.sqrt(np.sum(points**2, axis=1).clip(MIN_VARIANCE))[:, None]
    scores = points @ np.linalg.eigh(signs.T @ signs)[1]
    return [np.sum(_standardize_columns(values) ** 2, axis=1) for values in (points, scores)]


def _standardize_columns(values: np.ndarray) -> np.ndarray:
    """Center and scale each column by the shortest interval that contains half of its values."""
    ordered, half = np.sort(values, axis=0), len(values) // 2
    widths = ordered[half:] - ordered[: len(values) - half]
    shortest = widths.argmin(axis=0), np.arange(values.shape[1])
    return (values - ordered[shortest]) / widths[shortest].clip(MIN_VARIANCE) - 0.5


def _concentrate(points: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, float]:
    """`_compute_distances` from the nearest half of the rows, repeatedly."""
    last = sum(points.shape) // 2
    for _ in range(CONCENTRATION_STEPS):
        is_near = distances <= np.partition(distances, last)[last]
        distances, logdet = _compute_distances(points, is_near)
    return distances, logdet


def _compute_distances(points: np.ndarray, is_included: np.ndarray) -> tuple[np.ndarray, float]:
    """Squared Mahalanobis distances from the included rows, and their covariance's log|·|."""
    centered = points - points[is_included].mean(axis=0)
    included = centered[is_included]
    variances, axes = np.linalg.eigh(included.T @ included / (len(included) - 1))
    precisions = 1 / np.where(variances > MIN_VARIANCE, variances, np.inf)
    return (centered @ axes) ** 2 @ precisions, np.log(variances.clip(MIN_VARIANCE)).sum()
