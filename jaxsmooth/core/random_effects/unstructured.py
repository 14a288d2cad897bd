"""Correlated effects. θ holds the lower triangle of Λ by columns, as in lme4."""

import numpy as np

from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.random_effects.base import CovarianceStructure, SparseFactor


class UnstructuredCovariance(CovarianceStructure):
    @classmethod
    def supports(cls, size: int) -> bool:
        return size > 1

    @property
    def parameter_count(self) -> int:
        return self.size * (self.size + 1) // 2

    def build_sparse_factor(self, entries: AnyArray) -> SparseFactor:
        columns, rows = np.triu_indices(self.size)
        positions = zip(rows.tolist(), columns.tolist(), strict=True)
        return {position: entries[k] for k, position in enumerate(positions, self.first_index)}

    def initialize_parameters(self, covariance: np.ndarray) -> np.ndarray:
        return np.linalg.cholesky(covariance).T[np.triu_indices(self.size)]

    def get_sign_indices(self) -> np.ndarray:
        """Each column of Λ changes sign with its diagonal entry."""
        columns, rows = np.triu_indices(self.size)
        return self.first_index + np.flatnonzero(rows == columns)[columns]

    def build_parameter_map(self, whitening: np.ndarray) -> np.ndarray:
        columns, rows = np.triu_indices(self.size)
        return whitening[np.ix_(rows, rows)] * (columns[:, None] == columns)
