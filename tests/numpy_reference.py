"""Penalized least squares in dense NumPy: the reference for every factorization."""

from typing import NamedTuple

import numpy as np
from scipy import optimize


class NumpyReferenceModel(NamedTuple):
    """y ≈ fixed·β + Σⱼ randoms[j]·uⱼ, with the penalty Σⱼ λⱼ‖uⱼ‖²."""

    fixed: np.ndarray
    randoms: list
    y: np.ndarray
    weights: np.ndarray

    def repeat_rows(self, counts):
        rows = np.repeat(np.arange(len(self.y)), counts.astype(int))
        return NumpyReferenceModel(
            self.fixed[rows], [z[rows] for z in self.randoms], self.y[rows], self.weights[rows]
        )

    def evaluate(self, log_lam):
        """Return the fit and its four criteria, by a QR factorization of the augmented design."""
        n, nullity = self.fixed.shape
        scales = np.exp(-np.atleast_1d(log_lam) / 2)
        design = np.hstack(
            [*(s * z for s, z in zip(scales, self.randoms, strict=True)), self.fixed]
        )
        size, root_weights = design.shape[1] - nullity, np.sqrt(self.weights)
        q, r = np.linalg.qr(
            np.vstack([root_weights[:, None] * design, np.eye(size, size + nullity)])
        )
        coef = np.linalg.solve(r, q[:n].T @ (root_weights * self.y))
        residuals, leverage = root_weights * (self.y - design @ coef), np.sum(q[:n] ** 2, axis=1)
        rss, edf, log_pivots = residuals @ residuals, leverage.sum(), np.log(np.diag(r) ** 2)

        def compute_negative_loglik(df, logdet):
            variance = (rss + coef[:size] @ coef[:size]) / df
            return (df * (1 + np.log(2 * np.pi * variance)) + logdet) / 2 - np.log(
                root_weights
            ).sum()

        return {
            "fitted": design @ coef,
            "edf": edf,
            "sigma": np.sqrt(rss / (n - edf)),
            "reml": compute_negative_loglik(n - nullity, log_pivots.sum()),
            "ml": compute_negative_loglik(n, log_pivots[:size].sum()),
            "gcv": n * rss / (n - edf) ** 2,
            "loocv": np.mean((residuals / (1 - leverage)) ** 2),
        }

    def find_optimal_log_lam(self, method, grid):
        """Minimize `method` over one log λ by a grid search followed by local refinement."""
        i = np.argmin([self.evaluate(log_lam)[method] for log_lam in grid])
        bounds = grid[max(i - 1, 0)], grid[min(i + 1, len(grid) - 1)]
        return optimize.minimize_scalar(
            lambda log_lam: self.evaluate(log_lam)[method], bounds=bounds, options={"xatol": 1e-8}
        ).x


def build_line_design(x):
    return np.column_stack([np.ones(len(x)), x])


def build_hinge_design(x, knots):
    return np.maximum(x[:, None] - np.asarray(knots), 0)


def build_indicator_design(codes):
    return np.eye(codes.max() + 1)[codes]
