"""Reference implementations for rows A and B: our algorithm in NumPy, and a lower bound."""

from collections.abc import Callable

import numpy as np
from scipy.interpolate import BSpline
from scipy.linalg import eigh

from bench.job import CHECKED_ROWS, Job, Timing, measure_min_time

BATCH_SIZE = 2000
BANDWIDTH = 4  # diagonals of a cubic spline's cross-products, the main one included


def build_natural_spline(job: Job) -> tuple[np.ndarray, np.ndarray]:
    """A banded basis (n, k) of the `cr` space, and its penalty ∫f''² (k, k)."""
    knots, k = job.knots, job.k
    splines = BSpline(np.pad(knots, 3, mode="edge"), np.eye(k + 2), 3)
    # The outer B-splines are fixed by f'' = 0 at the ends.
    left, right = splines(knots[[0, -1]], nu=2)
    natural = np.vstack([-left[1:-1] / left[0], np.eye(k), -right[1:-1] / right[-1]])
    widths = np.diff(knots)
    nodes = knots[:-1] + widths * (0.5 + np.array([[-1], [1]]) / np.sqrt(12))
    penalty_root = (np.sqrt(widths / 2)[:, None] * splines(nodes, nu=2)).reshape(
        -1, k + 2
    ) @ natural
    return splines(job.data["x"]) @ natural, penalty_root.T @ penalty_root


def time_diagonalized(job: Job) -> Timing:
    """A fixed design: rotate once, after which a trial λ costs O(k) a replicate."""
    design, penalty = _build_scaled_spline(job)
    n, k = design.shape
    eigenvalues, vectors = eigh(penalty, design.T @ design)
    eigenvalues[:2] = 0
    rotated = design @ vectors

    def refit(y: np.ndarray) -> np.ndarray:
        z = rotated.T @ y.T
        squares = z**2
        unpenalized_rss = np.einsum("bn,bn->b", y, y) - squares.sum(0)

        def compute_shrinkage(log_lam: np.ndarray) -> np.ndarray:
            return 1 / (1 + eigenvalues[:, None] * np.exp(log_lam))

        def compute_criterion(log_lam: np.ndarray) -> np.ndarray:
            shrinkage = compute_shrinkage(log_lam)
            if job.method == "gcv":
                return (unpenalized_rss + ((1 - shrinkage) ** 2 * squares).sum(0)) / (
                    n - shrinkage.sum(0)
                ) ** 2
            residual = unpenalized_rss + ((1 - shrinkage) * squares).sum(0)
            return _compute_reml(residual, -np.log(shrinkage).sum(0), log_lam, n, k)

        return (compute_shrinkage(_minimize(compute_criterion)) * z).T

    rng, y = np.random.default_rng(0), job.data["y"].to_numpy()
    fitted = rotated @ refit(y[None])[0]
    residuals = y - fitted

    def resample() -> np.ndarray:
        if job.scheme == "wild":
            return (
                fitted
                - residuals
                + 2 * residuals * rng.integers(2, size=(BATCH_SIZE, n), dtype=bool)
            )
        return fitted + residuals[rng.integers(n, size=(BATCH_SIZE, n), dtype=np.int32)]

    outputs = refit(np.array([sample["y"] for sample in job.samples])) @ rotated[:CHECKED_ROWS].T
    return Timing(measure_min_time(lambda: refit(resample()), 0.5) / BATCH_SIZE, outputs)


