"""The small-sample distribution of a variance that is estimated from row or cluster residuals.

To first order, a resampling scheme that keeps each unit's residuals estimates the variance of
t'β̂ = l'y by the sandwich Σ_g (l_g'e_g)². If the fitted model holds, the scores l_g'e_g have a
covariance G, so the sandwich has mean tr G and variance 2 tr G². Matching a scaled χ² to those two
moments gives Bell and McCaffrey's (2002) degrees of freedom. Variances are in units of the scale.
"""

from typing import NamedTuple

import numpy as np

from jaxsmooth.batch.sizes import iterate_blocks
from jaxsmooth.core.numerics.matrix_root import compute_matrix_root
from jaxsmooth.fitting.linearization import Linearization

# Up to this many rows or clusters are summed exactly; see `sample_units` for more.
MIN_SAMPLED_UNITS, SAMPLED_UNITS_PER_LEVERAGE = 512, 8
MIN_RESIDUAL_FRACTION = 1e-8  # of a variance; below this, residuals are rounding error


class SandwichMoments(NamedTuple):
    """An entry for each target t."""

    variance: np.ndarray  # the sampling variance of t'β̂
    mean: np.ndarray  # tr G
    square_trace: np.ndarray  # tr G²
    uncorrected_mean: np.ndarray  # tr G if residuals were not divided by √(1 − leverage)


def compute_row_moments(fit: Linearization, targets: np.ndarray) -> SandwichMoments:
    """The moments of HC2, Σᵢ lᵢ²eᵢ²/(1 − hᵢ), for each row of `targets` (m, p)."""
    rows, weights = sample_units(fit.leverage)
    design, influence = fit.get_rows(rows)
    residual_fraction = 1 - fit.leverage[rows]
    has_residual = residual_fraction > MIN_RESIDUAL_FRACTION
    correction = has_residual / residual_fraction.clip(MIN_RESIDUAL_FRACTION)
    results = []
    for part in iterate_blocks(len(targets), len(rows)):
        squares = (targets[part] @ influence.T) ** 2
        square_trace = squares**2 @ (weights * has_residual)
        terms = squares * (weights * correction)
        for columns in iterate_blocks(len(rows), len(rows)):
            hat = design @ influence[columns].T
            np.fill_diagonal(hat[columns], 0)
            square_trace += np.einsum("ij,ij->i", terms @ hat**2, terms[:, columns])
        variance, mean = squares @ weights, squares @ (weights * has_residual)
        results.append([variance, mean, square_trace, squares @ (weights * residual_fraction)])
    return SandwichMoments(*np.concatenate(results, axis=1))


def compute_cluster_moments(
    fit: Linearization, targets: np.ndarray, codes: np.ndarray, corrects_leverage: bool
) -> SandwichMoments:
    """The moments of Σ_g (l_g'e_g)² over the clusters `codes`, for each row of `targets` (m, p).

    `corrects_leverage` divides eᵢ by √(1 − hᵢ), and requires a diagonal V. G is diag(v) − BB',
    where v_g is the variance of l_g'y_g and B has the rows l_g'X_g·root.
    """
    clusters, weights = sample_units(np.bincount(codes, fit.leverage))
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    factors = [_reduce_cluster(fit, members[g], corrects_leverage) for g in clusters]
    results, rank = [], fit.root.shape[1]
    for part in iterate_blocks(len(targets), len(clusters) * rank):
        block = targets[part]
        whitened = block @ fit.root
        variances = np.empty((2, len(block), len(clusters)))
        loadings = np.empty((len(block), len(clusters), rank))
        for g, (design, influence, corrected_design, corrected_influence) in enumerate(factors):
            scores = block @ corrected_influence.T
            variances[0, :, g] = np.sum((whitened @ design.T) * (block @ influence.T), axis=1)
            variances[1, :, g] = np.sum((whitened @ corrected_design.T) * scores, axis=1)
            loadings[:, g] = scores @ design
        explained_variance = np.sum(loadings**2, axis=2)
        diagonal = variances[1] - explained_variance
        loadings *= np.sqrt(weights)[:, None]
        gram = loadings @ loadings.mT if len(clusters) < rank else loadings.mT @ loadings
        off_diagonal = np.sum(gram**2, axis=(1, 2)) - explained_variance**2 @ weights**2
        mean, square_trace = diagonal @ weights, diagonal**2 @ weights + off_diagonal.clip(0)
        results.append([variances[0] @ weights, mean, square_trace, mean])
    return SandwichMoments(*np.concatenate(results, axis=1))


def sample_units(leverage: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the units to sum over, and their Horvitz–Thompson weights.

    A systematic sample with probability proportional to leverage bounds the cost for each target.
    Leverage bounds a unit's share of any target's variance, so the units that can make the degrees
    of freedom small are always included, with weight 1.
    """
    count = max(MIN_SAMPLED_UNITS, SAMPLED_UNITS_PER_LEVERAGE * leverage.sum())
    if len(leverage) <= count:
        return np.arange(len(leverage)), np.ones(len(leverage))
    order = np.argsort(leverage, kind="stable")
    probability = np.minimum(count * leverage[order] / max(leverage.sum(), 1e-300), 1)
    selected = np.diff(np.floor(np.cumsum(probability) + 0.5), prepend=0) > 0
    return order[selected], 1 / probability[selected]


def compute_covariance_root(covariance: np.ndarray) -> np.ndarray:
    """R with RR' = `covariance`, accurate when the variances differ by many orders of magnitude.

    It uses the correlations' symmetric root, which unlike eigenvectors is the same on any machine.
    """
    scale = np.sqrt(np.diag(covariance).clip(1e-300))[:, None]
    correlation = (covariance / scale / scale.T).clip(-1, 1)
    return scale * compute_matrix_root(correlation, symmetric=True)


def _reduce_cluster(
    fit: Linearization, indices: np.ndarray, corrects_leverage: bool
) -> list[np.ndarray]:
    """X·root and L, then both with the leverage correction, on at most 4p equivalent rows.

    Only their cross-products are used, and the R factor of a QR decomposition preserves those.
    """
    size, rank = fit.root.shape
    reduced = np.empty((0, 2 * (rank + size)))
    for part in iterate_blocks(len(indices), reduced.shape[1]):
        design, influence = fit.get_rows(indices[part])
        columns = np.hstack([design @ fit.root, influence])
        residual_fraction = 1 - corrects_leverage * fit.leverage[indices[part], None]
        correction = np.where(residual_fraction > MIN_RESIDUAL_FRACTION, residual_fraction, np.inf)
        reduced = np.vstack([reduced, np.hstack([columns, columns / np.sqrt(correction)])])
        if len(reduced) > reduced.shape[1]:
            reduced = np.asarray(np.linalg.qr(reduced, mode="r"))
    return np.hsplit(reduced, np.cumsum([rank, size, rank]))
