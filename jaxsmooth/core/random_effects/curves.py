"""A random curve for each level: independent effects of a spline basis, as mgcv's `bs="fs"`."""

from dataclasses import dataclass

import numpy as np

from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.random_effects.base import CovarianceStructure, SparseFactor


@dataclass(frozen=True)
class CurveCovariance(CovarianceStructure):
    """Λ is diagonal. The first `nullity` effects have a λ each, and the others share the last."""

    nullity: int = 2

    is_penalty = True

    @classmethod
    def supports(cls, size: int) -> bool:
        return False

    @property
    def parameter_count(self) -> int:
        return self.nullity + 1

    @property
    def deviation_indices(self) -> np.ndarray:
        return np.minimum(np.arange(self.size), self.nullity)

    def build_sparse_factor(self, entries: AnyArray) -> SparseFactor:
        parameters = [entries[self.first_index + j] for j in range(self.parameter_count)]
        return {(i, i): parameters[j] for i, j in enumerate(self.deviation_indices)}

    def initialize_parameters(self, covariance: np.ndarray) -> np.ndarray:
        return np.sqrt(np.diag(covariance)[: self.parameter_count])

    def get_sign_indices(self) -> np.ndarray:
        return self.first_index + np.arange(self.parameter_count)

    def build_parameter_map(self, whitening: np.ndarray) -> np.ndarray:
        return whitening[: self.parameter_count, : self.parameter_count]

    def compute_components(self, entries: AnyArray, sigma: AnyArray) -> AnyArray:
        return sigma * abs(entries[self.indices])

    def get_pairs(self) -> list[tuple[int, int]]:
        return []