def time_banded(job: Job) -> Timing:
    """Resampled rows: one product gives every replicate's band, factored across the batch."""
    design, penalty = _build_scaled_spline(job)
    n, k = design.shape
    x, y = job.data["x"].to_numpy(), job.data["y"].to_numpy()
    shifted = [np.pad(design[:, d:], ((0, 0), (0, d))) for d in range(BANDWIDTH)]
    products = np.column_stack([design * other for other in [*shifted, y[:, None]]] + [y**2])
    penalty_band = np.array([np.pad(np.diag(penalty, d), (0, d)) for d in range(BANDWIDTH)])

    def refit(row_indices: np.ndarray) -> np.ndarray:
        flat_indices = row_indices + n * np.arange(len(row_indices))[:, None]
        sums = (
            products.T
            @ np.bincount(flat_indices.ravel(), minlength=row_indices.size).reshape(-1, n).T
        )
        gram, moments, total = (
            sums[: BANDWIDTH * k].reshape(BANDWIDTH, k, -1),
            sums[BANDWIDTH * k : -1],
            sums[-1],
        )

        def factor(log_lam: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return _eliminate_banded(
                gram + penalty_band[..., None] * np.exp(log_lam), moments.copy()
            )

        def compute_criterion(log_lam: np.ndarray) -> np.ndarray:
            band, z = factor(log_lam)
            return _compute_reml(
                total - (z**2 / band[0]).sum(0), np.log(band[0]).sum(0), log_lam, n, k
            )

        band, coef = factor(_minimize(compute_criterion))
        for j in reversed(range(k)):
            trailing = coef[j + 1 : j + BANDWIDTH]
            coef[j] = (coef[j] - (band[1 : 1 + len(trailing), j] * trailing).sum(0)) / band[0, j]
        return coef.T

    rng, order = np.random.default_rng(0), np.argsort(x)
    sample_indices = order[np.searchsorted(x[order], [sample["x"] for sample in job.samples])]
    seconds = measure_min_time(
        lambda: refit(rng.integers(n, size=(BATCH_SIZE, n), dtype=np.int32)), 0.5
    )
    return Timing(seconds / BATCH_SIZE, refit(sample_indices) @ design[:CHECKED_ROWS].T)


def time_machine_limit(job: Job) -> Timing:
    """Only the random bits of a resample, and one dense product that gives its sums."""
    n = len(job.data)
    bits = 1 if job.scheme == "wild" else 32
    sums = (BANDWIDTH + 1) * job.k + 1 if job.scheme == "pairs" else job.k
    generator, rows, columns = np.random.PCG64(0), np.ones((BATCH_SIZE, n)), np.ones((n, sums))
    seconds = measure_min_time(
        lambda: (generator.random_raw(BATCH_SIZE * n * bits // 64), rows @ columns), 0.2
    )
    return Timing(seconds / BATCH_SIZE)


def _build_scaled_spline(job: Job) -> tuple[np.ndarray, np.ndarray]:
    design, penalty = build_natural_spline(job)
    return design, penalty * (design**2).sum() / np.trace(penalty)


def _compute_reml(
    residual: np.ndarray, log_det: np.ndarray, log_lam: np.ndarray, n: int, k: int
) -> np.ndarray:
    return (n - 2) * np.log(residual) + log_det - (k - 2) * log_lam


def _eliminate_banded(band: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian elimination in place, where band[d, j] is entry (j, j + d) of every replicate."""
    k = len(z)
    for j in range(k):
        for d in range(1, min(BANDWIDTH, k - j)):
            multiplier = band[d, j] / band[0, j]
            band[: BANDWIDTH - d, j + d] -= multiplier * band[d:, j]
            z[j + d] -= multiplier * z[j]
    return band, z


def _minimize(criterion: Callable[[np.ndarray], np.ndarray], h: float = 0.01) -> np.ndarray:
    """A coarse grid search over log λ, then bounded Newton steps by central differences."""
    grid = np.arange(-6.0, 15, 1.5)
    best = grid[np.argmin([criterion(point[None]) for point in grid], axis=0)]
    for _ in range(4):
        below, center, above = criterion(best - h), criterion(best), criterion(best + h)
        curvature = np.maximum(above - 2 * center + below, 1e-300)
        best = best - np.clip(h * (above - below) / (2 * curvature), -1, 1)
    return best
