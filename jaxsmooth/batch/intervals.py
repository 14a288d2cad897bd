"""Bootstrap confidence intervals for m quantities from B replicates, in NumPy.

Quantiles interpolate linearly, as `numpy.quantile` does.
"""

from __future__ import annotations

import warnings

import numpy as np


def percentile(replicates: np.ndarray, level: float = 0.95) -> np.ndarray:
    """The quantiles q(α/2) and q(1 − α/2) of the replicates, where α = 1 − level.

    Args:
        replicates: The bootstrap estimates, (B, m).
        level: The confidence level, between 0 and 1.

    Returns:
        The lower and upper bounds, (2, m).
    """
    return np.quantile(replicates, _get_tail_probabilities(level), axis=0)


def basic(estimate: np.ndarray, replicates: np.ndarray, level: float = 0.95) -> np.ndarray:
    """The percentile interval q reflected about the estimate: 2·estimate − q.

    Args:
        estimate: The estimates from the original data, (m,).
        replicates: The bootstrap estimates, (B, m).
        level: The confidence level, between 0 and 1.

    Returns:
        The lower and upper bounds, (2, m).
    """
    return 2 * estimate - percentile(replicates, level)[::-1]


def normal(estimate: np.ndarray, replicates: np.ndarray, level: float = 0.95) -> np.ndarray:
    """estimate − bias ± z·sd, with the bias and the standard deviation of the replicates.

    Args:
        estimate: The estimates from the original data, (m,).
        replicates: The bootstrap estimates, (B, m).
        level: The confidence level, between 0 and 1.

    Returns:
        The lower and upper bounds, (2, m).
    """
    from scipy.special import ndtri

    margins = np.multiply.outer(
        ndtri(_get_tail_probabilities(level)), replicates.std(axis=0, ddof=1)
    )
    return 2 * estimate - replicates.mean(axis=0) + margins


def studentized(
    estimate: np.ndarray,
    replicates: np.ndarray,
    se: np.ndarray,
    replicate_se: np.ndarray,
    level: float = 0.95,
) -> np.ndarray:
    """estimate − se·q, with q the quantiles of (replicate − estimate)/replicate_se.

    Args:
        estimate: The estimates from the original data, (m,).
        replicates: The bootstrap estimates, (B, m).
        se: The standard errors of `estimate`, (m,).
        replicate_se: The standard errors of `replicates`, (B, m).
        level: The confidence level, between 0 and 1.

    Returns:
        The lower and upper bounds, (2, m).
    """
    pivots = standardize_deviations(replicates - estimate, replicate_se)
    return estimate - se * percentile(pivots, level)[::-1]


def bca(
    estimate: np.ndarray, replicates: np.ndarray, jackknife: np.ndarray, level: float = 0.95
) -> np.ndarray:
    """Efron's BCa interval: the quantiles at Φ(z₀ + (z₀ + z)/(1 − a·(z₀ + z))).

    Φ(z₀) is the fraction of replicates below the estimate, ties counting half, and the acceleration
    a is a sixth of the skewness of the jackknife influence values. Where either is undefined, a
    quantity gets its percentile interval, with a warning.

    Args:
        estimate: The estimates from the original data, (m,).
        replicates: The bootstrap estimates, (B, m).
        jackknife: The estimates with each of G rows or clusters left out, (G, m).
        level: The confidence level, between 0 and 1.

    Returns:
        The lower and upper bounds, (2, m).
    """
    from scipy.special import ndtr, ndtri

    tails = _get_tail_probabilities(level)[:, None]
    bias_correction = ndtri(
        ((replicates < estimate).mean(0) + (replicates <= estimate).mean(0)) / 2
    )
    influence = jackknife.mean(axis=0) - jackknife
    with np.errstate(divide="ignore", invalid="ignore"):
        influence /= np.abs(influence).max(axis=0)
        acceleration = (influence**3).sum(axis=0) / (6 * (influence**2).sum(axis=0) ** 1.5)
        shifted = bias_correction + ndtri(tails)
        denominator = 1 - acceleration * shifted
        varies = np.ptp(jackknife, axis=0) > 0
        is_defined = np.isfinite(bias_correction) & (denominator > 0).all(axis=0) & varies
        probabilities = np.where(is_defined, ndtr(bias_correction + shifted / denominator), tails)
    if not is_defined.all():
        warnings.warn(
            f"BCa is undefined for {np.sum(~is_defined)} of {is_defined.size} quantities, which "
            "are constant or on a bound across the replicates; they get percentile intervals",
            stacklevel=2,
        )
    bounds = [
        np.quantile(column, q) for column, q in zip(replicates.T, probabilities.T, strict=True)
    ]
    return np.reshape(bounds, (-1, 2)).T


def standardize_deviations(deviations: np.ndarray, se: np.ndarray) -> np.ndarray:
    """Compute deviations/se, or 0 where `se` is 0."""
    return deviations / np.where(se == 0, np.inf, se)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}")


def _get_tail_probabilities(level: float) -> np.ndarray:
    check_level(level)
    return np.array([1 - level, 1 + level]) / 2
