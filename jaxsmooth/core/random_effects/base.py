"""The `CovarianceStructure` interface: one random term's covariance σ²ΛΛ' within each level.

Λ is lower triangular. It is built from the model's vector of *factor entries*, which holds λ^(−½)
for each penalty and then θ, so a term's parameters have the same indices in both vectors.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import ClassVar

import numpy as np

from jaxsmooth.core.numerics.pytrees import AnyArray

SparseFactor = dict[tuple[int, int], AnyArray]  # the entries (i, j) of Λ that can be nonzero


def stack_factors(factors: Iterable[SparseFactor]) -> SparseFactor:
    """The block-diagonal Λ of several terms of one grouping factor."""
    stacked: SparseFactor = {}
    for factor in factors:
        offset = sum(i == j for i, j in stacked)
        stacked |= {(offset + i, offset + j): value for (i, j), value in factor.items()}
    return stacked


@dataclass(frozen=True)
class CovarianceStructure(ABC):
    """It holds no arrays, and is part of a model's static pytree structure."""

    size: int  # effects for each level
    first_index: int  # of its parameters

    # Whether each parameter is a log λ, searched as a penalty's is. Otherwise they are θ.
    is_penalty: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def supports(cls, size: int) -> bool:
        """Whether it is the default structure for a term with `size` effects for each level."""

    @property
    @abstractmethod
    def parameter_count(self) -> int: ...

    @abstractmethod
    def build_sparse_factor(self, entries: AnyArray) -> SparseFactor:
        """Λ, from the model's factor entries, which may be a NumPy or a JAX array."""

    @abstractmethod
    def initialize_parameters(self, covariance: np.ndarray) -> np.ndarray:
        """This term's factor entries for which ΛΛ' is `covariance`, or near it."""

    @abstractmethod
    def get_sign_indices(self) -> np.ndarray:
        """For each parameter, the model's index of the one whose sign it flips with."""

    @abstractmethod
    def build_parameter_map(self, whitening: np.ndarray) -> np.ndarray:
        """The matrix that maps the parameters of Λ to those of `whitening` @ Λ."""

    @property
    def indices(self) -> slice:
        return slice(self.first_index, self.first_index + self.parameter_count)

    @property
    def deviation_indices(self) -> np.ndarray:
        """For each effect, the index of its standard deviation in `compute_components`."""
        return np.arange(self.size)

    @property
    def deviation_count(self) -> int:
        return int(self.deviation_indices[-1]) + 1

    def build_factor(self, entries: AnyArray) -> AnyArray:
        """Λ as a (size, size) matrix."""
        xp, sparse = entries.__array_namespace__(), self.build_sparse_factor(entries)
        positions = np.full((self.size, self.size), -1)
        positions[tuple(np.transpose(list(sparse)))] = np.arange(len(sparse))
        return xp.stack(list(sparse.values()))[positions] * (positions >= 0)

    def compute_components(self, entries: AnyArray, sigma: AnyArray) -> AnyArray:
        """The effects' standard deviations, and then the correlations of `get_pairs`."""
        xp, factor = entries.__array_namespace__(), self.build_factor(entries)
        covariance = factor @ factor.T
        deviations = xp.sqrt(xp.diagonal(covariance))
        first, second = np.array(self.get_pairs(), int).reshape(-1, 2).T
        products = deviations[first] * deviations[second]
        correlations = covariance[first, second] / xp.where(products > 0, products, 1)
        return xp.concatenate([sigma * deviations, correlations.clip(-1, 1)])

    def get_pairs(self) -> list[tuple[int, int]]:
        """The pairs of effects whose correlation is reported."""
        return list(combinations(range(self.size), 2))
