"""One effect for each level, with variance σ²/λ."""

import numpy as np

from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.random_effects.base import CovarianceStructure, SparseFactor


class ScalarCovariance(CovarianceStructure):
    is_penalty = True

    @classmethod
    def supports(cls, size: int) -> bool:
        return size == 1

    @property
    def parameter_count(self) -> int:
        return 1

    def build_sparse_factor(self, entries: AnyArray) -> SparseFactor:
        return {(0, 0): entries[self.first_index]}

    def initialize_parameters(self, covariance: np.ndarray) -> np.ndarray:
        return np.sqrt(covariance[0])

    def get_sign_indices(self) -> np.ndarray:
        return np.array([self.first_index])

    def build_parameter_map(self, whitening: np.ndarray) -> np.ndarray:
        return whitening
