"""The singular value decomposition of the standardized predictors, for reports on the host.

It is in NumPy so that a report compiles nothing, and one decomposition serves every k.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

MIN_EIGENVALUE = 1e-11  # a smaller eigenvalue of the correlation matrix counts as 0


class Decomposition(NamedTuple):
    """The weighted predictors in correlation form are left·diag(√eigenvalues)·right'."""

    left: np.ndarray  # (n, rank)
    eigenvalues: np.ndarray  # (rank,): the nonzero eigenvalues of R, descending
    right: np.ndarray  # (p, rank): P, their eigenvectors


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Predictors `X` (n, p) with precision `weights` (n,). R is their correlation matrix."""

    X: np.ndarray
    weights: np.ndarray

    @cached_property
    def mean(self) -> np.ndarray:
        return self.weights @ self.X / self.weights.sum()

    @cached_property
    def norm(self) -> np.ndarray:
        """The weighted norm of each centered column; 0 for a constant column."""
        is_varying = np.ptp(self.X[self.weights > 0], axis=0) > 0
        return is_varying * np.sqrt(self.weights @ (self.X - self.mean) ** 2)

    @cached_property
    def inverse_norm(self) -> np.ndarray:
        return 1 / np.where(self.norm > 0, self.norm, np.inf)

    @cached_property
    def decomposition(self) -> Decomposition:
        standardized = np.sqrt(self.weights)[:, None] * (self.X - self.mean) * self.inverse_norm
        left, singular_values, right = np.linalg.svd(standardized, full_matrices=False)
        eigenvalues = singular_values**2
        is_nonzero = eigenvalues > MIN_EIGENVALUE
        return Decomposition(left[:, is_nonzero], eigenvalues[is_nonzero], right[is_nonzero].T)

    @property
    def rank(self) -> int:
        return len(self.decomposition.eigenvalues)

    @property
    def is_full_rank(self) -> bool:
        return self.rank == len(self.mean)

    @property
    def is_aliased(self) -> np.ndarray:
        """Whether each column is constant, or a linear combination of the others."""
        return np.sum(self.decomposition.right**2, axis=1) < 1 - 1e-8

    def compute_canonical_coefficients(self, y: np.ndarray) -> np.ndarray:
        """α = P'β for least squares on `y`, with β in correlation form times the norm of y."""
        left, eigenvalues, _ = self.decomposition
        centered = np.sqrt(self.weights) * (y - np.average(y, weights=self.weights))
        return centered @ left / np.sqrt(eigenvalues)

    def shrink_coefficients(self, alpha: np.ndarray, k: np.ndarray | float) -> np.ndarray:
        """β(k) = (R + kI)⁻¹RPα, for the canonical coefficients `alpha`."""
        _, eigenvalues, right = self.decomposition
        return (alpha * eigenvalues / (eigenvalues + k)) @ right.T

    def compute_coefficients(self, y: np.ndarray, ks: np.ndarray) -> np.ndarray:
        """The intercept and slopes for each of `ks`: (len(ks), p + 1)."""
        alpha = self.compute_canonical_coefficients(y)
        slopes = self.shrink_coefficients(alpha, ks[:, None]) * self.inverse_norm
        return np.column_stack([np.average(y, weights=self.weights) - slopes @ self.mean, slopes])

    def compute_leverage(self, k: float) -> np.ndarray:
        left, eigenvalues, _ = self.decomposition
        return self.weights / self.weights.sum() + left**2 @ (eigenvalues / (eigenvalues + k))

    def compute_variance(self, rows: np.ndarray, k: float) -> np.ndarray:
        """The posterior variance of `rows` (m, p + 1) times the intercept and slopes.

        It is per unit of error variance. At k = 0 it is the variance of least squares.
        """
        standardized = (rows[:, 1:] - rows[:, :1] * self.mean) * self.inverse_norm
        squares = (standardized @ self.decomposition.right) ** 2
        slope_term = self._compute_quadratic_forms(squares, np.sum(standardized**2, axis=1), k)
        return rows[:, 0] ** 2 / self.weights.sum() + slope_term

    def compute_slope_variance(self, k: float) -> np.ndarray:
        """`compute_variance` for each slope, without a p by p matrix."""
        squares = self.decomposition.right**2
        return self._compute_quadratic_forms(squares, 1.0, k) * self.inverse_norm**2

    def compute_bias_covariance(self, k: float) -> np.ndarray:
        """The coefficients' posterior covariance minus their sampling covariance: k·(R + kI)⁻²."""
        _, eigenvalues, right = self.decomposition
        row_space_term = right * (k / (eigenvalues + k) ** 2 - 1 / k) @ right.T
        standardized = np.eye(len(right)) / k + row_space_term
        slopes = standardized * self.inverse_norm * self.inverse_norm[:, None]
        with_intercept = np.vstack([-self.mean @ slopes, slopes])
        return np.column_stack([-with_intercept @ self.mean, with_intercept])

    def _compute_quadratic_forms(
        self, squares: np.ndarray, squared_norms: np.ndarray | float, k: float
    ) -> np.ndarray:
        """v'(R + kI)⁻¹v for each vector v, from `squares` = (P'v)² and `squared_norms` = v'v."""
        row_space_term = squares @ (1 / (self.decomposition.eigenvalues + k))
        if k == 0 or self.is_full_rank:
            return row_space_term
        return row_space_term + (squared_norms - squares.sum(axis=1)).clip(0) / k
